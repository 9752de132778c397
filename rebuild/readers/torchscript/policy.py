"""From a TorchScript file's `forward` to a bundle."""

import contextlib
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.checking.work import products
from rebuild.compose import ordering
from rebuild.containers.source import Source
from rebuild.doubts import Doubt
from rebuild.errors import InputError, NoRule, RebuildError, listed_with_and
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common import imported, memory
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchscript import batch_axis, interface, state, widths
from rebuild.readers.torchscript.forward import check_forward
from rebuild.readers.torchscript.interpreter import Interpreter, Scope
from rebuild.readers.torchscript.saved import Objects, Script
from rebuild.symbolic_torch.functions.layers import RECURRENT
from rebuild.symbolic_torch.refusals import refuse
from rebuild.symbolic_torch.tensors import Tensor

_COMPARED_STEPS, _COMPARED_WORK, _TIE_ROWS = 8, 1 << 26, 256
_WIDTHS_TRIED = 4
_ACROSS_ROWS = Doubt(
    "rows",
    "The module attends across the rows of its batch, as attention does without batch_first=True. The export "
    "acts on each observation alone, as the module does on a batch of one.",
    "Train with batch_first=True.",
)


def read_policy(source: Source, options: Options) -> Bundle:
    script = Script(source)
    check_forward(script)
    if options.obs_shape is not None:
        return _read_either_way(script, options)
    shape = only_shape(script, options)
    try:
        bundle = _read_either_way(script, replace(options, obs_shape=shape))
    except interface.Misfit as misfit:
        interface.ask_for_shape(f"Of flat ones, only a width of {shape[0]} could fit. {misfit.problem}")
    return replace(bundle, notes=(interface.WIDTH_IS_INFERRED, *bundle.notes))


def only_shape(script: Script, options: Options) -> tuple[int, ...]:
    """The one flat shape on which the code may run. Where there are more, only the user can tell."""
    possible = widths.possible_widths(script)
    if not possible:
        interface.ask_for_shape("Its code runs on no flat one.")
    if len(possible) > 1 or possible[0] > widths.WIDEST:
        tried = possible[:_WIDTHS_TRIED]
        running = [width for width in tried if _graph(script, options, (1, width), (width,))]
        if len(running) < 2:
            interface.ask_for_shape("Nor could its code settle the width.")
        others = ["perhaps others"] if len(possible) > len(tried) else []
        interface.ask_for_shape(
            f"Its code runs on widths of {listed_with_and([*map(str, running), *others])}."
        )
    if _merges_rows(script, options, width := possible[0]):
        interface.ask_for_shape(
            f"Its code makes one action of several rows of {width}, as in --obs-shape 2,{width}."
        )
    return (width,)


def _graph(script: Script, options: Options, *shapes: tuple[int, ...]) -> Graph | None:
    """The graph for the first of these arguments that the code can be followed with."""
    for shape in shapes:
        with contextlib.suppress(RebuildError):
            return _read(script, replace(options, obs_shape=shape), is_batched=False).graph
    return None


def _merges_rows(script: Script, options: Options, width: int) -> bool:
    """Whether the code pools over frames or entities. One row of them would run too, and act otherwise."""
    single = _graph(script, options, (1, width), (width,))
    pairs = (_graph(script, options, shape) for shape in ((1, 2, width), (2, width)))
    return single is not None and any(
        pair and pair.action.type.size == single.action.type.size and _heeds_second_row(pair)
        for pair in pairs
    )


