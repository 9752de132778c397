"""Every call in the user's code passes through here. It is really made, on the CPU.

Only a call that fails on a stand-in is treated otherwise: it gives a stand-in, or a layer with open sizes.
"""

import ast
import contextlib
import inspect
from typing import Any

import torch
from torch import distributions, nn

from rebuild.errors import cause
from rebuild.live.own_code.stand_ins import MISSING, Stage, StandIn, is_zero, stand_in_among

CALL, UNPACK = "__rebuild_call__", "__rebuild_unpack__"

SIZES = {
    "in_features": 1, "out_features": 0, "in_channels": 1, "out_channels": 0, "num_features": 0,
    "input_size": 1, "num_embeddings": 0, "embedding_dim": 1,
}  # fmt: skip
"""The sizes that a layer may be built without, each with the axis of its first tensor that shows it."""

_SEE_THEIR_CALLER = ("super", "locals", "globals", "vars", "dir", "eval", "exec")
_CENTRED = (distributions.Normal, distributions.Laplace, distributions.MultivariateNormal)


class Routing(ast.NodeTransformer):
    """Turns `f(x)` into `CALL(f, x)`, and `a, b = x` into `a, b = UNPACK(x, 2)`."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if getattr(node.func, "id", "") not in _SEE_THEIR_CALLER:
            node.func, node.args = ast.Name(CALL, ast.Load()), [node.func, *node.args]
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        self.generic_visit(node)
        if isinstance(target := node.targets[0], ast.Tuple | ast.List):
            count = ast.Constant(len(target.elts))
            node.value = ast.Call(ast.Name(UNPACK, ast.Load()), [node.value, count], [])
        return node


def unpack(value: Any, count: int) -> Any:
    return [value[index] for index in range(count)] if isinstance(value, StandIn) else value


def call(stage: Stage, function: Any, /, *args: Any, **keywords: Any) -> Any:
    if function is type(stage.whole):
        return stage.whole
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    is_torchs = isinstance(owner, torch.Tensor) or str(getattr(function, "__module__", "")).startswith(
        "torch"
    )
    if is_torchs:
        if name == "backward":
            raise RuntimeError("the code starts to train")
        keywords.pop("device", None)
        if name in ("to", "cuda") and owner is not None:
            args = tuple(x for x in args if not isinstance(x, str | int | torch.device | StandIn | None))
            if name == "cuda" or not (args or keywords.get("dtype")):
                return owner
    try:
        return function(*args, **keywords)
    except Exception as error:
        stand_in = stand_in_among(args, keywords)
        # To pass over a write would leave a tensor that looks real, and is wrong.
        is_write = stage.is_acting and is_torchs and name.endswith("_") and not name.endswith("__")
        if is_write or (stand_in is None and StandIn.__name__ not in str(error)):
            raise
        with contextlib.suppress(Exception):
            if (result := _without_stand_ins(function, args, keywords)) is not MISSING:
                return result
        if stand_in is not None and (is_torchs or not hasattr(function, "__code__")):
            is_class = isinstance(function, type) and issubclass(function, nn.Module)
            if not is_class:
                return stand_in.derived_()
        return StandIn(stage, f"a call of {name or type(function).__name__} that fails ({cause(error)})")


class _Absent(nn.Module):
    """Keeps the place of a layer that is a stand-in, so that the others keep their names."""

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self.forward = stand_in.derived_


def _without_stand_ins(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The result of a call whose stand-ins do not matter, or are for the weights to replace. Else MISSING."""
    name = getattr(function, "__name__", "")
    if function is nn.Parameter:
        return nn.Parameter(torch.zeros(1, 1))
    if name == "register_buffer" and keywords.get("persistent", True):
        return function(args[0], torch.zeros(1, 1))
    if name == "register_buffer":
        return setattr(function.__self__, *args)
    if name in ("clip", "clamp"):
        noise = function.__self__ if is_zero(getattr(function, "__self__", None)) else args[0]
        return noise if is_zero(noise) else MISSING
    if function in _CENTRED:
        centre = args[0] if args else keywords["loc"]
        is_joint = function is distributions.MultivariateNormal
        return function(centre, torch.eye(centre.shape[-1]) if is_joint else torch.ones_like(centre))
    if function in (nn.Sequential, nn.ModuleList):
        layers = args if function is nn.Sequential else args[0]
        layers = [_Absent(layer) if isinstance(layer, StandIn) else layer for layer in layers]
        return nn.Sequential(*layers) if function is nn.Sequential else nn.ModuleList(layers)
    if isinstance(function, type) and function.__module__.startswith("torch.nn."):
        return _open_layer(function, args, keywords)
    return MISSING


def _open_layer(cls: type, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A layer whose unknown sizes are one. Its attributes keep the stand-ins, for the weights to settle."""
    names = (
        ["input_size", "hidden_size"] if issubclass(cls, nn.RNNBase) else inspect.signature(cls).parameters
    )
    given = dict(zip(list(names)[: len(args)], args, strict=True)) | keywords
    sizes = {name: x for name, x in given.items() if name in SIZES and isinstance(x, StandIn)}
    rates = {name: 0.0 for name in ("p", "dropout") if isinstance(given.get(name), StandIn)}
    layer = cls(**given | rates | dict.fromkeys(sizes, 1))
    vars(layer).update(sizes)
    return layer
