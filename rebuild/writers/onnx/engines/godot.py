"""The model of the Sync node in Godot RL Agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from rebuild.bundle import Bundle
from rebuild.checking.actors import Runner
from rebuild.errors import UnsupportedError, listed
from rebuild.graph import reference
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array
from rebuild.writers.onnx.engines import entries
from rebuild.writers.onnx.engines.engine import BY_HAND, Engine, named
from rebuild.writers.onnx.guards import NO_ACTION, is_number
from rebuild.writers.onnx.model import assemble, declared, record_graph
from rebuild.writers.onnx.tape import Tape, integers

_OWN_NAMES = _STATE_IN, _OUTPUT, _STATE_OUT = "state_ins", "output", "state_outs"
_MARGIN = 1000.0
"""The gap between the chosen score and any other, so that a softmax gives those no chance at all."""
_ROUNDING = 1e-6
"""Bounds that were scaled to -1 and 1 in float32 can miss them by this."""


class Godot(Engine):
    name, title = "godot", "Godot RL Agents"
    opsets, default_opset, runtime = range(9, 19), 15, "ONNX Runtime 1.15.1"
    options = ("actions",)

    def __init__(self, bundle: Bundle, actions: object = None) -> None:
        given = None if actions is None else entries.parse(actions)
        super().__init__(bundle)
        self._refuse_what_it_lacks()
        if given:
            self.settings = {"actions": list(map(str, given))}
            self._entries, assumption = entries.place(given, bundle, self.action)
        else:
            self._entries, assumption = entries.only_possible(bundle, self.action)
        self.notes += [assumption] if assumption else []
        self._discrete = {entry: at.start for entry, at in self._entries.items() if entry.is_discrete}
        self._is_mixed = 0 < len(self._discrete) < len(self._entries)
        builder, floats = Builder(), {}
        for port in self.served.observations:
            floats[port.name] = builder.observation("float32", (port.type.size,), key=port.name)
            if sum(size > 1 for size in port.shape) > 1:
                self.notes.append(
                    f"The game must give {named(port)}, of shape {list(port.shape)}, row by row."
                )
        self._graph = self.flat_graph(builder, floats)
        self._width = sum(map(self._slots, self._entries))

    def _slots(self, entry: entries.Entry) -> int:
        """Beside a discrete entry, the plugin skips as many log deviations as a continuous one has means."""
        return 2 * entry.size if self._is_mixed and not entry.is_discrete else entry.size

    def _refuse_what_it_lacks(self) -> None:
        graph, action = self.served, self.action
        beyond = np.flatnonzero(np.maximum(-action.low, action.high) > 1 + _ROUNDING)
        # The advice below names options that do not go with a controller.
        if self.bundle.built_controller and (graph.state or beyond.size):
            raise UnsupportedError(
                f"This controller keeps a state, and {self.title} carries nothing from one step to the next."
                if graph.state
                else f"This controller's joint targets go beyond -1 and 1, where {self.title} clamps them.",
                BY_HAND,
            )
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
        if self.settings:
            actions = f"{listed(self._entries, len(self._entries))}, in that order"
        elif action.branches:
            actions = f"discrete actions of size {listed(action.branches)}, in that order"
        else:
            actions = f"only continuous actions, whose sizes add up to {action.width}"
        needs = [f"get_obs() must give exactly {keys}.", f"get_action_space() must have {actions}."]
        if self._is_mixed or any(entry.size > 2 for entry in self._discrete):
            needs.append("These actions need a plugin from April 2024 or later.")
        return needs

    def assumptions(self, opset: int) -> list[str]:
        remarks = list(self.notes)
        if [port.name for port in self._graph.inputs] != ["obs"]:
            remarks.append("Keys other than 'obs' need a plugin from April 2025 or later.")
        return remarks

    def model(self, opset: int) -> onnx.ModelProto:
        ports = self._graph.inputs
        tape = Tape(self._graph, opset, [port.name for port in ports], _OWN_NAMES)
        (action,) = record_graph(tape)
        tape.name_outputs({_OUTPUT: self._output(tape, action), _STATE_OUT: _STATE_IN})
        inputs = [declared(port.name, "float32", port.shape) for port in ports]
        inputs.append(declared(_STATE_IN, "float32", ()))
        outputs = [declared(_OUTPUT, "float32", (self._width,)), declared(_STATE_OUT, "float32", ())]
        return assemble(tape, self.description(opset), inputs, outputs)

    def _output(self, tape: Tape, action: str) -> str:
        """The slots of each entry in the game's order, from the flat action in the order of training."""
        if not self._discrete:
            order = [element for place in self._entries.values() for element in place]
            return action if order == sorted(order) else tape("Gather", action, integers(*order), axis=1)
        choices = tape("Gather", action, integers(*self._discrete.values()), axis=1)
        if not self.action.branches:
            is_on = tape.cast(tape("Greater", choices, 0.0), "int64")
            choices = tape("Where", is_number(tape, choices), is_on, np.array(NO_ACTION, np.int64))
        scores = _scores(tape, choices, [entry.size for entry in self._discrete])
        if not self._is_mixed:
            return scores
        order, next_score = [], self.action.width
        for entry, place in self._entries.items():
            if entry.is_discrete:
                order += range(next_score, next_score + entry.size)
                next_score += entry.size
            else:
                order += [*place, *place]  # The second time only fills the slots that are skipped.
        return tape("Gather", tape("Concat", action, scores, axis=1), integers(*order), axis=1)

    def runner(self, session: Any) -> Runner:
        keys = [port.name for port in self.served.observations]
        # The plugin tells from the declared width whether there are deviations to skip.
        outputs = {port.name: (port.type, port.shape[1:]) for port in session.get_outputs()}
        is_declared = outputs.get(_OUTPUT) == ("tensor(float)", [self._width])
        self.require(is_declared, f"its output is not declared as {self._width} floats")

        def act(*sample: Array) -> Array:
            feeds = {key: np.float32(x).reshape(1, -1) for key, x in zip(keys, sample, strict=True)}
            (output,), _ = session.run([_OUTPUT, _STATE_OUT], feeds | {_STATE_IN: np.ones(1, np.float32)})
            return self._read(output)

        def run(feeds: Sequence[Array]) -> list[Array]:
            rows = np.stack([act(*sample) for sample in zip(*feeds, strict=True)])
            if self._discrete and not self.action.branches:
                # A choice keeps only the sign of its element. So it stands for the number on that side of
                # zero which is nearest to the policy's own.
                at = list(self._discrete.values())
                own = reference.run(self.served, feeds)[0].reshape(rows.shape)[:, at]
                rows[:, at] = np.where(rows[:, at], np.maximum(own, 0), np.minimum(own, 0))
            return [self.action.restore(rows)]

        return run

    def _read(self, output: Array) -> Array:
        """What the plugin gives the game, in the order of training."""
        row = np.zeros(self.action.width, np.float32)
        for entry, place in self._entries.items():
            slots, output = output[: entry.size], output[self._slots(entry) :]
            row[place] = self._choice(slots) if entry.is_discrete else np.clip(slots, -1, 1)
        return row

    def _choice(self, scores: Array) -> int:
        best = int(scores.argmax())
        first_slot, best_above_zero = np.round(scores[0]), best if scores[best] > 0 else 0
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
