"""TorchRL's one-hot actions, which an export gives as indices."""

from collections.abc import Sequence

import torch

from rebuild.graph import ops, ports
from rebuild.graph.values import Value, sources_of, stack

SCORES = ("logits", "action_value")
"""The entries from which TorchRL chooses a discrete action."""


def indices(action: torch.Tensor, sizes: Sequence[int], scores: torch.Tensor | None) -> torch.Tensor:
    """The index in each block of the last axis, or -1, which matches no export, where it is not one-hot.

    A QValueModule marks all the best of its `scores`. Of such a tie the first counts, as in an arg-max.
    """
    if scores is None or scores.shape != action.shape:
        scores = torch.full(action.shape, torch.nan, device=action.device)
    found = []
    for block, own in zip(action.float().split(list(sizes), -1), scores.split(list(sizes), -1), strict=True):
        is_single = ((block == 0) | (block == 1)).all(-1) & (block.sum(-1) == 1)
        is_tie = (block == (own == own.amax(-1, keepdim=True))).all(-1) & block.any(-1)
        found.append(torch.where(is_single | is_tie, block.argmax(-1), -1))
    return torch.stack(found, -1) if len(found) > 1 else found[0]


def as_exported(port: ports.Output, action: torch.Tensor, scores: torch.Tensor | None) -> torch.Tensor:
    """A batch of the library's actions, as indices if the port holds those and the action does not."""
    if port.dtype != "int64" or action.ndim < 2 or action[0].numel() == port.type.size:
        return action
    sizes: Sequence[int] = action.shape[-1:]
    if isinstance(port.space, ports.MultiDiscrete) and action.ndim == len(port.shape) + 1:
        sizes = port.space.nvec[: port.shape[-1]]
    return indices(action, sizes, scores) if sum(sizes) == action.shape[-1] else action


def traced_indices(action: Value, sizes: Sequence[int]) -> Value:
    found = [block.argmax() for block in action.cast("float32").split(sizes)]
    return stack([x.cast("float32") for x in found], -1).cast("int64") if len(found) > 1 else found[0]


def picks_the_best(action: Value) -> bool:
    """Whether the scores compete after the last layer. Those of a MultiBinary action each decide alone."""
    layers = {x for x in sources_of([action]) if isinstance(x.op, ops.Linear | ops.Matmul | ops.Conv2d)}
    return any(isinstance(x.op, ops.Argmax | ops.ReduceMax) for x in sources_of([action], layers))
