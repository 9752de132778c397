"""Runs torch modules in evaluation mode, and leaves them as they were."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_pre_hook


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
        # A variable that has no value yet.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    yield from map(function.__globals__.get, function.__code__.co_names)


def device_of(code: Any) -> torch.device | None:
    devices = (weight.device for module in modules_in(code) for weight in module.parameters())
    return next((device for device in devices if device.type != "meta"), None)


@contextlib.contextmanager
def evaluating(*codes: Any) -> Iterator[None]:
    """The modules of `codes`, and any other that is called or asked for its mode, are in evaluation mode
    inside the block. Then they get their modes back, and the former their attributes and buffers too."""
    roots = [root for code in codes for root in modules_in(code)]
    tables: list[tuple[Any, dict[str, Any]]] = [
        (table, dict(table))
        for root in roots
        for module in root.modules()
        for table in (vars(module), module._buffers, module._parameters)
        if isinstance(table, dict)
    ]
    buffers = {x: x.clone() for root in roots for x in root.buffers() if not torch.nn.parameter.is_lazy(x)}
    versions = {buffer: buffer._version for buffer in buffers if not buffer.is_inference()}
    modes: dict[torch.nn.Module, bool] = {}

    def enter(root: torch.nn.Module, inputs: Any = None) -> None:
        if root not in modes:
            # Entered before their modes are read, since reading one leads here.
            fresh = dict.fromkeys((module for module in root.modules() if module not in modes), False)
            modes.update(fresh)
            modes.update({module: module.training for module in fresh})
            # A module from `torch.export` has no modes.
            with contextlib.suppress(NotImplementedError):
                root.eval()

    hook = register_module_forward_pre_hook(enter)
    try:
        with torch.no_grad(), torch.random.fork_rng([]), _plain_kernels(), _on_reading_mode(enter):
            for root in roots:
                enter(root)
            yield
    finally:
        hook.remove()
        # By `train`, which a module may have overridden to do more than set the flag.
        for module, mode in modes.items():
            if module.training != mode:
                module.train(mode)
        for module, mode in modes.items():
            module.training = mode
        for table, entries in tables:
            for name in set(table) - set(entries):
                del table[name]
            table.update(entries)
        for buffer, version in versions.items():
            if buffer._version != version:
                buffer.detach().copy_(buffers[buffer])


def _on_reading_mode(notify: Callable[[torch.nn.Module], None]) -> contextlib.AbstractContextManager[Any]:
    """No hook sees a module whose `forward`, or any other method, is called by name."""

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
    """Whether it has replaced methods, or hooks from elsewhere than the packages `own_hooks`."""
    for module in root.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(getattr(hook, "__module__", "").startswith(own_hooks) for hook in hooks):
            return True
        methods = [name for name, item in vars(module).items() if callable(item)]
        if any(inspect.isfunction(inspect.getattr_static(type(module), name, None)) for name in methods):
            return True
    return False
