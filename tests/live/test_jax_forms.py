"""JAX policies as people hold them. A refusal's own line is run, and must give the library's action."""

import functools
import itertools
import re

import distrax
import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from brax.training.acme import running_statistics
from brax.training.agents.ppo import networks as ppo
from brax.training.agents.sac import networks as sac
from flax import nnx
from jax import numpy as jnp
from tensorflow_probability.substrates.jax import bijectors as tfb
from tensorflow_probability.substrates.jax import distributions as tfd

import rebuild
from tests.support.exports import assert_close, assert_exports_match

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
OBS = np.random.default_rng(0).standard_normal((9, 3), np.float32)
W = jnp.asarray(np.random.default_rng(1).standard_normal((3, 3), np.float32))


def disturbed(tree):
    rng = np.random.default_rng(2)
    return jax.tree.map(
        lambda x: x + 0.4 * rng.standard_normal(x.shape, np.float32) if eqx.is_inexact_array(x) else x, tree
    )


def lines(policy, obs, words, **keywords):
    with pytest.raises(rebuild.RebuildError, match=words) as refusal:
        rebuild.extract(policy, example=obs, **keywords)
    assert "torch" not in str(refusal.value) and "tensor" not in refusal.value.advice
    return re.findall(r"write `(.*?)`", refusal.value.advice, re.IGNORECASE)


def run(line, **names):
    return eval(line, globals() | names)


def advised(policy, obs, words, which=0, **names):
    """What the refusal's line gives."""
    line = lines(policy, obs, words, state=names.get("zeros"))[which]
    return run(line, policy=policy, obs=obs, **names)


def assert_acts(policy, expected, obs=OBS):
    assert_close(policy.predict(obs)[0], expected)


def assert_remembers(policy, step, zeros):
    """`step(row, state)` gives the library's action and state."""
    ours, theirs = None, zeros
    for row in OBS:
        (action, ours), (expected, theirs) = policy.predict(row, ours), step(row, theirs)
        assert_close(action, expected)


def brax(module, make_networks, obs):
    sizes = jax.tree.map(lambda x: x.shape[1:], obs) if isinstance(obs, dict) else obs.shape[1]
    networks = make_networks(sizes, 2, running_statistics.normalize)
    statistics = running_statistics.init_state(jax.tree.map(lambda x: jnp.asarray(x[0]), obs))
    statistics = running_statistics.update(statistics, jax.tree.map(lambda x: 2 * x + 1, obs))
    weights = jax.tree.map(lambda x: 0.4 * x, disturbed(networks.policy_network.init(KEY)))
    return module.make_inference_fn(networks), (statistics, weights)


BRAX = {
    "ppo": (ppo, functools.partial(ppo.make_ppo_networks, policy_hidden_layer_sizes=(8, 8))),
    "sac": (sac, functools.partial(sac.make_sac_networks, hidden_layer_sizes=(8, 8))),
}
WRAPS = {"plain": lambda policy: policy, "jit": jax.jit, "with key": lambda it: lambda obs: it(obs, KEY)}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("agent", BRAX)
def test_a_brax_policy(agent, wrap):
    make_policy, params = brax(*BRAX[agent], OBS)
    policy = make_policy(params, deterministic=True)
    assert_acts(rebuild.extract(WRAPS[wrap](policy), example=OBS[:1]), policy(OBS, KEY)[0])


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("agent", BRAX)
def test_a_stochastic_brax_policy(agent, wrap):
    make_policy, params = brax(*BRAX[agent], OBS)
    policy = WRAPS[wrap](make_policy(params))
    if (agent, wrap) == ("ppo", "with key"):
        (line,) = lines(policy, OBS[:1], "which part")
        with pytest.raises(rebuild.UnsupportedError, match="deterministic=True"):
            run(line, policy=policy, obs=OBS[:1])
        return
    rebuilt = advised(
        policy, OBS[:1], "samples.*\n.*deterministic=True", make_policy=make_policy, params=params
    )
    assert_acts(rebuilt, make_policy(params, deterministic=True)(OBS, KEY)[0])


