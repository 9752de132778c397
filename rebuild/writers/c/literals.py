"""Numbers and text as C."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rebuild.graph.ports import Array

C_TYPES = {
    "float16": "uint16_t",
    "float32": "float",
    "int64": "int32_t",
    "int32": "int32_t",
    "uint8": "uint8_t",
    "bool": "bool",
}

_MOST_DECIMALS = 1 << 18
"""Past this many numbers, large arrays are written as 64-bit words, which compile in a third of the time."""

_MOST_WORDS = 1 << 22
"""Past this many, they are strings, which take a quarter of that. Old versions of MSVC refuse long ones."""

_BYTES_IN_LINE = 1000
_ESCAPES = np.array(
    [bytes([n]) if 32 <= n < 127 and chr(n) not in '"\\?' else b"\\%03o" % n for n in range(256)]
)
"""Each byte in a string. An octal escape ends after three digits, and two ? could start a trigraph."""

_LARGE_ARRAY = 4096
_LITTLE_ENDIAN_ONLY = """\
#if defined(__BIG_ENDIAN__) || (defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__)
#error "The weights of a policy of this size are laid out for a little-endian processor."
#endif
"""


def number(value: float) -> str:
    """The shortest literal for this float32."""
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def string(text: str) -> str:
    """A literal of this text in UTF-8. NUL is spelled out, since a name cut short could pass for another."""
    data = text.replace("\0", r"\x00").encode(errors="backslashreplace")
    return f'"{_escaped(data)}"'


def _escaped(data: bytes) -> str:
    return _ESCAPES[np.frombuffer(data, np.uint8)].tobytes().replace(b"\0", b"").decode()


def by_vectors(vector: int, plain: int) -> str:
    """A constant expression: one number for builds with vectors, and one for the others."""
    return str(plain) if vector == plain else f"(BASE_LANES > 1 ? {vector} : {plain})"


def either(vector: str, plain: str, condition: str = "BASE_LANES > 1") -> str:
    """Lines for builds with vectors, and lines for the others."""
    if vector == plain:
        return plain
    return f"#if {condition}\n{vector}" + (f"#else\n{plain}" if plain else "") + "#endif\n"


def definitions(arrays: Mapping[str, Array], among: Mapping[str, Array] | None = None) -> str:
    """The C definitions of these arrays, each flat and constant. They are compiled `among` more."""
    count = sum(array.size for array in (among or arrays).values())
    is_huge = count > _MOST_DECIMALS
    large = {name for name, x in arrays.items() if is_huge and x.dtype.kind == "f" and x.size > _LARGE_ARRAY}

    def definition(name: str, flat: Array) -> str:
        if name in large and count > _MOST_WORDS:
            return _as_string(name, flat)
        if name in large:
            return _as_words(name, np.pad(flat, (0, -flat.size % (8 // flat.itemsize))), 64)
        # NAN and INFINITY need not be constants: the Windows SDK's NAN is a call.
        return _as_numbers(name, flat) if np.isfinite(flat).all() else _as_words(name, flat, 32)

    written = (definition(name, x.ravel()) for name, x in arrays.items())
    return (_LITTLE_ENDIAN_ONLY if large else "") + "".join(written)


def _as_words(name: str, flat: Array, bits: int) -> str:
    words = flat.astype(f"<f{flat.itemsize}").view(f"<u{bits // 8}")
    union = f"union {{ uint{bits}_t words[{words.size}]; {C_TYPES[flat.dtype.name]} numbers[{flat.size}]; }}"
    body = _lines([f"{word:#x}u" for word in words.tolist()], 5)
    return f"static const {union} {name} {_place(flat)} = {{{{\n{body}}}}};\n#define {name} {name}.numbers\n"


def _as_string(name: str, flat: Array) -> str:
    data = flat.astype(f"<f{flat.itemsize}").tobytes()
    union = f"union {{ char bytes[{len(data) + 1}]; {C_TYPES[flat.dtype.name]} numbers[{flat.size}]; }}"
    lines = (_escaped(data[at : at + _BYTES_IN_LINE]) for at in range(0, len(data), _BYTES_IN_LINE))
    body = "".join(f'"{line}"\n' for line in lines)
    return (
        f"LONG_STRING static const {union} {name} {_place(flat)} = {{\n{body}}};\n"
        f"#define {name} {name}.numbers\n"
    )


def _as_numbers(name: str, flat: Array) -> str:
    if flat.dtype == np.float32:
        items, per_line = [number(value) for value in flat.tolist()], 8
    elif flat.dtype == np.float16:
        items, per_line = [f"{bits:#x}" for bits in flat.view(np.uint16).tolist()], 12
    else:
        # A plain -2147483648 is the negation of a number that is too large.
        items = ["INT32_MIN" if value == -(2**31) else str(int(value)) for value in flat.tolist()]
        per_line = 20
    body = ", ".join(items) if len(items) <= 4 else f"\n{_lines(items, per_line)}"
    return f"static const {C_TYPES[flat.dtype.name]} {name}[{flat.size}] {_place(flat)} = {{{body}}};\n"


def _place(flat: Array) -> str:
    return "STORED ALIGNED" if flat.dtype.kind == "f" and flat.size >= 16 else "STORED"


def _lines(items: Sequence[str], per_line: int) -> str:
    return "".join(f"    {', '.join(items[at : at + per_line])},\n" for at in range(0, len(items), per_line))


def comment(paragraphs: Iterable[str]) -> str:
    """A block comment that no text can end, continue or nest. An empty paragraph is an empty line."""
    lines = []
    for paragraph in paragraphs:
        text = paragraph.encode("unicode_escape").decode()
        text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)
        indent = " " * (len(text) - len(text.lstrip()) + 4) if text.startswith(" ") else ""
        lines += textwrap.wrap(text, 104, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return "/* " + "\n".join(f" * {line}".rstrip() for line in lines)[3:] + " */\n"
