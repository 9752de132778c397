"""One step of an LSTMModule or a GRUModule."""

from rebuild.compose import layers
from rebuild.errors import UnsupportedError
from rebuild.graph.values import Value
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.torch_modules import Module, refuse
from rebuild.readers.torchrl import attributes
from rebuild.readers.torchrl.flow import Flow, ShapeHint


def run(flow: Flow, module: Module) -> None:
    is_lstm = module.kind == "torchrl.LSTMModule"
    (source, *reads), (target, *writes) = module.in_keys, module.out_keys
    entry, rnn = flow.entry(source), module.child("lstm" if is_lstm else "gru")
    states = reads[:2] if is_lstm else reads[:1]
    for read, write in zip(states, writes, strict=True):
        if write not in (read, ("next", *read)) or read in flow.entries:
            raise UnsupportedError(
                f"The state {shown(read)} of a {module.name} is not the one that it wrote at the last step.",
                "Give each recurrent module state keys of its own, and write each back or under 'next'.",
            )
        for key in (read, write):
            flow.forbid(key, f"Another module reads the state {shown(key)} of a {module.name}.")
        flow.states[read] = write, flow.entries[write]

    def step(hint: ShapeHint) -> list[Value]:
        if rnn.kind not in ("nn.LSTM", "nn.GRU", "torchrl.LSTM", "torchrl.GRU"):
            refuse(rnn.cls, "The module")
        attributes.check_plain(rnn)
        _check_carried(flow, module, states)
        if module.get("_recurrent_mode"):
            flow.notes.specific.append(
                f"The {module.name} was saved in recurrent mode, where a batch holds an episode's steps. The "
                "export takes one step at a time, as under `set_recurrent_mode(False)`."
            )
        x = entry.get(ShapeHint(width=rnn.integer("input_size"), agents=hint.agents))
        for layer in range(rnn.integer("num_layers")):
            weights = [rnn.array(f"{name}_l{layer}") for name in layers.cell_weights(rnn["bias"])]
            x = layers.recurrent(flow.builder, x, weights, is_lstm=is_lstm)
        return [x]

    flow.write([target], [entry], step)


def _check_carried(flow: Flow, module: Module, states: list[Key]) -> None:
    """Refuse a state that the next step would not find as it was left. For after every module has run."""
    for write, left in (flow.states[key] for key in states):
        if flow.entries.get(write) is not left or write in flow.removed:
            raise UnsupportedError(
                f"The state {shown(write)} of a {module.name} is overwritten, or dropped as by "
                "select_out_keys, before the next step.",
                "Save the policy so that it gives its state unchanged.",
            )