def test_braxs_make_policy_itself():
    make_policy, params = brax(*BRAX["ppo"], OBS)
    rebuilt = advised(make_policy, OBS[:1], "makes a policy", make_policy=make_policy, params=params)
    assert_acts(rebuilt, make_policy(params, deterministic=True)(OBS, KEY)[0])


def test_a_brax_policy_with_a_privileged_entry(tmp_path):
    obs = {"state": OBS, "privileged_state": np.tile(OBS, 2)}
    make_policy, params = brax(*BRAX["ppo"], obs)
    policy, example = make_policy(params, deterministic=True), jax.tree.map(lambda x: x[:1], obs)
    rebuilt = rebuild.extract(policy, example=example, obs_key="state")
    assert_exports_match(
        rebuilt, tmp_path, lambda rows: [OBS[:rows]], lambda x, _: (policy({"state": x[0]}, KEY)[0], None)
    )


def test_an_action_may_not_depend_on_the_key_in_any_way():
    assert lines(lambda obs, key: obs + jax.random.key_data(key)[1] % 2, OBS[:1], "samples")


def test_a_decorator_that_supplies_the_key():
    @functools.wraps(lambda obs, key: None)
    def policy(obs):
        return obs @ W

    assert_acts(rebuild.extract(policy, example=OBS[:1]), OBS @ W)


@pytest.mark.parametrize(
    "policy",
    [
        lambda obs: (obs @ W, obs.sum(1)),
        lambda obs: {"value": obs.sum(1), "action": obs @ W},
        lambda obs: (obs, distrax.Normal(obs @ W, 1.0), obs.sum(1)),
        lambda obs: (distrax.Normal(obs @ W, 1.0), obs),
        lambda obs, rng: (obs @ W, obs.sum(1)),
        lambda obs, rng: (obs @ W, {"action": obs}),
    ],
)
def test_a_result_of_several_parts(policy):
    assert_acts(advised(policy, OBS[:1], "which part is the action"), OBS @ W)


def test_a_failure_is_told_in_the_words_of_jax():
    assert not lines(lambda obs, other: obs, OBS[:1], "failed when it was called")
    assert not lines(lambda obs: None, OBS[:1], "returns a NoneType")


class NnxActor(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, obs):
        x = self.dropout(self.norm(self.body(obs)))
        return distrax.Categorical(self.head(x)), x.sum(1)


def test_an_nnx_module():
    model = NnxActor(nnx.Rngs(0))
    nnx.update(model, disturbed(nnx.state(model, nnx.Param)))
    model(OBS)
    policy = rebuild.extract(model, example=OBS[:1])
    assert not model.dropout.deterministic
    assert policy.describe()["built_in"][-1] == "the mode of its distribution"
    model.eval()
    assert_acts(policy, model(OBS)[0].mode())


@pytest.mark.parametrize("held", ["module", "apply", "jitted apply"])
def test_a_linen_module_without_weights(held):
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)])
    params = disturbed(model.init(KEY, OBS))
    policy = {"module": model, "apply": model.apply, "jitted apply": jax.jit(model.apply)}[held]
    assert_acts(advised(policy, OBS[:1], "holds no weights", params=params), model.apply(params, OBS))


def test_a_linen_module_with_weights():
    model = nn.Dense(2)
    params = disturbed(model.init(KEY, OBS))
    for policy in (model.bind(params), functools.partial(model.apply, params)):
        assert_acts(rebuild.extract(policy, example=OBS[:1]), model.apply(params, OBS))


def test_a_recurrent_linen_module_without_weights():
    class Actor(nn.Module):
        @nn.compact
        def __call__(self, obs, memory):
            return nn.GRUCell(4)(memory, obs)[::-1]

    zeros = jnp.zeros((1, 4))
    params = disturbed(Actor().init(KEY, OBS[:1], zeros))
    policy = advised(Actor(), OBS[:1], "holds no weights", params=params, zeros=zeros)
    assert_remembers(policy, lambda x, h: Actor().apply(params, x, h), zeros[0])


