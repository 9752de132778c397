"""Runs torch modules in evaluation mode, and leaves them as they were."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook


def modules_in(code: Any) -> list[torch.nn.Module]:
    """The modules that a module, method or function plainly refers to."""
    if isinstance(code, functools.partial):
        held = [*modules_in(code.func), *code.args, *code.keywords.values()]
    elif inspect.isfunction(code):
        variables = inspect.getclosurevars(code)
        held = [*variables.nonlocals.values(), *variables.globals.values()]
    else:
        held = [getattr(code, "__self__", code)]
    return [item for item in held if isinstance(item, torch.nn.Module)]


def device_of(code: Any) -> torch.device | None:
    devices = (weight.device for module in modules_in(code) for weight in module.parameters())
    return next((device for device in devices if device.type != "meta"), None)


@contextlib.contextmanager
def evaluating(*codes: Any) -> Iterator[None]:
    """The modules of `codes`, and any other that gets called, are in evaluation mode inside the block.
    Afterwards they have their modes back, and the former their attributes and buffers too."""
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
            modes.update({module: module.training for module in root.modules() if module not in modes})
            # A module from `torch.export` has no modes.
            with contextlib.suppress(NotImplementedError):
                root.eval()

    hook = register_module_forward_pre_hook(enter)
    try:
        with torch.no_grad(), torch.random.fork_rng([]), _plain_kernels():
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
