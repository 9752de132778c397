"""Networks of the real Brax with disturbed weights and statistics, saved as its trainers save them."""

import functools
import importlib
import json

import jax
import numpy as np
from brax.io import model
from brax.training import checkpoint
from brax.training.acme import running_statistics
from brax.training.agents.ppo.networks_vision import make_ppo_networks_vision

import rebuild

DICT = {"privileged_state": (9,), "state": (5,)}
PIXELS = {"pixels/view_1": (9, 8, 2), "pixels/view_0": (9, 8, 2), "state": (5,)}
SMALL_CNN = {"cnn_output_channels": (3, 4), "cnn_kernel_size": (3, 2), "cnn_stride": (2, 1)}


class Agent:
    def __init__(self, algorithm="ppo", sizes=5, normalize=True, actions=3, seed=0, **arguments):
        self.algorithm, self.sizes, self.rng = algorithm, sizes, np.random.default_rng(seed)
        module = importlib.import_module(f"brax.training.agents.{algorithm}.networks")
        factory = getattr(module, f"make_{algorithm}_networks", None) or module.make_policy_network
        if algorithm != "ars":
            hidden = "policy_hidden_layer_sizes" if algorithm in ("ppo", "bc") else "hidden_layer_sizes"
            arguments.setdefault(hidden, (8, 6))
        if isinstance(sizes, dict) and "pixels/view_0" in sizes:
            factory = make_ppo_networks_vision
        factory = functools.partial(factory, **arguments)
        self.networks = factory(sizes, actions, running_statistics.normalize if normalize else lambda x, _: x)
        self.config = checkpoint.network_config(sizes, actions, normalize, factory)
        self.make_policy = module.make_inference_fn(self.networks)
        fresh = getattr(self.networks, "policy_network", self.networks).init(jax.random.PRNGKey(0))
        weights = jax.tree.map(lambda x: x + 0.2 * self.rng.standard_normal(x.shape, np.float32), fresh)
        seen = self.observations(50)
        seen = {k: x for k, x in seen.items() if "pixels" not in k} if isinstance(seen, dict) else seen
        statistics = running_statistics.init_state(jax.tree.map(lambda x: x[0], seen))
        critic = [{"params": {"hidden_0": {"kernel": np.ones((5, 1))}}}] if algorithm == "ppo" else []
        self.params = (running_statistics.update(statistics, seen), weights, *critic)

    def observations(self, rows=32):
        def draw(*shape):
            return (self.rng.standard_normal((rows, *shape)) * 2 + 1).astype(np.float32)

        is_dict = isinstance(self.sizes, dict)
        return {key: draw(*shape) for key, shape in self.sizes.items()} if is_dict else draw(self.sizes)

    def act(self, obs):
        policy = self.make_policy(self.params, **({} if self.algorithm == "ars" else {"deterministic": True}))
        return np.asarray(jax.jit(policy)(obs, jax.random.PRNGKey(0))[0])

    def distribution(self, obs):
        logits = self.networks.policy_network.apply(*self.params[:2], obs)
        return self.networks.parametric_action_distribution.create_dist(logits)

    def pickle(self, folder):
        model.save_params(str(folder / "params"), self.params)
        return folder / "params"

    def save(self, folder, step=1):
        checkpoint.save(folder, step, self.params, self.config, f"{self.algorithm}_network_config.json")
        return folder / f"{step:012}"

    def check(self, path, key=None, **options):
        policy, obs = rebuild.extract(path, **options), self.observations()
        expected = self.act(obs)
        assert expected.std(0).min() > 1e-3
        got = policy.predict(obs[key] if key else obs)[0]
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))
        return policy


def edit_config(step, fields=None, without=(), **arguments):
    (path,) = step.glob("*_network_config.json")
    config = json.loads(path.read_text()) | (fields or {})
    kept = {name: it for name, it in config["network_factory_kwargs"].items() if name not in without}
    path.write_text(json.dumps(config | {"network_factory_kwargs": kept | arguments}))
    return path
