"""A run's settings. A value that is needed and cannot be trusted is refused, with its place in the file."""

import contextlib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from rebuild.containers.records import describe
from rebuild.errors import Advice, CheckpointError, Remedy, UnsupportedError

DESCRIBE = Advice(
    "Describe the network with --architecture FILE, or give the live policy to `rebuild.extract`. For a "
    "network of your own PyTorch code, give its file with --source FILE.",
    Remedy.DESCRIPTOR,
)
OWN_CONFIG = "Give the config that this checkpoint was trained with, with --config FILE."


@dataclass(frozen=True)
class Config:
    """One section of a file. It is empty, and false, if the file or the section is missing."""

    values: dict[Any, Any] = field(default_factory=dict)
    file: str = "the config"
    path: str = ""
    advice: str = OWN_CONFIG
    """The way forward from a value that is wrong."""

    def __bool__(self) -> bool:
        return bool(self.values)

    def place(self, name: str) -> str:
        return f"{self.path}{name} in {self.file}"

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        if isinstance(value, str) and "${" in value:
            problem = f"{self.place(name)} is {describe(value)}, which Hydra left unresolved."
            raise CheckpointError(problem, "Write its value into a copy, and give that with --config FILE.")
        # Isaac Lab writes a field that was never set as {}.
        return default if value is None or value == {} else value

    def section(self, *names: str) -> "Config":
        if not isinstance(values := self.get(names[0], {}), dict):
            raise self.wrong(names[0], "a section")
        inner = replace(self, values=values, path=f"{self.path}{names[0]}.")
        return inner.section(*names[1:]) if names[1:] else inner

    def sections(self, name: str) -> list["Config"]:
        """The sections in the list under `name`."""
        items = self.elements(name)
        return [items.section(index) for index in items.values]

    def elements(self, name: str) -> "Config":
        """The list under `name`, as a section whose keys are the indices."""
        return replace(self, values=dict(enumerate(self.items(name))), path=f"{self.path}{name}.")

    def items(self, name: str) -> list[Any]:
        if not isinstance(items := self.get(name, []), list | tuple):
            raise self.wrong(name, "a list")
        return list(items)

    def text(self, name: str, default: str = "") -> str:
        if not isinstance(value := self.get(name, default), str):
            raise self.wrong(name, "a name")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name, default)) not in (True, False):
            raise self.wrong(name, "true or false")
        return bool(value)

    def number(self, name: str, default: float) -> float:
        # To YAML, 1e-4 is text.
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            if not isinstance(value := self.get(name, default), bool) and not math.isnan(float(value)):
                return float(value)
        raise self.wrong(name, "a number")

    def limit(self, name: str, default: float = math.inf) -> float:
        """The bound of a clip from -x to x."""
        if (bound := self.number(name, default)) <= 0:
            raise self.wrong(name, "a positive number")
        return bound

    def interval(self, name: str, default: tuple[float, float]) -> tuple[float, float]:
        values = dict(zip("01", self.items(name) or default, strict=True))
        ends = replace(self, values=values, path=f"{self.path}{name}.")
        return ends.number("0", math.nan), ends.number("1", math.nan)

    def require(self, library: str, *names: str) -> None:
        """Refuse a config that lacks any of these, since the library could not have run with it."""
        if missing := [name for name in names if self.values.get(name) is None]:
            problem = f"{self.place(missing[0])} is missing, and {library} cannot run without it."
            raise CheckpointError(f"{problem} The file may be cut short.", self.advice)

    def wrong(self, name: str, wanted: str) -> CheckpointError:
        problem = f"{self.place(name)} is {describe(self.values.get(name))}, where {wanted} belongs."
        return CheckpointError(problem, self.advice)

    def misfit(self, name: str, found: str) -> CheckpointError:
        """The error for a setting that the tensors contradict."""
        value = "missing" if self.get(name) is None else describe(self.get(name))
        problem = f"{self.place(name)} is {value}, but the checkpoint has {found}."
        return CheckpointError(f"{problem} The config seems to be another run's.", OWN_CONFIG)

    def confirm(self, name: str, found: Any) -> None:
        """If the setting is there, it must be what the tensors show."""
        value = self.get(name, found)
        if (list(value) if isinstance(value, tuple) else value) != found:
            raise self.misfit(name, describe(found))

    def choice(self, name: str, known: Collection[str], default: str = "", any_case: bool = False) -> str:
        """The name of one of the library's own classes or functions."""
        value = self.text(name, default)
        if (chosen := value.lower() if any_case else value) not in known:
            problem = f"{self.place(name)} is {describe(value)}, which rebuild does not know."
            raise UnsupportedError(f"{problem} It knows {', '.join(filter(None, known))}.", DESCRIBE)
        return chosen

    def allow_only(self, known: str) -> None:
        """Refuse a setting that is switched on and does not match `known`."""
        for name, value in self.values.items():
            if value not in (None, False, {}, "None") and not re.fullmatch(known, str(name)):
                problem = f"{self.place(name)} is a setting that rebuild does not know. It may be a fork's."
                advice = f"If it does not change the action, take it out of the config. {DESCRIBE.text}"
                raise UnsupportedError(problem, Advice(advice, Remedy.DESCRIPTOR))
