"""The model of the Sync node in Godot RL Agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from rebuild.bundle import Bundle
from rebuild.checking.exports import Runner
from rebuild.errors import UnsupportedError, listed
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array
from rebuild.writers.onnx.engines.engine import BY_HAND, Engine, named
from rebuild.writers.onnx.model import assemble, declared, record_graph
from rebuild.writers.onnx.tape import Tape

_OWN_NAMES = _STATE_IN, _OUTPUT, _STATE_OUT = "state_ins", "output", "state_outs"
_MARGIN = 1000.0
"""Between the chosen score and any other, so that a softmax gives those no chance at all."""
_ROUNDING = 1e-6
"""Bounds that were scaled to -1 and 1 in float32 can miss them by this."""


class Godot(Engine):
    name, title = "godot", "Godot RL Agents"
    opsets, default_opset, runtime = range(9, 19), 15, "ONNX Runtime 1.15.1"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._refuse_what_it_lacks()
        builder, floats = Builder(), {}
        for port in self.served.observations:
            floats[port.name] = builder.observation("float32", (port.type.size,), key=port.name)
            if sum(size > 1 for size in port.shape) > 1:
                self.notes.append(
                    f"The game must give {named(port)}, of shape {list(port.shape)}, row by row."
                )
        self._graph = self.around(builder, floats)
        self._width = sum(self.action.branches) or self.action.width

    def _refuse_what_it_lacks(self) -> None:
        graph, action = self.served, self.action
        if graph.state:
            raise UnsupportedError(
                f"This policy keeps a state of {graph.state.type.size} numbers, for its memory or its "
                f"stacked frames, and {self.title} carries nothing from one step to the next.",
                f"{BY_HAND} For frames, you can also leave out --frame-stack, and stack them in get_obs().",
            )
        if graph.mask:
            raise UnsupportedError(f"This policy takes an action mask, and {self.title} gives none.", BY_HAND)
        for port in graph.observations:
            if len(port.shape) > 2:
                problem = f"{self.title} gives a model no images, and {named(port)} is {port.type}."
                raise UnsupportedError(problem, BY_HAND)
            if port.name in ("", *_OWN_NAMES):
                problem = f"{self.title} cannot feed the key {port.name!r}: no input can have that name."
                raise UnsupportedError(problem, BY_HAND)
        beyond = np.flatnonzero(np.maximum(-action.low, action.high) > 1 + _ROUNDING)
        if not action.branches and beyond.size:
            low, high = action.low[at := beyond[0]], action.high[at]
            raise UnsupportedError(
                f"{self.title} clamps actions to -1 and 1, and element {at} of this one is from {low:.7g} "
                f"to {high:.7g}.",
                "Extract it with --action-scale and --action-offset to fit that range, and scale it back in "
                "the game."
                if np.isfinite(high - low)
                else "If training clamped it so too, say that in Python: with m = policy.to_torch(), export "
                "rebuild.extract(lambda obs: m(obs).clamp(-1, 1), example=obs).",
            )

    def needs(self) -> list[str]:
        ports, action = self._graph.inputs, self.action
        keys = listed(f"{port.name!r} of size {port.type.size}" for port in ports)
        actions = (
            f"discrete actions of size {listed(action.branches)}, in that order"
            if action.branches
            else f"only continuous actions, whose sizes add up to {action.width}"
        )
        return [f"get_obs() must give exactly {keys}.", f"get_action_space() must have {actions}."]

    def assumptions(self, opset: int) -> list[str]:
        action, remarks = self.action, list(self.notes)
        if not action.branches and (action.low == -1).all() and (action.high == 1).all():
            remarks.append(
                "If the game also has discrete actions, which training turned into continuous ones, the "
                "plugin will misread this file."
            )
        if [port.name for port in self._graph.inputs] != ["obs"]:
            remarks.append("Keys other than 'obs' need a plugin from April 2025 or later.")
        return remarks

    def model(self, opset: int) -> onnx.ModelProto:
        ports = self._graph.inputs
        tape = Tape(self._graph, opset, [port.name for port in ports], _OWN_NAMES)
        (action,) = record_graph(tape)
        output = _scores(tape, action, self.action.branches) if self.action.branches else action
        tape.name_outputs({_OUTPUT: output, _STATE_OUT: _STATE_IN})
        inputs = [
            *(declared(it.name, "float32", it.shape) for it in ports),
            declared(_STATE_IN, "float32", ()),
        ]
        outputs = [declared(_OUTPUT, "float32", (self._width,)), declared(_STATE_OUT, "float32", ())]
        return assemble(tape, self.description(opset), inputs, outputs)

    def runner(self, session: Any) -> Runner:
        keys, branches = [port.name for port in self.served.observations], self.action.branches
        # The plugin tells from the declared width whether there are deviations to skip.
        outputs = {it.name: (it.type, it.shape[1:]) for it in session.get_outputs()}
        is_declared = outputs.get(_OUTPUT) == ("tensor(float)", [self._width])
        self.require(is_declared, f"its output is not declared as {self._width} floats")

        def act(*sample: Array) -> Array:
            feeds = {key: np.float32(x).reshape(1, -1) for key, x in zip(keys, sample, strict=True)}
            (output,), _ = session.run([_OUTPUT, _STATE_OUT], feeds | {_STATE_IN: np.ones(1, np.float32)})
            if not branches:
                return np.asarray(np.clip(output, -1, 1))
            return np.array([self._choice(it) for it in np.split(output, np.cumsum(branches)[:-1])])

        return lambda feeds: [self.action.restore(np.stack([act(*it) for it in zip(*feeds, strict=True)]))]

    def _choice(self, scores: Array) -> int:
        best = int(scores.argmax())
        first_slot, best_above_zero = np.round(scores[0]), best * (scores[best] > 0)
        is_certain = np.exp(np.float64(scores) - scores[best]).sum() == 1
        agree = first_slot == best_above_zero == best and is_certain
        self.require(agree, "not every version of the plugin would take the same discrete action")
        return best


def _scores(tape: Tape, choices: str, branches: Sequence[int]) -> str:
    """The oldest plugin takes a branch's first slot as the choice. Later ones take the largest slot, or the
    largest above zero, or sample. So slot 0 holds the choice, and any other chosen slot far more."""
    # Any scores would be read as an action, so the index of a faulty row must make the call fail.
    numbers = tape("Gather", np.arange(max(branches), dtype=np.float32), choices, axis=0)
    tape.nodes[-1].name = "no action: the observation holds NaN or a bad index"
    chosen = tape("Gather", numbers, np.repeat(np.arange(len(branches), dtype=np.int64), branches), axis=1)
    slots = np.concatenate([np.arange(size, dtype=np.float32) for size in branches])
    is_chosen = tape("Less", tape("Abs", tape("Sub", chosen, slots)), 0.5)
    return tape("Where", slots == 0, chosen, tape("Where", is_chosen, slots + _MARGIN, -_MARGIN))
