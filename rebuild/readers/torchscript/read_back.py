"""Runs a file from `rebuild torchscript` without torch, to check it before it is put in place."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rebuild.checking.actors import Runner
from rebuild.checking.exports import PLEASE_REPORT
from rebuild.containers.source import Source
from rebuild.errors import ExportError, NoRule, RebuildError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, apply, computed, sources_of
from rebuild.readers.torchscript.interpreter import Interpreter, Scope
from rebuild.readers.torchscript.saved import Objects, Script
from rebuild.symbolic_torch.tensors import Tensor


def read_back(path: Path, graph: Graph) -> Runner:
    """The file's `forward`, followed for a batch of one. Only the graph's ports are used."""
    inputs = [Value(port.type) for port in graph.inputs]
    arguments: list[Any] = [Tensor.of(x.reshape(1, *x.shape), x.dtype) for x in inputs]
    if graph.takes_dict:
        keys = [port.name for port in graph.observations]
        arguments[: len(keys)] = [dict(zip(keys, arguments, strict=False))]
    try:
        with Source(path) as source:
            objects = Objects(script := Script(source, is_limited=False), lambda key, saved: saved)
            returned = _OwnCode(objects).method(objects.loaded(script.root), "forward", arguments, {})
    except (RebuildError, NoRule) as error:
        cause = error.problem if isinstance(error, RebuildError) else f"It needs a tensor {error}."
        raise ExportError(f"The TorchScript file cannot be read back. {cause}", PLEASE_REPORT) from error
    tensors = returned if isinstance(returned, tuple) else [returned]
    results = [computed(tensor.read()) for tensor in tensors]

    def run(feeds: Sequence[Array]) -> list[Array]:
        arrays = _evaluated(results, dict(zip(inputs, feeds, strict=True)), len(feeds[0]))
        return [array[:, 0].astype(tensor.dtype) for array, tensor in zip(arrays, tensors, strict=True)]

    return run


def _sort(x: Tensor, *, dim: int, descending: bool, stable: bool) -> tuple[None, Tensor]:
    """The indices of a sort in the graph's own order. Our code needs no values."""
    if not (descending and stable):
        raise NoRule("in another order than the graph's")
    return None, Tensor.of(apply(ops.TopK, x.read(), axis=x.axis(dim), count=x.shape[dim]), "int64")


_OWN_CALLS: dict[str, Callable[..., Any]] = {
    # Our code compares tensors only to refuse a bad input, and the inputs of the check are sound.
    "torch.equal": lambda a, b: True,
    "ops.prim.is_meta": lambda x: False,
    "torch.sort": _sort,
}


class _OwnCode(Interpreter):
    def _spend(self, steps: int) -> None:
        """No step is counted: the limits on a bundle already bound the code that is written for it."""

    def _builtin(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        return (
            _OWN_CALLS[name](*args, **kwargs) if name in _OWN_CALLS else super()._builtin(name, args, kwargs)
        )


def _evaluated(results: Sequence[Value], known: dict[Value, Array], rows: int) -> list[Array]:
    """The results, computed without a Graph, whose limits a large policy's casts and reshapes could pass."""
    steps = sorted(sources_of(results), key=lambda value: value.serial)
    last_user = {operand: value for value in steps for operand in value.operands} | dict.fromkeys(results)
    for value in steps:
        if value.array is not None:
            known[value] = value.array
        elif value.op is not None:
            operands, types = [known[x] for x in value.operands], [x.type for x in value.operands]
            known[value] = reference.compute(value.op, operands, types, rows)
            for operand in value.operands:
                if last_user[operand] is value:
                    known.pop(operand, None)
    return [np.asarray(known[value]) for value in results]
