"""The code and the attributes of a TorchScript module that takes the same arguments as `predict`."""

import keyword
from dataclasses import dataclass

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array, Input
from rebuild.writers.names import Namer
from rebuild.writers.pytorch import spelling
from rebuild.writers.pytorch.spelling import Code, Term
from rebuild.writers.pytorch.torchscript.saved_form import saved_form

CLASS = "Policy"

_CHECKS = """\
def fail(message: str) -> None:
  ops.prim.RaiseException(message, "builtins.ValueError")
  return None
def entry(obs: Dict[str, Tensor], key: str, keys: str) -> Tensor:
  if torch.__not__(torch.__contains__(obs, key)):
    __torch__.fail(torch.format("The observation lacks {}: it must have the keys {}.", key, keys))
  return obs[key]
def as_batch(x: Tensor, name: str, expected: str, shape: List[int], other_shape: List[int],
    axes: List[int]) -> Tuple[Tensor, bool]:
  given = torch.size(x)
  batched = torch.gt(torch.len(given), torch.len(shape))
  if batched:
    sample = torch.slice(given, 1)
  else:
    sample = given
    x = torch.unsqueeze(x, 0)
  if torch.ne(sample, shape):
    if torch.ne(sample, other_shape):
      __torch__.fail(torch.format("{} must have shape {}, not {}.", name, expected, given))
    x = torch.permute(x, axes)
  return (x, batched)
def as_float32(x: Tensor, name: str) -> Tensor:
  return torch.to(x, 6)
def as_bool(x: Tensor, name: str) -> Tensor:
  return torch.to(x, 11)
def as_int64(x: Tensor, name: str) -> Tensor:
  if torch.is_floating_point(x):
    if torch.__not__(torch.equal(x, torch.floor(x))):
      __torch__.fail(torch.format("{} must hold whole numbers.", name))
  return torch.to(x, 4)
def as_uint8(x: Tensor, name: str) -> Tensor:
  if torch.ne(ops.prim.dtype(x), 0):
    levels = torch.to(x, 6)
    if torch.__not__(torch.equal(levels, torch.floor(torch.clamp(levels, 0, 255)))):
      __torch__.fail(torch.format("{} must hold whole numbers from 0 to 255: scaling is built in.", name))
  return torch.to(x, 0)
def require_rows(x: Tensor, name: str, rows: int) -> None:
  if torch.ne(torch.size(x, 0), rows):
    __torch__.fail(torch.format("{} has {} rows, but the observation has {}.", name, torch.size(x, 0), rows))
  return None
def refuse_nan(x: Tensor, message: str, name: str) -> None:
  if torch.__not__(ops.prim.is_meta(x)):
    if torch.__not__(torch.equal(x, x)):
      __torch__.fail(torch.format(message, name))
  return None
"""
"""The functions that `forward` calls. `as_batch` gives its tensor with a batch axis and in the declared
layout, and says whether it had that axis already."""

_RESERVED = (
    *keyword.kwlist, "training", "forward", "describe", "initial_state", "draw_noise", "zero_state",
    "zero_noise", "description", "all_keys",
)  # fmt: skip


@dataclass(frozen=True)
class ScriptModule:
    code: str
    attributes: dict[str, Array | str | bool]
    """A checkpoint's keys and notes are among these, and never in the code."""


