"""Finds out whether a module takes a batch of one or the observation alone. No file says."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from rebuild.errors import TRUST_CODE, RebuildError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.readers.torchscript.interface import CHECK_SHAPE, IN_PYTHON, UnknownCall

Result = TypeVar("Result")

BOTH_WAYS = "gives one action for an observation with a batch axis, and another without it."


class BothWaysError(UnsupportedError):
    """The module runs with and without a batch axis, and acts differently."""


def probe(
    attempt: Callable[[bool], Result], act_alike: Callable[[Result, Result], bool], misfit: type[RebuildError]
) -> tuple[bool, Result]:
    """Whether the module takes a batch, and what `attempt` gives for that way to call it.

    `attempt` is told whether to add the axis, and raises `misfit` if the module fails on that shape.
    """
    try:
        batched = attempt(True)
    except misfit:
        with contextlib.suppress(RebuildError):
            return False, attempt(False)
        raise
    # Code that was written for a bare observation can run on a batch too, with each axis meaning another.
    try:
        is_clear = act_alike(batched, attempt(False))
    except UnknownCall as error:
        problem = (
            f"The module may be meant for an observation without a batch axis. Given one: {error.problem}"
        )
        raise UnsupportedError(problem, TRUST_CODE) from None
    except RebuildError:
        is_clear = True
    if not is_clear:
        raise BothWaysError(
            f"The module {BOTH_WAYS}",
            f"{CHECK_SHAPE} If that is right, say how it is called. {IN_PYTHON} The function is the module "
            "itself if it takes a batch, and else lambda obs: module(obs[0])[None].",
        )
    return True, batched


def means_the_same(batched: Array, bare: Array) -> bool:
    """Whether code that also runs on a bare observation acts as on a batch of one, by its actions for each.

    Code that makes a larger matrix of it has taken its first axis for a batch, so it expects one.
    """
    if bare.ndim > 2 and bare.size > batched.size:
        return True
    with np.errstate(all="ignore"):
        return batched.size == bare.size and np.allclose(batched.ravel(), bare.ravel(), 1e-3, 1e-4, True)
