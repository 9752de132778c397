"""--sample for the other libraries, against their own draws."""

import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torchrl import modules
from torchrl.data import Unbounded
from torchrl.envs.utils import ExplorationType, set_exploration_type

import rebuild
from tests.readers.robots import test_rl_games, test_rsl_rl, test_skrl
from tests.support import brax, rllib, robots
from tests.support.exports import assert_close, disturb, is_traced
from tests.support.sampling import DRAWS, assert_samples_like, repeated

pytestmark = pytest.mark.slow

OBS = np.float32([0.3, -0.2, 0.1, 0.5, -0.4, 0.2])
BATCH = torch.from_numpy(repeated(OBS))


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


def torchrl_actor(cls, keys, is_custom=False, last=(), **settings):
    torch.manual_seed(0)
    head = [NormalParamExtractor()] if "scale" in keys else last
    net = disturb(nn.Sequential(Sine() if is_custom else nn.Tanh(), nn.Linear(6, 6), *head))
    module = TensorDictModule(net, ["observation"], keys)
    return modules.ProbabilisticActor(module, keys, distribution_class=cls, distribution_kwargs=settings)


def drawn(policy, **entries):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return policy(TensorDict(entries, [DRAWS]))


@pytest.mark.parametrize(
    "cls, keys, settings",
    [
        *(
            (modules.TanhNormal, ["loc", "scale"], {"low": -1, "high": 3, "is_custom": it})
            for it in (False, True)
        ),
        (modules.TanhNormal, ["loc", "scale"], {"tanh_loc": True, "upscale": 0.1}),
        (modules.IndependentNormal, ["loc", "scale"], {}),
        *((modules.OneHotCategorical, ["logits"], {"is_custom": it}) for it in (False, True)),
        (distributions.Categorical, ["probs"], {"last": [nn.Softmax(-1)]}),
        (distributions.Bernoulli, ["logits"], {}),
        (distributions.Bernoulli, ["probs"], {"last": [nn.Sigmoid()]}),
        (modules.Ordinal, ["scores"], {}),
    ],
)
def test_torchrl(cls, keys, settings):
    actor = torchrl_actor(cls, keys, **settings)
    policy, theirs = (
        rebuild.extract(actor, sample=True, obs_shape=(6,)),
        drawn(actor, observation=BATCH)["action"],
    )
    assert is_traced(policy) == settings.get("is_custom", False)
    assert_samples_like(policy, OBS, theirs.argmax(-1) if "OneHot" in cls.__name__ else theirs)


@pytest.mark.parametrize(
    "actor",
    [
        lambda: torchrl_actor(modules.TruncatedNormal, ["loc", "scale"]),
        lambda: torchrl_actor(modules.TanhNormal, ["loc", "scale"], True, tanh_loc=True),
        lambda: modules.QValueActor(nn.Linear(6, 3), action_space="categorical"),
        lambda: modules.QValueActor(nn.Sequential(Sine(), nn.Linear(6, 3)), action_space="categorical"),
    ],
)
def test_what_torchrl_cannot_sample(actor):
    with pytest.raises(rebuild.OptionError, match="no Gaussian"):
        rebuild.extract(actor(), sample=True, obs_shape=(6,))


@pytest.mark.parametrize("is_custom", [False, True])
def test_modules_after_torchrls_distribution(is_custom):
    actor = torchrl_actor(modules.TanhNormal, ["loc", "scale"], is_custom)
    noisy = TensorDictSequential(actor, modules.AdditiveGaussianModule(spec=Unbounded(3)))
    notes = rebuild.extract(noisy, sample=True, obs_shape=(6,)).notes
    assert any("AdditiveGaussianModule is left out" in note for note in notes)
    again = TensorDictSequential(
        actor, TensorDictModule(lambda a, loc: a + loc, ["action", "loc"], ["action"])
    )
    with pytest.raises(rebuild.UnsupportedError, match="does not follow"):
        rebuild.extract(again, sample=True, obs_shape=(6,))


def test_benchmarl(tmp_path):
    from tests.readers.benchmarl.oracle import algorithm, train
    from tests.readers.benchmarl.toy import Toy

    experiment = train(tmp_path, Toy(), algorithm("ippo"))
    data = experiment.test_env.reset()
    policy, data = rebuild.extract(experiment, sample=True), data[0] if data.batch_size else data
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        theirs = experiment.policy(data.expand(DRAWS).clone())["team", "action"]
    assert_samples_like(policy, data["team", "observation"].numpy(), theirs)


