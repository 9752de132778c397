"""The kinds of model that people bring, through TorchScript, ONNX and C."""

import collections
import copy
import itertools
import sys
import types

import flax.linen as flax
import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F

import rebuild
from tests.support import jit
from tests.support.exports import assert_close, assert_exports_match, disturb, kinds

pytestmark = pytest.mark.slow


def normal(*shape):
    rng = np.random.default_rng(0)
    return lambda rows: [rng.standard_normal((rows, *shape), np.float32)]


def pixels(*shape):
    rng = np.random.default_rng(0)
    return lambda rows: [rng.integers(0, 256, (rows, *shape), np.uint8)]


class ResidualCnn(nn.Module):
    def __init__(self, axes):
        super().__init__()
        conv, norm, pool, average = (
            getattr(nn, f"{name}{axes}d") for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
        )
        self.stem = nn.Sequential(conv(3, 4, 3, padding=1), norm(4), nn.ReLU(inplace=True), pool(3, 2, 1))
        self.block = nn.Sequential(conv(4, 4, 3, padding=1, bias=False), norm(4), nn.ReLU(), conv(4, 4, 1))
        self.head = nn.Sequential(average(2), nn.Flatten(), nn.Dropout(), nn.Linear(4 * 2**axes, 3))

    def forward(self, x):
        x = self.stem(x / 255.0 if x.dtype == torch.uint8 else x)
        x += self.block(x)
        return self.head(F.relu(x))


