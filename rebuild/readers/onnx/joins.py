"""Finds the inputs and outputs that a recurrent node joins, whatever their names."""

import math
from collections import defaultdict
from typing import NamedTuple

from rebuild.readers.onnx.model import ModelFile, Port

_RECURRENT = ("LSTM", "GRU", "RNN")
_FIRST_STATE_INPUT, _FIRST_STATE_OUTPUT = 5, 1
_MOVES = (
    "Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Unsqueeze",
)  # fmt: skip
_PASSED_ON = {
    **dict.fromkeys(_MOVES, slice(1)),
    "Concat": slice(None),
    "Mul": slice(None),
    "Where": slice(1, 3),
}
"""The operands that an operator hands on. The last two reset a state at the start of an episode."""
_MOST_PORTS = 256


class Joins(NamedTuple):
    pairs: dict[str, str]
    """For each input from which recurrent nodes start, the output that has their last states."""
    by_order: set[str]
    """The inputs that the file stacks and cuts apart again, as for several layers. They are paired in the
    file's order, which only the imported graph can confirm."""

    @property
    def certain(self) -> dict[str, str]:
        return {name: output for name, output in self.pairs.items() if name not in self.by_order}


def find_joins(model: ModelFile) -> Joins:
    joins = Joins({}, set())
    if max(len(model.inputs), len(model.outputs)) > _MOST_PORTS:
        return joins
    candidates = _candidates(model)
    for name in (name for name in model.inputs if candidates[name]):
        rivals = [other for other in model.inputs if candidates[other] & candidates[name]]
        outputs = [output for output in model.outputs if output in candidates[name]]
        if len(rivals) == len(outputs) and all(candidates[other] == candidates[name] for other in rivals):
            joins.pairs[name] = outputs[rivals.index(name)]
            joins.by_order.update(rivals if len(rivals) > 1 else ())
    return joins


def _candidates(model: ModelFile) -> dict[str, set[str]]:
    """For each input, the outputs of its size that hold the last state of a node which starts from it."""
    inputs_of: dict[str, set[str]] = {name: {name} for name in model.inputs}
    outputs_of: dict[str, set[str]] = defaultdict(set, {name: {name} for name in model.outputs})
    nodes = list(model.proto.graph.node)
    moves = [
        (node.input[_PASSED_ON[node.op_type]], node.output) for node in nodes if node.op_type in _PASSED_ON
    ]
    for operands, results in moves:
        inputs_of |= dict.fromkeys(results, set[str]().union(*(inputs_of.get(x, ()) for x in operands)))
    for operands, results in reversed(moves):
        reached = set[str]().union(*(outputs_of[y] for y in results))
        for operand in operands:
            outputs_of[operand] |= reached

    candidates: dict[str, set[str]] = {name: set() for name in model.inputs}
    for node in (node for node in nodes if node.op_type in _RECURRENT):
        initial, final = node.input[_FIRST_STATE_INPUT:], node.output[_FIRST_STATE_OUTPUT:]
        for first, last in zip(initial, final, strict=False):
            for name in inputs_of.get(first, ()):
                fitting = {y for y in outputs_of[last] if _may_feed(model.outputs[y], model.inputs[name])}
                candidates[name] |= fitting
    return candidates


def _may_feed(output: Port, state: Port) -> bool:
    """Whether the output can have the state's size. Exporters often leave axes open that are no batch."""
    if output.dims is None or state.dims is None:
        return True
    known, size = math.prod(output.shape()), math.prod(state.shape())
    return known == size if output.dims == output.shape() else size % known == 0
