"""Numbers and text as C."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from rebuild.graph.ports import Array

C_TYPES = {"float32": "float", "int64": "int32_t", "int32": "int32_t", "uint8": "uint8_t", "bool": "bool"}

_MOST_DECIMALS = 1 << 16
"""A larger array is written as bit patterns, on which compilers spend about half the time and memory."""


def number(value: float) -> str:
    """The shortest literal for this float32."""
    if math.isnan(value):
        return "NAN"
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def is_written_as_bits(array: Array) -> bool:
    return array.dtype == np.float32 and array.size > _MOST_DECIMALS


def definition(name: str, array: Array) -> str:
    """A flat constant array."""
    flat = array.ravel()
    if is_written_as_bits(flat):
        union = f"union {{ uint32_t bits[{flat.size}]; float floats[{flat.size}]; }}"
        body = _lines([hex(bits) for bits in flat.view(np.uint32).tolist()], 8)
        return f"static const {union} {name} ALIGNED = {{{{\n{body}}}}};\n#define {name} {name}.floats\n"
    if flat.dtype == np.float32:
        items, per_line, aligned = (
            [number(value) for value in flat.tolist()],
            8,
            " ALIGNED" * (flat.size >= 16),
        )
    else:
        # A plain -2147483648 is the negation of a number that is too large.
        items = ["INT32_MIN" if value == -(2**31) else str(int(value)) for value in flat.tolist()]
        per_line, aligned = 20, ""
    body = ", ".join(items) if len(items) <= 4 else f"\n{_lines(items, per_line)}"
    return f"static const {C_TYPES[flat.dtype.name]} {name}[{flat.size}]{aligned} = {{{body}}};\n"


def _lines(items: Sequence[str], per_line: int) -> str:
    return "".join(f"    {', '.join(items[at : at + per_line])},\n" for at in range(0, len(items), per_line))


def comment(paragraphs: Iterable[str]) -> str:
    """A block comment that no text can end, continue or nest. An empty paragraph is an empty line."""
    lines = []
    for paragraph in paragraphs:
        text = paragraph.encode("unicode_escape").decode()
        text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)
        indent = " " * (len(text) - len(text.lstrip()) + 4) * text.startswith(" ")
        lines += textwrap.wrap(text, 104, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return "/* " + "\n".join(f" * {line}".rstrip() for line in lines)[3:] + " */\n"
