"""The packages that a plain install leaves out, and what to tell a user who lacks one."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rebuild.errors import RebuildError


class Install(NamedTuple):
    names: str
    """What to give to pip."""
    extra: str = ""
    """Our extra that installs the same."""


_ONNX, _SBX = Install("onnx onnxruntime", "onnx"), Install("sbx-rl", "sbx")
_SB3, _TORCHRL = Install("stable-baselines3 sb3-contrib", "sb3"), Install("torchrl", "torchrl")
_MUJOCO = Install("mujoco pillow", "mujoco")

PACKAGES = {
    "benchmarl": Install("benchmarl", "benchmarl"),
    "brax": Install("brax"),
    "flax": _SBX,
    "gym": Install("gym shimmy"),
    "gymnasium": Install("gymnasium"),
    "h5py": Install("h5py", "keras"),
    "jax": _SBX,
    "mujoco": _MUJOCO,
    "onnx": _ONNX,
    "onnxruntime": _ONNX,
    "pettingzoo": Install("pettingzoo"),
    "PIL": _MUJOCO,
    "sb3_contrib": _SB3,
    "sbx": _SBX,
    "shimmy": Install("shimmy"),
    "stable_baselines3": _SB3,
    "tensordict": _TORCHRL,
    "tensorstore": Install("tensorstore", "orbax"),
    "torch": Install("torch", "torch"),
    "torch_geometric": Install("torch-geometric"),
    "torchrl": _TORCHRL,
    "vmas": Install("vmas"),
}
"""What to install, by the name that is imported."""


def missing_package(error: BaseException | None) -> str | None:
    """The one of PACKAGES whose absence caused this error, if any."""
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    # A package that is there may still lack a module that a checkpoint names.
    return package if package in PACKAGES and sys.modules.get(package) is None else None


def install_advice(package: str) -> str:
    names, extra = PACKAGES[package]
    command = f"Run `pip install {names}`"
    return f"{command}, which is the extra `{extra}`." if extra else f"{command}."


@contextlib.contextmanager
def needing_packages(kind: type[RebuildError], task: str) -> Iterator[None]:
    """Turns a failed import into a refusal. `task` starts the sentence that names the missing package."""
    try:
        yield
    except ImportError as error:
        if (package := missing_package(error)) is None:
            raise
        problem = f"{task} needs the package {package}, which could not be imported."
        raise kind(problem, install_advice(package)) from None
