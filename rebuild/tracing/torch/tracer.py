"""Traces torch code on one sample with `make_fx`, and lowers the record to values."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo
from torch import fx
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from rebuild import limits
from rebuild.compose import arithmetic
from rebuild.errors import GraphError, NoRule, RebuildError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value
from rebuild.passes.simplify import simplify
from rebuild.symbolic_torch import aten
from rebuild.tracing import refusals, threads
from rebuild.tracing.torch import probed_rules, rules
from rebuild.tracing.torch.watch import SHAPE_ONLY, Watch, is_random

TorchFunction = Callable[..., Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Tracer:
    """Traces and runs code whose tensors are on `device`. Use it inside `evaluating`."""

    device: torch.device | str

    def trace(
        self, function: TorchFunction, inputs: Sequence[Value], examples: Sequence[Array]
    ) -> list[Value]:
        """What `function` computes from `inputs`, which hold as many elements as the examples that it takes.

        Floating-point results are float32, and the others int64.
        """
        tensors = self._tensors(examples)
        try:
            record = _record(function, tensors)
        except RebuildError:
            raise
        except Exception as error:
            # The failure is the policy's only if it also fails with no tracer around it.
            function(*self._tensors(examples))
            raise refusals.our_failure(error) from error
        with refusals.running_our_code():
            program, constants = _functional(record, tensors)
            sources = [
                x.cast("float32").reshape(*like.shape) for x, like in zip(inputs, examples, strict=True)
            ]
            return simplify(_lower(program.graph, [*sources, *constants]), {x: x for x in inputs})

    def runner(self, function: TorchFunction) -> Callable[..., list[Array]]:
        """`function` on NumPy arrays."""
        return lambda *arrays: [x.detach().cpu().numpy().copy() for x in function(*self._tensors(arrays))]

    def _tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        return [torch.tensor(np.ascontiguousarray(array), device=self.device) for array in arrays]


def _record(function: TorchFunction, examples: Sequence[torch.Tensor]) -> fx.GraphModule:
    watch = Watch()

    def watched(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with watch.call(tensors):
            results = list(function(*tensors))
        watch.check_results(results)
        return results

    # The first call fills caches, and leaves behind whatever the second one must not read.
    watched(*(x.clone() for x in examples))
    with threads.sparing_global_generators(refuse=True), _recording():
        record = make_fx(watched, _error_on_data_dependent_ops=False)(*(x.clone() for x in examples))
    watch.check_constants(list(_constants(record).values()))
    if len(record.graph.nodes) > limits.NODES:
        raise GraphError(f"it takes more than {limits.NODES:,} operations, which is the limit")
    return record


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Make nodes keep their lines, and code under `torch.compile` run as written, in any thread."""
    config, name = torch._dynamo.config, "error_on_nested_fx_trace"
    with contextlib.ExitStack() as stack:
        stack.enter_context(fx.traceback.preserve_node_meta())
        stack.enter_context(config.patch({name: False}))
        # In later releases a patch holds for one thread, while all threads see that there is a trace.
        if hasattr(setting := config._config[name], "default"):  # type: ignore[attr-defined]
            stack.enter_context(mock.patch.object(setting, "default", False))
        yield


def _constants(record: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    held = {n: operator.attrgetter(n.target)(record) for n in record.graph.nodes if n.op == "get_attr"}
    return {node: item for node, item in held.items() if torch.is_tensor(item)}


def _functional(record: fx.GraphModule, examples: Sequence[torch.Tensor]) -> tuple[fx.GraphModule, list[Any]]:
    """The record without in-place ops and in fewer kinds of op, and the constants that it takes last."""
    for node in reversed(record.graph.nodes):
        if torch.Tag.data_dependent_output in getattr(node.target, "tags", ()) and not node.users:
            record.graph.erase_node(node)
    held = _constants(record)
    constants = [tensor.detach() for tensor in held.values()]

    def replay(*tensors: torch.Tensor) -> Any:
        copies = [x.clone() for x in tensors[: len(examples)]]
        known = dict(zip(held, tensors[len(examples) :], strict=True))
        return fx.Interpreter(record).run(*copies, initial_env=known)

    with _recording():
        program = make_fx(torch.func.functionalize(replay), _decompositions())(*examples, *constants)
    return program, constants


@functools.cache
def _decompositions() -> dict[Any, Any]:
    ours = {*aten.RULES, *probed_rules.RULES, *SHAPE_ONLY}
    table = core_aten_decompositions()
    # A random op stays whole, so that a refusal can name it.
    unknown = [op for op in list(table.keys()) if _name(op) not in ours]
    return {op: table[op] for op in unknown if torch.Tag.nondeterministic_seeded not in op.tags}


def _name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op).__name__)


def _lower(graph: fx.Graph, inputs: Sequence[Any]) -> list[Value]:
    """Each node gives a tensor if it is a constant, a value, or the refusal to raise if it is needed."""
    *nodes, output = graph.nodes
    known: dict[fx.Node, Any] = dict(zip(nodes, inputs, strict=False))
    for node in nodes[len(inputs) :]:
        if node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(graph.owning_module)
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        try:
            known[node] = _lower_node(node, args, dict(kwargs))
        except (NoRule, GraphError) as error:
            known[node] = refusals.unknown_op(
                f"aten.{_name(node.target)}", node.stack_trace or "", str(error)
            )
    results = []
    for node in output.args[0]:
        if isinstance(known[node], UnsupportedError):
            raise known[node]
        value = rules.as_operand(known[node])
        results.append(value if node.meta["val"].is_floating_point() else value.cast("int64"))
    return results


def _lower_node(node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
    op: Any = node.target
    name, line, example = _name(op), node.stack_trace or "", node.meta.get("val")
    if op is operator.getitem and not isinstance(args[0], UnsupportedError):
        part = args[0][args[1]] if args[1] < len(args[0]) else None
        return refusals.unknown_op(f"a further result of {node.args[0]}", line) if part is None else part
    if name in SHAPE_ONLY:
        args = (probed_rules.stand_in(node.args[0]), *args[1:])
    leaves = tree_leaves((args, kwargs))
    if refused := [leaf for leaf in leaves if isinstance(leaf, UnsupportedError)]:
        return refused[0]
    if is_random(op, args, kwargs):
        return refusals.sampling(f"aten.{name}", line)
    if "empty" in name or (torch.is_tensor(example) and example.numel() == 0):
        return probed_rules.stand_in(node)
    if not any(isinstance(leaf, Value) for leaf in leaves):
        return op(*args, **kwargs)

    for result in filter(torch.is_tensor, tree_leaves(example)):
        arithmetic.check_type(rules.type_name(result))
    if name in probed_rules.RULES:
        lowered = probed_rules.RULES[name](node, *args, **kwargs)
    elif name.removeprefix("_foreach_") in aten.RULES:
        lowered = rules.lower(name, node, args, kwargs)
    else:
        raise NoRule
    if isinstance(lowered, Value):
        return _fitted(lowered, example)
    return [part and _fitted(part, like) for part, like in zip(lowered, example, strict=False)]


def _fitted(value: Value, example: Any) -> Any:
    """The value in the shape that torch gave, which saves each rule from minding `keepdim` and the like."""
    value = value.cast("float32").reshape(*example.shape)
    if value.array is None:
        return value
    return torch.tensor(value.array, device=example.device).to(example.dtype)
