"""The engines' own ways of calling a model, after their C# and GDScript, and small policies to give them."""

import math
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime

import rebuild
from rebuild.bundle import Provenance
from rebuild.compose import layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, where
from rebuild.policy import Policy
from tests.support import baselines
from tests.support.graphs import bundle_of


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path.read_bytes(), options)


class Unity:
    """ML-Agents' ModelRunner."""

    def __init__(self, path, deterministic=False):
        self.session, self.memories = _session(path), {}
        self.shapes = {it.name: it.shape[1:] for it in self.session.get_inputs()}
        # Sentis reads the constants from one run on zeros, and Barracuda from the stored tensors.
        names = [it.name for it in self.session.get_outputs()]
        zeros = {name: np.zeros((1, *shape), np.float32) for name, shape in self.shapes.items()}
        info = dict(zip(names, self.session.run(None, zeros), strict=True))
        stored = {it.name: onnx.numpy_helper.to_array(it) for it in onnx.load(path).graph.initializer}
        (self.kind,) = (kind for kind in ("continuous", "discrete") if f"{kind}_actions" in info)
        for name in ("version_number", "memory_size", f"{self.kind}_action_output_shape"):
            np.testing.assert_array_equal(stored[name], np.float32(info[name]), strict=True)
        assert info["version_number"][0] == 3
        self.sizes = info[f"{self.kind}_action_output_shape"].ravel().tolist()
        self.memory_size = int(info["memory_size"][0])
        self.output = f"{'deterministic_' * deterministic}{self.kind}_actions"

    def decide(self, sensors, forbidden=None, agents=None, done=()):
        """`sensors` has a batch for each, `agents` the agent of each row, and `done` the rows that are."""
        agents = agents or range(len(sensors[0]))
        feeds = {name: np.zeros((len(agents), *shape), np.float32) for name, shape in self.shapes.items()}
        for row, agent in enumerate(agents):
            if row in done:
                self.memories.pop(agent, None)
            else:
                for number, sensor in enumerate(sensors):
                    assert sensor[row].shape == feeds[f"obs_{number}"][row].shape
                    feeds[f"obs_{number}"][row] = sensor[row]
            if self.kind == "discrete":
                feeds["action_masks"][row] = 1 if forbidden is None else np.where(forbidden[row], 0, 1)
            if self.memory_size:
                feeds["recurrent_in"][row, 0] = self.memories.get(agent, 0)
        actions, *memory = self.session.run([self.output, *["recurrent_out"] * bool(self.memory_size)], feeds)
        # Even for a row that is done.
        self.memories |= {agent: it[row, 0] for it in memory for row, agent in enumerate(agents)}
        assert actions.ndim == 2 and actions.dtype == (np.int64 if self.kind == "discrete" else np.float32)
        return actions


def _largest(scores, largest):
    index = 0
    for place, score in enumerate(scores):
        if score > largest:
            largest, index = score, place
    return index


def _sampled(scores, share):
    sums = np.cumsum(np.exp(np.subtract(scores, max(scores))))
    return next(place for place, total in enumerate(sums) if total > share * sums[-1])


PLUGINS = {
    "before April 2024": lambda scores: round(scores[0]),
    "until May 2025": lambda scores: _largest(scores, 0.0),
    "since": lambda scores: _largest(scores, -math.inf),
    "sampling, with the least draw": lambda scores: _sampled(scores, 0),
    "sampling, with a large draw": lambda scores: _sampled(scores, 1 - 1e-12),
}


class Godot:
    """The Sync node. `space` has the type and size of each entry of get_action_space()."""

    def __init__(self, path, space):
        self.session, self.space = _session(path), space
        (width,) = (it.shape[1] for it in self.session.get_outputs() if it.name == "output")
        is_continuous = all(kind == "continuous" for kind, _ in space)
        self.means_only = is_continuous and width == sum(size for _, size in space)

    def act(self, obs, plugin="since"):
        feeds = {key: np.float32([np.ravel(x)]) for key, x in obs.items()} | {"state_ins": np.float32([1])}
        output, _ = self.session.run(["output", "state_outs"], feeds)
        assert output.dtype == np.float32
        slots, action = output.ravel().tolist(), []
        for kind, size in self.space:
            assert len(slots) >= size
            action += (
                [PLUGINS[plugin](slots[:size])] if kind == "discrete" else [*np.clip(slots[:size], -1, 1)]
            )
            slots = slots[size * (1 if kind == "discrete" or self.means_only else 2) :]
        return action


def trained(algorithm, observations, actions, folder, policy="MlpPolicy", network=None, **options):
    """A real model with disturbed weights, and the policy that is extracted from its checkpoint."""
    env = baselines.make_env(observations, actions)
    model = baselines.make_model(algorithm, policy, env, policy_kwargs={"net_arch": [12], **(network or {})})
    return model, rebuild.extract(baselines.save(model, folder)[0], **options)


def saved_under(policy, gymnasium, stable_baselines3="2.4.0"):
    """The policy as if its zip recorded these releases."""
    versions = {"stable-baselines3": stable_baselines3} | ({"gymnasium": gymnasium} if gymnasium else {})
    return Policy(replace(policy._bundle, provenance=Provenance("Stable-Baselines3", "PPO", versions)))


def made(observations=(4,), head=lambda y: y.clip(-1.0, 1.0), space=ports.Box(-1, 1), **more):  # noqa: B008
    """One layer of six over a shape, or over a dict of shapes or of the arguments of `observation`."""
    builder, parts = Builder(), []
    for key, it in (observations if isinstance(observations, dict) else {None: observations}).items():
        dtype, shape, bounds, layout = (
            (*it, None, None)[:4] if isinstance(it[0], str) else ("float32", it, None, None)
        )
        x = builder.observation(dtype, shape, bounds, key=key, layout=layout).cast("float32").flatten()
        parts.append(x / 255.0 if dtype == "uint8" else x)
    x = concat(parts)
    y = layers.linear(x, np.random.default_rng(0).normal(size=(6, x.size)) / x.size**0.5, np.arange(6) / 20)
    if size := more.get("memory"):
        kept = builder.state(size)
        y = y + kept.sum(keepdims=True)
        builder.update(kept, kept / 2.0 + y.mean(keepdims=True) / size)
    if size := more.get("mask"):
        y = where(builder.action_mask((size,)).slice(0, 6), y, -1e8)
    if more.get("noise"):
        y = y + builder.noise((6,), "normal")
    return Policy(bundle_of(builder.finish(head(y), space, {"scores": y} if more.get("scores") else None)))


def choosing(observations=(4,), **more):
    return made(observations, lambda y: y.argmax(), ports.Discrete(6), **more)
