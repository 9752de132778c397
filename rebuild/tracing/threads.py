"""Changes to classes and generators that the whole process shares, made so that other threads notice none."""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from rebuild.tracing import refusals

_GENERATORS: dict[str, tuple[Any, Callable[[], Any], Callable[[Any], None]]] = {
    "Python's random": (random, random.getstate, random.setstate),
    "numpy.random": (np.random, np.random.get_state, np.random.set_state),
}


def is_alone() -> bool:
    return threading.active_count() == 1


def only_here(ours: Callable[..., Any], others: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `ours` in this thread, and `others` in any other."""
    thread = threading.get_ident()
    return lambda *args, **kwargs: (ours if threading.get_ident() == thread else others)(*args, **kwargs)


def wrapping(owner: type, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, this thread's calls of a method go to `wrapper(method, self, ...)`."""
    method = getattr(owner, name)
    replacement = only_here(functools.partial(wrapper, method), method)
    return mock.patch.object(owner, name, functools.wraps(method)(replacement))


@contextlib.contextmanager
def sparing_global_generators(refuse: bool = False) -> Iterator[None]:
    """Take back what this thread draws from Python's and NumPy's generators, and perhaps refuse it.

    No tracer sees them, and a rare random action would pass any comparison.
    """
    with _sparing("Python's random", refuse), _sparing("numpy.random", refuse):
        yield


@contextlib.contextmanager
def _sparing(name: str, refuse: bool) -> Iterator[None]:
    module, get_state, set_state = _GENERATORS[name]
    generator, this, callers = get_state.__self__, threading.get_ident(), set()  # type: ignore[attr-defined]

    def noted(draw: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(draw)
        def call(*args: Any, **kwargs: Any) -> Any:
            callers.add(threading.get_ident())
            return draw(*args, **kwargs)

        return call

    draws = [key for key in module.__all__ if hasattr(generator, key) and not key.endswith("state")]
    replacements: dict[str, Any] = {key: noted(getattr(module, key)) for key in draws}
    with mock.patch.multiple(module, **replacements):
        state = get_state()
        try:
            yield
            # A draw that has no caller was made by a function that was imported by name.
            has_moved = not all(map(np.array_equal, get_state(), state))
            if refuse and has_moved and (this in callers or not callers):
                raise refusals.sampling(name, "")
        finally:
            # Another thread must not get the same numbers twice.
            if callers == {this} or is_alone():
                set_state(state)
