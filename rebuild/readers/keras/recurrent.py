"""Keras's LSTM, GRU and SimpleRNN over a window of fixed length, with their steps written out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rebuild.compose import layers
from rebuild.errors import GraphError, NoRule
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, concat, constant, stack
from rebuild.readers.keras.activations import activation_of
from rebuild.readers.keras.rules import Call, layer, with_bias

GATES = {"LSTM": (0, 1, 2, 3), "GRU": (1, 0, 2), "SimpleRNN": (0,)}
"""Where Keras keeps each gate of our cells. Its GRU has them as update, reset, new."""

_MERGES: dict[str, Callable[[Value, Value], Value]] = {
    "concat": lambda a, b: concat([a, b]),
    "sum": Value.__add__,
    "mul": Value.__mul__,
    "ave": lambda a, b: (a + b) / 2,
}

_Cell = Callable[[Value, list[Value]], list[Value]]


@layer(*GATES, roles=with_bias("kernel", "recurrent_kernel"))
def _recurrent(
    call: Call, x: Value, *, units: int, use_bias: bool, return_sequences: bool, go_backwards: bool,
    stateful: bool, return_state: bool = False, reset_after: bool = False, time_major: bool = False,
    activation: Any = None, recurrent_activation: Any = None,
) -> Value | list[Value]:  # fmt: skip
    """x is [steps, features]. A stateful layer starts where its last call ended, and any other from zero."""
    if time_major or not isinstance(x, Value):
        raise NoRule("with time_major" if time_major else "with an initial state")
    if x.rank != 2:
        raise GraphError(f"it takes steps of features, not {x.type}")
    cell, builder = _cell(call, x.shape[-1], units, reset_after), call.context.builder
    if stateful and call.layer in call.context.next_states:
        raise NoRule("that is stateful and called twice")
    first = [
        builder.state(units) if stateful else constant(np.zeros(units))
        for _ in range(2 if call.layer.kind == "LSTM" else 1)
    ]
    x, state, outputs = x.cast("float32"), first, []
    for step in reversed(range(x.shape[0])) if go_backwards else range(x.shape[0]):
        state = cell(x.select(step), state)
        outputs.append(state[0])
    if stateful:
        call.context.next_states[call.layer] = dict(zip(first, state, strict=True))
    result = stack(outputs) if return_sequences else outputs[-1]
    return [result, *state] if return_state else result


def _cell(call: Call, features: int, units: int, reset_after: bool) -> _Cell:
    kind, order = call.layer.kind, GATES[call.layer.kind]
    width = len(order) * units

    def ordered(saved: Array) -> Value:
        gates = np.split(saved.T, len(order))
        return constant(np.concatenate([gates[index] for index in order]))

    weights = [ordered(call.weight("kernel", features, width))]
    weights.append(ordered(call.weight("recurrent_kernel", units, width)))
    if (bias := call.optional("bias", *((2, width) if reset_after else (width,)))) is not None:
        weights += map(ordered, bias.reshape(-1, width))
    activation = activation_of(call)
    if kind == "SimpleRNN":
        return lambda x, state: [
            activation(layers.linear(x, *weights[::2]) + layers.linear(state[0], weights[1]))
        ]
    gate = activation_of(call, "recurrent_activation")
    if kind == "LSTM":
        return lambda x, state: list(layers.lstm_cell(x, *state, *weights, gate=gate, activation=activation))
    gru_cell = layers.gru_cell if reset_after else layers.gru_cell_reset_first
    taken = weights if reset_after else layers.split_for_reset_first(weights)
    return lambda x, state: [gru_cell(x, state[0], *taken, gate=gate, activation=activation)]


@layer("Bidirectional")
def _bidirectional(call: Call, x: Value, *, merge_mode: str | None) -> Value:
    forward, backward = call.run("layer", x), call.run("backward_layer", x)
    if merge_mode is None:
        raise NoRule("that gives several results")
    if call.layer.inner["layer"].settings["return_sequences"]:
        backward = stack([backward.select(step) for step in reversed(range(backward.shape[0]))])
    return _MERGES[merge_mode](forward, backward)
