"""What the user can tell a reader that a checkpoint does not record."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypeVar

from rebuild.errors import OptionError

T = TypeVar("T")


def _is_size(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


_FLAG = (lambda it: isinstance(it, bool), "True or False")
_PATH = (lambda it: isinstance(it, str | os.PathLike), "a path")
_NAME = (lambda it: isinstance(it, str), "a name")
_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "vecnormalize": (lambda it: _PATH[0](it) or hasattr(it, "normalize_obs"), "a path or a VecNormalize"),
    "no_vecnormalize": _FLAG,
    "channels_last": _FLAG,
    "outputs": (
        lambda it: isinstance(it, Sequence) and all(isinstance(x, str) for x in it),
        "a list of names",
    ),
    "group": _NAME,
    "module": _NAME,
    "agents": (_is_size, "a positive integer"),
    "obs_shape": (lambda it: isinstance(it, Sequence) and all(map(_is_size, it)), "a list of sizes"),
    "architecture": _PATH,
    "trust_code": _FLAG,
}


@dataclass(frozen=True)
class Options:
    """The options of `rebuild extract`. One that is left out is None, false or empty."""

    vecnormalize: str | os.PathLike[str] | None = None
    no_vecnormalize: bool = False
    channels_last: bool = False
    outputs: Sequence[str] = ()
    group: str | None = None
    module: str | None = None
    agents: int | None = None
    obs_shape: Sequence[int] | None = None
    action_low: Any = None
    action_high: Any = None
    architecture: str | os.PathLike[str] | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        # The text "false" is true, and must not switch on trust_code.
        for name, (fits, wanted) in _KINDS.items():
            if (value := getattr(self, name)) is not None and not fits(value):
                raise OptionError(f"{name} must be {wanted}, not {value!r}.")
        if self.vecnormalize is not None and self.no_vecnormalize:
            raise OptionError("--vecnormalize and --no-vecnormalize contradict each other.", "Give only one.")

    def given(self) -> list[str]:
        """The names of the options that were set."""
        return [field.name for field in fields(self) if _is_given(getattr(self, field.name))]

    def allow_only(self, subject: str, *names: str) -> None:
        """Refuse any other option, since ignoring it would hide a misunderstanding."""
        if extra := [name for name in self.given() if name not in names]:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in extra)
            raise OptionError(f"{flags} does not apply to {subject}.", "Leave it out.")

    def chosen_outputs(self, available: Mapping[str, T], subject: str) -> dict[str, T]:
        """Those of the `available` outputs that --outputs asks for, in its order."""
        names = [name for name in self.outputs if name != "action"]
        if unknown := [name for name in names if name not in available]:
            has = ", ".join(["action", *available])
            raise OptionError(f"{subject} has no output {unknown[0]!r}.", f"--outputs can list: {has}.")
        return {name: available[name] for name in names}


def _is_given(value: Any) -> bool:
    return not (value is None or value is False or (isinstance(value, tuple | list) and not value))
