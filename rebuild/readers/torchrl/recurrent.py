"""One step of an LSTMModule or a GRUModule."""

from collections.abc import Callable

from rebuild.errors import UnsupportedError
from rebuild.graph import layers
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array
from rebuild.graph.values import Value
from rebuild.readers.report import TRUST_CODE
from rebuild.readers.torchrl.flow import Flow, Need
from rebuild.readers.torchrl.modules import Module, refuse, shown

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def run(flow: Flow, module: Module) -> None:
    is_lstm = module.kind == "torchrl.LSTMModule"
    (source, *reads), (target, *writes) = module.in_keys, module.out_keys
    entry, rnn = flow.entry(source), module.child("lstm" if is_lstm else "gru")
    for read, write in zip(reads[: 1 + is_lstm], writes, strict=True):
        if write != ("next", *read) or read in flow.entries:
            raise UnsupportedError(
                f"The state {shown(read)} of a {module.name} is not the one that it wrote at the last step.",
                "Give each recurrent module state keys of its own, and write each under 'next'.",
            )
        for key in (read, write):
            flow.forbid(key, f"Another module reads the state {shown(key)} of a {module.name}.")

    def step(need: Need) -> list[Value]:
        if rnn.kind not in ("nn.LSTM", "nn.GRU", "torchrl.LSTM", "torchrl.GRU"):
            refuse(rnn.cls, "The module")
        if rnn.hooks() or rnn["bidirectional"] or rnn.get("proj_size"):
            problem = f"An {module.name} that is bidirectional, or has proj_size or hooks, is not supported."
            raise UnsupportedError(problem, TRUST_CODE)
        x = entry.get(Need(width=rnn.integer("input_size"), agents=need.agents))
        for layer in range(rnn.integer("num_layers")):
            x = cell(flow.builder, is_lstm, x, lambda name: rnn.array(f"{name}_l{layer}"), rnn["bias"])  # noqa: B023
        return [x]

    flow.write([target], [entry], step)


def cell(builder: Builder, is_lstm: bool, x: Value, array: Callable[[str], Array], has_bias: bool) -> Value:
    """One layer, with state of its own. `array` gives its weights by their names in `torch.nn.LSTMCell`."""
    weights = [array(name) for name in _WEIGHTS[: 4 if has_bias else 2]]
    return layers.recurrent(builder, x, weights, is_lstm=is_lstm)
