"""From a TorchScript file's `forward` to a bundle."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from rebuild.bundle import Bundle
from rebuild.compose import ordering
from rebuild.containers.source import Source
from rebuild.doubts import Doubt
from rebuild.errors import InputError, RebuildError, listed_with_and
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.options import Options
from rebuild.readers.torchscript import batch_axis, interface
from rebuild.readers.torchscript.following import COMPARED_WORK, Shapes, affordable_rows, cost, follow
from rebuild.readers.torchscript.forward import check_forward
from rebuild.readers.torchscript.observation import ask_for_shapes, only_shapes
from rebuild.readers.torchscript.saved import Script
from rebuild.symbolic_torch.refusals import refuse

_COMPARED_STEPS = 8
_ACROSS_ROWS = Doubt(
    "rows",
    "The module attends across the rows of its batch, as attention does without batch_first=True. The export "
    "acts on each observation alone, as the module does on a batch of one.",
    "Train with batch_first=True.",
)


def read_policy(source: Source, options: Options) -> Bundle:
    script = Script(source)
    names, _ = check_forward(script)
    if options.obs_shape is not None:
        if len(names) > 1:
            interface.refuse_arguments(names, "--obs-shape cannot give the shapes of several.")
        return _read_either_way(script, options, [tuple(options.obs_shape)])
    shapes = only_shapes(script, options, names)
    try:
        bundle = _read_either_way(script, options, shapes)
    except interface.Misfit as misfit:
        widths = listed_with_and(str(width) for (width,) in shapes)
        ask_for_shapes(names, f"Of flat ones, only a width of {widths} could fit. {misfit.problem}")
    return replace(bundle, notes=(interface.WIDTH_IS_INFERRED, *bundle.notes))


def _read_either_way(script: Script, options: Options, shapes: Shapes) -> Bundle:
    is_batched, bundle = batch_axis.probe(
        lambda is_batched: follow(script, options, shapes, is_batched),
        lambda batched, bare: _act_alike(batched.graph, bare.graph),
        interface.Misfit,
    )
    bundle = replace(bundle, notes=(*bundle.notes, *_check_ties(bundle.graph)))
    if is_batched and _attends_across_rows(script, options, shapes, bundle.graph):
        return replace(bundle, doubts=(*bundle.doubts, _ACROSS_ROWS))
    return bundle


def _attends_across_rows(script: Script, options: Options, shapes: Shapes, graph: Graph) -> bool:
    """Attention along the batch leaves a softmax of one score. Then a second row shows whether it is that."""
    softmaxes = (node for node in graph.nodes if isinstance(node, ops.Softmax))
    if all(graph.types[node.name].shape[node.axis] > 1 for node in softmaxes):
        return False
    with contextlib.suppress(RebuildError):
        pair = follow(script, options, [(2, *shape) for shape in shapes], is_batched=False).graph
        feeds = [np.zeros((2, *port.shape), np.float32) for port in pair.inputs]
        generator = np.random.default_rng(0)
        for feed in feeds[: len(shapes)]:
            feed[...] = generator.standard_normal(feed.shape, np.float32)
            feed[1, 0] = feed[0, 0]
        first, second = reference.run(pair, feeds)[0]
        return first.shape[:1] == (2,) and not batch_axis.means_the_same(first[0], second[0])
    return False


def _check_ties(graph: Graph) -> list[str]:
    """Refuse a top-k or a sort whose keys tie on ordinary inputs: only running torch could show its order."""
    if not ordering.has_open_order(graph):
        return []
    rows, generator = affordable_rows(graph), np.random.default_rng(0)
    feeds = [generator.standard_normal((rows, *port.shape), np.float32) for port in graph.inputs]
    with contextlib.suppress(InputError):
        if not ordering.open_ties(graph, feeds).any():
            return [ordering.TIES_NOTE]
    refuse("uses the indices of a top-k or a sort that has ties, whose order is open", ordering.BREAK_TIES)


def _act_alike(batched: Graph, bare: Graph) -> bool:
    if not (steps := min(COMPARED_WORK // max(cost(batched), cost(bare)), _COMPARED_STEPS)):
        return _outline(batched) == _outline(bare)
    return batch_axis.means_the_same(_actions(batched, steps), _actions(bare, steps))


def _outline(graph: Graph) -> list[Any]:
    nodes = (node for node in graph.nodes if not isinstance(node, ops.Reshape))
    return [(node.kind(), node.settings, [graph.types[name] for name in node.inputs]) for node in nodes]


def _actions(graph: Graph, steps: int) -> Array:
    """The actions over one episode, which is the same for all graphs of this observation."""
    generator, actions = np.random.default_rng(0), []
    memory = [np.zeros((1, *graph.state.shape), np.float32)] if graph.state else []
    for _ in range(steps):
        entries = [generator.standard_normal((1, *port.shape), np.float32) for port in graph.observations]
        action, *memory = reference.run(graph, [*entries, *memory])
        actions.append(action)
    return np.concatenate(actions)
