"""The parsed file: its ports, and the part of its graph that some outputs need."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from rebuild import limits
from rebuild.containers.archive import read_file
from rebuild.containers.damage import damaged
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, UnsupportedError, listed
from rebuild.readers.onnx.tensors import TensorLoader, type_name

OLDEST_OPSET, NEWEST_OPSET = 9, 29
"""The rules follow ONNX's definitions up to NEWEST_OPSET. An operator that changes later is refused."""

_STANDARD = ("", "ai.onnx")
_RANDOM = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
)  # fmt: skip
_COPIES = ("Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_OPERANDS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}
"""How many operands' values these operators read. Of any further one they take only the shape or the type."""

EXPORT_THE_ACTOR = "Export only the deterministic actor, or give rebuild the checkpoint that it came from."
EXPORT_THE_STATE = (
    "Export it with its state as inputs and outputs, or give rebuild the checkpoint or the TorchScript file."
)


class Port(NamedTuple):
    """An input or an output, as the file declares it."""

    name: str
    dtype: str
    dims: tuple[int | str, ...] | None
    """A symbolic axis is its name, which may be empty. None if not even the rank is declared."""

    def __str__(self) -> str:
        dims = "of no shape" if self.dims is None else f"[{listed(size or '?' for size in self.dims)}]"
        return f"{self.name!r} {dims}"

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.dims is None:
            return True
        fits = (isinstance(dim, str) or dim == size for dim, size in zip(self.dims, shape, strict=True))
        return len(self.dims) == len(shape) and all(fits)

    def shape(self, rows: int = 1) -> tuple[int, ...]:
        """The shape for this many rows, with each symbolic axis taken for the batch."""
        return tuple(rows if isinstance(dim, str) else dim for dim in self.dims or ())


class Part(NamedTuple):
    """The part of the file's graph that some outputs need, with no tensor left in another file."""

    inputs: list[Port]
    stored: list[onnx.TensorProto]
    nodes: list[onnx.NodeProto]
    outputs: list[str]
    opset: int


class ModelFile:
    def __init__(self, source: Source) -> None:
        self.path, self._tensors = source.path, TensorLoader(source)
        try:
            self.proto = onnx.ModelProto.FromString(read_file(source.path))
        except DecodeError:
            raise damaged(str(self.path), "ONNX file") from None
        graph = self.proto.graph
        versions = {opset.version for opset in self.proto.opset_import if opset.domain in _STANDARD}
        if len(versions) != 1 or not graph.output:
            raise damaged(str(self.path), "ONNX file")
        (self.opset,) = versions
        if sum(map(len, (graph.node, graph.initializer, graph.input, graph.output))) > 3 * limits.NODES:
            raise CheckpointError(f"{self.path} is past the limit of {limits.NODES:,} nodes.")
        self.metadata = {entry.key: entry.value for entry in self.proto.metadata_props}
        self._set_nodes(list(graph.node))
        stored = [tensor.name for tensor in graph.initializer]
        # Old exporters list the weights among the inputs too.
        weights = set(stored)
        inputs = [_port(port) for port in graph.input if port.name not in weights]
        self.inputs = {port.name: port for port in inputs}
        self.defaults = [port.name for port in graph.input if port.name in weights]
        self.outputs = {port.name: _port(port) for port in graph.output}
        computed = (name for node in self._nodes for name in node.output)
        self._definitions = Counter([*stored, *(port.name for port in inputs), *computed])

    def _set_nodes(self, nodes: list[onnx.NodeProto]) -> None:
        self._nodes = nodes
        self._producers = {name: node for node in nodes for name in node.output if name}

    def sources(
        self, outputs: Iterable[str], state: Mapping[str, str] = {}, shapes: bool = False
    ) -> set[str]:
        """The names whose values reach the outputs, also by way of the `state` at a later step.

        With `shapes`, also those of which only the shape or the type is used.
        """
        seen, pending, visited = set[str](), list(outputs), set[int]()
        unread = iter(self.inputs)
        while pending:
            if (name := pending.pop()) and name not in seen:
                seen.add(name)
                pending += [state.get(name, "")]
                if (node := self._producers.get(name)) is not None and id(node) not in visited:
                    visited.add(id(node))
                    pending += node.input[: None if shapes else _OPERANDS_READ.get(node.op_type)]
                    # What a branch or a loop reads is hidden inside it, and may be any input.
                    pending += unread if _has_body(node) else ()
        return seen

    def sampler(self, sources: set[str]) -> str | None:
        """The operator that draws one of the `sources` at random, if any does."""
        return min({node.op_type for node in self._nodes_of(sources)}.intersection(_RANDOM), default=None)

    def draws_only_choices(self, sources: set[str]) -> bool:
        """Whether all that is random in the `sources` comes from Multinomial nodes that each draw once."""
        return all(
            map(_draws_a_choice, (node for node in self._nodes_of(sources) if node.op_type in _RANDOM))
        )

    def copies_draws(self, output: str) -> bool:
        """Whether the output holds the results of Multinomial nodes, and nothing else."""
        seen, pending = {output}, [output]
        while pending:
            node = self._producers.get(pending.pop())
            if node is None or not (node.op_type in _COPIES or _draws_a_choice(node)):
                return False
            if node.op_type in _COPIES:
                pending += (fresh := set(node.input[: None if node.op_type == "Concat" else 1]) - seen)
                seen |= fresh
        return True

    def take_likeliest(self, sources: set[str]) -> None:
        """Put an arg-max in the place of each Multinomial among the `sources`."""
        nodes = []
        for node in self._nodes:
            if sources.isdisjoint(node.output) or not _draws_a_choice(node):
                nodes.append(node)
                continue
            index, to = f"{node.output[0]}/likeliest", _integer(node, "dtype", onnx.TensorProto.INT32)
            self._definitions[index] += 1
            nodes.append(onnx.helper.make_node("ArgMax", node.input, [index], axis=1, keepdims=1))
            nodes.append(onnx.helper.make_node("Cast", [index], node.output, to=to))
        self._set_nodes(nodes)

    def part(self, outputs: list[str], kept: set[str]) -> Part:
        """What the outputs need, and the inputs `kept` even if nothing reads them.

        Only this part is checked: real files have dead branches that sample, or that nothing computes.
        """
        names = self.sources(outputs, shapes=True) | kept
        nodes = self._nodes_of(names)
        self._check_operators(nodes)
        for name in sorted(names):
            if (count := self._definitions[name]) != 1:
                fault = "is defined twice" if count else "is no input, dense tensor or result of a node"
                raise CheckpointError(f"In {self.path}, {name!r} {fault}.", EXPORT_THE_ACTOR)
        stored = [tensor for tensor in self.proto.graph.initializer if tensor.name in names]
        inline = [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
        for tensor in (*stored, *inline):
            self._tensors.load(tensor)
        inputs = [port for name, port in self.inputs.items() if name in names]
        return Part(inputs, stored, nodes, outputs, self.opset)

    def _nodes_of(self, names: set[str]) -> list[onnx.NodeProto]:
        return [node for node in self._nodes if not names.isdisjoint(node.output)]

    def _check_operators(self, nodes: list[onnx.NodeProto]) -> None:
        newest = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= self.opset <= newest:
            raise UnsupportedError(
                f"{self.path} has opset {self.opset}. With onnx {onnx.__version__}, rebuild reads opsets "
                f"{OLDEST_OPSET} to {newest}.",
                "Upgrade onnx." if self.opset > newest else "Convert it with onnx.version_converter.",
            )
        functions = {function.name for function in self.proto.functions}
        for node in nodes:
            if node.domain not in _STANDARD or node.op_type in functions:
                what = f"the custom operator or function {node.op_type} of the domain {node.domain!r}"
            elif _has_body(node):
                what = f"control flow, in the operator {node.op_type}"
            elif any(
                attribute.HasField("sparse_tensor") or attribute.sparse_tensors or attribute.tensors
                for attribute in node.attribute
            ):
                what = f"a sparse tensor or a list of tensors, in the operator {node.op_type}"
            else:
                node.domain = ""
                continue
            raise UnsupportedError(f"{self.path} has {what}, which rebuild does not read.", EXPORT_THE_ACTOR)


def _draws_a_choice(node: onnx.NodeProto) -> bool:
    return (
        node.op_type == "Multinomial" and node.domain in _STANDARD and _integer(node, "sample_size", 1) == 1
    )


def _integer(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _has_body(node: onnx.NodeProto) -> bool:
    return any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute)


def _port(declared: onnx.ValueInfoProto) -> Port:
    tensor = declared.type.tensor_type
    dims = tuple(
        dim.dim_value if dim.dim_value > 0 else str(dim.dim_param)
        for dim in tensor.shape.dim[: limits.RANK + 2]
    )
    return Port(declared.name, type_name(tensor.elem_type), dims if tensor.HasField("shape") else None)
