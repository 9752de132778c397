"""Calls a function with NumPy's warnings of overflow and NaN silenced."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

# From version 2 on, NumPy keeps these settings in a context variable. A ready context is entered in a
# fraction of the time that `errstate` takes, which is as long as a small layer does.
_HAS_CONTEXT = int(np.__version__.partition(".")[0]) >= 2
_QUIET = contextvars.Context()
if _HAS_CONTEXT:
    _QUIET.run(np.seterr, all="ignore")


def quietly(function: Callable[..., Result], *arguments: Any) -> Result:
    if _HAS_CONTEXT:
        # A copy, since only one thread at a time may be inside a context.
        return _QUIET.copy().run(function, *arguments)
    with np.errstate(all="ignore"):
        return function(*arguments)
