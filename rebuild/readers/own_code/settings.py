"""Turns the values of --set into expressions, which are followed like the source."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from rebuild.errors import OptionError

USUAL_IMPORTS = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "math": "math",
}
"""The modules that a value of --set may name, whatever the source imports."""

OBSERVATION_TYPE = "observation.dtype"
"""What --set calls the type that observations had in training. An export always takes float32."""

_WORDS = re.compile(r"[A-Za-z]\w*([-/ ]\w+)+")
"""Such as `CartPole-v1`, which Python would take for a difference."""


def parse_settings(settings: Mapping[str, Any]) -> dict[str, ast.expr]:
    # An entry of a dict and an attribute have one spelling.
    return {re.sub(r"\[['\"](.*?)['\"]\]", r".\1", name.strip()): _parsed(x) for name, x in settings.items()}


def _parsed(value: Any) -> ast.expr:
    text = value.strip() if isinstance(value, str) else _as_code(value)
    text = {"true": "True", "false": "False", "null": "None"}.get(text.lower(), text)  # As in YAML.
    try:
        return ast.Constant(text) if _WORDS.fullmatch(text) else ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Constant(text)


def _as_code(value: Any) -> str:
    """A value that `extract(set=...)` was given, as the source would write it."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        maker = "torch.tensor" if hasattr(value, "detach") else "np.array"
        return f"{maker}({_as_code(value.tolist())})" if value.ndim else _as_code(value.tolist())
    if isinstance(value, list | tuple):
        items = "".join(f"{_as_code(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_code(key)}: {_as_code(item)}' for key, item in value.items())}}}"
    if hasattr(value, "__name__") and str(getattr(value, "__module__", "")).startswith("torch"):
        return f"{value.__module__.replace('torch._C._nn', 'F')}.{value.__name__}"
    if not isinstance(value, int | float | str | None):
        problem = f"`set` cannot take a {type(value).__name__}."
        raise OptionError(problem, "Give it as text, as the source would write it.")
    return f"float('{value}')" if repr(value) in ("inf", "-inf", "nan") else repr(value)
