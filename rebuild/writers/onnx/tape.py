"""Records ONNX nodes, and hides how their spelling changes from one opset to the next."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input, Type
from rebuild.writers.names import Namer
from rebuild.writers.onnx.precision import Precision

BARRACUDA_OPSET = 9
LAYER_NORM_OPSET = 17

# For each operator, the opset from which these attributes are inputs, in this order.
_MOVED_TO_INPUTS = {
    "Slice": (10, ("starts", "ends", "axes")),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads",)),
    "ReduceSum": (13, ("axes",)),
    "ReduceMax": (18, ("axes",)),
    "ReduceMean": (18, ("axes",)),
}


class Recorded(NamedTuple):
    name: str
    type: Type
    array: Array | None = None
    """The content of a stored tensor."""
    nan_free: bool = False
    """Whether the tensor is known to hold no NaN."""


Argument = Recorded | str | Array | float
"""A string names a tensor that is on the tape. An array or a number is stored."""


class Tape:
    def __init__(
        self, graph: Graph, opset: int, input_names: Sequence[str], others: Iterable[str] = ()
    ) -> None:
        """`others` names the file's inputs and outputs that are not the graph's."""
        self.graph, self.opset = graph, opset
        self.precision = Precision(graph)
        self.nodes: list[onnx.NodeProto] = []
        self.requirements: list[str] = []
        """Bool tensors of [batch]. A row in which one is false has no result."""
        self._names = Namer([*input_names, *others, *(port.name for port in graph.outputs)])
        self._stem = ""
        self._stored: dict[str, Array] = {}
        self._operands = {
            port.value: Recorded(name, port.type, nan_free=port.dtype != "float32")
            for port, name in zip(graph.inputs, input_names, strict=True)
        }
        for name, tensor in graph.tensors.items():
            finite = bool(np.isfinite(tensor).all())
            self._operands[name] = Recorded(self._store(tensor, name), graph.types[name], tensor, finite)

    @property
    def for_barracuda(self) -> bool:
        return self.opset == BARRACUDA_OPSET

    @property
    def first_input(self) -> Recorded:
        return self._operands[self.graph.inputs[0].value]

    def operand(self, name: str) -> Recorded:
        """An input, a tensor or a recorded node of the graph."""
        return self._operands[name]

    def convert(self, port: Input, spell: Callable[[str], str]) -> None:
        """Take this input in another form than the graph does. `spell` turns the file's into the graph's."""
        self._stem, given = port.value, self._operands[port.value]
        self._operands[port.value] = given._replace(name=spell(given.name))

    def record(self, node: ops.Op, spell: Callable[..., str]) -> None:
        """Add one node of the graph. `spell` adds its operators, and names the last one's result."""
        self._stem = node.name
        operands = [self._operands[name] for name in node.inputs]
        divisor = operands[1].array if isinstance(node, ops.Div) else None
        harmless = node.traits.keeps_finite or (divisor is not None and bool(divisor.all()))
        type = self.graph.types[node.name]
        nan_free = type.dtype != "float32" or (harmless and all(operand.nan_free for operand in operands))
        result = spell(self, node, *operands)
        self._operands[node.name] = Recorded(result, type, nan_free=nan_free)

    def __call__(self, operator: str, *inputs: Argument, **attributes: Any) -> str:
        """Add one operator, written as in opset 9, and give the name of its result."""
        since, moved = _MOVED_TO_INPUTS.get(operator, (0, ()))
        if self.opset >= since:
            inputs += tuple(attributes.pop(name) for name in moved)
        names = [self.stored(input) for input in inputs]
        result = self._names.fresh(self._stem)
        self.nodes.append(helper.make_node(operator, names, [result], result, **attributes))
        return result

    def further_result(self) -> str:
        """The name of one more result of the last operator."""
        self.nodes[-1].output.append(name := self._names.fresh(self._stem))
        return name

    def reshape(self, x: Argument, shape: Sequence[int]) -> str:
        """Rows of this shape, as many as there are."""
        return self("Reshape", x, integers(-1, *shape))

    def slice(self, x: Argument, axis: int, start: int, stop: int) -> str:
        return self("Slice", x, starts=integers(start), ends=integers(stop), axes=integers(axis))

    def reduce(self, operator: str, x: Argument, axis: int, keepdims: bool = False) -> str:
        return self(operator, x, axes=integers(axis), keepdims=int(keepdims))

    def cast(self, x: Argument, to: str) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(to)))

    def name_outputs(self, results: Mapping[str, str]) -> None:
        """Give each result its public name: by renaming it, unless it has a public name already."""
        private = {name for node in self.nodes for name in node.output}
        renamed: dict[str, str] = {}
        for public, name in results.items():
            if name in private and name not in renamed:
                renamed[name] = public
            else:
                self.nodes.append(helper.make_node("Identity", [name], [public], public))
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]

    def initializers(self) -> list[onnx.TensorProto]:
        """The stored tensors that are in use, since runtimes warn of any other."""
        used = {name for node in self.nodes for name in node.input}
        return [numpy_helper.from_array(array, name) for name, array in self._stored.items() if name in used]

    def stored(self, input: Argument) -> str:
        """The argument's name on the tape. An array or a number is stored first."""
        if isinstance(input, Recorded | str):
            return input if isinstance(input, str) else input.name
        array = input if isinstance(input, np.ndarray) else np.array(input, np.float32)
        return self._store(array, f"{self._stem}_constant")

    def _store(self, array: Array, wanted: str) -> str:
        name = self._names.fresh(wanted)
        self._stored[name] = array
        return name


def integers(*numbers: int) -> Array:
    return np.array(numbers, np.int64)
