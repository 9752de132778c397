"""Writes a graph as the source of an nn.Module, much as a person would."""

import keyword
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import fx, nn

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input
from rebuild.writers.names import Namer
from rebuild.writers.pytorch import spelling
from rebuild.writers.pytorch.spelling import Code, Term

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import Tensor, nn\n"

_CHECK = """
def _check(name: str, x: Tensor, shape: list[int]) -> None:
    if not torch.jit.is_tracing() and list(x.shape[1:]) != shape:
        raise ValueError(f"{name} must be a batch of shape {shape}, not a tensor of shape {list(x.shape)}")

"""
_CHECK_WHOLE = """
def _check_whole(name: str, x: Tensor, dtype: str) -> None:
    if x.is_floating_point():
        raise ValueError(f"{name} must be {dtype}, not floats. Give it raw: any scaling is built in.")

"""
# A trace cannot hold a test of data, and torch.export can hold one only as an assertion.
_NO_NAN = f"""
def _no_nan(x: Tensor) -> Tensor:
    problem = "{spelling.NAN_IN_SCORES}"
    if not torch.jit.is_scripting() and torch.compiler.is_compiling():
        torch._assert_async(x.eq(x).all(), problem)
    elif not (torch.jit.is_tracing() or x.is_meta or torch.equal(x, x)):
        raise ValueError(problem)
    return x

"""
_LONGEST_INLINE = 64
_RESERVED_LOCALS = (
    *keyword.kwlist, "self", "torch", "nn", "x", "batch", "float", "obs", "state", "action_mask",
)  # fmt: skip
# torch.export moves the layers into a GraphModule, beside that module's own attributes.
_RESERVED_ATTRIBUTES = (
    *keyword.kwlist, *dir(nn.Module()), *dir(fx.GraphModule), "meta", "range_constraints", "validate_inputs",
    "initial_state", "zero_state",
)  # fmt: skip


@dataclass(frozen=True)
class ModuleSource:
    code: str
    """Defines the class `Policy`, given IMPORTS."""
    state_dict: dict[str, Array]


def module_source(graph: Graph, check_inputs: bool = True) -> ModuleSource:
    writer = _Writer(graph)
    forward = writer.forward()
    whole = [port for port in graph.observations if port.dtype != "float32"]
    helpers = {_CHECK: check_inputs, _CHECK_WHOLE: check_inputs and whole, _NO_NAN: graph.nan_checks}
    if check_inputs:
        forward = [
            *(f"_check({_text(port.name)}, {argument(port)}, {list(port.shape)})" for port in graph.inputs),
            *(f"_check_whole({_text(port.name)}, {argument(port)}, {_text(port.dtype)})" for port in whole),
            *forward,
        ]
    if graph.state:
        writer.add_buffer("zero_state", np.zeros(graph.state.shape, np.float32))
    if graph.noise:
        writer.add_buffer("zero_noise", np.zeros(graph.noise.shape, np.float32))
    methods = [
        _method("__init__(self) -> None", ["super().__init__()", *writer.layers, *writer.buffers]),
        _method(spelling.signature(graph), forward),
    ]
    if graph.state:
        body = ['"""The state at the start of an episode."""', f"return {spelling.ZERO_STATE}"]
        methods.append(_method("initial_state(self, batch: int = 1) -> Tensor", body))
    if noise := graph.noise:
        body = [f'"""Standard {noise.distribution} noise, for one step."""', f"return {spelling.draw(noise)}"]
        methods.append(_method("draw_noise(self, batch: int = 1) -> Tensor", body))
    needed = "".join(helper for helper, is_needed in helpers.items() if is_needed)
    return ModuleSource(needed + "\nclass Policy(nn.Module):\n" + "\n".join(methods), writer.state_dict)


def argument(port: Input) -> str:
    """How `forward` reaches an input."""
    return f"obs[{_text(port.name)}]" if port.role == "entry" else port.name


def _text(value: str) -> str:
    """A string literal, whatever the string holds."""
    # torch.jit.script takes any line with "# type:" for an annotation, even inside a string.
    literal = ascii(value).replace("#", r"\x23")
    return literal if '"' in value or "'" in value else f'"{literal[1:-1]}"'


