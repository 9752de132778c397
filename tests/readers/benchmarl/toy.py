"""A task as a user would write one, whose observations are noise."""

import torch
from benchmarl.environments.common import TaskClass
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

AGENTS, CHOICES = 3, 5
LOW, HIGH = [[-2.0, 0.5], [-1.0, 0.0], [-0.5, -3.0]], [[1.0, 3.0], [2.0, 1.0], [1.5, -1.0]]
BOUNDS = {"action_low": LOW, "action_high": HIGH}


class ToyEnv(EnvBase):
    def __init__(self, entries, masked, continuous, batch):
        super().__init__(batch_size=batch)
        group = Composite(shape=(AGENTS,))
        for key, shape in entries.items():
            is_image = key[-1] == "image"
            group[key] = (
                Bounded(0, 255, (AGENTS, *shape), dtype=torch.uint8)
                if is_image
                else Unbounded((AGENTS, *shape))
            )
        if masked:
            group["action_mask"] = Categorical(2, (AGENTS, CHOICES), dtype=torch.bool)
        action = (
            Bounded(torch.tensor(LOW), torch.tensor(HIGH)) if continuous else Categorical(CHOICES, (AGENTS,))
        )
        self.full_observation_spec_unbatched = Composite(team=group)
        self.full_action_spec_unbatched = Composite(team=Composite(action=action, shape=(AGENTS,)))
        self.full_reward_spec_unbatched = Composite(
            team=Composite(reward=Unbounded((AGENTS, 1)), shape=(AGENTS,))
        )

    def _reset(self, tensordict=None):
        drawn = self.full_observation_spec.rand()
        if ("team", "action_mask") in drawn.keys(True):
            drawn["team", "action_mask"][..., -1] = True
        # Not in the spec's order, which is the one that counts.
        result = TensorDict({"team": TensorDict({}, (*self.batch_size, AGENTS))}, self.batch_size)
        for key in reversed(list(drawn.keys(True, True))):
            result[key] = drawn[key]
        return result.update(self.full_done_spec.zero())

    def _step(self, tensordict):
        return self._reset().update(self.full_reward_spec.rand())

    def _set_seed(self, seed):
        pass


class Toy(TaskClass):
    def __init__(self, entries=None, masked=False, batched=True, hidden=()):
        super().__init__("TOY", {})
        self.entries = entries or {("observation",): (6,)}
        self.masked, self.batched, self.hidden = masked, batched, hidden

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        return lambda: ToyEnv(self.entries, self.masked, continuous_actions, (num_envs,) * self.batched)

    def observation_spec(self, env):
        spec = env.full_observation_spec_unbatched.clone()
        for key in (*self.hidden, *["action_mask"] * self.masked):
            del spec["team", key]
        return spec

    def action_mask_spec(self, env):
        if not self.masked:
            return None
        mask = env.full_observation_spec_unbatched["team", "action_mask"]
        return Composite(team=Composite(action_mask=mask, shape=(AGENTS,)))

    def action_spec(self, env):
        return env.full_action_spec_unbatched

    def group_map(self, env):
        return {"team": [f"agent_{index}" for index in range(AGENTS)]}

    def max_steps(self, env):
        return 10

    def supports_continuous_actions(self):
        return True

    def supports_discrete_actions(self):
        return True

    def has_render(self, env):
        return False

    def info_spec(self, env):
        return None

    def state_spec(self, env):
        return None

    @staticmethod
    def env_name():
        return "toy"
