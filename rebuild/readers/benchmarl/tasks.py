"""What is known of BenchMARL's own tasks. A test checks it against the real environments."""

import re
from typing import Any

import numpy as np

from rebuild.containers.arrays import as_float
from rebuild.containers.records import Record, describe
from rebuild.graph.ports import Array
from rebuild.readers.benchmarl import scenarios
from rebuild.readers.common.torch_modules import kind_of

_WITH_SPEECH = ("simple_crypto", "simple_reference", "simple_speaker_listener", "simple_world_comm")


class Task:
    def __init__(self, saved: Any) -> None:
        is_object = isinstance(saved, Record)
        self.name = str(saved.get("name", "")).lower() if is_object else ""
        is_readable = is_object and isinstance(saved.get("config"), dict)
        self._kind = kind_of(saved.callee) if is_readable else ""
        self._settings = dict(saved["config"]) if is_readable else {}
        self._has_own_environment = is_object and "get_env_fun" in saved.attributes
        self.has_own_transforms = is_object and "get_env_transforms" in saved.attributes

    @property
    def suite(self) -> str:
        """The library of a built-in task that has no environment transforms. Empty for any other."""
        if self._kind == "benchmarl.VmasClass" and self.name in scenarios.VMAS:
            return "VMAS"
        # It is this setting, not the name, that picks the environment.
        named = re.fullmatch(r"(?:mpe/|sisl/)?(\w+)_v\d+", str(self._settings.get("task")))
        if self._kind == "benchmarl.PettingZooClass" and named and named[1] == self.name:
            return "PettingZoo" if self.name in (*scenarios.MPE, "multiwalker", "waterworld") else ""
        return "SMACv2" if self._kind == "benchmarl.Smacv2Class" else ""

    @property
    def is_flat(self) -> bool:
        """Whether each agent is known to observe one vector."""
        return bool(self.suite) and not self._settings.get("dict_obs")

    @property
    def is_masked(self) -> bool:
        return self.suite == "SMACv2"

    def sign_of_another_scenario(self, width: int) -> str:
        """What shows that `get_env_fun` was replaced, as BenchMARL's notebook teaches, if anything does.

        `width` is that of one agent's continuous action.
        """
        if self.suite == "VMAS":
            known = f"{scenarios.VMAS_ENVIRONMENT} {scenarios.VMAS[self.name]}"
            fits = width == 2 or self.name in (*_WITH_SPEECH, "football")
        elif self.suite and self.name in scenarios.MPE:
            known = f"{scenarios.MPE_ENVIRONMENT} {scenarios.MPE[self.name]}"
            fits = width == 5 or self.name in _WITH_SPEECH
        else:
            return ""
        if self._has_own_environment:
            return "it has a get_env_fun of its own"
        if foreign := [key for key in self._settings if key not in known.split()]:
            return f"its config has {describe(foreign[0])}, which the stock scenario does not take"
        return "" if fits else f"its action has {width} elements, unlike the stock scenario's"

    def bounds(self, width: int) -> tuple[Array, Array] | None:
        """The low and high of one agent's continuous action. None if they are not known."""
        if self.suite == "PettingZoo" and self.name in scenarios.MPE:
            return np.zeros(width), np.ones(width)
        if self.suite != "VMAS":
            return None
        high = np.full(width, self._vmas_range())
        # After the two forces come the words that an agent can say.
        return np.where((np.arange(width) >= 2) & (self.name in _WITH_SPEECH), 0.0, -high), high

    def _vmas_range(self) -> float:
        def setting(name: str, default: float) -> float:
            return as_float(self._settings.get(name, default), f"the task's {name}")

        if self.name == "give_way" and not self._settings.get("use_velocity_controller", True):
            return setting("a_range", 1) + setting("linear_friction", 0.1)
        if self.name == "wind_flocking" and not self._settings.get("use_controller", True):
            return setting("f_range", 100)
        if self.name in ("give_way", "wind_flocking"):
            return setting("v_range", 0.5)
        return setting("u_range", 0.5) if self.name == "multi_give_way" else 1.0
