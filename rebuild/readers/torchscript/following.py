"""Follows `forward` for arguments of known shapes, and makes a bundle of what it does."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.checking.work import products
from rebuild.errors import NoRule, RebuildError
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common import imported, memory
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchscript import interface, state
from rebuild.readers.torchscript.forward import check_forward
from rebuild.readers.torchscript.interpreter import Interpreter, Scope
from rebuild.readers.torchscript.saved import Objects, Script
from rebuild.symbolic_torch.functions.layers import RECURRENT
from rebuild.symbolic_torch.refusals import refuse
from rebuild.symbolic_torch.tensors import Tensor

COMPARED_WORK = 1 << 26
"""About how many numbers any one check of a graph may handle."""
_MOST_ROWS = 256

Shapes = Sequence[tuple[int, ...]]
"""The shape of each tensor that `forward` needs."""


def follow(script: Script, options: Options, shapes: Shapes, is_batched: bool) -> Bundle:
    builder, notes = (
        Builder(),
        Notes(built_in=[imported.BUILT_IN], not_seen=imported.NOT_SEEN, lacks_head=True),
    )
    names, defaults = check_forward(script)
    notes.specific += defaults + ([] if is_batched else [interface.TAKES_NO_BATCH])
    entries = [
        builder.observation("float32", shape, key=name if len(names) > 1 else None)
        for name, shape in zip(names, shapes, strict=True)
    ]
    saved: dict[Hashable, Value] = {}
    pieces: dict[Hashable, state.Piece] = {}

    def current(key: Hashable, value: Value) -> Value:
        saved.setdefault(key, value)
        return pieces[key].before if key in pieces else value

    def call() -> tuple[Any, dict[Hashable, state.Change], "_Recording"]:
        interpreter = _Recording(objects := Objects(script, current))
        batch = (1,) if is_batched else ()
        given = [Tensor.of(x.reshape(*batch, *x.shape), "float32", is_contiguous=True) for x in entries]
        try:
            result = interpreter.method(objects.loaded(script.root), "forward", given, {})
        except NoRule as error:
            refuse(f"needs a tensor {error}")
        return result, state.changes(objects), interpreter

    # The first call shows what changes. If anything does, a second one starts from any value of it.
    result, changes, interpreter = call()
    if changes:
        resets = _changed_by_reset(script)
        for key, value in saved.items():
            if key in changes:
                pieces[key] = state.Piece(value, Value(Type("float32", value.shape)), resets.get(key))
        result, changes, interpreter = call()

    if len(names) > 1 and not isinstance(result, Tensor):
        interface.refuse_arguments(names, "It has several results too, so some may be a state to hand back.")
    tensor, remarks = interface.chosen_action(result, options, lambda x: isinstance(x, Tensor))
    action = tensor.read() if "float" in tensor.dtype else tensor.read().cast("int64")
    if is_batched and action.shape[:1] == (1,):
        action = action.select(0)
    carried = [(piece, changes[key]) for key, piece in pieces.items()]
    graph = builder.finish(state.with_state(builder, action, entries, carried, notes))
    if not interpreter.has_overflowed:
        graph = zero_infinite_variance(graph, notes)
    notes.specific += remarks
    memory.doubt_memory(graph, notes, interface.KEEP_THE_STATE, interpreter.recurrent_weights)
    return notes.bundle(graph, Provenance("TorchScript", script.root_class.node.name))


class _Recording(Interpreter):
    """An interpreter that keeps the input's and the state's weights of each recurrent layer that it runs."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects)
        self.recurrent_weights: list[tuple[Array, Array]] = []
        self.has_overflowed = False
        """Whether it has computed with an infinity that, in float64, may be just a large number."""

    def _builtin(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        result = super()._builtin(name, args, kwargs)
        if name not in ("torch.to", "torch.type_as") or result.dtype == "float64":
            self.has_overflowed |= any(map(_is_infinite_float64, (*args, result)))
        if name.removeprefix("torch.").removesuffix("_cell") in RECURRENT:
            weights = args[2:4] if name.endswith("_cell") else args[2]
            arrays = [x.read().array for x in weights if len(x.shape) == 2]
            pairs = zip(arrays[::2], arrays[1::2], strict=True)
            self.recurrent_weights += [(ih, hh) for ih, hh in pairs if ih is not None and hh is not None]
        return result


def _is_infinite_float64(x: Any) -> bool:
    array = x.memory.value.array if isinstance(x, Tensor) and x.dtype == "float64" else None
    return array is not None and bool(np.isinf(array).any())


def _changed_by_reset(script: Script) -> dict[Hashable, str]:
    """The tensors that a method for starting an episode leaves otherwise than they were saved."""
    saved: dict[Hashable, Value] = {}
    changed = {}
    for name in state.RESETS:
        objects = Objects(script, saved.setdefault)
        # Most modules lack the method, and one that cannot be followed shows nothing.
        with contextlib.suppress(RebuildError, NoRule):
            Interpreter(objects).method(objects.loaded(script.root), name, [], {})
            for key, change in state.changes(objects).items():
                if not np.array_equal(np.asarray(change.after.array), np.asarray(saved[key].array)):
                    changed[key] = name
    return changed


def cost(graph: Graph) -> int:
    """About how many numbers one step handles."""
    types = graph.types
    layers = (products(node, [types[name] for name in node.inputs], types[node.name]) for node in graph.nodes)
    return graph.elements + sum(layers)


def affordable_rows(graph: Graph) -> int:
    return max(min(COMPARED_WORK // cost(graph), _MOST_ROWS), 1)