@pytest.mark.parametrize("arguments", [{}, {"distribution_type": "normal"}])
def test_brax(tmp_path, arguments):
    agent = brax.Agent(sizes=6, **arguments)
    policy = rebuild.extract(agent.save(tmp_path), sample=True)
    assert_samples_like(policy, OBS, agent.make_policy(agent.params)(repeated(OBS), jax.random.PRNGKey(0))[0])


@pytest.mark.parametrize("name", ["Gaussian", "HeteroscedasticGaussian", "SquashedGaussian"])
def test_rsl_rl_heads(tmp_path, name):
    actor = test_rsl_rl.MLP | {"distribution_cfg": {"class_name": f"{name}Distribution"}}
    runner, _ = robots.rsl_rl_runner(tmp_path, actor, {"policy": (6,)}, clip_actions=0.9)
    theirs = runner.get_inference_policy()({"policy": BATCH}, stochastic_output=True).clamp(-0.9, 0.9)
    assert_samples_like(rebuild.extract(tmp_path, sample=True), OBS, theirs.detach())


@pytest.mark.parametrize("is_discrete", [False, True])
def test_rl_games_heads(tmp_path, is_discrete):
    discrete = {
        "network": {"space": {"discrete": None}},
        "model": "discrete_a2c",
        "algo": {"name": "a2c_discrete"},
    }
    params = test_rl_games.params(**discrete if is_discrete else {})
    space = spaces.Discrete(4) if is_discrete else test_rl_games.UNIT
    player = robots.rl_games_player(tmp_path, params, test_rl_games.VECTOR, space)
    assert_samples_like(rebuild.extract(tmp_path, sample=True), OBS, player.get_action(BATCH, False))


@pytest.mark.parametrize(
    "settings, space, options",
    [
        ({}, test_skrl.UNIT, {}),
        ({"mixin": "MultivariateGaussianMixin"}, test_skrl.UNIT, {}),
        ({"clip_actions": True}, test_skrl.UNIT, {"action_low": -1, "action_high": 1}),
        ({"mixin": "CategoricalMixin"}, spaces.Discrete(4), {}),
        (
            {"mixin": "CategoricalMixin", "output": "softmax(ACTIONS)", "unnormalized_log_prob": False},
            spaces.Discrete(4),
            {},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_skrl_heads(tmp_path, settings, space, options):
    agent = robots.skrl_agent(
        tmp_path, test_skrl.models(**settings), test_skrl.VECTOR, space, **test_skrl.SCALER
    )
    theirs = agent.act(BATCH, None, timestep=0, timesteps=1)[0].detach()
    assert_samples_like(rebuild.extract(tmp_path, sample=True, **options), OBS, theirs)


@pytest.mark.parametrize(
    "name",
    [
        "appo-multidiscrete",
        "ppo-mean-std-filter",
        "ppo-free-log-std-shared-layernorm",
        "v2-9-ppo-msgpack",
        "v2-9-ppo-lstm-prev-action",
    ],
)
def test_rllib_with_zero_noise_gives_the_recorded_action_and_with_noise_another(tmp_path, name):
    case = rllib.Case(name, tmp_path)
    case.check(policy := case.extract(sample=True))
    obs = repeated(case.obs[0])
    action, state = policy.predict(obs, deterministic=False, rng=0)
    assert len(np.unique(action, axis=0)) > 1
    if "prev-action" in name:  # It remembers the action that was drawn.
        assert len(np.unique(state.round(4), axis=0)) > 1


def test_rllibs_free_deviation_is_the_saved_one(tmp_path):
    case = rllib.Case("ppo-free-log-std-shared-layernorm", tmp_path)
    with case.editing(f"{rllib.MODULE}module_state.pkl") as weights:
        saved = rllib.as_array(weights["pi.log_std"], "log_std")
    assert_close(case.extract(outputs="log_std").run(case.obs[0])["log_std"], saved)


@pytest.mark.parametrize("name", ["dqn-dueling", "v2-9-dqn-dueling", "sac", "v2-9-sac"])
def test_what_rllib_cannot_sample(tmp_path, name):
    with pytest.raises(rebuild.OptionError, match="no Gaussian"):
        rllib.Case(name, tmp_path).extract(sample=True)
