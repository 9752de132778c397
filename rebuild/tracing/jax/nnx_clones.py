"""Has clones in evaluation mode stand in for Flax NNX objects while JAX code is traced.

NNX objects are mutable: a transform such as `nnx.jit` empties and refills those that it is given.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax

from rebuild.tracing import threads


class Clones:
    """The clones of one trace. Make this object outside the trace, and use `standing_in` inside."""

    def __init__(self) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._outside = self._nnx and self._nnx.tracers.TraceState()
        self._originals: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._clones: list[tuple[Any, dict[Any, Any]]] = []
        self._is_cloning = False

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """An NNX object that this thread touches has a clone's attributes until the block ends.

        That covers every way by which code may reach one, and leaves all others alone.
        """
        if self._nnx is None:
            yield
            return
        base = getattr(self._nnx, "Pytree", None) or self._nnx.Object
        try:
            with threads.wrapping(base, "__getattribute__", self._read):
                yield
        finally:
            for node, attributes in self._originals.values():
                object.__setattr__(node, "__dict__", attributes)
            self._originals.clear()

    def are_in_use(self) -> bool:
        return bool(self._originals)

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        """The name, the old and the new value of each array that the code has replaced in a clone."""
        for clone, before in self._clones:
            for path, array in self._arrays(clone).items():
                if array is not before.get(path):
                    yield ".".join([type(clone).__name__, *map(str, path[:-1])]), before.get(path), array

    def _read(self, read: Any, node: Any, name: str) -> Any:
        attributes = read(node, "__dict__")
        if id(node) not in self._originals and not self._is_cloning and self._is_theirs(attributes):
            self._is_cloning = True
            try:
                clone = self._nnx.clone(node)
                if isinstance(clone, self._nnx.Module):
                    clone.eval()
                self._clones.append((clone, self._arrays(clone)))
                self._originals[id(node)] = node, attributes
                object.__setattr__(node, "__dict__", vars(clone))
            finally:
                self._is_cloning = False
        return read(node, name)

    def _is_theirs(self, attributes: dict[str, Any]) -> bool:
        """Whether the object was made outside the trace."""
        state = attributes.get("_pytree__state") or attributes.get("_object__state")
        return state is not None and bool(state.trace_state == self._outside)

    def _arrays(self, clone: Any) -> dict[Any, Any]:
        """A clone's arrays, without RNG state, whose use is refused, and what is only sown for others."""
        nnx = self._nnx
        state = nnx.state(clone, nnx.Not((nnx.RngState, nnx.Intermediate)))
        return {
            (*path, index): array
            for path, variable in nnx.to_flat_state(state)
            for index, array in enumerate(jax.tree.leaves(variable))
        }
