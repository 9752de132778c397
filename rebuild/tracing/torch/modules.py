"""Runs torch modules in evaluation mode, and leaves them as they were."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook

from rebuild.tracing import threads
from rebuild.tracing.reachable import ReachableObjects, undoing_contents
from rebuild.tracing.refusals import running_their_code
from rebuild.tracing.torch import padding, scripts
from rebuild.tracing.torch.undo import Undo


def modules_in(code: Any) -> list[torch.nn.Module]:
    """The modules that a module, method or function refers to: itself, or by way of other functions."""
    pending, seen = [code], {}
    for item in pending:
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, functools.partial):
            pending += [item.func, *item.args, *item.keywords.values()]
        elif inspect.ismethod(item):
            pending.append(item.__self__)
        elif inspect.isfunction(item):
            pending += _referred_to(item)
    return [item for item in seen.values() if isinstance(item, torch.nn.Module)]


def _referred_to(function: Any) -> Iterator[Any]:
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        # A variable may have no value yet.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    yield from map(function.__globals__.get, function.__code__.co_names)


def device_of(code: Any) -> torch.device | None:
    devices = (weight.device for module in modules_in(code) for weight in module.parameters())
    return next((device for device in devices if device.type != "meta"), None)


@contextlib.contextmanager
def evaluating(*codes: Any) -> Iterator[None]:
    """The modules of `codes`, and any other that this thread calls or asks for its mode, are in evaluation
    mode inside the block. Then they, and whatever else the code reaches, are as they were before."""
    reachable = ReachableObjects(*codes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(reachable.restoring())
        modules = _Modules(reachable, stack)
        enter = threads.only_here(modules.enter, lambda *_: None)
        with (
            register_module_forward_pre_hook(enter),
            _on_reading_mode(enter),
            scripts.entering(modules.enter_compiled),
            padding.as_at_inference(),
            torch.no_grad(),
            _plain_kernels(),
            modules.undo,
        ):
            with running_their_code("Its `eval` must work.", "The policy failed to enter evaluation mode"):
                for root in (root for code in codes for root in modules_in(code)):
                    enter(root)
            yield


class _Modules:
    """Puts modules in evaluation mode. Closing the stack gives them back their modes and all else."""

    def __init__(self, reachable: ReachableObjects, stack: contextlib.ExitStack) -> None:
        self._stack, self._entered = stack, set[Any]()
        # Tensors come back last, after whatever a module's own `train` does to them.
        self.undo = Undo(stack.enter_context(contextlib.ExitStack()), reachable)
        # Taken now, since by the time a module is entered `functional_call` may have lent it other weights.
        self._snapshots = {
            id(module): [
                undo for item in (vars(module), *vars(module).values()) for undo in undoing_contents(item)
            ]
            for module in reachable.of_type(torch.nn.Module)
            # A lazy module's first call gives it its weights and another class, which it keeps.
            if not isinstance(module, LazyModuleMixin)
        }
        self._held: list[torch.nn.Module] = []

    def enter(self, root: torch.nn.Module, inputs: Any = None) -> None:
        if id(root) in self._entered:
            return
        # Entered before their modes are read, since reading one leads here.
        fresh = [module for module in root.modules() if id(module) not in self._entered]
        self._entered.update(map(id, fresh))
        self._held += fresh
        for module in fresh:
            for undo in self._snapshots.get(id(module), ()):
                self._stack.callback(undo)
            if isinstance(module, torch.jit.ScriptModule):
                self.enter_compiled(module._c)
            else:
                for table in (vars(module), module._parameters, module._buffers):
                    self.undo.guard(list(table.values()))
        modes = [(module, module.training) for module in fresh if "training" in vars(module)]
        self._stack.callback(_set_modes, modes)
        # A module from `torch.export` has no modes.
        with contextlib.suppress(NotImplementedError):
            root.eval()

    def enter_compiled(self, root: Any) -> None:
        if root in self._entered:
            return
        for module, name, value in scripts.attributes(root):
            self._entered.add(module)
            self.undo.guard([value])
            self._stack.callback(module.setattr, name, value)
            if name == "training":
                module.setattr(name, False)


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    try:
        # By `train`, which a module may have overridden to do more than set the flag.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
    finally:
        for module, mode in modes:
            module.training = mode


def _on_reading_mode(notify: Callable[[torch.nn.Module], None]) -> contextlib.AbstractContextManager[Any]:
    """Notifies of each read of `training`, since no hook sees a module whose method is called by name."""

    def read(module: torch.nn.Module) -> Any:
        if "training" not in vars(module):
            # A scripted module's `__getattr__` has it.
            raise AttributeError("training")
        notify(module)
        return vars(module)["training"]

    mode = property(read, lambda module, value: vars(module).update(training=value))
    return mock.patch.object(torch.nn.Module, "training", mode, create=True)


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Fused kernels hide whole layers from a trace, and those of a GPU round more coarsely."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    enabled = [backend.enabled for backend in backends]
    attention = torch.nn.attention
    # From torch 2.6, code under `torch.compile` can be told to run as it was written.
    uncompiled = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    try:
        for backend in backends:
            backend.enabled = False
        with (
            attention.sdpa_kernel(attention.SDPBackend.MATH),
            uncompiled("force_eager"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        for backend, was in zip(backends, enabled, strict=True):
            backend.enabled = was


def is_patched(root: torch.nn.Module, own_hooks: tuple[str, ...] = ()) -> bool:
    """Whether a module has replaced methods, or hooks from elsewhere than the packages `own_hooks`."""
    for module in root.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(getattr(hook, "__module__", "").startswith(own_hooks) for hook in hooks):
            return True
        methods = [name for name, item in vars(module).items() if callable(item)]
        if any(inspect.isfunction(inspect.getattr_static(type(module), name, None)) for name in methods):
            return True
    return False
