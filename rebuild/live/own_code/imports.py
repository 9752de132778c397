"""What the user's code gets when it imports from outside its project.

Only libraries that compute are real. Any other, installed or not, is a stand-in, and so is whatever in torch
and NumPy trains, reads or writes files, or changes the process.
"""

import random
import re
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch

from rebuild.live.own_code.draws import Draws
from rebuild.live.own_code.stand_ins import Stage, StandIn

_REAL = """__future__ abc bisect builtins collections contextlib copy dataclasses enum functools heapq
    itertools math numbers numpy operator random re string torch types typing typing_extensions"""
_LEFT_OUT = re.compile(
    r"torch\.(optim|utils|hub|cuda|mps|backends|distributed|multiprocessing|onnx|profiler|save|load|jit\.(save|"
    r"load)|(random\.)?(manual_)?seed|set_(default|num|float32|print)\w*|use_deterministic\w*)(\..*)?"
    r"|numpy\.(save\w*|load\w*|genfromtxt|fromfile|memmap|seterr|set_printoptions)|builtins\.(open|input)"
)


def _unchanged(value: Any = None, *args: Any, **keywords: Any) -> Any:
    return _unchanged if value is None else value


_REPLACED: dict[str, Any] = {
    **dict.fromkeys(("torch.compile", "torch.jit.script", "torch.jit.script_method"), _unchanged),
    "torch.jit.ScriptModule": torch.nn.Module,
    # NumPy has dropped these names, which older code uses.
    "numpy.float": float,
    "numpy.int": int,
}


def is_real(module: str) -> bool:
    return module.partition(".")[0] in _REAL.split()


def is_left_out(module: str) -> bool:
    return not is_real(module) or bool(_LEFT_OUT.fullmatch(module))


def outside(stage: Stage, module: str) -> Any:
    """A module that is not the project's."""
    if is_left_out(module):
        return _not_imported(stage, module)
    try:
        return _guarded(stage, import_module(module))
    except ImportError:
        return _not_imported(stage, module)


def _not_imported(stage: Stage, name: str) -> StandIn:
    stand_in = StandIn(stage, f"{name}, which is not imported", f"import {name}")
    if name in ("torch.cuda", "torch.mps"):
        vars(stand_in).update(is_available=lambda: False, device_count=lambda: 0)
    return stand_in


def _guarded(stage: Stage, value: Any) -> Any:
    if value is random or value is np.random:
        return Draws(stage, value)
    if not isinstance(value, ModuleType):
        return value
    return Library(stage, value) if is_real(value.__name__) else _not_imported(stage, value.__name__)


class Library:
    """A real module, without the parts that are left out. What the code assigns to it stays here."""

    def __init__(self, stage: Stage, module: ModuleType) -> None:
        self._stage, self._module = stage, module

    def __getattr__(self, name: str) -> Any:
        whole = f"{self._module.__name__}.{name}"
        if whole in _REPLACED:
            value = _REPLACED[whole]
        elif _LEFT_OUT.fullmatch(whole):
            value = _not_imported(self._stage, whole)
        else:
            value = _guarded(self._stage, getattr(self._module, name))
        return vars(self).setdefault(name, value)

    def __deepcopy__(self, memo: Any) -> "Library":
        return self