def test_a_cell_whose_state_is_as_wide_as_the_observation():
    cell, zeros = nnx.GRUCell(3, 3, rngs=nnx.Rngs(0)), jnp.zeros((1, 3))
    nnx.update(cell, disturbed(nnx.state(cell, nnx.Param)))
    policy = advised(cell, OBS[:1], "state before the observation", 1, zeros=zeros)
    assert_remembers(policy, lambda x, h: cell(h, x)[::-1], zeros[0])


class ScannedRNN(nn.Module):
    """With the interface of PureJaxRL's, which is no package."""

    @nn.compact
    def __call__(self, carry, x):
        def step(cell, carry, x):
            features, dones = x
            return cell(jnp.where(dones[:, None], self.initialize_carry(*carry.shape), carry), features)

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(nn.GRUCell(carry.shape[1]), carry, x)

    @staticmethod
    def initialize_carry(rows, size):
        return nn.GRUCell(size, parent=None).initialize_carry(jax.random.PRNGKey(0), (rows, size))


class ActorCriticRNN(nn.Module):
    is_discrete: bool

    @nn.compact
    def __call__(self, hidden, x):
        obs, dones = x
        hidden, features = ScannedRNN()(hidden, (nn.relu(nn.Dense(5)(obs)), dones))
        scores = nn.Dense(3)(features)
        pi = distrax.Categorical(scores) if self.is_discrete else distrax.MultivariateNormalDiag(scores)
        return hidden, pi, nn.Dense(1)(features)[..., 0]


@pytest.mark.parametrize(
    ("is_discrete", "held"),
    [(False, "module"), (True, "module and state"), (False, "bound"), (True, "partial")],
)
def test_a_purejaxrl_recurrent_actor(is_discrete, held):
    network, zeros = ActorCriticRNN(is_discrete), ScannedRNN.initialize_carry(2, 5)
    obs, dones = np.stack([OBS, -OBS], 1), np.zeros((9, 2), bool)
    dones[3, 0] = dones[6, 1] = True
    params = disturbed(network.init(KEY, zeros, (obs, dones)))
    given = {"bound": network.bind(params), "partial": functools.partial(network.apply, params)}
    state = None if held == "module" else zeros[:1]
    policy = advised(given.get(held, network), OBS[:1], "state before", params=params, size=5, zeros=state)
    state = None
    for step, expected in enumerate(network.apply(params, zeros, (obs, dones))[1].mode()):
        action, state = policy.predict(obs[step], state, episode_start=dones[step])
        assert_close(action, expected)


def test_a_function_that_returns_what_purejaxrls_actor_does():
    network, zeros, dones = ActorCriticRNN(False), jnp.zeros((1, 5)), jnp.zeros((9, 1), bool)
    params = disturbed(network.init(KEY, zeros, (OBS[:, None], dones)))
    assert lines(network, (OBS[None, :1], dones[:1]), "give obs no time axis", state=zeros)

    def act(obs, state):
        return network.apply(params, state, (obs[None], dones[:1]))

    assert lines(lambda obs: act(obs, zeros), OBS[:1], "recurrent state, that would forget it")
    policy, state = rebuild.extract(act, example=OBS[:1], state=zeros), None
    for row, expected in zip(OBS, network.apply(params, zeros, (OBS[:, None], dones))[1].mode(), strict=True):
        action, state = policy.predict(row, state)
        assert_close(action, expected)


def positive(x):
    return 1 + jax.nn.softplus(x)


DISTRIBUTIONS = {
    "distrax categorical": lambda x: distrax.Categorical(x),
    "distrax normal": lambda x: distrax.MultivariateNormalDiag(x, positive(x)),
    "distrax affine": lambda x: distrax.Transformed(distrax.Normal(x, 1.0), distrax.ScalarAffine(1.0, 2.0)),
    "tfp categorical": lambda x: tfd.Categorical(x),
    "tfp normal": lambda x: tfd.MultivariateNormalDiag(x, positive(x)),
}


