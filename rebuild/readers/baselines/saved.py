"""The contents of what `model.save()` wrote. Only the entries that are asked for are decoded."""

import base64
import re
from functools import cached_property
from typing import Any

import numpy as np

from rebuild.containers import jsons, pickles, torch_files
from rebuild.containers.archive import Archive
from rebuild.containers.arrays import as_array
from rebuild.containers.records import UNEXPECTED, Global, Record, expect
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.readers.common import spaces

VERSION_MEMBER = "_stable_baselines3_version"
GOAL_KEYS = ("observation", "desired_goal")
"""What the HER wrapper before 1.1 joined, in this order."""


class Saved:
    records_class = True
    """Whether the policy's class is known, and not only inferred from its tensors."""

    def __init__(self, members: Archive, prefix: str = "") -> None:
        self.members, self.prefix, self.label = members, prefix, members.label
        self.data = jsons.loads(members.read(prefix + "data"), f"The `data` member of {self.label}")

    def __getitem__(self, key: str) -> Any:
        """An attribute of the algorithm, read inertly from its pickle if JSON could not hold it."""
        if key not in self.data:
            problem = f"{self.label} does not record the model's {key}."
            raise CheckpointError(problem, "Save the model again, and exclude nothing from it.")
        value = self.data[key]
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.loads(base64.b64decode(value[":serialized:"]), f"{key} in {self.label}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.data else default

    @cached_property
    def is_sbx(self) -> bool:
        if self.prefix + "policy.pth" in self.members:
            return False
        if "key" not in self.data and "policy" not in self.data:
            raise CheckpointError(f"{self.label} has no policy.pth, which holds the weights.", UNEXPECTED)
        return True

    @cached_property
    def weights(self) -> dict[str, Any]:
        """The state dict of a torch policy."""
        file = self.members.open(self.prefix + "policy.pth")
        return expect(torch_files.load(file, f"policy.pth in {self.label}"), dict, "policy.pth")

    @cached_property
    def sbx_policy(self) -> Record:
        return expect(self["policy"], Record, "the policy")

    @property
    def library(self) -> str:
        return "SBX" if self.is_sbx else "Stable-Baselines3"

    @cached_property
    def version(self) -> str:
        """The release of Stable-Baselines3 that wrote the file. Empty before 0.9."""
        name = self.prefix + VERSION_MEMBER
        return self.members.head(name).decode("ascii", "replace").strip()[:40] if name in self.members else ""

    @cached_property
    def gymnasium(self) -> str:
        """The release of Gymnasium that was installed when the file was saved. Empty before 2.0."""
        name = self.prefix + "system_info.txt"
        text = self.members.head(name) if name in self.members else b""
        found = re.search(rb"Gymnasium: ([0-9][0-9a-z.+]{0,39})", text)
        return found[1].decode() if found else ""

    def algorithm(self, family: str) -> str:
        """The algorithm's name, which no file has. Hyperparameters tell apart those with one policy class."""
        data = self.data
        if family == "A2C":
            return "PPO" if "clip_range" in data else "TRPO" if "cg_max_steps" in data else family
        if family == "TD3" and (data.get("policy_delay"), data.get("target_noise_clip")) == (1, 0):
            family = "DDPG"
        buffer = self.get("replay_buffer_class")
        her = "model_class" in data or (isinstance(buffer, Global) and buffer.name == "HerReplayBuffer")
        return f"{family} with HER" if her else family

    @property
    def is_off_policy(self) -> bool:
        return "buffer_size" in self.data

    def _space(self, name: str) -> Any:
        """A saved space of the policy. In SBX it keeps its own, even when `load` gives the model others."""
        return self.sbx_policy[name] if self.is_sbx and "policy" in self.data else self[name]

    @cached_property
    def policy_space(self) -> spaces.Space:
        """The observation space that the network was built for."""
        return spaces.read_space(self._space("observation_space"), "the observation space")

    @cached_property
    def observation_space(self) -> spaces.Space:
        """The environment's observation space. HER before 1.1 saved a flat one in place of the Dict."""
        flat = self.policy_space
        last = self.get("_last_original_obs") or self.get("_last_obs") if "model_class" in self.data else None
        if not (isinstance(last, dict) and isinstance(flat, spaces.Box | spaces.MultiBinary)):
            return flat
        shapes = {key: as_array(value, "the last observation").shape[1:] for key, value in last.items()}
        highs = {key: np.full(shape, np.inf) for key, shape in shapes.items()}
        return {key: spaces.Box(np.asarray(-high), high, np.dtype(np.float32)) for key, high in highs.items()}

    @cached_property
    def action_space(self) -> spaces.Leaf:
        space = spaces.read_leaf(self._space("action_space"), "the action space")
        if len(space.shape) > 1 and not isinstance(space, spaces.Box):
            raise UnsupportedError(f"{self.library} cannot act in a discrete space of shape {space.shape}.")
        return space

    @cached_property
    def model_action_space(self) -> spaces.Leaf:
        """The environment's action space. Only in SBX can it differ from the policy's."""
        return spaces.read_leaf(self["action_space"], "the action space")

    @property
    def steps(self) -> int | None:
        """For how many steps the model was trained. A policy alone does not say."""
        steps = self.data.get("num_timesteps")
        return steps if isinstance(steps, int) else None

    def not_seen(self, may_be_normalised: bool, option: str = "--vecnormalize") -> str:
        """What could change the action, and is in no file of this kind."""
        wrappers = "environment wrappers that change observations or actions"
        if may_be_normalised:
            wrappers = f"environment wrappers, such as VecNormalize (give one with {option})"
        return wrappers if self.records_class else f"the policy's class, and {wrappers}"


class SavedPolicy(Saved):
    """A policy without its model, as the entries that the model's zip would have."""

    def __init__(self, label: str, data: dict[str, Any], is_sbx: bool = False) -> None:
        self.label, self.data, self.is_sbx, self.version = label, data, is_sbx, ""
        self.gymnasium = ""

    def algorithm(self, family: str) -> str:
        return {"A2C": "PPO, A2C or TRPO", "TD3": "TD3 or DDPG"}.get(family, family)