def script_module(graph: Graph, description: str) -> ScriptModule:
    writer = _Writer(graph)
    writer.attributes["description"] = description
    methods = {
        spelling.signature(graph, "Dict", "Tuple"): writer.forward(),
        "describe(self) -> str": ["return self.description"],
    }
    if graph.state:
        writer.attributes["zero_state"] = np.zeros(graph.state.shape, np.float32)
        methods["initial_state(self, batch: int=1) -> Tensor"] = [f"return {saved_form(spelling.ZERO_STATE)}"]
    if graph.noise:
        writer.attributes["zero_noise"] = np.zeros(graph.noise.shape, np.float32)
        noise = saved_form(spelling.draw(graph.noise))
        methods["draw_noise(self, batch: int=1) -> Tensor"] = [f"return {noise}"]
    lines = [f"class {CLASS}(Module):", *(f"  {line}" for line in writer.declarations())]
    for header, body in methods.items():
        lines += [f"  def {header}:", *(f"    {line}" for line in body)]
    return ScriptModule("\n".join([*lines, _CHECKS]), writer.attributes)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.attributes: dict[str, Array | str | bool] = {"training": False}
        self._namer = Namer(_RESERVED)
        self._code = {port.value: Code(f"x{index}") for index, port in enumerate(graph.inputs)}
        self._code |= {node.name: Code(f"v{index}") for index, node in enumerate(graph.nodes)}
        self._parameters: set[str] = set()

    def forward(self) -> list[str]:
        graph = self._graph
        lines = [line for index, port in enumerate(graph.inputs) for line in self._input(index, port)]
        lines.append("batch = torch.size(x0, 0)")
        lines += [line for node in graph.nodes for line in self._node(node)]
        return lines + self._results()

    def declarations(self) -> list[str]:
        """The weights of layers are parameters, since callers ask the first of those for the device."""
        tensors = [name for name, value in self.attributes.items() if isinstance(value, np.ndarray)]
        parameters = "".join(f'"{name}", ' for name in tensors if name in self._parameters)
        buffers = "".join(f'"{name}", ' for name in tensors if name not in self._parameters)
        types = (
            f"{name} : {'Tensor' if isinstance(value, np.ndarray) else type(value).__name__}"
            for name, value in self.attributes.items()
        )
        return [f"__parameters__ = [{parameters}]", f"__buffers__ = [{buffers}]", *types]

    def _input(self, index: int, port: Input) -> list[str]:
        x, name, given = f"x{index}", f'"{port.name}"', port.name
        if port.role == "entry":
            self.attributes["all_keys"] = ascii([entry.name for entry in self._graph.observations])
            name = self._attribute(f"key_{index}", port.name)
            given = f"__torch__.entry(obs, {name}, self.all_keys)"
        lines = [
            f"{x}, batched{index} = __torch__.as_batch({given}, {name}, {_shapes(port)})",
            f"{x} = __torch__.as_{port.dtype}({x}, {name})",
        ]
        if index:
            lines.append(f"__torch__.require_rows({x}, {name}, torch.size(x0, 0))")
        # A NaN shows in a continuous action, but would become a plausible discrete one.
        if port.dtype == "float32" and self._graph.action.is_discrete:
            lines.append(f'__torch__.refuse_nan({x}, "{{}} holds NaN, so no action is the best.", {name})')
        return lines

    def _node(self, node: ops.Op) -> list[str]:
        operands = [self._operand(node, name) for name in node.inputs]
        if type(node) in spelling.EXPRESSIONS:
            code = spelling.EXPRESSIONS[type(node)](node, *operands)
        else:
            code = spelling.layer_function(node, *operands)
            self._parameters.update(str(weight).removeprefix("self.") for weight in operands[1:])
        checks = (
            f'__torch__.refuse_nan({self._code[name].text}, "{spelling.NAN_IN_SCORES}", "")'
            for name in self._graph.nan_checks.get(node.name, ())
        )
        return [*checks, f"{self._code[node.name].text} = {saved_form(code.text)}"]

    def _operand(self, node: ops.Op, name: str) -> Term:
        if number := spelling.plain_number(self._graph, node, name):
            return number
        if name not in self._code:
            self._code[name] = self._stored(name, is_weight=type(node) not in spelling.EXPRESSIONS)
        return Term(self._code[name], self._graph.types[name])

    def _stored(self, name: str, is_weight: bool) -> Code:
        """Freezing merges constants that compare equal, so none may hold minus zero."""
        tensor = self._graph.tensors[name]
        if not spelling.has_minus_zero(tensor):
            return Code(self._attribute(name, tensor))
        magnitudes, signs = np.asarray(np.abs(tensor)), np.asarray(np.copysign(np.float32(1), tensor))
        if is_weight:
            # In a layer's sums, the sign of a zero is left to chance anyway.
            return Code(self._attribute(name, np.where(tensor == 0, magnitudes, tensor)))
        # The 1 comes from the input, or freezing would fold this into a constant again.
        one = "x0.new_ones([1], dtype=torch.float32).squeeze(0)"
        magnitude, sign = self._attribute(name, magnitudes), self._attribute(f"{name}_signs", signs)
        return Code(f"({magnitude} * ({sign} * {one}))")

    def _attribute(self, name: str, value: Array | str) -> str:
        name = self._namer.fresh(name)
        self.attributes[name] = value
        return f"self.{name}"

    def _results(self) -> list[str]:
        graph = self._graph
        lines = ["batched = batched0"]
        lines += [f"batched = torch.__or__(batched, batched{i})" for i in range(1, len(graph.observations))]
        results = [f"y{index}" for index in range(len(graph.outputs))]
        for y, port in zip(results, graph.outputs, strict=True):
            # The state comes back as it was given, so that `initial_state(1)` serves one observation too.
            batched = f"batched{len(graph.inputs) - 1}" if port.name == NEXT_STATE else "batched"
            lines += [
                f"{y} = {saved_form(spelling.result(graph, port, self._code[port.value]))}",
                f"if torch.__not__({batched}):",
                f"  {y} = torch.squeeze({y}, 0)",
            ]
        return [*lines, f"return {', '.join(results)}"]


def _shapes(port: Input) -> str:
    """The arguments that tell `as_batch` which shapes to take."""
    other, axes = port.other_layout or (port.shape, range(len(port.shape)))
    expected = f"{list(port.shape)} or [{', '.join(['batch', *map(str, port.shape)])}]"
    if port.other_layout:
        expected += f", or the same with an image of {list(other)}"
    lists = [list(port.shape), list(other), [0, *(axis + 1 for axis in axes)]]
    return ", ".join([f'"{expected}"', *(str(sizes or "annotate(List[int], [])") for sizes in lists)])
