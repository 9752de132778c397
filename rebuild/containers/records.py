"""What a pickle's classes, functions and objects are read as, and safe ways to look at them."""

import reprlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rebuild.errors import CheckpointError

T = TypeVar("T")


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle names. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Record:
    """A call that the pickle asked for, with all that it then did to the result. The call is never made."""

    callee: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[Any, Any] = field(default_factory=dict)
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{class_name(self) or 'object'}>"

    @property
    def attributes(self) -> dict[str, Any]:
        """The object's `__dict__`, with its slots if it has any."""
        if isinstance(self.state, dict):
            return self.state
        if isinstance(self.state, tuple) and len(self.state) == 2:
            parts = (part for part in self.state if isinstance(part, dict))
            return {key: value for part in parts for key, value in part.items()}
        return {}

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in (attributes := self.attributes):
            raise CheckpointError(f"The saved {class_name(self)} has no {attribute!r}.", UNEXPECTED)
        return attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)


class Partial(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


UNEXPECTED = (
    "The file may come from a version, a fork or a subclass that rebuild does not know. If its library loads "
    "it, give the live policy to `rebuild.extract`."
)
_LONGEST_NAME = 300
_CLOUDPICKLE = {"cloudpickle", "ray.cloudpickle"}
_CLOUDPICKLE |= {
    f"{package}.{name}" for package in _CLOUDPICKLE for name in ("cloudpickle", "cloudpickle_fast")
}


def cloudpickle_helper(value: Any) -> str:
    """The name of the cloudpickle function that `value` is a call of, or an empty string."""
    callee = value.callee if isinstance(value, Record) else None
    return callee.name if isinstance(callee, Global) and callee.module in _CLOUDPICKLE else ""


def is_call(value: Any, module: str, *names: str) -> bool:
    """Whether `value` is an instance, or the result of a call, of one of these names in this module."""
    callee = value.callee if isinstance(value, Record) else None
    return isinstance(callee, Global) and callee.module == module and callee.name in names


def identity(value: Any) -> Global | None:
    """The module and name of a class or function, whether it is stored by name or as code.

    Code claims its own name. Where it matters that the name is a library's, test for a Global instead.
    """
    if isinstance(value, Global):
        return value
    helper = cloudpickle_helper(value)
    if helper in ("_make_skeleton_class", "_make_skeleton_enum"):
        module, name = value.get("__module__", "__main__"), value.args[1] if len(value.args) > 1 else None
    elif isinstance(value, Record) and {"__qualname__", "__globals__"} <= value.attributes.keys():
        module, name = value.get("__module__"), value["__qualname__"]
    else:
        return None
    return Global(module, name) if isinstance(module, str) and isinstance(name, str) else None


def class_name(value: Any) -> str:
    """The dotted name of the class of an object, for messages and lookups."""
    if isinstance(value, Record):
        return str(identity(value.callee) or "")
    return type(value).__name__


def describe(value: Any) -> str:
    """A short text for any value from a file, however large, deep or cyclic."""
    if named := identity(value):
        return str(named)[:_LONGEST_NAME]
    if partial := as_partial(value):
        return f"a partial of {identity(partial.function) or 'an unknown function'}"
    return _SHORT.repr(value)


def as_partial(value: Any) -> Partial | None:
    """The parts of a well-formed `functools.partial`."""
    in_jax = any(is_call(value, module, "Partial") for module in ("jax.tree_util", "jax._src.tree_util"))
    if not (in_jax or is_call(value, "functools", "partial")):
        return None
    match value.state:
        case (function, tuple(args), dict() | None as keywords, _):
            return Partial(function, args, keywords or {})
    return None


def expect(value: Any, kind: type[T], what: str) -> T:
    """`value`, which must be of this type."""
    if not isinstance(value, kind):
        wanted = "an object" if kind is Record else f"a {kind.__name__.strip('_').lower()}"
        raise CheckpointError(f"Found {describe(value)} in place of {wanted} for {what}.", UNEXPECTED)
    return value


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() < 128 else "<a huge integer>"

    def repr_instance(self, x: Any, level: int) -> str:
        return self.repr_dict(x, level) if isinstance(x, dict) else super().repr_instance(x, level)


_SHORT = _Short()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 3, 80, 120