@pytest.mark.parametrize("with_value", [False, True])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution(name, with_value):
    def act(obs):
        pi = DISTRIBUTIONS[name](obs @ W)
        return (pi, obs.sum(1)) if with_value else pi

    assert_acts(rebuild.extract(act, example=OBS[:1]), DISTRIBUTIONS[name](OBS @ W).mode())


@pytest.mark.parametrize(
    "policy",
    [
        lambda obs: distrax.Transformed(distrax.Normal(obs @ W, 1.0), distrax.Tanh()),
        lambda obs: (tfd.TransformedDistribution(tfd.Normal(obs @ W, 1.0), tfb.Tanh()), obs.sum(1)),
    ],
)
def test_a_squashed_distribution(policy):
    assert_acts(advised(policy, OBS[:1], "has no mode"), jnp.tanh(OBS @ W))


def test_a_squashed_distribution_with_a_state():
    def act(obs, state):
        return distrax.Transformed(distrax.Normal(obs @ W + state, 1.0), distrax.Tanh()), obs

    policy = advised(act, OBS[:1], "has no mode", zeros=jnp.zeros((1, 3)))
    assert_remembers(policy, lambda x, h: (jnp.tanh(x @ W + h), x), 0)


def test_a_mixture_has_no_mode():
    def act(obs):
        return distrax.MixtureSameFamily(distrax.Categorical(obs), distrax.Normal(obs, 1.0))

    assert not lines(act, OBS[:1], "has no mode")


class Model(eqx.Module):
    """Computes `body(layer, obs)`."""

    layer: eqx.Module
    body: object = eqx.field(static=True)

    def __call__(self, obs):
        return self.body(self.layer, obs)

    def act(self, obs):
        return self(obs)


def mlp(inputs=3, outputs=2):
    return disturbed(eqx.nn.MLP(inputs, outputs, 4, 1, jnp.tanh, key=KEY))


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (3, 1), (1, 4), (1, 1)])
@pytest.mark.parametrize("wrap", [lambda it: it, eqx.filter_jit, jax.vmap, eqx.filter_vmap])
def test_an_equinox_module(wrap, inputs, outputs):
    model, obs = mlp(inputs, outputs), OBS[:, :inputs]
    assert_acts(rebuild.extract(wrap(model), example=obs[:1]), jax.vmap(model)(obs), obs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda it: it.act,
        jax.vmap,
        eqx.filter_vmap,
        lambda it: lambda obs: it(obs),
        lambda it: lambda obs: it(obs[0]),
        lambda it: lambda obs: jax.vmap(it)(obs),
        lambda it: Model(it, lambda it, obs: jax.vmap(it.layer)(obs - W[0])),
    ],
)
def test_an_equinox_module_whose_normaliser_broadcasts_anything(wrap):
    model = Model(mlp(), lambda layer, x: layer(x - W[0]))
    assert_acts(rebuild.extract(wrap(model), example=OBS[:1]), jax.vmap(model)(OBS))


ON_ROWS = {
    "softmax": lambda layer, x: jax.nn.softmax(x @ layer.weight.T, axis=0),
    "index": lambda layer, x: (x @ layer.weight.T) * x[0],
    "second": lambda layer, x: (x @ layer.weight.T) * x[1],
    "cumsum": lambda layer, x: jnp.cumsum(x @ layer.weight.T, 0),
    "slice": lambda layer, x: (x @ layer.weight.T)[:2],
    "reverse": lambda layer, x: x[::-1] @ layer.weight.T,
}


@pytest.mark.parametrize(
    ("name", "wrap"),
    [*itertools.product(ON_ROWS, [lambda it: it, lambda it: lambda obs: it(obs)]), ("index", eqx.filter_jit)],
)
def test_an_equinox_module_that_would_misread_a_batch(name, wrap):
    model = Model(disturbed(eqx.nn.Linear(3, 3, key=KEY)), ON_ROWS[name])
    assert_acts(advised(wrap(model), OBS[:1], "another without it"), jax.vmap(model)(OBS))


