"""The model of Behavior Parameters in Unity ML-Agents, from package 2.0 on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from rebuild import limits
from rebuild.bundle import Bundle
from rebuild.checking.actors import Runner
from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array, Shape
from rebuild.options import is_size
from rebuild.passes.record import Wrapping
from rebuild.writers.onnx.engines.engine import BY_HAND, Engine, named
from rebuild.writers.onnx.engines.sensors import match, written
from rebuild.writers.onnx.model import assemble, declared, record_graph
from rebuild.writers.onnx.tape import BARRACUDA_OPSET, Tape

_MASKS, _MEMORY_IN, _MEMORY_OUT = "action_masks", "recurrent_in", "recurrent_out"
_MODEL_VERSION = 3
_MOST_AXES, _BARRACUDA_ONE_HOT_AXES = 8, 4
"""The most axes that Unity takes, counting the batch axis."""


class MLAgents(Engine):
    name, title = "ml-agents", "ML-Agents"
    opsets, default_opset, runtime = range(9, 16), BARRACUDA_OPSET, "Barracuda or Sentis"
    options = ("sensors", "branches")

    def __init__(self, bundle: Bundle, sensors: object = None, branches: object = None) -> None:
        shapes, sizes = _shapes("sensors", sensors, 3), [size for (size,) in _shapes("branches", branches, 1)]
        super().__init__(bundle, tuple(sizes))
        self.settings = {"sensors": shapes or None, "branches": sizes or None}
        graph, action = self.served, self.action
        if graph.mask and (action.is_split or graph.mask.type.size != sum(action.branches)):
            has = f"branches of {listed(action.branches)}" if action.branches else "a continuous action"
            raise UnsupportedError(
                f"ML-Agents masks each choice of each branch on its own, and this policy's mask of "
                f"{graph.mask.type.size} entries does not do that for {has}.",
                "Leave out --branches, and give the agent one branch." if action.is_split else BY_HAND,
            )
        self._sensors, self._groups = match(graph, shapes)
        builder = Builder()
        fed = {name: builder.observation("float32", shape, key=name) for name, shape in self._sensors.items()}
        floats = {group.port.name: group.observation(fed) for group in self._groups}
        self._graph = self.flat_graph(builder, floats)

        self._memory = graph.state.type.size if graph.state else 0
        kind, size = ("discrete", [action.branches]) if action.branches else ("continuous", [action.width])
        # Unity's checkbox Deterministic Inference picks one of these two outputs.
        self._actions = [f"{kind}_actions", f"deterministic_{kind}_actions"]
        self._constants = {
            "version_number": np.array([_MODEL_VERSION], np.float32),
            "memory_size": np.array([self._memory], np.float32),
            f"{kind}_action_output_shape": np.array(size, np.float32),
        }
        self._inputs = dict(self._sensors)
        self._inputs |= {_MASKS: (sum(action.branches),)} if action.branches else {}
        self._inputs |= {_MEMORY_IN: (1, self._memory)} if self._memory else {}

    def needs(self) -> list[str]:
        action, sensors = self.action, listed(map(written, self._sensors.values()))
        actions = (
            f"discrete branches of size {listed(action.branches)}"
            if action.branches
            else f"continuous actions of size {action.width}"
        )
        return [f"The agent must have sensors of size {sensors} and {actions}."]

    def assumptions(self, opset: int) -> list[str]:
        graph, action, sensors, remarks = self.served, self.action, self._sensors, []
        if len(self._groups) > 1:
            uses = (f"{' + '.join(group.sensors)} for {named(group.port)}" for group in self._groups)
            order = ", ".join(uses)
            remarks.append(f"Unity numbers the sensors in the order of their names. The file takes {order}.")
        if unread := [name for name in sensors if all(name not in group.sensors for group in self._groups)]:
            remarks.append(f"The policy does not read {listed(unread)}.")
        remarks += [note for group in self._groups for note in group.notes()] + self.notes
        if action.branches and not graph.mask:
            remarks.append("The policy takes no mask, so it may choose an action that the game has masked.")
        if not action.branches and ((action.low < -1) | (action.high > 1)).any():
            bounds = f"{action.low.min():g} to {action.high.max():g}"
            remarks.append(f"Many games expect actions from -1 to 1. These can be from {bounds}.")
        if Wrapping.of(self.bundle).frames:
            remarks.append(
                "The file stacks the frames itself. Leave Unity's own stacking as it was in training."
            )
        if self._memory:
            remarks.append(
                "Call RequestDecision() in OnEpisodeBegin(). Otherwise ML-Agents may start an episode with "
                "the memory of one step on an observation of zeros."
            )
        if opset != BARRACUDA_OPSET:
            remarks.append(f"ML-Agents 2 runs models in Barracuda, which needs --opset {BARRACUDA_OPSET}.")
        return remarks

    def model(self, opset: int) -> onnx.ModelProto:
        graph = self._graph
        self._check_axes(opset)
        by_role = {"action_mask": _MASKS, "state": _MEMORY_IN}
        names = [by_role.get(port.role, port.name) for port in graph.inputs]
        tape = Tape(graph, opset, names, [_MASKS, _MEMORY_OUT, *self._actions, *self._constants])
        if mask := graph.mask:
            tape.convert(mask, lambda given: tape("Greater", tape.reshape(given, mask.shape), 0.5))
        if state := graph.state:
            tape.convert(state, lambda given: tape.reshape(given, state.shape))
        action, *memory = record_graph(tape)
        results = dict.fromkeys(self._actions, action)
        outputs = [declared(name, graph.action.dtype, graph.action.shape) for name in self._actions]
        if memory:
            results[_MEMORY_OUT] = tape.reshape(memory[0], self._inputs[_MEMORY_IN])
            outputs.append(declared(_MEMORY_OUT, "float32", self._inputs[_MEMORY_IN]))
        tape.name_outputs(results)
        inputs = [declared(name, "float32", shape) for name, shape in self._inputs.items()]
        constants = [declared(name, "float32", x.shape, batched=False) for name, x in self._constants.items()]
        model = assemble(tape, self.description(opset), inputs, constants + outputs)
        # Barracuda looks the constants up among the stored tensors.
        for name, constant in self._constants.items():
            model.graph.initializer.append(numpy_helper.from_array(constant, name))
        return model

    def _check_axes(self, opset: int) -> None:
        for node in self._graph.nodes:
            is_barracudas = isinstance(node, ops.OneHot) and opset == BARRACUDA_OPSET
            most = _BARRACUDA_ONE_HOT_AXES if is_barracudas else _MOST_AXES
            if (axes := self._graph.types[node.name].rank + 1) > most:
                problem = f"The node {node.name!r} has {axes} axes with the batch, and Unity takes {most}."
                newer = "Pass --opset 15, which needs ML-Agents 3 or later."
                raise UnsupportedError(problem, newer if is_barracudas else "Use `rebuild c`.")

    def runner(self, session: Any) -> Runner:
        graph, flat, branches = self.served, self._graph.action, self.action.branches
        inputs = {port.name: (port.type, *port.shape[1:]) for port in session.get_inputs()}
        wanted = {name: ("tensor(float)", *shape) for name, shape in self._inputs.items()}
        self.require(inputs == wanted, f"its inputs are not {listed(wanted)}, with the sizes that it records")
        fetched = [*self._constants, *self._actions, *([_MEMORY_OUT] if graph.state else [])]

        def run(batches: Sequence[Array]) -> list[Array]:
            rows = len(batches[0])
            given = {port.value: x for port, x in zip(graph.inputs, batches, strict=True)}
            # Ones allow every action. They also stand in for the sensors that the policy does not read.
            feeds = {name: np.ones((rows, *shape), np.float32) for name, shape in self._inputs.items()}
            for group in self._groups:
                feeds |= group.sensed(given[group.port.value])
            for name, port in ((_MASKS, graph.mask), (_MEMORY_IN, graph.state)):
                if port:
                    feeds[name] = given[port.value].astype(np.float32).reshape(feeds[name].shape)
            got = dict(zip(fetched, session.run(fetched, feeds), strict=True))
            for name, constant in self._constants.items():
                self.require(_same(got[name], constant), f"its {name} is not {constant.tolist()} in floats")
            action, other = (got[name] for name in self._actions)
            self.require(_same(action, other), f"its {' and '.join(self._actions)} differ")
            fits = (action.dtype, action.shape) == (flat.dtype, (rows, *flat.shape))
            is_choice = fits and (not branches or ((action >= 0) & (action < branches)).all())
            within = ", within the branches" if branches else ""
            self.require(is_choice, f"its action is not {flat.type}{within}")
            return [self.action.restore(action), *([got[_MEMORY_OUT][:, 0]] if graph.state else [])]

        return run


def _same(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=True)


def _shapes(option: str, given: object, most_axes: int) -> list[Shape]:
    """The shapes in an option's list, in which a bare size is a shape of one axis."""
    items = given if isinstance(given, Sequence) else []
    shapes = [item if isinstance(item, Sequence) else [item] for item in items]
    fit = shapes and all(0 < len(shape) <= most_axes and all(map(is_size, shape)) for shape in shapes)
    if given is not None and not fit:
        example = "56,56,4, or 3x84x84,4 with a camera" if most_axes > 1 else "3,2"
        problem = f"--{option} must be a list of positive sizes, not {given!r}."
        advice = f"Write it as {example}. In Python, give a list, with a tuple for a shape."
        raise OptionError(problem, advice)
    if any(math.prod(map(int, shape)) > limits.VALUE_ELEMENTS for shape in shapes):
        problem = f"One of the --{option} is past the limit of {limits.VALUE_ELEMENTS:,} elements."
        raise OptionError(problem, "Give the sizes that the agent has in Unity.")
    return [tuple(map(int, shape)) for shape in shapes]
