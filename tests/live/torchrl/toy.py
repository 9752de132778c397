"""A small TorchRL environment, policies for it, and a way to play both beside an export."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs, modules
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs.utils import ExplorationType, set_exploration_type

from tests.support.exports import assert_close, disturb

ACTION = Bounded(torch.tensor([-2.0, 0.5]), torch.tensor([1.0, 3.0]))


class Noise(envs.EnvBase):
    """Remembers the raw observation that it gave last, and the action that it got."""

    def __init__(self, action=ACTION, **entries):
        super().__init__()
        self.observation_spec = Composite(entries or {"observation": Unbounded(4, dtype=torch.float64)})
        self.action_spec = action.clone()

    def _reset(self, tensordict=None):
        self.raw = self.observation_spec.rand()
        if "action_mask" in self.raw:
            self.raw["action_mask"][-1] = True
        return self.raw.clone().update(self.full_done_spec.zero())

    def _step(self, tensordict):
        self.got = tensordict[self.action_key].clone()
        return self._reset().update(self.full_reward_spec.rand())

    def _set_seed(self, seed):
        pass


class Custom(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 6), nn.Linear(6, outputs)

    def forward(self, x):
        return self.last(self.first(x).sin())


class Squash(envs.ObservationTransform):
    def _apply_transform(self, x):
        return x.tanh()

    def _reset(self, tensordict, reset):
        return self._call(reset)


def stock(inputs, outputs):
    return modules.MLP(inputs, outputs, num_cells=[6])


def gaussian(net, key="observation"):
    network = TensorDictModule(nn.Sequential(net, NormalParamExtractor()), [key], ["loc", "scale"])
    bounds = {"low": ACTION.space.low, "high": ACTION.space.high}
    actor = modules.ProbabilisticActor(
        network, ["loc", "scale"], spec=ACTION.clone(), distribution_class=modules.TanhNormal,
        distribution_kwargs=bounds, return_log_prob=True, default_interaction_type=ExplorationType.RANDOM,
    )  # fmt: skip
    return disturb(actor)


def act(policy, data):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy(data)


def assert_plays_alike(rebuilt, policy, env, keys=("observation",), expected=lambda data: data["action"]):
    """The export gets what the bare environment gives, and the live policy what its transforms give."""
    data, state = env.reset(), None
    for _ in range(4):
        raw = getattr(env, "base_env", env).raw
        obs = {key: raw[key].numpy() for key in keys}
        mask = raw["action_mask"].numpy() if "action_mask" in raw else None
        action, state = rebuilt.predict(obs if len(keys) > 1 else obs[keys[0]], state, action_masks=mask)
        data = act(policy, data)
        assert_close(action, expected(data))
        data = env.step_and_maybe_reset(data)[1]
