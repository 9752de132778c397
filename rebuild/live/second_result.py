"""Tells a critic's value from a result that is computed from the distribution beside it, in JAX."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from rebuild.graph.ports import Array

_LAYERS = ("dot_general", "conv_general_dilated", "scan", "while", "cond")
"""A loop or a branch is not looked into, and may hold a layer."""
_CUTS = ("slice", "split", "dynamic_slice")
"""One last layer may give both the distribution and the value."""


def follows_from(function: Callable[..., Sequence[Any]], examples: Sequence[Array]) -> bool:
    """Whether the first result is computed from the others, or from the last layers that give them."""
    flow = _Flow()
    first, *others = flow.run(jax.make_jaxpr(function)(*examples), [flow.input() for _ in examples])
    ends = (*_LAYERS, *_CUTS)
    head = flow.sources(others, ends)
    # A skip connection or a mask can lead to what the actor and the critic share.
    shared = flow.sources(x for node in head if flow.kinds[node] in ends for x in flow.operands[node])
    own = ((head & flow.after_layer) - shared) | set(others)
    return not own.isdisjoint(flow.sources([first]))


class _Flow:
    """Numbers the values that depend on an input. Two equal cuts of one value have the same number."""

    def __init__(self) -> None:
        self.kinds: dict[int, str] = {}
        self.operands: dict[int, list[int]] = {}
        self.after_layer: set[int] = set()
        self._numbers: dict[Hashable, int] = {}
        self._count = itertools.count()

    def input(self) -> int:
        number = next(self._count)
        self.kinds[number], self.operands[number] = "input", []
        return number

    def run(self, program: Any, arguments: Sequence[int | None]) -> list[int | None]:
        """None stands for a constant."""
        jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(map(id, jaxpr.invars), arguments, strict=True))
        for equation in jaxpr.eqns:
            kind, settings = equation.primitive.name, equation.params
            operands = [known.get(id(variable)) for variable in equation.invars]
            inner = [settings[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in settings]
            if (
                inner
                and kind not in _LAYERS
                and len(getattr(inner[0], "jaxpr", inner[0]).invars) == len(operands)
            ):
                results = self.run(inner[0], operands)
            else:
                results = [self._result(equation, operands, place) for place in range(len(equation.outvars))]
            known |= zip(map(id, equation.outvars), results, strict=False)
        return [known.get(id(variable)) for variable in jaxpr.outvars]

    def _result(self, equation: Any, operands: list[int | None], place: int) -> int | None:
        if not (computed := [x for x in operands if x is not None]):
            return None
        kind, number = equation.primitive.name, next(self._count)
        if kind in ("slice", "split"):
            number = self._numbers.setdefault((repr(equation.params), *computed, place), number)
        self.kinds[number], self.operands[number] = kind, computed
        if kind in _LAYERS or not self.after_layer.isdisjoint(computed):
            self.after_layer.add(number)
        return number

    def sources(self, results: Iterable[int | None], ends: Sequence[str] = ()) -> set[int]:
        """The results and what they are computed from, as far back as the operations `ends`."""
        found, pending = set[int](), [x for x in results if x is not None]
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                pending += () if self.kinds[number] in ends else self.operands[number]
        return found
