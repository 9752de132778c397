"""Takes back what this thread's torch ops do to the user's tensors and generators."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rebuild.tracing import threads
from rebuild.tracing.reachable import ReachableObjects
from rebuild.tracing.torch.watch import is_random, storages, written_by


class Undo(TorchDispatchMode):
    """Undoes op by op, since a snapshot would also take back another thread's training step and draws."""

    supports_higher_order_operators = True

    def __init__(self, stack: contextlib.ExitStack, reachable: ReachableObjects) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stack, self._assigns_data = stack, reachable.assigns("data")
        self._guarded: dict[int, Any] = {}
        self._own_stream = torch.Generator().get_state()
        if threads.is_alone() or reachable.uses("manual_seed"):
            # Seeding runs no op, so it could not be undone op by op.
            stack.enter_context(torch.random.fork_rng([]))
        self.guard(reachable.of_type(torch.Tensor))

    def guard(self, items: Iterable[Any]) -> None:
        """The tensors among these get their elements back when the stack is closed."""
        with _unseen():
            for x in items:
                if type(x) in (torch.Tensor, torch.nn.Parameter) and (storage := storages(x)):
                    self._guarded |= storage
                    if self._assigns_data:
                        # Assigning to `data` runs no op that dispatch would see.
                        self._stack.callback(setattr, x, "data", x.data)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            return func(*args, **kwargs)
        if func._schema.is_mutable or "batch_norm" in func.name():
            for key in storages(written_by(func, args, kwargs)).keys() & self._guarded.keys():
                storage = self._guarded.pop(key)
                with _unseen():
                    self._stack.callback(storage.copy_, storage.clone())
        if not is_random(func, args, kwargs):
            return func(*args, **kwargs)
        if (generator := kwargs.get("generator")) is not None:
            self._stack.callback(generator.set_state, generator.get_state())
            return func(*args, **kwargs)
        shared = torch.default_generator.get_state()
        try:
            torch.default_generator.set_state(self._own_stream)
            return func(*args, **kwargs)
        finally:
            self._own_stream = torch.default_generator.get_state()
            torch.default_generator.set_state(shared)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Hides the block from any tracer that is running."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
