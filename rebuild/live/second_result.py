"""Tells a critic's value from a result that is computed from the distribution beside it, in JAX."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from rebuild.graph.ports import Array

_LAYERS = ("dot_general", "conv_general_dilated", "scan", "while", "cond")
"""The primitives that count as layers. A loop or a branch is not looked into, and may hold one."""
_CUTS = ("slice", "split", "dynamic_slice")
"""The primitives that cut a result up, as when one last layer gives the distribution and the value."""


def follows_from(function: Callable[..., Sequence[Any]], examples: Sequence[Array]) -> bool:
    """Whether the first result is computed from the others, or from the last layers that give them."""
    flow = _Dataflow()
    inputs = [flow.input(place) for place in range(len(examples))]
    first, *others = flow.run(jax.make_jaxpr(function)(*examples), inputs)
    ends = (*_LAYERS, *_CUTS)
    head = flow.sources(others, ends)
    # A skip connection or a mask can lead to what the actor and the critic share.
    shared = flow.sources(x for node in head if flow.kinds[node] in ends for x in flow.operands[node])
    own = ((head & flow.after_layer) - shared) | set(others)
    return not own.isdisjoint(flow.sources([first]))


class _Dataflow:
    """Numbers the values. Equal steps give one number, as when a network is applied twice."""

    def __init__(self) -> None:
        self.kinds: list[str] = []
        self.operands: list[Sequence[int]] = []
        self.after_layer: set[int] = set()
        self.varying: set[int] = set()
        """The values that depend on an input."""
        self._numbers: dict[Hashable, int] = {}

    def input(self, place: int) -> int:
        self.varying.add(number := self._number("input", place))
        return number

    def run(self, program: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = [self._number("constant", id(x)) for x in getattr(program, "consts", ())]
        known = dict(zip(map(id, (*jaxpr.invars, *jaxpr.constvars)), (*arguments, *constants), strict=False))

        def numbers(variables: Sequence[Any]) -> list[int]:
            return [known[id(x)] if id(x) in known else self._literal(x) for x in variables]

        for equation in jaxpr.eqns:
            kind, settings, operands = equation.primitive.name, equation.params, numbers(equation.invars)
            inner = next((settings[x] for x in ("jaxpr", "call_jaxpr", "fun_jaxpr") if x in settings), None)
            if inner and kind not in _LAYERS and len(getattr(inner, "jaxpr", inner).invars) == len(operands):
                results = self.run(inner, operands)
            else:
                places = range(len(equation.outvars))
                results = [self._number(kind, (repr(settings), place), operands) for place in places]
            known |= zip(map(id, equation.outvars), results, strict=False)
        return numbers(jaxpr.outvars)

    def _literal(self, variable: Any) -> int:
        value = getattr(variable, "val", variable)
        return self._number("constant", repr(value) if getattr(value, "size", 1) == 1 else id(value))

    def _number(self, kind: str, details: Hashable, operands: Sequence[int] = ()) -> int:
        number = self._numbers.setdefault((kind, details, *operands), len(self.kinds))
        if number == len(self.kinds):
            self.kinds.append(kind)
            self.operands.append(operands)
            if not self.varying.isdisjoint(operands):
                self.varying.add(number)
                if kind in _LAYERS or not self.after_layer.isdisjoint(operands):
                    self.after_layer.add(number)
        return number

    def sources(self, results: Iterable[int], ends: Sequence[str] = ()) -> set[int]:
        """The varying results and what they are computed from, as far back as the operations `ends`."""
        found, pending = set[int](), list(results)
        while pending:
            if (number := pending.pop()) in self.varying and number not in found:
                found.add(number)
                pending += () if self.kinds[number] in ends else self.operands[number]
        return found
