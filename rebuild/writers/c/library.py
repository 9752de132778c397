"""The kernels in kernels/, from which a policy takes those that it needs."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

# Each file needs only those before it.
_FILES = (
    "vectors.c", "narrow_types.c", "activations.c", "libm.c", "arithmetic.c", "rows.c", "linear.c", "tiles.c",
    "images.c", "winograd.c", "batch.c",
)  # fmt: skip
_DEFINED_NAME = re.compile(
    r"^(?:#define (\w+)|typedef .* (\w+);|\} (\w+);|(?:INLINE|KERNEL|FUNCTION|LAYER) [\w *]*?(\w+)\()",
    re.MULTILINE,
)


class Definition(NamedTuple):
    name: str
    code: str
    is_macro: bool


def file_text(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


@cache
def definitions() -> tuple[Definition, ...]:
    found = []
    for file in _FILES:
        for code in file_text(f"kernels/{file}").strip().split("\n\n")[1:]:
            names = _DEFINED_NAME.search(code)
            assert names, code
            found.append(Definition("".join(names.groups("")), code, bool(names[1])))
    return tuple(found)


def needed_by(code: str) -> list[Definition]:
    """The definitions that `code` uses, directly or not, in an order that compiles."""
    words, needed = _words(code), []
    for definition in reversed(definitions()):
        if definition.name in words:
            needed.append(definition)
            words |= _words(definition.code)
    return needed[::-1]


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL)))
