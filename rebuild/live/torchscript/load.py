"""Loads a TorchScript or .pt2 file, either of which can run code as it does so."""

import contextlib
from typing import Any

from rebuild.containers.source import Source
from rebuild.live.loading import Keywords, Loaded, is_a, library_loading


def owns(source: Any, keywords: Keywords) -> bool:
    """With an example, a module that is loaded already is traced like any other."""
    is_bare = keywords.example is keywords.state is keywords.env is None
    return is_bare and is_a(source, "ScriptModule")


def load(source: Source) -> Loaded | None:
    return Loaded(source, fresh(source)) if source.kind in ("torchscript", "pt2") else None


def fresh(source: Source) -> Any:
    """The module in evaluation mode, with the memory that it was saved with."""
    with library_loading("PyTorch", source.path):
        from rebuild.writers.pytorch import jit, pt2

        module = (pt2 if source.kind == "pt2" else jit).load(source.path)
        # A module from `torch.export` has no modes.
        with contextlib.suppress(NotImplementedError):
            module.eval()
    return module
