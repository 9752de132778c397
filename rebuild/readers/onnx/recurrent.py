"""LSTM and GRU, with their steps written out. Their gates are reordered to those of our cells."""

from typing import Any

import numpy as np

from rebuild.compose import layers
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value, computed, constant, stack
from rebuild.readers.common import memory
from rebuild.readers.onnx.model import EXPORT_THE_STATE
from rebuild.readers.onnx.rules import Node, admit, rule, stored

_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2)}
"""ONNX has the gates as input, output, forget, cell, and as update, reset, new."""
_ACTIVATIONS = {"LSTM": [b"sigmoid", b"tanh", b"tanh"], "GRU": [b"sigmoid", b"tanh"]}


@rule("LSTM", "GRU")
def _recurrent(
    x: Value, weight_ih: Value, weight_hh: Value, bias: Value | None = None, lengths: Value | None = None,
    h: Value | None = None, c: Value | None = None, peepholes: Value | None = None, *, node: Node,
    hidden_size: int | None = None, activations: list[bytes] | None = None, linear_before_reset: int = 0,
) -> list[Value]:  # fmt: skip
    """x is [steps, batch, features], and a state [1, batch, hidden]."""
    order, is_lstm, size = _ORDERS[node.operator], node.operator == "LSTM", weight_hh.shape[-1]
    if activations is not None and [name.lower() for name in activations] != _ACTIVATIONS[node.operator]:
        raise NoRule("with activations other than the usual ones")
    if peepholes is not None and stored(peepholes, "peepholes").any():
        raise NoRule("with peepholes")
    if lengths is not None and (stored(lengths, "sequence lengths") != x.shape[0]).any():
        raise NoRule("with sequence lengths")
    shape, initial = (1, *x.shape[1:-1], size), [h, c] if is_lstm else [h]
    state_fits = all(part is None or part.shape == shape for part in initial)
    if x.rank != 3 or hidden_size not in (None, size) or not state_fits:
        raise GraphError(f"its hidden size or its state does not fit {x.type} and its weights")
    is_fixed = {part is None or part.type.constant for part in initial}
    if x.shape[0] == 1 and len(is_fixed) == 2:
        # The graph's cells show whether an LSTM carries its c, and not whether it carries its h.
        node.notes.doubt("memory", memory.lost(node.operator), EXPORT_THE_STATE)

    def ordered(part: Value) -> Value:
        gates = stored(part, "weights").reshape(len(order), size, *part.shape[2:])
        return constant(np.concatenate(gates[list(order)]))

    admit(shape)
    weights: list[Any] = [ordered(part) for part in (weight_ih, weight_hh, *(bias.chunk(2) if bias else ()))]
    if not (is_lstm or linear_before_reset):
        weights = layers.split_for_reset_first(weights)
    state = [computed(part.select(0) if part else constant(np.zeros(shape[1:]))) for part in initial]
    outputs = []
    for step in range(x.shape[0]):
        if is_lstm:
            state = list(layers.lstm_cell(x.select(step), state[0], state[1], *weights))
        else:
            gru_cell = layers.gru_cell if linear_before_reset else layers.gru_cell_reset_first
            state = [gru_cell(x.select(step), state[0], *weights)]
        outputs.append(state[0].with_rank(3))
    return [stack(outputs), *(part.with_rank(3) for part in state)]
