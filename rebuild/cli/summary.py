"""A policy in words: the short summary, the full table and the JSON."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from rebuild.bundle import VERSION, Bundle
from rebuild.controller.description import Controller
from rebuild.controller.wording import in_words
from rebuild.errors import listed, printable
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Box, Discrete, Input, MultiBinary, MultiDiscrete, Port
from rebuild.policy import Policy

_MOST_LAYERS = 14
_MOST_NUMBERS = 6


def summary(policy: Policy) -> str:
    bundle = policy._bundle
    graph, origin = bundle.graph, bundle.provenance
    versions = ", ".join(f"{package} {version}" for package, version in origin.versions.items())
    name = f"{origin.library} {origin.algorithm}"
    return labelled(
        ("Policy", [f"{name} (saved with {versions})" if versions else name]),
        ("Inputs", map(port_text, graph.inputs)),
        ("Outputs", map(port_text, graph.outputs)),
        ("Layers", [f"{_layers(graph)} ({_parameters(graph):,} parameters)"]),
        ("Built in", bundle.built_in or ["nothing but the network"]),
        ("Control", (f"- {fact}" for fact in in_words(bundle.built_controller or Controller()))),
        ("Not seen", [bundle.not_seen] if bundle.not_seen else []),
        ("Accepted", [", ".join(bundle.accepted)] if bundle.accepted else []),
        ("Notes", (f"- {note}" for note in policy.notes)),
    )


def brief(policy: Policy) -> str:
    origin, graph = policy._bundle.provenance, policy._bundle.graph
    inputs = listed(f"{port.name} {port.type}" for port in graph.observations)
    return f"{origin.library} {origin.algorithm}, from {inputs} to {graph.action.type}"


def labelled(*sections: tuple[str, Iterable[str]]) -> str:
    """Lines with a label in the margin, wrapped on a terminal."""
    width = min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else sys.maxsize
    lines = []
    for label, items in sections:
        for margin, item in zip(itertools.chain([label], itertools.repeat("")), items, strict=False):
            indents = {"initial_indent": f"{margin:10}", "subsequent_indent": " " * 12}
            lines += textwrap.wrap(printable(item), max(width, 40), break_long_words=False, **indents)  # type: ignore[arg-type]
    return "\n".join(lines)


def print_table(columns: list[str], rows: Iterable[Iterable[str]]) -> None:
    """A table whose cells are plain text, never markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_nodes(graph: Graph) -> None:
    def row(node: ops.Op) -> list[str]:
        fields = msgspec.to_builtins(node)
        settings = [f"{key}={value}" for key, value in fields.items() if key not in ("op", "name", "inputs")]
        operands = [_operand(graph, name) for name in node.inputs]
        return [node.name, node.kind(), ", ".join(operands + settings), str(graph.types[node.name])]

    print_table(["node", "op", "of", "result"], map(row, graph.nodes))


def as_json(bundle: Bundle) -> dict[str, Any]:
    graph = bundle.graph

    def typed(name: str) -> dict[str, Any]:
        return {"dtype": graph.types[name].dtype, "shape": graph.types[name].shape}

    return bundle.interface() | {
        "format_version": VERSION,
        "inputs": msgspec.to_builtins(graph.inputs),
        "outputs": msgspec.to_builtins(graph.outputs),
        "parameters": _parameters(graph),
        "nodes": [msgspec.to_builtins(node) | {"result": typed(node.name)} for node in graph.nodes],
        "tensors": {name: typed(name) for name in sorted(graph.tensors)},
        "metadata": bundle.metadata,
    }


def port_text(port: Port) -> str:
    low, high = port.bounds()
    text = f"{port.name}: {port.type}"
    if isinstance(port.space, Discrete | MultiDiscrete | MultiBinary):
        text += f", whole numbers from {_numbers(low)} to {_numbers(high)}"
    elif isinstance(port.space, Box):
        unbounded = np.all(low < -1e38) and np.all(high > 1e38)
        text += ", unbounded" if unbounded else f", from {_numbers(low)} to {_numbers(high)}"
    if isinstance(port, Input) and port.distribution:
        text += f", standard {port.distribution}"
    if isinstance(port, Input) and port.layout:
        text += ", channels first" if port.layout == "chw" else ", channels last"
    return text


def _numbers(array: Array) -> str:
    flat = array.ravel()
    if (flat == flat[0]).all():
        return f"{flat[0]:g}"
    first = ", ".join(f"{x:g}" for x in flat[:_MOST_NUMBERS])
    return f"[{first}, ...]" if flat.size > _MOST_NUMBERS else f"[{first}]"


def _operand(graph: Graph, name: str) -> str:
    if name not in graph.tensors:
        return name
    tensor = graph.tensors[name]
    return f"{name}{list(tensor.shape)}" if tensor.ndim else f"{float(tensor):g}"


def _layers(graph: Graph) -> str:
    def text(node: ops.Op) -> str:
        if isinstance(node, ops.Linear | ops.Conv2d):
            out, inner, *kernel = graph.types[node.inputs[1]].shape
            return f"{node.kind()} {inner}->{out}" + (f" {kernel[0]}x{kernel[1]}" if kernel else "")
        if isinstance(node, ops.Gather):
            return "look-up {}->{}".format(*graph.types[node.inputs[0]].shape)
        return node.kind()

    layers = [text(node) for node in graph.nodes if node.traits.is_layer or _looks_up(graph, node)]
    if (hidden := len(layers) - _MOST_LAYERS) > 1:
        layers[_MOST_LAYERS - 3 : -3] = [f"... {hidden} more ..."]
    return ", ".join(layers) or "none"


def _looks_up(graph: Graph, node: ops.Op) -> bool:
    """Whether the node takes rows of a stored matrix, like an embedding or a layer after a one-hot code."""
    table = graph.types[node.inputs[0]]
    return isinstance(node, ops.Gather) and table.constant and table.rank == 2


def _parameters(graph: Graph) -> int:
    weighted = ops.Linear | ops.Conv2d | ops.LayerNorm | ops.Matmul | ops.Gather
    names = {name for node in graph.nodes if isinstance(node, weighted) for name in node.inputs}
    # A look-up adds its bias in a node of its own, and its tables of classes only check the indices.
    counted = (name for name in graph.tensors if name in names or name.endswith(".bias"))
    return sum(graph.tensors[name].size for name in counted if not name.startswith("classes"))