def _method(header: str, body: Sequence[str]) -> str:
    return f"    def {header}:\n" + "".join(f"        {line}\n" for line in body)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers: list[str] = []
        self.buffers: list[str] = []
        self.state_dict: dict[str, Array] = {}
        self._lines: list[str] = []
        for_noise = ["draw_noise", "zero_noise"] if graph.noise else []
        self._attributes = Namer([*_RESERVED_ATTRIBUTES, *for_noise])
        self._locals = Namer([*_RESERVED_LOCALS, *(["noise"] if graph.noise else [])])
        self._code = {port.value: Code(argument(port)) for port in graph.inputs}
        self._shared_layers: dict[tuple[str, ...], str] = {}
        self._uses = Counter(name for node in graph.nodes for name in node.inputs)
        self._uses.update(port.value for port in graph.outputs)
        # Most results are called `x`. It is free again once every use of its holder has been written out.
        self._holder_of_x = ""
        self._unwritten = self._uses.copy()
        self._reads: dict[str, list[str]] = {}

    def forward(self) -> list[str]:
        graph = self.graph
        if any(isinstance(node, ops.Broadcast) and node.inputs[0] in graph.tensors for node in graph.nodes):
            self._lines.append(f"batch = {argument(graph.inputs[0])}.shape[0]")
        chains = self._chains()
        in_chains = {node.name for chain in chains.values() for node in chain}
        for node in graph.nodes:
            if chain := chains.get(node.name):
                layer = self._add_sequential(chain, numbered=len(chains) > 1)
                self._bind(node, Code(f"{layer}({self._code[chain[0].inputs[0]].text})"), chain[0].inputs[:1])
            elif node.name not in in_chains:
                self._bind(node, self._expression(node), node.inputs)
        results = (spelling.result(graph, port, self._code[port.value]) for port in graph.outputs)
        return [*self._lines, f"return {', '.join(results)}"]

    def add_buffer(self, attribute: str, tensor: Array) -> None:
        dtype = "" if tensor.dtype == np.float32 else f", dtype=torch.{tensor.dtype}"
        shape = ", ".join(map(str, tensor.shape)) or "()"
        self.buffers.append(f'self.register_buffer("{attribute}", torch.zeros({shape}{dtype}))')
        self.state_dict[attribute] = tensor

    def _chains(self) -> dict[str, list[ops.Op]]:
        """The runs of layers that become an nn.Sequential, by the name of their last node."""
        chains: dict[str, list[ops.Op]] = {}
        for node in self.graph.nodes:
            x, *weights = node.inputs
            shares = any(self._uses[name] > 1 for name in weights)
            if spelling.is_plain_layer(node, self.graph.types[x]) and not shares:
                chains[node.name] = chains.pop(x, []) if self._uses[x] == 1 else []
                chains[node.name].append(node)
        return {
            name: chain for name, chain in chains.items() if chain[1:] and any(n.inputs[1:] for n in chain)
        }

    def _add_sequential(self, chain: list[ops.Op], numbered: bool) -> str:
        count = sum(line.endswith("nn.Sequential(") for line in self.layers)
        attribute = self._attributes.fresh(f"net_{count + 1}" if numbered else "net")
        lines = [f"    {self._constructor(n)}," for n in chain]
        self.layers += [f"self.{attribute} = nn.Sequential(", *lines, ")"]
        for index, node in enumerate(chain):
            self._add_weights(f"{attribute}.{index}", node)
        return f"self.{attribute}"

    def _add_layer(self, node: ops.Op) -> str:
        key = (self._constructor(node), *node.inputs[1:])
        if key not in self._shared_layers:
            attribute = self._shared_layers[key] = self._attributes.fresh(node.name)
            self.layers.append(f"self.{attribute} = {key[0]}")
            self._add_weights(attribute, node)
        return f"self.{self._shared_layers[key]}"

    def _constructor(self, node: ops.Op) -> str:
        return spelling.LAYERS[type(node)](node, *(self.graph.types[name] for name in node.inputs))

    def _add_weights(self, layer: str, node: ops.Op) -> None:
        for role, name in zip(("weight", "bias"), node.inputs[1:], strict=False):
            self.state_dict[f"{layer}.{role}"] = self.graph.tensors[name]

    def _expression(self, node: ops.Op) -> Code:
        if type(node) not in spelling.EXPRESSIONS:
            return spelling.layer_call(node, self._add_layer(node), self._operand(node.inputs[0]))
        operands = (
            spelling.plain_number(self.graph, node, name) or self._operand(name) for name in node.inputs
        )
        if node.name in self.graph.nan_checks:
            operands = (x if x.type.constant else x._replace(code=Code(f"_no_nan({x})")) for x in operands)
        return spelling.EXPRESSIONS[type(node)](node, *operands)

    def _operand(self, name: str) -> Term:
        if name not in self._code:
            attribute = self._attributes.fresh(name)
            self.add_buffer(attribute, self.graph.tensors[name])
            self._code[name] = Code(f"self.{attribute}")
        return Term(self._code[name], self.graph.types[name])

    def _bind(self, node: ops.Op, code: Code, operands: Sequence[str]) -> None:
        """Keep a short expression for its one user to inline. Write out any other as a statement."""
        reads = [read for name in operands for read in self._reads.get(name, [name])]
        is_layer = code.text.startswith("self.") and code.text.endswith(")")
        if self._uses[node.name] == 1 and len(code.text) <= _LONGEST_INLINE and not is_layer:
            self._code[node.name], self._reads[node.name] = code, reads
            return
        self._unwritten.subtract(reads)
        returned = next((port.name for port in self.graph.outputs if port.value == node.name), None)
        if returned is None and not self._unwritten[self._holder_of_x]:
            variable, self._holder_of_x = "x", node.name
        else:
            variable = self._locals.fresh(returned or node.name)
        self._lines.append(f"{variable} = {code.text}")
        self._code[node.name] = Code(variable)
