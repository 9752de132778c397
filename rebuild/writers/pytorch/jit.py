"""Loads a TorchScript file in the installed torch."""

import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from rebuild.errors import UnsupportedError


def load(path: Path) -> Any:
    # torch 2.16 has no `torch.jit.load`, but keeps that function where it was always defined.
    try:
        loader = import_module("torch.jit._serialization").load
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"torch {torch.__version__} cannot run TorchScript in Python, which {path} needs here.",
            'Run this command in an environment with `pip install "torch<2.17"`.',
        ) from None
    with warnings.catch_warnings(), path.open("rb") as file:
        # Whoever has TorchScript has a program that needs it, deprecated or not.
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        return loader(file, map_location="cpu")
