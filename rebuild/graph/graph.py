"""The frozen graph, and the one validation that every graph passes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast, get_args

import msgspec
import numpy as np

from rebuild import limits
from rebuild.errors import GraphError, TooLarge
from rebuild.graph import ops
from rebuild.graph.ports import ACTION, NEXT_STATE, Array, DType, Input, Output, Port, Type

# Names end up in generated code. Only the `name` of an input is free text.
_VALUE_NAME = re.compile(r"[a-z][a-z0-9_]{0,79}(\.[a-z][a-z0-9_]{0,39})?")
_OUTPUT_NAME = re.compile(r"[a-z][a-z0-9_]{0,79}")
_ROLE_ORDER = re.compile(r"(observation |(entry )+)(action_mask )?(noise )?(state )?")


@dataclass(frozen=True, eq=False)
class Graph:
    """A valid computation over one sample. Creating an invalid one raises GraphError.

    The inputs are the observation or its entries sorted by key, then the mask, the noise and the state.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    nodes: tuple[ops.Op, ...]
    tensors: Mapping[str, Array]
    types: dict[str, Type] = field(init=False, default_factory=dict)
    """The type of every input, tensor and node, by name."""

    def __post_init__(self) -> None:
        if len(self.nodes) > limits.NODES:
            raise GraphError(f"The graph has more than {limits.NODES:,} nodes, which is the limit.")
        for port in self.inputs:
            self._define(port.value, port.type)
        for name, tensor in self.tensors.items():
            self._define(name, _tensor_type(name, tensor))
        for index, node in enumerate(self.nodes):
            try:
                self._define(node.name, self._node_type(node))
            except GraphError as error:
                raise GraphError(f"nodes[{index}] ({node.kind()} {node.name!r}): {error.problem}") from None
        if self.elements > limits.GRAPH_ELEMENTS:
            raise GraphError(f"its values are past the limit of {limits.GRAPH_ELEMENTS:,} elements in all")
        self._check_inputs()
        self._check_outputs()

    def __reduce__(self) -> tuple[Any, ...]:
        # As JSON, like a bundle. msgspec leaves out a default only if it is the very object, so an
        # unpickled copy of one would be written out, and change the fingerprint.
        return _unpickled, (msgspec.json.encode((self.inputs, self.outputs, self.nodes)), self.tensors)

    @property
    def elements(self) -> int:
        """The size of all inputs and computed values for one sample."""
        return sum(type.size for type in self.types.values() if not type.constant)

    @cached_property
    def observations(self) -> tuple[Input, ...]:
        return tuple(port for port in self.inputs if port.role in ("observation", "entry"))

    @cached_property
    def takes_dict(self) -> bool:
        return self.inputs[0].role == "entry"

    @cached_property
    def mask(self) -> Input | None:
        return next((port for port in self.inputs if port.role == "action_mask"), None)

    @cached_property
    def noise(self) -> Input | None:
        return next((port for port in self.inputs if port.role == "noise"), None)

    @cached_property
    def state(self) -> Input | None:
        return next((port for port in self.inputs if port.role == "state"), None)

    @property
    def action(self) -> Output:
        return self.outputs[0]

    @cached_property
    def producers(self) -> dict[str, ops.Op]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def users(self) -> dict[str, list[ops.Op]]:
        """For each name, the nodes that read it: once for each time that they do."""
        users: dict[str, list[ops.Op]] = {name: [] for name in self.types}
        for node in self.nodes:
            for name in node.inputs:
                users[name].append(node)
        return users

    def last_read_by(self, node: ops.Op) -> list[str]:
        """The operands of a node that no later node reads."""
        return [name for name in dict.fromkeys(node.inputs) if self.users[name][-1] is node]

    @cached_property
    def nan_checks(self) -> dict[str, tuple[str, ...]]:
        """The nodes that would turn NaN into a plausible result, each with the operands that must hold none.

        Every target refuses a NaN there. They are each arg-max and top-k, each cast of a float to an integer,
        and each test whose answer is given out. A test that only selects among computed floats is no choice,
        and nor is one that looks for broken numbers on purpose.
        """
        given_out = self._given_out()
        nan_checks = {}
        for node in self.nodes:
            result = self.types[node.name].dtype
            floats = tuple(name for name in self._computed(node) if self.types[name].dtype == "float32")
            is_answer = result == "bool" and node.name in given_out and not self._is_finite_test(node)
            if floats and (result == "int64" or is_answer):
                nan_checks[node.name] = floats
        return nan_checks

    def unsound_tensor(self) -> str | None:
        """The name of a tensor that holds NaN, or infinity where that makes no sense."""
        # Infinity is a fair bound, and a fair filler for a score that is masked out.
        bounds = ops.Clip | ops.Where | ops.Maximum | ops.Minimum | ops.Comparison
        for name, tensor in self.tensors.items():
            may_be_infinite = all(isinstance(node, bounds) for node in self.users[name])
            if np.isnan(tensor).any() if may_be_infinite else not np.isfinite(tensor).all():
                return name
        return None

    def _computed(self, node: ops.Op) -> list[str]:
        return [name for name in dict.fromkeys(node.inputs) if not self.types[name].constant]

    def _is_finite_test(self, node: ops.Op) -> bool:
        """Whether a node compares a value with itself or with infinity, as isnan and isfinite do."""
        if not isinstance(node, ops.Comparison):
            return False
        stored = [self.tensors[name] for name in node.inputs if name in self.tensors]
        return len(set(node.inputs)) == 1 or any(np.isinf(tensor).all() for tensor in stored)

    def _given_out(self) -> set[str]:
        """The values that reach an output before they are mixed with a float in which NaN could show."""
        decided = {self.mask.value} if self.mask else set()
        for node in self.nodes:
            if self.types[node.name].dtype != "float32" or decided.issuperset(self._computed(node)):
                decided.add(node.name)
        given_out = {port.value for port in self.outputs}
        for node in reversed(self.nodes):
            computed = self._computed(node)
            is_layer = isinstance(node, ops.Linear | ops.Conv2d | ops.Matmul)
            is_test = self._is_finite_test(node)
            unmixed = isinstance(node, ops.Concat) or (len(computed) == 1 and not is_layer)
            if node.name in given_out and (node.name in decided or unmixed) and not is_test:
                given_out.update(computed)
        return given_out

    def _define(self, name: str, type: Type) -> None:
        if not _VALUE_NAME.fullmatch(name):
            raise GraphError(f"{name!r} is not a valid name: use lower-case letters, digits and _")
        if name in self.types:
            raise GraphError(f"the name {name!r} is used twice")
        check_size(type)
        self.types[name] = type

    def _node_type(self, node: ops.Op) -> Type:
        for name in node.inputs:
            if name not in self.types:
                raise GraphError(f"{name!r} is not an input, a tensor or an earlier node")
        operands = [self.types[name] for name in node.inputs]
        result = node.result_type(*operands)
        if all(operand.constant for operand in operands) and not isinstance(node, ops.Broadcast):
            raise GraphError("all of its inputs are stored tensors")
        if isinstance(node, ops.Gather) and operands[1].constant:
            indices = self.tensors[node.inputs[1]]
            if indices.min() < 0 or indices.max() >= operands[0].shape[node.axis]:
                raise GraphError("an index is out of range")
        return result

    def _check_inputs(self) -> None:
        if not _ROLE_ORDER.fullmatch("".join(f"{port.role} " for port in self.inputs)):
            raise GraphError("inputs must be one observation or its entries, then action_mask, noise, state")
        keys = [port.name for port in self.observations]
        if keys != sorted(set(keys)):
            raise GraphError("the entries of the observation must be distinct, and sorted by name")
        for port in self.inputs:
            _check_space(port)
            name = "obs" if port.role == "observation" else port.role
            if port.role != "entry" and port.name != name:
                raise GraphError(f"the {port.role} input must be named {name!r}")
            if re.search("[\0\ud800-\udfff]", port.name):
                raise GraphError(f"the name {port.name!r} is not valid text")
            if port.layout and len(port.shape) != 3:
                raise GraphError(f"input {port.name!r} has a layout, so it must have three axes")
            is_noise = port.role == "noise"
            if is_noise != bool(port.distribution) or (is_noise and port.dtype != "float32"):
                raise GraphError("the noise, and no other input, must name a distribution, and be float32")
        if self.mask and self.mask.dtype != "bool":
            raise GraphError("the action mask must be bool")
        if self.state and (self.state.dtype, len(self.state.shape)) != ("float32", 1):
            raise GraphError("the state must be a float32 vector")

    def _check_outputs(self) -> None:
        names = [port.name for port in self.outputs]
        if names[:1] != [ACTION] or len(set(names)) < len(names):
            raise GraphError(f"outputs must have distinct names, and start with {ACTION!r}")
        reserved = ["obs", "state", "action_mask"] + (["noise"] if self.noise else [])
        for port in self.outputs:
            if not _OUTPUT_NAME.fullmatch(port.name) or port.name in reserved:
                raise GraphError(f"{port.name!r} is not a valid name for an output")
            if self.types.get(port.value) != port.type:
                raise GraphError(f"output {port.name!r}: {port.value!r} is not a computed {port.type}")
            if port.dtype not in ("float32", "int64"):
                raise GraphError(f"output {port.name!r} must be float32 or int64")
            _check_space(port)
        last = self.outputs[-1]
        returned = last.type if last.name == NEXT_STATE else None
        if NEXT_STATE in names[:-1] or returned != (self.state.type if self.state else None):
            raise GraphError(f"a state input and a last output {NEXT_STATE!r} of its type go together")


