"""From a TorchScript file's `forward` to a bundle."""

import ast
import contextlib
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.containers.source import Source
from rebuild.errors import NoRule, RebuildError
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Type
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchscript import interface, state
from rebuild.readers.torchscript.interpreter import Interpreter
from rebuild.readers.torchscript.networks import RECURRENT
from rebuild.readers.torchscript.refusals import Misfit, refuse
from rebuild.readers.torchscript.saved import Definition, Objects, Script
from rebuild.readers.torchscript.tensors import Tensor

_FORGETS = (
    "The module has a recurrent layer, but keeps nothing from one call to the next. If the policy was "
    "trained with a memory, the file has lost it, as torch.jit.trace can: script it, or give the checkpoint."
)
_COMPARED_STEPS, _COMPARED_WORK = 8, 1 << 26


def read_policy(source: Source, options: Options) -> Bundle:
    script = Script(source)
    try:
        bundle = _read(script, options, is_batched=True)
    except Misfit:
        with contextlib.suppress(RebuildError):
            return _read(script, options, is_batched=False)
        raise
    # Code that was written for a bare observation can run on a batch too, with each axis meaning another.
    is_clear = True
    with contextlib.suppress(RebuildError):
        is_clear = _act_alike(bundle.graph, _read(script, options, is_batched=False).graph)
    if not is_clear:
        interface.refuse_both_ways()
    return bundle


def _read(script: Script, options: Options, is_batched: bool) -> Bundle:
    builder, notes = Builder(), Notes(general=[interface.AS_IT_IS])
    cls = Objects(script, lambda key, saved: saved).loaded(script.root).cls
    notes.specific += _check_forward(cls) + [interface.TAKES_NO_BATCH] * (not is_batched)
    obs = builder.observation("float32", interface.observation_shape(options))
    saved: dict[Hashable, Value] = {}
    pieces: dict[Hashable, state.Piece] = {}

    def current(key: Hashable, value: Value) -> Value:
        saved.setdefault(key, value)
        return pieces[key].before if key in pieces else value

    def call() -> tuple[Any, dict[Hashable, state.Change], set[str]]:
        interpreter = Interpreter(objects := Objects(script, current))
        given = Tensor.of(obs.reshape(*(1,) * is_batched, *obs.shape), "float32", is_contiguous=True)
        try:
            result = interpreter.method(objects.loaded(script.root), "forward", [given], {})
        except NoRule as error:
            refuse(f"needs a tensor {error}")
        return result, state.changes(objects), interpreter.called

    # The first call shows what changes. If anything does, a second one starts from any value of it.
    result, changes, called = call()
    if changes:
        for key, value in saved.items():
            if key in changes:
                pieces[key] = state.Piece(value, Value(Type("float32", value.shape)))
        result, changes, called = call()

    tensor, remarks = interface.chosen_action(result, options, lambda x: isinstance(x, Tensor))
    action = tensor.read() if "float" in tensor.dtype else tensor.read().cast("int64")
    if is_batched and action.shape[:1] == (1,):
        action = action.select(0)
    carried = [(piece, changes[key]) for key, piece in pieces.items()]
    graph = builder.finish(state.with_state(builder, action, obs, carried, notes))
    notes.specific += remarks + [_FORGETS] * (graph.state is None and bool(called & RECURRENT))
    return notes.bundle(graph, Provenance("TorchScript", cls.node.name))


def _check_forward(cls: Definition) -> list[str]:
    """Refuse a module that one tensor is not enough to call, and give the notes on how it is called."""
    for kind in ("__forward_hooks__", "__forward_pre_hooks__"):
        if getattr(getattr(cls.members.get(kind), "value", None), "elts", None):
            refuse("has hooks around its forward, which Python runs and libtorch's forward does not")
    if not isinstance(forward := cls.members.get("forward"), ast.FunctionDef):
        return []
    arguments = forward.args.args[1:]
    is_tensor = bool(arguments) and getattr(arguments[0].annotation, "id", "") == "Tensor"
    if not is_tensor or len(forward.args.defaults) < len(arguments) - 1:
        interface.refuse_arguments([ast.unparse(argument) for argument in arguments])
    return [
        f"The module's argument {argument.arg} is left at its default, {ast.unparse(default)}."
        for argument, default in zip(arguments[:0:-1], forward.args.defaults[::-1], strict=False)
    ]


def _act_alike(batched: Graph, bare: Graph) -> bool:
    if not (steps := min(_COMPARED_WORK // max(_work(batched), _work(bare)), _COMPARED_STEPS)):
        return _outline(batched) == _outline(bare)
    return interface.means_the_same(_actions(batched, steps), _actions(bare, steps))


def _outline(graph: Graph) -> list[Any]:
    nodes = (node for node in graph.nodes if not isinstance(node, ops.Reshape))
    return [(node.kind(), node.settings, [graph.types[name] for name in node.inputs]) for node in nodes]


def _work(graph: Graph) -> int:
    """About how many numbers one step handles. A small file can ask for any amount."""
    work = graph.elements
    for node in graph.nodes:
        size, shapes = graph.types[node.name].size, [graph.types[name].shape for name in node.inputs]
        if isinstance(node, ops.Linear | ops.Matmul):
            work += size * shapes[0][-1]
        elif isinstance(node, ops.Conv2d | ops.Pool):
            work += size * math.prod(node.kernel if isinstance(node, ops.Pool) else shapes[1][1:])
    return work


def _actions(graph: Graph, steps: int) -> Array:
    """Over one episode, which is the same for all graphs of this observation."""
    episode = np.random.default_rng(0).standard_normal((steps, 1, *graph.inputs[0].shape), np.float32)
    actions, memory = [], [np.zeros((1, *port.shape), np.float32) for port in graph.inputs[1:]]
    for obs in episode:
        action, *memory = reference.run(graph, [obs, *memory])
        actions.append(action)
    return np.concatenate(actions)
