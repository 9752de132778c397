"""torch's own TorchScript functions, with which tests make the files that users of older torch still bring.

torch 2.16 has dropped their public names, and keeps them in the modules that always defined them.
"""

from unittest import mock

import torch
from torch.jit._async import fork, wait
from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._script import interface, script
from torch.jit._trace import trace

from rebuild.writers.pytorch.jit import load

__all__ = ["fork", "freeze", "interface", "load", "optimize_for_inference", "script", "trace", "wait"]


def public_script():
    """A context in which `torch.jit.script` exists, for rl_games, which scripts its normalisers with it."""
    return mock.patch.object(torch.jit, "script", script, create=True)
