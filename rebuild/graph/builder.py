"""Declares a policy's inputs and state, and collects the values that its outputs need into a graph."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from rebuild import limits
from rebuild.errors import GraphError
from rebuild.graph import ops
from rebuild.graph.graph import Graph, check_size
from rebuild.graph.ports import ACTION, NEXT_STATE, DType, Input, Layout, Output, Role, Space, Type
from rebuild.graph.values import Value, computed, concat

_OPERAND_NAMES: dict[type[ops.Op], tuple[str, ...]] = {
    ops.Linear: ("x", "weight", "bias"),
    ops.Conv2d: ("x", "weight", "bias"),
    ops.LayerNorm: ("x", "weight", "bias"),
    ops.Clip: ("x", "low", "high"),
}


class Builder:
    """Declare the inputs, compute with the values that they give, then `finish`."""

    def __init__(self) -> None:
        self._inputs: dict[Value, Input] = {}
        self._state = Value(Type("float32", (0,)))
        self._next_state: dict[Value, Value | None] = {}

    def observation(
        self,
        dtype: DType,
        shape: Sequence[int],
        space: Space | None = None,
        *,
        key: str | None = None,
        layout: Layout | None = None,
    ) -> Value:
        """The plain observation or, with `key`, one entry of a Dict observation."""
        if key is None:
            return self._input("obs", "observation", dtype, shape, space, layout)
        return self._input(key, "entry", dtype, shape, space, layout)

    def action_mask(self, shape: Sequence[int]) -> Value:
        return self._input("action_mask", "action_mask", "bool", shape)

    def state(self, *shape: int) -> Value:
        """A further piece of the recurrent state, zero when an episode starts. It needs an `update`."""
        shape = tuple(map(int, shape))
        start, size = self._state.size, math.prod(shape)
        self._state.type = Type("float32", (start + size,))
        check_size(self._state.type)
        # Not `slice`, which would skip itself for a first piece: the whole may still grow.
        cut = ops.Slice(name="", inputs=(), axis=0, start=start, stop=start + size)
        piece = Value(Type("float32", (size,)), cut, (self._state,)).reshape(*shape)
        self._next_state[piece] = None
        return piece

    def update(self, piece: Value, value: Value) -> None:
        """Say what a piece of the state will be at the next step."""
        if (value.dtype, value.shape) != (piece.dtype, piece.shape):
            raise GraphError(f"a state of {piece.type} cannot be followed by one of {value.type}")
        self._next_state[piece] = value

    def finish(
        self, action: Value, space: Space | None = None, extra_outputs: Mapping[str, Value] | None = None
    ) -> Graph:
        """The graph that computes `action`, the `further` outputs and the next state."""
        results = {ACTION: action, **(extra_outputs or {})}
        inputs = dict(sorted(self._inputs.items(), key=lambda it: (it[1].role == "action_mask", it[1].name)))
        if self._next_state:
            pieces = [value.flatten() for value in self._next_state.values() if value is not None]
            if len(pieces) < len(self._next_state):
                raise GraphError("a piece of the state is never updated")
            results[NEXT_STATE] = concat(pieces)
            shape = self._state.shape
            inputs[self._state] = Input(name="state", value="", role="state", dtype="float32", shape=shape)
        results = {name: computed(value) for name, value in results.items()}

        needed = _needed(results.values())
        names = _name_values(inputs, needed)
        return Graph(
            inputs=tuple(replace(port, value=names[value]) for value, port in inputs.items()),
            outputs=tuple(
                Output(
                    name=name,
                    value=names[value],
                    dtype=value.dtype,
                    shape=value.shape,
                    space=space if name == ACTION else None,
                )
                for name, value in results.items()
            ),
            nodes=tuple(
                replace(value.op, name=names[value], inputs=tuple(names[x] for x in value.operands))
                for value in needed
                if value.op is not None
            ),
            tensors={names[value]: value.array for value in needed if value.array is not None},
        )

    def _input(
        self,
        name: str,
        role: Role,
        dtype: DType,
        shape: Sequence[int],
        space: Space | None = None,
        layout: Layout | None = None,
    ) -> Value:
        value = Value(Type(dtype, tuple(map(int, shape))))
        check_size(value.type)
        self._inputs[value] = Input(
            name=name, value="", role=role, dtype=dtype, shape=value.shape, space=space, layout=layout
        )
        return value


def _needed(results: Iterable[Value]) -> list[Value]:
    """All that the results depend on, in the order in which it was written."""
    seen: set[Value] = set()
    pending = list(results)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.operands
    if sum(value.op is not None for value in seen) > limits.NODES:
        raise GraphError(f"The graph has more than {limits.NODES:,} nodes, which is the limit.")
    return sorted(seen, key=lambda value: value.serial)


def _name_values(inputs: Mapping[Value, Input], needed: Sequence[Value]) -> dict[Value, str]:
    names: dict[Value, str] = {}
    taken: set[str] = set()
    counts: Counter[str] = Counter()

    def name(value: Value, stem: str, numbered: bool = False) -> None:
        candidate = stem
        while candidate in taken or (numbered and candidate == stem):
            counts[stem] += 1
            candidate = f"{stem}_{counts[stem]}"
        names[value] = candidate
        taken.add(candidate)

    for value, port in inputs.items():
        name(value, _identifier(f"obs_{port.name}" if port.role == "entry" else port.name))
    for value in needed:
        if value.op is None:
            if value.array is None and value not in inputs:
                raise GraphError("a value comes from the inputs of another builder")
            continue
        name(value, _identifier(value.label) or value.op.kind(), numbered=not value.label)
        roles = _OPERAND_NAMES.get(type(value.op), ())
        for position, operand in enumerate(value.operands):
            if operand.array is not None and operand not in names:
                role = roles[position] if roles else "constant"
                name(operand, _identifier(operand.label) or f"{names[value]}.{role}")
    return names


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", text.lower())).lstrip("0123456789_")[:60]