def _heeds_second_row(pair: Graph) -> bool:
    rows, generator = max(min(_COMPARED_WORK // _cost(pair), _TIE_ROWS), 1), np.random.default_rng(0)
    obs, *memory = (generator.standard_normal((rows, *port.shape), np.float32) for port in pair.inputs)
    other = obs * np.array([[1], [-3]], np.float32)
    with contextlib.suppress(InputError):
        first, second = (reference.run(pair, [x, *memory])[0] for x in (obs, other))
        return not np.array_equal(first, second)
    return True


def _read_either_way(script: Script, options: Options) -> Bundle:
    is_batched, bundle = batch_axis.probe(
        lambda is_batched: _read(script, options, is_batched),
        lambda batched, bare: _act_alike(batched.graph, bare.graph),
        interface.Misfit,
    )
    bundle = replace(bundle, notes=(*bundle.notes, *_check_ties(bundle.graph)))
    if is_batched and _attends_across_rows(script, options, bundle.graph):
        return replace(bundle, doubts=(*bundle.doubts, _ACROSS_ROWS))
    return bundle


def _attends_across_rows(script: Script, options: Options, graph: Graph) -> bool:
    """Attention along the batch leaves a softmax of one score. Then a second row shows whether it is that."""
    softmaxes = (node for node in graph.nodes if isinstance(node, ops.Softmax))
    if all(graph.types[node.name].shape[node.axis] > 1 for node in softmaxes):
        return False
    with contextlib.suppress(RebuildError):
        pair = _read(script, replace(options, obs_shape=(2, *graph.inputs[0].shape)), is_batched=False).graph
        feeds = [np.zeros((2, *port.shape), np.float32) for port in pair.inputs]
        feeds[0] = np.random.default_rng(0).standard_normal(feeds[0].shape, np.float32)
        feeds[0][1, 0] = feeds[0][0, 0]
        first, second = reference.run(pair, feeds)[0]
        return first.shape[:1] == (2,) and not batch_axis.means_the_same(first[0], second[0])
    return False


def _read(script: Script, options: Options, is_batched: bool) -> Bundle:
    builder, notes = (
        Builder(),
        Notes(built_in=[imported.BUILT_IN], not_seen=imported.NOT_SEEN, lacks_head=True),
    )
    notes.specific += check_forward(script) + ([] if is_batched else [interface.TAKES_NO_BATCH])
    obs = builder.observation("float32", options.obs_shape or ())
    saved: dict[Hashable, Value] = {}
    pieces: dict[Hashable, state.Piece] = {}

    def current(key: Hashable, value: Value) -> Value:
        saved.setdefault(key, value)
        return pieces[key].before if key in pieces else value

    def call() -> tuple[Any, dict[Hashable, state.Change], "_Recording"]:
        interpreter = _Recording(objects := Objects(script, current))
        given = Tensor.of(obs.reshape(1, *obs.shape) if is_batched else obs, "float32", is_contiguous=True)
        try:
            result = interpreter.method(objects.loaded(script.root), "forward", [given], {})
        except NoRule as error:
            refuse(f"needs a tensor {error}")
        return result, state.changes(objects), interpreter

    # The first call shows what changes. If anything does, a second one starts from any value of it.
    result, changes, interpreter = call()
    if changes:
        resets = _changed_by_reset(script)
        for key, value in saved.items():
            if key in changes:
                pieces[key] = state.Piece(value, Value(Type("float32", value.shape)), resets.get(key))
        result, changes, interpreter = call()

    tensor, remarks = interface.chosen_action(result, options, lambda x: isinstance(x, Tensor))
    action = tensor.read() if "float" in tensor.dtype else tensor.read().cast("int64")
    if is_batched and action.shape[:1] == (1,):
        action = action.select(0)
    carried = [(piece, changes[key]) for key, piece in pieces.items()]
    graph = builder.finish(state.with_state(builder, action, obs, carried, notes))
    if not interpreter.has_overflowed:
        graph = zero_infinite_variance(graph, notes)
    notes.specific += remarks
    memory.doubt_memory(graph, notes, interface.KEEP_THE_STATE, interpreter.recurrent_weights)
    return notes.bundle(graph, Provenance("TorchScript", script.root_class.node.name))


class _Recording(Interpreter):
    """An interpreter that keeps the input's and the state's weights of each recurrent layer that it runs."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects)
        self.recurrent_weights: list[tuple[Array, Array]] = []
        self.has_overflowed = False
        """Whether it has computed with an infinity that, in float64, may be just a large number."""

    def _builtin(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        result = super()._builtin(name, args, kwargs)
        if name not in ("torch.to", "torch.type_as") or result.dtype == "float64":
            self.has_overflowed |= any(map(_is_infinite_float64, (*args, result)))
        if name.removeprefix("torch.").removesuffix("_cell") in RECURRENT:
            weights = args[2:4] if name.endswith("_cell") else args[2]
            arrays = [x.read().array for x in weights if len(x.shape) == 2]
            pairs = zip(arrays[::2], arrays[1::2], strict=True)
            self.recurrent_weights += [(ih, hh) for ih, hh in pairs if ih is not None and hh is not None]
        return result


def _is_infinite_float64(x: Any) -> bool:
    array = x.memory.value.array if isinstance(x, Tensor) and x.dtype == "float64" else None
    return array is not None and bool(np.isinf(array).any())


def _changed_by_reset(script: Script) -> dict[Hashable, str]:
    """The tensors that a method for starting an episode leaves otherwise than they were saved."""
    saved: dict[Hashable, Value] = {}
    changed = {}
    for name in state.RESETS:
        objects = Objects(script, saved.setdefault)
        # Most modules lack the method, and one that cannot be followed shows nothing.
        with contextlib.suppress(RebuildError, NoRule):
            Interpreter(objects).method(objects.loaded(script.root), name, [], {})
            for key, change in state.changes(objects).items():
                if not np.array_equal(np.asarray(change.after.array), np.asarray(saved[key].array)):
                    changed[key] = name
    return changed


def _check_ties(graph: Graph) -> list[str]:
    """Refuse a top-k or a sort whose keys tie on ordinary inputs: only running torch could show its order."""
    if not ordering.has_open_order(graph):
        return []
    rows, generator = max(min(_COMPARED_WORK // _cost(graph), _TIE_ROWS), 1), np.random.default_rng(0)
    feeds = [generator.standard_normal((rows, *port.shape), np.float32) for port in graph.inputs]
    with contextlib.suppress(InputError):
        if not ordering.open_ties(graph, feeds).any():
            return [ordering.TIES_NOTE]
    refuse("uses the indices of a top-k or a sort that has ties, whose order is open", ordering.BREAK_TIES)


def _act_alike(batched: Graph, bare: Graph) -> bool:
    if not (steps := min(_COMPARED_WORK // max(_cost(batched), _cost(bare)), _COMPARED_STEPS)):
        return _outline(batched) == _outline(bare)
    return batch_axis.means_the_same(_actions(batched, steps), _actions(bare, steps))


def _outline(graph: Graph) -> list[Any]:
    nodes = (node for node in graph.nodes if not isinstance(node, ops.Reshape))
    return [(node.kind(), node.settings, [graph.types[name] for name in node.inputs]) for node in nodes]


def _cost(graph: Graph) -> int:
    """About how many numbers one step handles."""
    types = graph.types
    layers = (products(node, [types[name] for name in node.inputs], types[node.name]) for node in graph.nodes)
    return graph.elements + sum(layers)


def _actions(graph: Graph, steps: int) -> Array:
    """The actions over one episode, which is the same for all graphs of this observation."""
    episode = np.random.default_rng(0).standard_normal((steps, 1, *graph.inputs[0].shape), np.float32)
    actions, memory = [], [np.zeros((1, *port.shape), np.float32) for port in graph.inputs[1:]]
    for obs in episode:
        action, *memory = reference.run(graph, [obs, *memory])
        actions.append(action)
    return np.concatenate(actions)
