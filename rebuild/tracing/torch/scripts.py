"""TorchScript code, which runs where neither hooks nor Python's view of a tensor's methods reach."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rebuild.tracing import threads

TOLIST = "alias_copy"
"""The op that stands in front of each `tolist` of a script, which runs no op of its own."""


def entering(enter: Callable[[Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, `enter` is given each compiled module before this thread calls one of its methods."""

    def call(run: Callable[..., Any], method: Any, /, *args: Any, **kwargs: Any) -> Any:
        enter(method.owner)
        return run(method, *args, **kwargs)

    return threads.wrapping(torch.ScriptMethod, "__call__", call)


def attributes(module: Any) -> Iterator[tuple[Any, str, Any]]:
    """The attributes of a compiled module and of all inside it, each with its owner and its name."""
    for name, value in torch._C._jit_debug_module_iterators(module)["named_attributes"]:  # type: ignore[attr-defined]
        if isinstance(value, torch.ScriptModule):
            yield from attributes(value)
        else:
            yield module, name, value


@contextlib.contextmanager
def showing_every_read() -> Iterator[None]:
    """Inside the block, scripts run op by op, without fused kernels, and `tolist` shows as an op."""
    with (
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        threads.wrapping(torch.ScriptMethod, "__call__", _call_marked),
        threads.wrapping(torch.ScriptFunction, "__call__", _call_marked),
    ):
        yield


def _call_marked(run: Callable[..., Any], code: Any, /, *args: Any, **kwargs: Any) -> Any:
    graph = code.inlined_graph
    torch._C._jit_pass_inline_fork_wait(graph)
    torch._C._jit_pass_inline(graph)
    readers = graph.findAllNodes("prim::tolist")
    # A call through an interface is not inlined, so all that it is given counts as read.
    if (calls := graph.findAllNodes("prim::CallMethod")) and _any_reads(getattr(code, "owner", None)):
        readers += calls
    reads = [(node, x) for node in readers for x in node.inputs() if _is_unmarked_tensor(x)]
    if not reads:
        return run(code, *args, **kwargs)
    for node, tensor in reads:
        mark = graph.create(f"aten::{TOLIST}", [tensor]).insertBefore(node)
        node.replaceInputWith(tensor, mark.output().setType(tensor.type()))
    if isinstance(code, torch.ScriptMethod):
        args = (code.owner, *args)
    rest = [kwargs.get(argument.name, argument.default_value) for argument in code.schema.arguments]
    return torch._C._create_function_from_graph("marked", graph)(*args, *rest[len(args) :])


def _is_unmarked_tensor(value: Any) -> bool:
    return isinstance(value.type(), torch.TensorType) and value.node().kind() != f"aten::{TOLIST}"


def _any_reads(root: Any) -> bool:
    modules = {module for module, *_ in attributes(root)} if root is not None else ()
    methods = (module._get_method(name) for module in modules for name in module._method_names())
    return any(method.inlined_graph.findAllNodes("prim::tolist") for method in methods)