class Attention(nn.Module):
    """Over entities, of which those that are absent are masked out."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 2)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, entities):
        absent = (entities[..., 0] < -0.5) & (torch.arange(5) > 0)
        x = self.embed(entities)
        x = self.norm(x + self.attention(x, x, x, key_padding_mask=absent, need_weights=False)[0])
        return self.head(x.mean(1)).tanh()


class PerAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.agents = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)) for _ in range(3)
        )

    def forward(self, x):
        weights, _ = torch.func.stack_module_state(list(self.agents))
        return torch.vmap(lambda w, x: torch.func.functional_call(self.agents[0], w, x), (0, 1), 1)(
            weights, x
        )


class MessagePassing(nn.Module):
    def __init__(self):
        from torch_geometric import nn as geometric

        super().__init__()
        self.register_buffer("edges", torch.tensor([[0, 1, 2, 3, 3, 1], [1, 0, 1, 1, 2, 2]]))
        self.layers = nn.ModuleList(
            [geometric.GCNConv(3, 4), geometric.SAGEConv(4, 4, "max"), geometric.GATv2Conv(4, 2, heads=2)]
        )

    def forward(self, x):
        edges = torch.cat([self.edges + 4 * row for row in range(len(x))], 1)
        nodes = x.flatten(0, 1)
        for layer in self.layers:
            nodes = layer(nodes, edges).tanh()
        return nodes.view(len(x), 4, 4)


@pytest.mark.parametrize(
    ("make", "sample"),
    [
        (lambda: ResidualCnn(1), normal(3, 14)),
        (lambda: ResidualCnn(2), pixels(3, 12, 9)),
        (Attention, normal(5, 3)),
        (PerAgent, normal(3, 4)),
        (MessagePassing, normal(4, 3)),
    ],
    ids=["1-D CNN", "2-D CNN", "attention", "per agent", "message passing"],
)
def test_torch_modules(make, sample, tmp_path):
    module = disturb(make())
    policy = rebuild.extract(module, example=sample(1)[0])
    module.eval()
    assert_exports_match(policy, tmp_path, sample, lambda feeds, _: (module(torch.tensor(feeds[0])), None))


class CleanRlAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.lstm = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.LSTM(6, 5)
        self.actor, self.critic = nn.Linear(5, 3), nn.Linear(5, 1)
        self.log_std = nn.Parameter(torch.zeros(1, 3))

    def get_action_and_value(self, x, state):
        hidden, state = self.lstm(self.network(x)[None], state)
        mean = self.actor(hidden[0])
        normal = torch.distributions.Normal(mean, self.log_std.expand_as(mean).exp())
        action = normal.sample()
        return action, normal.log_prob(action).sum(1), normal.mean, self.critic(hidden[0]), state


def test_a_cleanrl_agent_whose_sample_is_not_used(tmp_path):
    agent = disturb(CleanRlAgent())

    def act(obs, state):
        _, _, mean, _, state = agent.get_action_and_value(obs, state)
        return mean, state

    policy = rebuild.extract(
        act, example=torch.ones(1, 4), state=(torch.zeros(1, 1, 5), torch.zeros(1, 1, 5))
    )
    assert kinds(policy).count("linear") == 4
    assert_exports_match(policy, tmp_path, normal(4), lambda feeds, state: act(torch.tensor(feeds[0]), state))


def rsl_rl_actor(kind, **settings):
    from rsl_rl import models

    obs = TensorDict(
        {"policy": torch.randn(40, 5) * 3 + 2, "command": torch.rand(40, 2), "secret": torch.rand(40, 1)},
        [40],
    )
    actor = getattr(models, kind)(
        obs, {"actor": ["policy", "command"]}, "actor", 3, hidden_dims=[8, 8], obs_normalization=True,
        distribution_cfg={"class_name": "GaussianDistribution", "init_std": 1.0}, **settings,
    )  # fmt: skip
    disturb(actor).obs_normalizer.update(torch.cat([obs["policy"], obs["command"]], 1))
    return actor, obs.exclude("secret")[:1]


def test_the_real_rsl_rl_actor_with_its_normaliser(tmp_path):
    actor, example = rsl_rl_actor("MLPModel")
    policy = rebuild.extract(actor, example=example)
    assert kinds(policy) == ["concat", "sub", "div", "linear", "elu", "linear", "elu", "linear"]

    def live(feeds, _):
        return actor(TensorDict(dict(zip(("command", "policy"), feeds, strict=True)), [len(feeds[0])])), None

    command, proprioception = normal(2), normal(5)
    assert_exports_match(policy, tmp_path, lambda rows: command(rows) + proprioception(rows), live)


def test_the_network_of_an_rsl_rl_actor_lacks_its_normaliser():
    actor, example = rsl_rl_actor("MLPModel")
    obs = torch.cat([example["policy"], example["command"]], 1)
    for network in (actor.mlp, lambda x: actor.mlp(x).tanh(), copy.deepcopy(actor.mlp)):
        with pytest.raises(rebuild.OptionError, match=r"runner.get_inference_policy\(\).*--no-normalize"):
            rebuild.extract(network, example=obs)
    bare = rebuild.extract(actor.mlp, example=obs, no_normalize=True)
    assert "takes normalised observations" in bare.notes[0]
    actor.eval()
    assert_close(bare.predict(actor.obs_normalizer(obs).numpy())[0], actor(example).detach())
    assert rebuild.extract(actor, example=example).notes == ()
    with pytest.raises(rebuild.OptionError, match="--no-normalize does not apply"):
        rebuild.extract(actor, example=example, no_normalize=True)


def test_an_rsl_rl_normaliser_may_be_written_as_a_product_or_folded_into_the_first_layer():
    actor, example = rsl_rl_actor("MLPModel")
    obs, normaliser = torch.cat([example["policy"], example["command"]], 1), actor.eval().obs_normalizer
    scale = 1 / (normaliser.std + normaliser.eps)
    shift, folded = -normaliser.mean * scale, copy.deepcopy(actor.mlp).requires_grad_(False)
    folded[0].bias += folded[0].weight @ shift
    folded[0].weight *= scale
    for network in (lambda x: actor.mlp(x * scale + shift), folded):
        assert_close(rebuild.extract(network, example=obs).predict(obs)[0], actor(example).detach())
    with pytest.raises(rebuild.OptionError, match="not built in"):
        rebuild.extract(lambda x: actor.mlp(x * scale), example=obs)


def test_the_network_of_an_rl_games_model_lacks_its_normaliser():
    from rl_games.algos_torch.models import ModelA2CContinuousLogStd

    settings = {"obs_shape": (3,), "normalize_value": False, "normalize_input": True, "value_size": 1}
    with jit.public_script():
        model = ModelA2CContinuousLogStd.Network(disturb(nn.Linear(3, 6)), **settings)
    obs = torch.ones(1, 3)
    model.running_mean_std(torch.randn(9, 3) + 2)
    with pytest.raises(rebuild.OptionError, match=r"model\.norm_obs"):
        rebuild.extract(model.a2c_network, example=obs)
    policy = rebuild.extract(lambda x: model.a2c_network(model.norm_obs(x)), example=obs)
    assert_close(policy.predict(obs.numpy())[0], model.a2c_network(model.eval().norm_obs(obs)).detach())


def test_the_policy_of_an_skrl_agent_lacks_its_preprocessor():
    from skrl.agents.torch.ppo import PPO
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    agent, obs = PPO.__new__(PPO), torch.ones(1, 3)
    agent.policy, scaler = disturb(nn.Linear(3, 7)), RunningStandardScaler(3, device="cpu")
    agent._observation_preprocessor = scaler
    scaler(torch.randn(9, 3) + 2, train=True)
    with pytest.raises(rebuild.OptionError, match="the agent's preprocessor"):
        rebuild.extract(agent.policy, example=obs)
    policy = rebuild.extract(lambda x: agent.policy(scaler(x)), example=obs)
    assert_close(policy.predict(obs.numpy())[0], agent.policy(scaler(obs)).detach())


@pytest.mark.parametrize(("normalises", "has_runner"), [(True, True), (False, True), (False, False)])
def test_rsl_rl_2_keeps_its_normaliser_in_the_runner(normalises, has_runner, monkeypatch):
    from rsl_rl import modules

    model_class = type("ActorCritic", (nn.ModuleDict,), {"__module__": "rsl_rl.modules"})
    runner_class = type("OnPolicyRunner", (types.SimpleNamespace,), {"__module__": "rsl_rl.runners"})
    monkeypatch.setattr(modules, "ActorCritic", model_class, raising=False)
    monkeypatch.setitem(sys.modules, "rsl_rl.runners", types.SimpleNamespace(OnPolicyRunner=runner_class))
    model = model_class({"actor": nn.Linear(3, 2)})
    normaliser = disturb(modules.EmpiricalNormalization(3)) if normalises else nn.Identity()
    runner = has_runner and runner_class(alg=types.SimpleNamespace(policy=model), obs_normalizer=normaliser)

    def extract(function):
        return rebuild.extract(function, example=torch.ones(1, 3)).describe()

    if normalises:
        with pytest.raises(rebuild.OptionError, match="get_inference_policy"):
            extract(model.actor)
    else:
        assert ("rsl_rl 2" in extract(model.actor)["not_seen"]) == (not runner)
    assert "rsl_rl" not in extract(nn.Linear(3, 2))["not_seen"]
    if runner:
        assert extract(lambda x: runner.alg.policy.actor(runner.obs_normalizer(x)))["notes"] == []


def test_a_recurrent_rsl_rl_actor_must_be_given_its_state():
    actor, example = rsl_rl_actor("RNNModel", rnn_type="gru", rnn_hidden_dim=4)
    with pytest.raises(rebuild.UnsupportedError, match=r"from one call to the next.*\n.*state=zeros"):
        rebuild.extract(actor, example=example)
    assert actor.get_hidden_state() is None

    def act(obs, state):
        actor.reset(hidden_state=state)
        return actor(obs), actor.get_hidden_state()

    policy, state = rebuild.extract(act, example=example, state=torch.zeros(1, 1, 4)), None
    assert actor.get_hidden_state() is None
    for _ in range(3):
        action, state = policy.predict(example.numpy(), state)
        assert_close(action, actor(example).detach())


def initialised(module, *examples):
    rng = np.random.default_rng(2)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *examples)
    return jax.tree.map(lambda it: rng.standard_normal(it.shape, np.float32) * 0.4, shapes)


def test_a_brax_style_flax_network(tmp_path):
    network = flax.Sequential([flax.Dense(8), flax.swish, flax.Dense(8), flax.swish, flax.Dense(6)])
    params, mean, std = initialised(network, jnp.ones((1, 5))), jnp.arange(5.0), jnp.linspace(0.5, 2, 5)

    def act(obs, key):
        loc, scale = jnp.split(network.apply(params, jnp.clip((obs - mean) / std, -5, 5)), 2, -1)
        sample = loc + (jax.nn.softplus(scale) + 0.001) * jax.random.normal(key, loc.shape)
        return jnp.tanh(loc), {"sample": sample}

    deterministic = jax.jit(lambda obs: act(obs, jax.random.key(0))[0])
    policy = rebuild.extract(deterministic, example=jnp.ones((1, 5)))
    assert kinds(policy) == ["sub", "div", "clip", *["linear", "silu"] * 2, "linear", "slice", "tanh"]
    assert_exports_match(policy, tmp_path, normal(5), lambda feeds, _: (deterministic(feeds[0]), None))


class FlaxAgent(flax.Module):
    @flax.compact
    def __call__(self, obs, state):
        x = flax.max_pool(flax.relu(flax.Conv(4, (3, 3))(obs["camera"] / 255.0)), (2, 2), (2, 2))
        x = x.reshape(len(x), -1, 4)
        x = flax.LayerNorm()(x + flax.MultiHeadDotProductAttention(2)(x)).mean(1)
        state, x = flax.OptimizedLSTMCell(3)(state, x + flax.Embed(5, 4)(obs["task"]))
        return flax.Dense(2)(x), state


def test_a_recurrent_flax_network_with_a_dict_observation(tmp_path):
    camera, rng = pixels(6, 4, 2), np.random.default_rng(0)
    example, zeros = {"task": np.array([4]), "camera": camera(1)[0]}, (jnp.zeros((1, 3)),) * 2
    params = initialised(FlaxAgent(), example, zeros)
    act = jax.jit(lambda obs, state: FlaxAgent().apply(params, obs, state))

    def live(feeds, state):
        return act({"camera": feeds[0], "task": feeds[1]}, state or (jnp.zeros((len(feeds[0]), 3)),) * 2)

    policy = rebuild.extract(act, example=example, state=zeros)
    assert_exports_match(policy, tmp_path, lambda rows: [*camera(rows), rng.integers(0, 5, rows)], live)


def test_the_object_is_left_as_it_was():
    module = disturb(ResidualCnn(1))
    module.block.eval()
    before = (
        copy.deepcopy(module.state_dict()),
        [part.training for part in module.modules()],
        torch.get_rng_state(),
    )
    example = torch.ones(1, 3, 14)
    hidden = collections.OrderedDict(net=module)
    for source in (module, lambda obs: module(obs), lambda obs: hidden["net"](obs.mul_(2))):
        policy = rebuild.extract(source, example=example)
        torch.testing.assert_close(module.state_dict(), before[0], rtol=0, atol=0)
        assert [part.training for part in module.modules()] == before[1]
        assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
        assert torch.equal(torch.get_rng_state(), before[2]) and (example == 1).all()

    action = policy.predict(example.numpy())[0]
    disturb(module, seed=1)
    np.testing.assert_array_equal(policy.predict(example.numpy())[0], action)


def test_channels_last_and_nested_keys():
    module, (image,) = disturb(ResidualCnn(2)).eval(), pixels(3, 12, 9)(2)
    example = {"eyes": {"left": image[:1]}, "on": np.ones((1, 3), bool)}
    policy = rebuild.extract(
        lambda obs: module(obs["eyes"]["left"]) * obs["on"], example=example, channels_last=True
    )
    assert [port["shape"] for port in policy.describe()["inputs"]] == [[12, 9, 3], [3]]
    action, _ = policy.predict({"eyes.left": image.transpose(0, 2, 3, 1), "on": [[1, 0, 1]] * 2})
    assert_close(action, module(torch.tensor(image)).detach() * torch.tensor([1, 0, 1]))


@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (4, 4), (2, 1, 1)])
def test_a_constant_after_a_layer_is_its_bias_only_along_the_channels(shape):
    linear, conv = disturb(nn.Linear(3, 4, bias=False)), disturb(nn.Conv2d(2, 2, 1, bias=False))
    shift = torch.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    for layer, (obs,) in ((linear, normal(2, 4, 3)(5)), (conv, normal(2, 4, 4)(5))):
        policy = rebuild.extract(lambda x, layer=layer: layer(x) + shift, example=torch.tensor(obs[:1]))
        assert_close(policy.predict(obs)[0], layer(torch.tensor(obs)).detach() + shift)
        assert ("add" not in kinds(policy)) == (shape == ((1, 4) if layer is linear else (2, 1, 1)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "settings",
    [{}, {"norm": disturb(nn.LayerNorm(4))}, {"mask_check": False}, {"enable_nested_tensor": False}],
)
def test_padded_tokens_come_out_as_at_inference(settings):
    encoder = disturb(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1, **settings)
    )

    def act(x):
        return encoder(x, src_key_padding_mask=x[..., 0] > 0.5)

    obs = torch.randn(7, 3, 4, generator=torch.Generator().manual_seed(0))
    obs[..., 0] = torch.tensor(list(itertools.product([0, 1], repeat=3))[:7])
    policy = rebuild.extract(act, example=obs[:1])
    encoder.eval()
    with torch.no_grad():
        assert_close(policy.predict(obs.numpy())[0], torch.cat([act(row[None]) for row in obs]))


def test_an_input_that_the_action_never_reads_is_named_first():
    example = {name: torch.ones(1, 2) for name in ("now", "later", "never", "for the critic")}

    def act(obs, state):
        return obs["now"] + state, obs["later"] + 0 * obs["for the critic"].shape[0]

    described = rebuild.extract(act, example=example, state=torch.zeros(1, 2)).describe()
    assert "never reads the inputs 'for the critic', 'never'," in described["notes"][0]
    assert len(described["notes"]) == 1 and "around the traced code" in described["not_seen"]
    assert described["built_in"] == ["the policy's own code, traced"]


def test_the_same_object_gives_the_same_bundle():
    module = disturb(Attention())
    first, second = (rebuild.extract(module, example=x).describe() for x in torch.randn(2, 1, 5, 3))
    assert first == second
