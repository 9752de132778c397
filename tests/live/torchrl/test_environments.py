"""What a live TorchRL environment does around its policy: to the action, at a reset, and below itself."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo.mpe import simple_v3
from pettingzoo.utils import BaseParallelWrapper
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.data import Categorical, OneHot, Unbounded
from torchrl.envs.transforms import ModuleTransform

import rebuild
from rebuild.passes import frames
from tests.live.torchrl.toy import ACTION, Custom, Noise, Squash, act, assert_plays_alike, gaussian, stock
from tests.support.exports import assert_close, disturb, is_traced

pytestmark = pytest.mark.slow

INVERSE = {"in_keys": [], "out_keys": [], "in_keys_inv": ["action"], "out_keys_inv": ["action"]}


def around(*transforms, action=ACTION):
    return envs.TransformedEnv(Noise(action, observation=Unbounded(4)), envs.Compose(*transforms))


def linear(key="action", inputs=4):
    return disturb(TensorDictModule(nn.Linear(inputs, 2), ["observation"], [key]))


def scaling(**keys):
    return envs.ObservationNorm(torch.tensor([0.5, -1.0]), torch.tensor([2.0, 0.25]), **INVERSE | keys)


def assert_gives_what_the_bare_environment_gets(rebuilt, policy, env, as_exported=lambda action: action):
    data, state = env.reset(), None
    for _ in range(6):
        action, state = rebuilt.predict(env.base_env.raw["observation"].numpy(), state)
        data = env.step_and_maybe_reset(act(policy, data))[1]
        assert_close(action, as_exported(env.base_env.got))


class Relative(envs.Transform):
    """Its inverse declares no keys, and reads the observation."""

    def _inv_call(self, data):
        return data.set("action", data["observation"][..., :2] + 0.1 * data["action"])


class Cubed(envs.Transform):
    def _inv_apply_transform(self, action):
        return action**3


class Smoothed(envs.Transform):
    last = 0.0

    def _inv_apply_transform(self, action):
        self.last = (self.last + action) / 2
        return self.last


class Mirrored(envs.Compose):
    def _inv_call(self, data):
        return data.set("action", -data["action"])


INVERSES = {
    "scaled": lambda: [scaling()],
    "clipped after scaling": lambda: [envs.ClipTransform(**INVERSE, low=-0.3, high=0.4), scaling()],
    "sign": lambda: [envs.SignTransform(**INVERSE)],
    "function": lambda: [envs.UnaryTransform(**INVERSE, fn=torch.asin, inv_fn=torch.sin)],
    "module": lambda: [
        ModuleTransform(module=TensorDictModule(nn.Tanh(), ["action"], ["action"]), inverse=True)
    ],
    "own, by keys": lambda: [Cubed(**INVERSE)],
    "own, from the observation": lambda: [envs.ObservationNorm(1.0, 2.0, ["observation"]), Relative()],
    "own Compose": lambda: [Mirrored()],
}


@pytest.mark.parametrize("name", INVERSES)
def test_a_transform_of_the_action_is_built_in(name):
    env, policy = around(*INVERSES[name]()), gaussian(stock(4, 4))
    rebuilt = rebuild.extract(policy, env=env)
    assert not rebuilt.notes and rebuilt.describe()["built_in"][-1].startswith("the inverse of")
    assert_gives_what_the_bare_environment_gets(rebuilt, policy, env)


def test_a_renamed_action_is_followed_beside_frames():
    rename = envs.RenameTransform([], [], in_keys_inv=["action"], out_keys_inv=["torque"])
    env = around(scaling(), rename, envs.CatFrames(2, -1, ["observation"]))
    policy = TensorDictSequential(linear("torque", 8), linear("extra", 8))
    assert_gives_what_the_bare_environment_gets(rebuild.extract(policy, env=env), policy, env)


def test_a_cast_or_a_new_name_of_the_action_needs_no_trace():
    rename = envs.RenameTransform([], [], in_keys_inv=["action"], out_keys_inv=["torque"])
    env, policy = around(envs.DoubleToFloat(), rename), linear("torque")
    rebuilt = rebuild.extract(policy, env=env)
    assert not is_traced(rebuilt)
    assert_gives_what_the_bare_environment_gets(rebuilt, policy, env)


def test_a_discretised_action_becomes_continuous_again():
    env = around(envs.ActionDiscretizer(torch.tensor([5, 5])))
    net = nn.Sequential(Custom(4, 10), nn.Unflatten(-1, (2, 5)))
    policy = modules.ProbabilisticActor(
        disturb(TensorDictModule(net, ["observation"], ["logits"])),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
    )
    assert_gives_what_the_bare_environment_gets(rebuild.extract(policy, env=env), policy, env)


def test_noise_goes_in_before_the_transform_of_the_action():
    policy, obs, noise = gaussian(stock(4, 4)), np.ones(4, np.float32), np.float32([0.5, -1])
    before = rebuild.extract(policy, sample=True).run(obs, noise=noise)["action"]
    after = rebuild.extract(policy, env=around(scaling()), sample=True).run(obs, noise=noise)["action"]
    assert_close(after, scaling()._inv_apply_transform(torch.tensor(before)))


@pytest.mark.parametrize("name", ["Smoothed", "DiscreteActionProjection"])
def test_a_transform_of_the_action_that_cannot_be_traced_is_doubted(name):
    if name == "Smoothed":
        env, policy = around(Smoothed(**INVERSE)), gaussian(stock(4, 4))
    else:
        env = around(envs.DiscreteActionProjection(3, 5), action=OneHot(3))
        policy = disturb(modules.QValueActor(stock(4, 5), spec=env.action_spec))
    with pytest.raises(rebuild.OptionError, match=f"(?s)changes the action with {name}.*--accept wrappers"):
        rebuild.extract(policy, env=env)
    assert getattr(env.transform[0], "last", 0) == 0
    rebuilt = rebuild.extract(policy, env=env, accept="wrappers")
    chosen = torch.clone if name == "Smoothed" else torch.argmax
    assert_plays_alike(rebuilt, policy, env, expected=lambda data: chosen(data["action"] * 1))


@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_transform_that_runs_a_function_or_a_module_is_built_in(kind):
    step = TensorDictModule(nn.Tanh(), ["observation"], ["observation"])
    transform = ModuleTransform(module=step) if kind == "module" else lambda data: step(data)
    env, policy = around(transform), gaussian(stock(4, 4))
    rebuilt = rebuild.extract(policy, env=env, accept="wrappers" if kind == "module" else ())
    data = env.step_and_maybe_reset(act(policy, env.reset()))[1]
    assert_close(rebuilt.predict(env.base_env.raw["observation"].numpy())[0], act(policy, data)["action"])


class FromTheStart(envs.ObservationTransform):
    start = torch.zeros(4)

    def _apply_transform(self, x):
        return x - self.start

    def _reset(self, tensordict, reset):
        self.start = reset["observation"]
        return self._call(reset)


class NotAtReset(envs.ObservationTransform):
    def _apply_transform(self, x):
        return 2 * x


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", [FromTheStart, NotAtReset])
def test_a_transform_that_differs_at_a_reset_is_doubted(kind, count):
    stack = [envs.CatFrames(2, -1, ["observation"])] if count == 2 else []
    env, policy = around(kind(["observation"], ["observation"]), *stack), gaussian(stock(4 * count, 4))
    env.reset()
    start = getattr(env.transform[0], "start", None)
    with pytest.raises(rebuild.OptionError, match=f"(?s){kind.__name__} does not treat.*--accept wrappers"):
        rebuild.extract(policy, env=env)
    assert getattr(env.transform[0], "start", None) is start
    assert rebuild.extract(policy, env=env, accept="wrappers").describe()["accepted"] == ["wrappers"]


@pytest.mark.parametrize("own", [False, True])
def test_frames_that_are_stacked_wrongly_fail_the_comparison(own, monkeypatch):
    joined = frames.joined
    monkeypatch.setattr(
        frames,
        "joined",
        lambda builder, x, count, repeats, axis: joined(builder, x, count, not repeats, axis),
    )
    first = [Squash(["observation"], ["observation"])] if own else []
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(gaussian(stock(8, 4)), env=around(*first, envs.CatFrames(2, -1, ["observation"])))


def test_an_episode_goes_on_after_an_extraction():
    env, policy = around(envs.CatFrames(2, -1, ["observation"])), gaussian(stock(8, 4))
    data = env.step_and_maybe_reset(act(policy, env.reset()))[1]
    rebuild.extract(policy, env=env)
    later = env.step_and_maybe_reset(act(policy, data.clone()))[1]
    assert torch.equal(later["observation"][:4], data["observation"][4:])


@pytest.mark.parametrize("name", ["VecNorm", "VecNormV2"])
def test_a_new_running_normaliser_is_refused_until_it_is_loaded(name):
    def make_env(steps):
        env = around(getattr(envs, name)(in_keys=["observation"], out_keys=["observation"]))
        if steps:
            env.rollout(steps)
        env.transform[0].freeze()
        return env

    policy, trained, new = gaussian(stock(4, 4)), make_env(110), make_env(3)
    with pytest.raises(rebuild.UnsupportedError, match="has seen no observation"):
        rebuild.extract(policy, env=make_env(0))
    with pytest.raises(rebuild.OptionError, match=r"(?s)count of only.*load_state_dict.*--accept statistics"):
        rebuild.extract(policy, env=new)
    assert_plays_alike(rebuild.extract(policy, env=new, accept="statistics"), policy, new)
    new.transform.load_state_dict(trained.transform.state_dict())
    assert_plays_alike(rebuild.extract(policy, env=new), policy, trained)


def test_an_observation_norm_without_statistics_is_refused_until_it_is_loaded():
    policy, trained = gaussian(stock(4, 4)), around(envs.ObservationNorm(in_keys=["observation"]))
    with pytest.raises(rebuild.UnsupportedError, match="has no statistics yet"):
        rebuild.extract(policy, env=trained)
    trained.transform[0].init_stats(10)
    new = around(envs.ObservationNorm(torch.zeros(4), torch.ones(4), ["observation"]))
    with pytest.raises(rebuild.OptionError, match=r"(?s)loc of 0 and a scale of 1.*--accept statistics"):
        rebuild.extract(policy, env=new)
    new.transform.load_state_dict(trained.transform.state_dict())
    assert_plays_alike(rebuild.extract(policy, env=new), policy, trained)


def pendulum(*wrappers):
    env = gym.make("Pendulum-v1")
    for wrapper in wrappers:
        env = wrapper(env)
    return envs.GymWrapper(env)


def torque(inputs=3):
    return disturb(TensorDictModule(nn.Linear(inputs, 1), ["observation"], ["action"]))


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, lambda env: gym.wrappers.RescaleAction(env, -1.0, 1.0)]
)
def test_a_wrapper_below_the_environment_is_doubted(wrapper, is_batched):
    env = envs.SerialEnv(2, lambda: pendulum(wrapper)) if is_batched else pendulum(wrapper)
    with pytest.raises(
        rebuild.OptionError, match=r"(?s)(NormalizeObservation|RescaleAction) in.*--accept wrappers"
    ):
        rebuild.extract(torque(), env=env)
    assert "is not built in" in rebuild.extract(torque(), env=env, accept="wrappers").notes[0]


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_wrapper_in_the_members_of_a_vector_environment_is_doubted(kind):
    def make_env():
        return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))

    members = kind([make_env], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    env = envs.GymWrapper(members)
    for _ in ("open", "closed"):
        with pytest.raises(rebuild.OptionError, match="wrapper NormalizeObservation inside"):
            rebuild.extract(torque(), env=env)
        members.close()


def test_a_wrapper_of_a_pettingzoo_environment_is_doubted():
    class Slowed(BaseParallelWrapper):
        def step(self, actions):
            return super().step({agent: action / 2 for agent, action in actions.items()})

    policy = TensorDictModule(nn.Linear(4, 5), [("agent", "observation")], [("agent", "action")])
    bare = simple_v3.parallel_env(continuous_actions=True)
    groups = {"group_map": {"agent": ["agent_0"]}}
    assert not rebuild.extract(disturb(policy), env=envs.PettingZooWrapper(bare, **groups)).notes
    with pytest.raises(rebuild.OptionError, match="wrapper Slowed inside"):
        rebuild.extract(policy, env=envs.PettingZooWrapper(Slowed(bare), **groups))


def test_wrappers_that_change_nothing_or_the_shape_are_not_doubted():
    def stacked(env):
        return gym.wrappers.FrameStackObservation(env, 2)

    assert not rebuild.extract(torque(), env=pendulum(gym.wrappers.RecordEpisodeStatistics)).notes
    notes = rebuild.extract(torque(6), env=pendulum(stacked, gym.wrappers.FlattenObservation)).notes
    assert len(notes) == 2 and "FrameStackObservation" in notes[1]


def test_transforms_in_workers_are_doubted_if_they_may_act():
    def harmless():
        return around(envs.StepCounter(), envs.DoubleToFloat(), envs.ObservationNorm(1.0, 2.0, ["reward"]))

    def normalised():
        return around(envs.ObservationNorm(1.0, 2.0, ["observation"]))

    policy = gaussian(stock(4, 4))
    assert not rebuild.extract(policy, env=envs.SerialEnv(2, harmless)).notes
    for make_env in (normalised, lambda: around(scaling()), lambda: around(Relative())):
        with pytest.raises(rebuild.OptionError, match=r"(?s)in the workers.*one such environment"):
            rebuild.extract(policy, env=envs.SerialEnv(2, make_env))
    one = normalised()
    assert_plays_alike(rebuild.extract(policy, env=one), policy, one)


def test_a_step_that_the_environments_own_class_takes_is_doubted():
    class Halving(envs.TransformedEnv):
        def _step(self, data):
            return super()._step(data.clone().set("action", data["action"] / 2))

    with pytest.raises(rebuild.OptionError, match=r"(?s)class Halving.*--accept wrappers"):
        rebuild.extract(linear(), env=Halving(Noise(observation=Unbounded(4)), envs.StepCounter()))


def test_scores_are_not_taken_for_a_choice():
    env, net = Noise(Categorical(5), observation=Unbounded(4)), disturb(stock(4, 5))
    with pytest.raises(rebuild.OptionError, match=r"(?s)a score for each.*QValueModule.*--accept output"):
        rebuild.extract(net, env=env)
    policy = modules.QValueActor(net, spec=env.action_spec)
    assert_plays_alike(rebuild.extract(policy, env=env), policy, env)
