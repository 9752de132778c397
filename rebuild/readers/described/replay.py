"""Replays a descriptor through the graph's builder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import UNSET

from rebuild.errors import GraphError, Remedy
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, NEXT_STATE, Array, DType, Role
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.described import form, nodes
from rebuild.readers.described.form import PREVIOUS
from rebuild.readers.described.nodes import ValueOrArray
from rebuild.readers.described.normaliser import Normaliser
from rebuild.readers.described.parsing import Mistake, nearest
from rebuild.readers.described.tensors import Tensors, is_kernel

_INFINITIES = ("inf", "-inf")
_ROLES: dict[str, Role] = {"obs": "observation", "action_mask": "action_mask", "state": "state"}
_WEIGHTED = ("linear", "conv2d", "layer_norm", "lstm", "gru")


class Replay:
    def __init__(self, tensors: Tensors, normaliser: Normaliser) -> None:
        self._tensors, self._normaliser = tensors, normaliser
        self._builder = Builder()
        self._results: list[Value] = []
        """The value of each input, and then of each node."""
        self._names: dict[str, int] = {}
        self._read: set[int] = set()
        self._constants: dict[tuple[str, bool], Value] = {}
        self._state: Value | None = None

    def graph(self, descriptor: form.DescribedPolicy, options: Options) -> Graph:
        for index, port in enumerate(descriptor.inputs):
            self._input(port, f"inputs[{index}]")
        self._normaliser.check_all_applied()
        observations = [
            i for i, port in enumerate(descriptor.inputs) if _role(port) in ("observation", "entry")
        ]
        if len(observations) == 1:
            self._names[PREVIOUS] = observations[0]
        for index, node in enumerate(descriptor.nodes):
            self._node(node, f"nodes[{index}]")
        outputs = (form.DescribedOutput(name=ACTION),) if descriptor.outputs is UNSET else descriptor.outputs
        results = self._outputs(outputs)
        for index, node in enumerate(descriptor.nodes):
            if len(descriptor.inputs) + index not in self._read:
                advice = "Name it in a later node's inputs or in an output, or remove it."
                raise Mistake(f"nodes[{index}]", f"nothing uses the result of this {node.op}", advice)
        action = results.pop(ACTION)
        stated = next(output for output in outputs if output.name == ACTION)
        space = _evident_space(action) if stated.space is None and stated.dtype is UNSET else stated.space
        chosen = options.chosen_outputs(results, "The descriptor", has_logits="log_std" not in results)
        extra_outputs = chosen if options.outputs else results
        try:
            return self._builder.finish(action, space, extra_outputs)
        except GraphError as error:
            raise Mistake("", error.problem) from None

    def _input(self, port: form.DescribedInput, where: str) -> None:
        role, builder = _role(port), self._builder
        usual: DType = "int64" if isinstance(port.space, ports.Discrete | ports.MultiDiscrete) else "float32"
        usual = "bool" if role == "action_mask" else usual
        dtype = usual if port.dtype is UNSET else port.dtype
        # Unless its role is given, an input named `noise` is an entry.
        if role != "entry" and (_ROLES | {"noise": "noise"}).get(port.name) != role:
            raise Mistake(f"{where}.name", f"{port.name!r} is not the name of the {role}")
        try:
            if role in ("observation", "entry"):
                key = port.name if role == "entry" else None
                value = builder.observation(dtype, port.shape, port.space, key=key, layout=port.layout)
                value = self._normaliser.apply(key, value)
            elif dtype != usual or port.space or port.layout:
                raise GraphError(f"the {role} is {usual}, and has no space or layout")
            elif role == "noise":
                value = builder.noise(port.shape, port.distribution or "normal")
            elif role == "state":
                value = self._state = builder.state(*port.shape)
            else:
                value = builder.action_mask(port.shape)
        except GraphError as error:
            raise Mistake(where, error.problem) from None
        self._define(port.name if port.value is UNSET else port.value, value, where)

    def _node(self, node: form.Node, where: str) -> None:
        operands = [self._operand(given, f"{where}.inputs[{i}]") for i, given in enumerate(node.inputs)]
        names = [given.tensor if isinstance(given, form.TensorName) else given for given in node.inputs]
        layer = getattr(node, "layer", UNSET)
        if layer is UNSET:
            result = self._computed(node, operands, names, where)
        elif len(operands) != 1:
            raise Mistake(f"{where}.inputs", "with `layer` there is one input, as the layer gives the others")
        else:
            result = nodes.as_value(operands[0])
            for members in self._tensors.layer(node.op, layer, f"{where}.layer"):
                tensors = self._layer_tensors(node.op, members, f"{where}.layer")
                result = self._computed(node, [result, *tensors], [names[0], *filter(None, members)], where)
        label = layer if node.name is UNSET else node.name
        if label is not UNSET and not result.label and (result.op or result.type.constant):
            result.label = label
        self._define(node.name, result, f"{where}.name")
        self._names[PREVIOUS] = len(self._results) - 1

    def _layer_tensors(self, op: str, members: Sequence[str | None], where: str) -> list[ValueOrArray]:
        """A norm that lacks its weight or bias scales by 1 and shifts by 0. Other layers just do without."""
        stand_ins = [None, None, 1.0, 0.0][-len(members) :] if op.endswith("norm") else [None] * len(members)
        return [
            np.array(stand_in) if name is None else self._tensor(name, is_kernel(name), where)
            for name, stand_in in zip(members, stand_ins, strict=True)
            if name is not None or stand_in is not None
        ]

    def _computed(self, node: form.Node, operands: list[ValueOrArray], names: list[Any], where: str) -> Value:
        try:
            result = nodes.compute(self._builder, node.op, operands, node.settings)
        except GraphError as error:
            raise self._misfit(node.op, error, operands, names, where) from None
        if result.type.constant:
            self._tensors.spend(result.size, where)
        return result

    def _misfit(
        self, op: str, error: GraphError, operands: list[ValueOrArray], names: list[Any], where: str
    ) -> Mistake:
        given = [name for name in names if isinstance(name, str) and name not in self._names]
        given = [name for name in given if name in self._tensors]
        problem = error.within(op).problem
        if given:
            problem += f" (given {', '.join(map(self._tensors.with_shape, given))})"
        shape = operands[0].shape if operands else ()
        if error.remedy is Remedy.CAST:
            return Mistake(where, problem, 'Convert it first, with {"op": "cast", "to": "float32"}.')
        if op in _WEIGHTED and len(operands) == 1:
            return Mistake(where, problem, 'Say where its tensors are, as in "layer": "net.0".')
        if given and error.remedy is Remedy.OTHER_WEIGHT and op in ("linear", "conv2d"):
            rank, axis = (2, -1) if op == "linear" else (4, -3)
            return Mistake(where, problem, self._tensors.suggest_weights(given[0], rank, shape[axis]))
        return Mistake(where, problem, self._tensors.suggest(given[-1]) if given else "")

    def _operand(self, given: form.DescribedOperand, where: str) -> ValueOrArray:
        if isinstance(given, form.TensorName):
            return self._tensor(given.tensor, given.transposed, f"{where}.tensor")
        if not isinstance(given, str) or given in _INFINITIES:
            return _literal(given, where)
        if given in self._names:
            self._read.add(self._names[given])
            return self._results[self._names[given]]
        if given == PREVIOUS:
            raise Mistake(
                where, "there is no node before it, and not exactly one observation", "Name its input."
            )
        if given not in self._tensors:
            advice = self._tensors.suggest(given, *(name for name in self._names if name != PREVIOUS))
            raise Mistake(
                where, f"{given!r} is not an input, an earlier node or a tensor of the file", advice
            )
        return self._tensor(given, False, where)

    def _tensor(self, name: str, transposed: bool, where: str) -> ValueOrArray:
        if (name, transposed) not in self._constants:
            array = self._tensors.take(name, where, transposed)
            if array.dtype == np.float64:
                return array  # `standardize` can use all of its digits.
            self._constants[name, transposed] = nodes.as_value(array)
        return self._constants[name, transposed]

    def _define(self, name: Any, value: Value, where: str) -> None:
        if name in self._names or name in (PREVIOUS, *_INFINITIES):
            raise Mistake(where, f"the name {name!r} is taken", "Give each input and node a name of its own.")
        if name is not UNSET:
            self._names[name] = len(self._results)
        self._results.append(value)

    def _outputs(self, outputs: Sequence[form.DescribedOutput]) -> dict[str, Value]:
        """The outputs by name, without the next state, which goes to the builder."""
        results: dict[str, Value] = {}
        for index, port in enumerate(outputs):
            where = f"outputs[{index}]"
            value = nodes.as_value(self._operand(port.value, f"{where}.value"))
            for field in ("dtype", "shape"):
                if getattr(port, field) not in (UNSET, getattr(value, field)):
                    raise Mistake(f"{where}.{field}", f"the value is {value.type}")
            if port.name in results or (port.space and port.name != ACTION):
                raise Mistake(where, "each output needs a name of its own, and only the action has a space")
            results[port.name] = value
        if ACTION not in results:
            advice = f"The nearest are: {', '.join(nearest(ACTION, results))}." if results else ""
            raise Mistake("outputs", f"none is named {ACTION!r}", advice)
        if (self._state is None) == (NEXT_STATE in results):
            advice = "lstm and gru nodes keep their own state, and need neither."
            raise Mistake("outputs", f"an input 'state' and an output {NEXT_STATE!r} go together", advice)
        if self._state is not None:
            try:
                self._builder.update(self._state, results.pop(NEXT_STATE))
            except GraphError as error:
                raise Mistake("outputs", error.problem) from None
        return results


def _role(port: form.DescribedInput) -> Role:
    return _ROLES.get(port.name, "entry") if port.role is UNSET else port.role


def _literal(given: Any, where: str) -> Array:
    try:
        array = np.array(given, object)
        if all(type(item) in (int, float) or item in _INFINITIES for item in array.ravel()):
            return array.astype(np.float64)
    except (ValueError, OverflowError, RuntimeError):
        pass
    raise Mistake(where, 'a list must hold numbers, "inf" and "-inf", or lists of equal length that do')


def _evident_space(action: Value) -> ports.Space | None:
    if isinstance(action.op, ops.Argmax):
        return ports.Discrete(action.operands[0].shape[action.op.axis])
    if isinstance(action.op, ops.Clip):
        low, high = (np.broadcast_to(np.asarray(bound.array), action.shape) for bound in action.operands[1:])
        return ports.Box.between(low, high)
    return None
