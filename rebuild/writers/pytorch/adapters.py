"""What lets a TorchScript file take the same arguments as `predict`. These functions are compiled into it."""

import torch
from torch import Tensor


def entry(obs: dict[str, Tensor], key: str, keys: str) -> Tensor:
    if key not in obs:
        raise ValueError(f"The observation lacks {key}: it must have the keys {keys}.")
    return obs[key]


def as_batch(
    x: Tensor, name: str, expected: str, shape: list[int], other_shape: list[int], axes: list[int]
) -> tuple[Tensor, bool]:
    """`x` with a batch axis and in the declared layout, and whether it had that axis already."""
    given = list(x.shape)
    batched = len(given) == len(shape) + 1
    sample = given[1:] if batched else given
    if not batched:
        x = x.unsqueeze(0)
    if sample == shape:
        return x, batched
    if len(axes) > 0 and sample == other_shape:
        return x.permute(axes), batched
    raise ValueError(f"{name} must have shape {expected}, not {given}.")


def as_float32(x: Tensor, name: str) -> Tensor:
    return x.to(torch.float32)


def as_bool(x: Tensor, name: str) -> Tensor:
    return x.to(torch.bool)


def as_int64(x: Tensor, name: str) -> Tensor:
    if x.is_floating_point() and not torch.equal(x, x.floor()):
        raise ValueError(f"{name} must hold whole numbers.")
    return x.to(torch.int64)


def as_uint8(x: Tensor, name: str) -> Tensor:
    if x.dtype != torch.uint8 and not torch.equal(x.float(), x.float().clamp(0, 255).floor()):
        raise ValueError(f"{name} must hold whole numbers from 0 to 255: scaling is built in.")
    return x.to(torch.uint8)


def require_rows(x: Tensor, name: str, rows: int) -> None:
    if x.size(0) != rows:
        raise ValueError(f"{name} has {x.size(0)} rows, but the observation has {rows}.")


def refuse_nan(x: Tensor, name: str) -> None:
    # A NaN shows in a continuous action, but would become a plausible discrete one.
    if not torch.equal(x, x):
        raise ValueError(f"{name} holds NaN, so no action is the best.")