def test_an_equinox_module_that_returns_a_distribution():
    model = Model(mlp(), lambda layer, x: (distrax.MultivariateNormalDiag(layer(x)), x.sum()))
    assert_acts(rebuild.extract(model, example=OBS[:1]), [model(row)[0].mode() for row in OBS])


def test_a_function_around_an_equinox_layer_of_one_input():
    model, obs = mlp(1, 4), OBS[:, :1]
    policy = advised(lambda obs: jnp.tanh(model(obs)), obs[:1], "another without it")
    assert_acts(policy, jnp.tanh(jax.vmap(model)(obs)), obs)


def test_an_equinox_module_that_would_misread_a_row():
    model = Model(mlp(), lambda layer, x: jax.vmap(lambda row: layer(row - W[0]))(x))
    assert_acts(advised(model, OBS[:1], "another without it", 1), model(OBS))


@pytest.mark.parametrize("head", [lambda x: x, lambda x: tfd.Normal(x, 1.0)], ids=["array", "distribution"])
def test_picking_a_part_does_not_settle_the_batch_axis(head):
    def body(layer, x):
        y = jax.vmap(lambda row: layer(row - W[0]))(x)
        return head(y), y.sum(1)

    model = Model(mlp(), body)
    assert_acts(advised(model, OBS[:1], "which part"), jax.vmap(model.layer)(OBS - W[0]))


def test_an_equinox_module_of_a_dict_that_would_misread_a_batch():
    model = Model(eqx.nn.Identity(), lambda _, x: jax.nn.softmax(x["a"] @ W, axis=0))
    assert_acts(advised(model, {"a": OBS[:1]}, "another without it"), jax.nn.softmax(OBS @ W), {"a": OBS})


def test_an_equinox_module_gets_a_dict_in_the_examples_order():
    model = Model(mlp(), lambda layer, x: (layer(jnp.concatenate(list(x.values()))), x["a"]))
    obs = {"b": OBS[:, :2], "a": OBS[:, 2:]}
    policy = advised(model, {name: x[:1] for name, x in obs.items()}, "which part")
    assert_acts(policy, jax.vmap(model.layer)(OBS), obs)


class Dropping(eqx.Module):
    layer: eqx.Module
    dropout: eqx.nn.Dropout

    def __call__(self, obs, *, key):
        return self.dropout(self.layer(obs), key=key)


def test_equinox_dropout():
    model = Dropping(mlp(), eqx.nn.Dropout(0.5))
    expected = jax.vmap(model.layer)(OBS)
    for held in (model, eqx.filter_jit(model)):
        assert_acts(rebuild.extract(held, example=OBS[:1]), expected)
    for key, words in ((None, "requires a key"), (KEY, "samples")):
        names = {"model": model, "eqx": eqx, "key": key}
        exec("act = lambda obs: model(obs[0], key=key)", names)
        (line,) = lines(names["act"], OBS[:1], words)
        exec(line, names)
        assert_acts(rebuild.extract(names["act"], example=OBS[:1]), expected)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_an_equinox_batch_norm(mode):
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode=mode)
    model = disturbed(model)

    def over_batch(model):
        return jax.vmap(
            lambda x: model(x, jax.tree.map(jnp.copy, state)), out_axes=(0, None), axis_name="batch"
        )

    _, state = over_batch(model)(OBS)
    with pytest.raises(rebuild.UnsupportedError, match=r"from the batch.*\n.*eqx.nn.inference_mode\(model\)"):
        rebuild.extract(lambda obs: over_batch(model)(obs)[0], example=OBS[:1])
    assert lines(lambda obs: model(obs, state)[0], OBS[:1], "inference_mode")
    model = eqx.nn.inference_mode(model)
    assert_acts(rebuild.extract(lambda obs: model(obs, state)[0], example=OBS[:1]), over_batch(model)(OBS)[0])


