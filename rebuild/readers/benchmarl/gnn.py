"""BenchMARL's graph network over a fixed graph of the agents, written with dense matrices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose.activations import leaky_relu
from rebuild.containers.arrays import as_float
from rebuild.containers.records import describe
from rebuild.containers.torch_files import SavedTensor
from rebuild.errors import TRUST_CODE, GraphError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, apply, concat, matmul, where
from rebuild.readers.benchmarl.configs import keywords
from rebuild.readers.common.keys import Key
from rebuild.readers.common.torch_modules import Module, kind_of, refuse
from rebuild.readers.common.weights import Weights

_ATTENTION = "geometric.GATv2Conv"
# Each class's arguments that are understood, with their defaults.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "geometric.GraphConv": {"aggr": "add", "bias": True},
    _ATTENTION: {
        "aggr": "add", "bias": True, "heads": 1, "concat": True, "negative_slope": 0.2, "dropout": 0.0,
        "add_self_loops": True, "edge_dim": None, "fill_value": "mean", "share_weights": False,
        "residual": False,
    },
}  # fmt: skip
_OVERWRITTEN = ("in_channels", "out_channels")


@dataclass(frozen=True)
class _Graph:
    """The part of the graph that leads into some of the agents, the targets."""

    nodes: Value
    """[agents, features]"""
    targets: Value
    """[targets, features]"""
    adjacent: Array
    """[targets, agents]. Every target has the same number of neighbours."""
    edges: Value | None
    """[targets, agents, features]"""


def check_supported(config: Module) -> None:
    if config["topology"] == "from_pos":
        raise UnsupportedError(
            "The GNN has topology from_pos: its graph is built from the agents' positions at every step.",
            "Only a fixed graph can be rebuilt. Train with the topology full or empty.",
        )
    if kind_of(config["gnn_class"]) not in _ARGUMENTS:
        refuse(config["gnn_class"], "The gnn_class")
    known, settings = _ARGUMENTS[kind_of(config["gnn_class"])], _settings(config)
    unknown = [name for name in settings if name not in (*known, *_OVERWRITTEN)]
    if settings["aggr"] not in ("add", "sum", "mean", "max", "min"):
        unknown.append("aggr")
    if not isinstance(fill := settings.get("fill_value", 0), int | float) and fill != "mean":
        unknown.append("fill_value")
    if unknown or config["topology"] not in ("full", "empty"):
        name = unknown[0] if unknown else "topology"
        value = describe(settings.get(name, config["topology"]))
        raise UnsupportedError(
            f"A {config['gnn_class'].name} with {name}={value} is not supported.", TRUST_CODE
        )


def forward(
    config: Module, weights: Weights[SavedTensor], is_shared: bool, inputs: Mapping[Key, Value]
) -> Value:
    names = config.get("position_key"), config.get("velocity_key")
    position, velocity = (None if name is None else _named(inputs, name) for name in names)
    features = [x for key, x in inputs.items() if key[-1] not in names]
    if position and not config.get("exclude_pos_from_node_features"):
        features.append(position)
    features += [velocity] if velocity else []
    nodes, settings = concat(features), _settings(config)
    agents, has_attention = nodes.shape[0], kind_of(config["gnn_class"]) == _ATTENTION
    if agents**2 > limits.VALUE_ELEMENTS:
        raise GraphError(f"a graph of {agents} agents is past the limit of {limits.VALUE_ELEMENTS:,} edges")
    own = np.eye(agents, dtype=bool)
    others = ~own & (config["topology"] == "full")
    adds_loops = has_attention and settings["add_self_loops"]
    adjacent = others | (own & bool(adds_loops or config["self_loops"]))
    edges = _edge_features(position, velocity) if has_attention else None
    if edges and adds_loops:
        fill = settings["fill_value"]
        loops = _aggregate(edges, others, "mean").reshape(agents, 1, -1) if fill == "mean" else float(fill)
        edges = where(own[:, :, None], loops, edges)

    def convolve(index: int, start: int, stop: int) -> Value:
        graph = _Graph(
            nodes, nodes.slice(start, stop, 0), adjacent[start:stop], edges and edges.slice(start, stop, 0)
        )
        return (_gat_v2 if has_attention else _graph_conv)(graph, settings, weights.under(f"gnns.{index}"))

    return convolve(0, 0, agents) if is_shared else concat([convolve(i, i, i + 1) for i in range(agents)], 0)


def _settings(config: Module) -> dict[str, Any]:
    given = keywords(config.get("gnn_kwargs"), "gnn_kwargs")
    return _ARGUMENTS[kind_of(config["gnn_class"])] | given


def _named(inputs: Mapping[Key, Value], name: str) -> Value:
    found = [x for key, x in inputs.items() if key[-1] == name]
    if len(found) != 1:
        raise GraphError(f"the GNN needs one observation that is called {name!r}, and there are {len(found)}")
    return found[0]


def _edge_features(position: Value | None, velocity: Value | None) -> Value | None:
    """For each target and source: their offset, its length and their relative velocity."""
    parts = []
    if position:
        offset = _pairwise_offsets(position)
        parts += [offset, apply(ops.Sqrt, (offset * offset).sum(keepdims=True))]
    if velocity:
        parts.append(_pairwise_offsets(velocity))
    return concat(parts) if parts else None


def _pairwise_offsets(x: Value) -> Value:
    return x.reshape(1, *x.shape) - x.reshape(x.shape[0], 1, -1)


def _aggregate(messages: Value, adjacent: Array, how: str) -> Value:
    """[targets, features] from [targets, agents, features], or from [agents, features] sent to all alike."""
    neighbours = int(adjacent[0].sum())
    if how in ("max", "min") and neighbours:
        signed = messages if how == "max" else -messages
        best = where(adjacent[:, :, None], signed, -np.inf).max(1)
        return best if how == "max" else -best
    shares = adjacent / (max(neighbours, 1) if how == "mean" else 1)
    return matmul(shares, messages) if messages.rank == 2 else (messages * shares[:, :, None]).sum(1)


def _graph_conv(graph: _Graph, settings: Mapping[str, Any], weights: Weights[SavedTensor]) -> Value:
    received = _aggregate(graph.nodes, graph.adjacent, settings["aggr"])
    neighbours = weights.linear(received, "lin_rel", bool(settings["bias"]))
    return neighbours + weights.linear(graph.targets, "lin_root", has_bias=False)


def _gat_v2(graph: _Graph, settings: Mapping[str, Any], weights: Weights[SavedTensor]) -> Value:
    (targets, agents), attention = graph.adjacent.shape, weights["att"][0]
    sent = weights.linear(graph.nodes, "lin_l", bool(settings["bias"]))
    pairs = sent + weights.linear(graph.targets, "lin_r", bool(settings["bias"])).reshape(targets, 1, -1)
    if graph.edges:
        pairs += weights.linear(graph.edges, "lin_edge", has_bias=False)
    elif settings["edge_dim"] is not None:
        weights.use("lin_edge.weight")  # It was made, and is never called.
    pairs = leaky_relu(pairs, as_float(settings["negative_slope"], "negative_slope"))
    scores = (pairs.reshape(targets, agents, *attention.shape) * attention).sum(keepdims=True)
    if graph.adjacent.any() and not graph.adjacent.all():
        scores = where(graph.adjacent[:, :, None, None], scores, -np.inf)
    messages = scores.softmax(1) * sent.reshape(agents, *attention.shape)
    y = _aggregate(messages.flatten(2), graph.adjacent, settings["aggr"])
    if not settings["concat"]:
        y = y.reshape(targets, *attention.shape).mean(1)
    elif len(attention) > 1:
        raise GraphError("BenchMARL cannot run a GATv2Conv that concatenates several heads")
    if settings["residual"]:
        y += weights.linear(graph.targets, "res", has_bias=False)
    return y + weights["bias"] if settings["bias"] else y
