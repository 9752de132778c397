"""The functions of layers: those of `aten.layers`, dropout and recurrent cells."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rebuild.compose import activations, layers
from rebuild.errors import GraphError, NoRule
from rebuild.graph.values import Value, stack
from rebuild.symbolic_torch.aten.layers import PUBLIC, RULES, Sizes, normalized_rows
from rebuild.symbolic_torch.refusals import refuse_sampling
from rebuild.symbolic_torch.tensors import Function, Tensor, Unknown, promoted


def on_values(rule: Function, /, *args: Any, **keywords: Any) -> Any:
    """Apply a rule over values to floating-point tensors. Each of its results is a new tensor."""
    tensors: list[Tensor] = []

    def unwrapped(given: Any) -> Any:
        if isinstance(given, Tensor):
            tensors.append(given)
            return given.read()
        is_flat = isinstance(given, list | tuple) and not any(isinstance(x, list | tuple) for x in given)
        return list(map(unwrapped, given)) if is_flat else given

    values, settings = list(map(unwrapped, args)), {key: unwrapped(given) for key, given in keywords.items()}
    if "float" not in (dtype := promoted(*tensors)):
        raise NoRule(f"in {dtype}")
    result = rule(*values, **settings)
    return (
        Tensor.of(result, dtype) if isinstance(result, Value) else tuple(Tensor.of(x, dtype) for x in result)
    )


def _adaptive_max_pool(axes: int, input: Tensor, output_size: Sizes) -> tuple[Tensor, Unknown]:
    (pooled,) = on_values(RULES[f"adaptive_max_pool{axes}d"], input, output_size)
    return pooled, Unknown("indices")


def _rms_norm(input: Tensor, normalized_shape: Sizes, weight: Any = None, eps: float | None = None) -> Any:
    def rule(x: Value, scale: Value | None) -> Value:
        epsilon = layers.default_rms_epsilon(input.dtype) if eps is None else eps
        y = layers.rms_norm(normalized_rows(x, normalized_shape), epsilon).reshape(*x.shape)
        return y if scale is None else y * scale

    return on_values(rule, input, weight)


def _cross_entropy(
    input: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Value:
    """A trace of a Bernoulli head calls this, for the log-probability."""
    if weight or pos_weight or reduction:
        raise NoRule("with weights or a reduction")
    return (1.0 - target) * input - activations.log_sigmoid(input)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        refuse_sampling("dropout in training mode")
    return input


def _step(kind: str, x: Value, state: Sequence[Value], weights: Sequence[Any]) -> tuple[Value, ...]:
    """The next h, and for an LSTM the next c."""
    fits = all(part.rank == 2 and part.shape[0] == x.shape[0] for part in (x, *state))
    if not fits or len(state) != (2 if kind == "lstm" else 1):
        raise GraphError(f"{x.type} does not fit a state of {state[0].type}")
    if len(weights) > 4 or any(weight.rank != 2 for weight in weights[:2]):
        raise NoRule("with projections")
    if kind == "lstm":
        return layers.lstm_cell(x, state[0], state[1], *weights)
    if kind == "gru":
        return (layers.gru_cell(x, state[0], *weights),)
    total = layers.linear(x, *weights[::2]) + layers.linear(state[0], *weights[1::2])
    return (activations.tanh(total) if kind == "rnn_tanh" else activations.relu(total),)


def _cell(
    kind: str, input: Value, hx: Any, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None
) -> Any:
    weights = w_ih, w_hh, b_ih, b_hh
    return _step(kind, input, hx, weights) if kind == "lstm" else _step(kind, input, [hx], weights)[0]


def _recurrent(
    kind: str, input: Value, hx: Any, params: list[Value], has_biases: bool, num_layers: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Value, ...]:  # fmt: skip
    if train and dropout and num_layers > 1:
        refuse_sampling("dropout in training mode")
    count, parts = len(layers.cell_weights(has_biases)), hx if kind == "lstm" else [hx]
    if bidirectional or not isinstance(params, list) or len(params) != count * num_layers:
        raise NoRule("in both directions, with projections, or on packed sequences")
    if input.rank != 3 or any(part.rank != 3 or part.shape[0] != num_layers for part in parts):
        raise GraphError(f"{input.type} does not fit a state of {parts[0].type}")
    time = 1 if batch_first else 0
    steps, last = [input.select(index, time) for index in range(input.shape[time])], []
    for layer in range(num_layers):
        carried = tuple(part.select(layer) for part in parts)
        for index, step in enumerate(steps):
            carried = _step(kind, step, carried, params[layer * count : (layer + 1) * count])
            steps[index] = carried[0]
        last.append(carried)
    return stack(steps, time), *(stack(layered) for layered in zip(*last, strict=True))


RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")

FUNCTIONS: dict[str, Function] = {
    **{name: partial(on_values, rule) for name, rule in PUBLIC.items()},
    **{kind: partial(on_values, partial(_recurrent, kind)) for kind in RECURRENT},
    **{f"{kind}_cell": partial(on_values, partial(_cell, kind)) for kind in RECURRENT},
    **{f"adaptive_max_pool{axes}d": partial(_adaptive_max_pool, axes) for axes in (1, 2)},
    **{name + ending: _dropout for name in DROPOUTS for ending in ("", "_")},
    "binary_cross_entropy_with_logits": partial(on_values, _cross_entropy),
    "rms_norm": _rms_norm,
}