def check_size(type: Type, spare_axes: int = 0) -> None:
    """Refuse a value that is empty or past the limits."""
    most = limits.TENSOR_ELEMENTS if type.constant else limits.VALUE_ELEMENTS
    if min(type.shape, default=1) < 1:
        raise GraphError(f"{type} is empty")
    if type.rank > limits.RANK + spare_axes or type.size > most:
        raise TooLarge(f"{type} is past the limit of {limits.RANK} axes and {most:,} elements")


def _unpickled(parts: bytes, tensors: Mapping[str, Array]) -> Graph:
    kinds = tuple[tuple[Input, ...], tuple[Output, ...], tuple[ops.AnyOp, ...]]
    return Graph(*msgspec.json.decode(parts, type=kinds), tensors)


def _tensor_type(name: str, tensor: Array) -> Type:
    if tensor.dtype.name not in get_args(DType):
        raise GraphError(f"tensor {name!r} is {tensor.dtype}, not one of {', '.join(get_args(DType))}")
    return Type(cast(DType, tensor.dtype.name), tensor.shape, constant=True)


def _check_space(port: Port) -> None:
    try:
        low, high = port.bounds()
    except ValueError:
        raise GraphError(f"the space of {port.name!r} does not fit its shape {list(port.shape)}") from None
    if not np.all(low <= high):
        raise GraphError(f"the space of {port.name!r} has a lower bound above its upper bound")
