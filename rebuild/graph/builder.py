"""Declares a policy's inputs and state, and collects the values that its outputs need into a graph."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

from msgspec.structs import replace

from rebuild.errors import GraphError
from rebuild.graph import ops
from rebuild.graph.graph import Graph, check_size
from rebuild.graph.ports import ACTION, NEXT_STATE, DType, Input, Layout, Noise, Output, Role, Space, Type
from rebuild.graph.values import Value, computed, concat, sources_of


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
        port = Input(name="obs", value="", role="observation", dtype=dtype, shape=tuple(map(int, shape)))
        port = replace(port, space=space, layout=layout)
        return self.declare(port if key is None else replace(port, name=key, role="entry"))

    def action_mask(self, shape: Sequence[int]) -> Value:
        port = Input(name="action_mask", value="", role="action_mask", dtype="bool", shape=())
        return self.declare(replace(port, shape=tuple(map(int, shape))))

    def noise(self, shape: Sequence[int], distribution: Noise) -> Value:
        port = Input(name="noise", value="", role="noise", dtype="float32", shape=tuple(shape))
        return self.declare(replace(port, distribution=distribution))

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

    def call(
        self,
        graph: Graph,
        given: Mapping[str, Value] | None = None,
        rewrite: Callable[[Value], Value] = lambda value: value,
    ) -> dict[str, Value]:
        """The outputs of a finished graph, by name, for the values `given` to its inputs.

        Its other inputs become this builder's, and its state a further piece of this builder's. An input of
        whole numbers may be given as floats. `rewrite` gets each node's value, and may give another.
        """
        values = {name: Value(graph.types[name], array=x, name=name) for name, x in graph.tensors.items()}
        start, state = self._state.size, graph.state
        for port in graph.inputs:
            if port is state:
                values[port.value] = self.state(*port.shape)
            else:
                x = (given or {}).get(port.name) if port in graph.observations else None
                x = x or self.declare(port)
                values[port.value] = x.cast("int64") if port.dtype == "int64" else x
            got = values[port.value].type
            if port.type not in (got, got._replace(dtype="uint8") if got.dtype == "float32" else got):
                raise GraphError(f"its input {port.name!r} takes {port.type}, not {got}")
        for node in graph.nodes:
            operands = tuple(values[name] for name in node.inputs)
            if state and isinstance(node, ops.Slice) and node.inputs == (state.value,):
                node = replace(node, start=start + node.start, stop=start + node.stop)
                operands = (self._state,)
            op, type = replace(node, name="", inputs=()), graph.types[node.name]
            if type.dtype == "uint8":
                type = op.result_type(*(x.type for x in operands))
            if isinstance(op, ops.Cast) and operands[0].dtype == op.to:
                values[node.name] = operands[0]
            else:
                values[node.name] = rewrite(Value(type, op, operands, name=node.name))
        outputs = {port.name: values[port.value] for port in graph.outputs}
        if state:
            self.update(values[state.value], outputs.pop(NEXT_STATE))
        return outputs

    def substitute(self, old: Value, new: Value, result: Value) -> Value:
        """`result` as it is with `new` in the place of `old`. The next state follows too."""
        updates = {piece: value for piece, value in self._next_state.items() if value is not None}
        copies = {old: new}
        for value in sorted(sources_of([result, *updates.values()], [old]), key=lambda value: value.serial):
            if value is not old and not copies.keys().isdisjoint(value.operands):
                operands = tuple(copies.get(x, x) for x in value.operands)
                copies[value] = Value(value.type, value.op, operands, name=value.name)
        self._next_state |= {piece: copies.get(value, value) for piece, value in updates.items()}
        return copies.get(result, result)

    def finish(
        self, action: Value, space: Space | None = None, extra_outputs: Mapping[str, Value] | None = None
    ) -> Graph:
        """The graph that computes `action`, the extra outputs and the next state."""
        results = {ACTION: action, **(extra_outputs or {})}
        roles = get_args(Role)
        order = {value: (roles.index(port.role), port.name) for value, port in self._inputs.items()}
        inputs = {value: self._inputs[value] for value in sorted(order, key=order.__getitem__)}
        if self._next_state:
            pieces = [value.flatten() for value in self._next_state.values() if value is not None]
            if len(pieces) < len(self._next_state):
                raise GraphError("a piece of the state is never updated")
            results[NEXT_STATE] = concat(pieces)
            shape = self._state.shape
            inputs[self._state] = Input(name="state", value="", role="state", dtype="float32", shape=shape)
        results = {name: computed(value) for name, value in results.items()}

        needed = sorted(sources_of(list(results.values())), key=lambda value: value.serial)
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

    def declare(self, port: Input) -> Value:
        value = Value(port.type)
        check_size(value.type)
        self._inputs[value] = port
        return value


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
        stem = value.name or _identifier(value.label) or value.op.kind()
        name(value, stem, numbered=not (value.name or value.label))
        for position, operand in enumerate(value.operands):
            if operand.array is not None and operand not in names:
                role = value.op.operand_names[position] if value.op.operand_names else "constant"
                name(operand, operand.name or _identifier(operand.label) or f"{names[value]}.{role}")
    return names


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", text.lower())).lstrip("0123456789_")[:60]