class Recurrent(eqx.Module):
    cell: eqx.nn.GRUCell

    def __call__(self, obs, hidden):
        hidden = self.cell(obs, hidden)
        return hidden[:2], hidden


def test_a_recurrent_equinox_module():
    model, zeros = disturbed(Recurrent(eqx.nn.GRUCell(3, 4, key=KEY))), jnp.zeros(4)
    assert_remembers(rebuild.extract(model, example=OBS[:1], state=zeros), model, zeros)
    batched = rebuild.extract(jax.vmap(model), example=OBS[:1], state=zeros[None])
    assert_remembers(batched, model, zeros)


def test_an_equinox_module_whose_mode_cannot_be_set():
    class Fixed(Model):
        inference: bool = eqx.field(static=True, default=False)

    assert not lines(Fixed(mlp(), lambda layer, x: layer(x)), OBS[:1], "could not be prepared")


def beside(second):
    def policy(obs):
        features = jnp.tanh(obs @ W)
        loc = (features @ W)[:, :1]
        pi = distrax.MultivariateNormalDiag(loc, jnp.ones(1))
        return pi, second(pi, loc, features)

    return policy


@pytest.mark.parametrize("wrap", [lambda policy: policy, jax.jit])
@pytest.mark.parametrize(
    "second",
    [
        lambda pi, loc, features: 2 * jnp.tanh(pi.mean()),
        lambda pi, loc, features: jnp.clip(loc, -0.1, 0.1)[:, 0],
        lambda pi, loc, features: pi.mode() @ W[:1, :1],
        lambda pi, loc, features: features.argmax(1),
    ],
)
def test_a_result_that_is_computed_from_the_distribution_is_no_value(second, wrap):
    policy = wrap(beside(second))
    as_action, as_mode = (
        run(line, policy=policy, obs=OBS[:1]) for line in lines(policy, OBS[:1], "no critic")
    )
    assert_acts(as_action, policy(OBS)[1])
    assert_acts(as_mode, policy(OBS)[0].mode())


def test_the_scores_of_a_categorical_and_a_sample_are_no_value():
    for policy in (
        lambda obs: (distrax.Categorical(logits := obs @ W), logits.argmax(1) * 0.5),
        lambda obs: (pi := tfd.Normal(obs @ W[:, 0], 1), pi.sample(seed=KEY)),
    ):
        assert len(lines(policy, OBS[:1], "computed from it")) == 2


def test_a_network_that_is_applied_twice_is_one_network():
    network = beside(lambda pi, loc, features: features @ W[0])
    assert lines(lambda obs: (network(obs)[0], jnp.tanh(network(obs)[0].mode())), OBS[:1], "no critic")
    policy = rebuild.extract(lambda obs: (network(obs)[0], network(obs)[1]), example=OBS[:1])
    assert_acts(policy, network(OBS)[0].mode())


def test_a_recurrent_policy_whose_third_result_is_no_value():
    def policy(obs, state):
        pi = distrax.Normal(((state := jnp.tanh(obs + state)) @ W)[:, :1], 1)
        return state, pi, jnp.tanh(pi.mean())

    def step(row, state):
        state, _, action = policy(row[None], state)
        return action[0], state

    zeros = jnp.zeros((1, 3))
    assert_remembers(advised(policy, OBS[:1], "no critic", zeros=zeros), step, zeros)


@pytest.mark.parametrize("is_joint", [False, True])
def test_a_value_may_share_the_features_or_the_last_layer(is_joint):
    def policy(obs):
        both = (features := jnp.tanh(obs @ W)) @ W
        if is_joint:
            return distrax.Categorical(both[:, :2]), both[:, 2]
        return distrax.Categorical(both + features), jnp.fft.fft(features).real @ W[0]

    assert_acts(rebuild.extract(policy, example=OBS[:1]), policy(OBS)[0].mode())
