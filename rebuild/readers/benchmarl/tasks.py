"""What is known of BenchMARL's own tasks. A test checks it against the real environments."""

import re
from typing import Any

import numpy as np

from rebuild.containers.arrays import as_float
from rebuild.containers.records import Record
from rebuild.graph.ports import Array
from rebuild.readers.torchrl.modules import kind_of

_MPE = (
    "simple_adversary", "simple_crypto", "simple_push", "simple_reference", "simple_speaker_listener",
    "simple_spread", "simple_tag", "simple_world_comm",
)  # fmt: skip
_VMAS = (
    *_MPE, "balance", "ball_passage", "ball_trajectory", "buzz_wire", "discovery", "dispersion", "dropout",
    "flocking", "football", "give_way", "joint_passage", "joint_passage_size", "multi_give_way", "navigation",
    "passage", "reverse_transport", "sampling", "transport", "wheel", "wind_flocking",
)  # fmt: skip
_VMAS_WITH_SPEECH = ("simple_crypto", "simple_reference", "simple_speaker_listener", "simple_world_comm")


class Task:
    def __init__(self, saved: Any) -> None:
        is_object = isinstance(saved, Record)
        self.name = str(saved.get("name", "")).lower() if is_object else ""
        is_readable = is_object and isinstance(saved.get("config"), dict)
        self._kind = kind_of(saved.callee) if is_readable else ""
        self._settings = dict(saved["config"]) if is_readable else {}

    @property
    def suite(self) -> str:
        """The library of a built-in task that has no environment transforms. Empty for any other."""
        if self._kind == "benchmarl.VmasClass" and self.name in _VMAS:
            return "VMAS"
        # It is this setting, not the name, that picks the environment.
        named = re.fullmatch(r"(?:mpe/|sisl/)?(\w+)_v\d+", str(self._settings.get("task")))
        if self._kind == "benchmarl.PettingZooClass" and named and named[1] == self.name:
            return "PettingZoo" if self.name in (*_MPE, "multiwalker", "waterworld") else ""
        return "SMACv2" if self._kind == "benchmarl.Smacv2Class" else ""

    @property
    def is_flat(self) -> bool:
        """Whether each agent is known to observe one vector."""
        return bool(self.suite) and not self._settings.get("dict_obs")

    @property
    def is_masked(self) -> bool:
        return self.suite == "SMACv2"

    def bounds(self, width: int) -> tuple[Array, Array] | None:
        """Those of one agent's continuous action."""
        if self.suite == "PettingZoo" and self.name in _MPE:
            return np.zeros(width), np.ones(width)
        if self.suite != "VMAS":
            return None
        high = np.full(width, self._vmas_range())
        # After the two forces come the words that an agent can say.
        return np.where((np.arange(width) >= 2) & (self.name in _VMAS_WITH_SPEECH), 0.0, -high), high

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
