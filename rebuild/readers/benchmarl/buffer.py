"""A group's saved replay buffer: the only record of its agents, its observation's keys and its mask."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rebuild.containers.arrays import as_int
from rebuild.containers.records import UNEXPECTED
from rebuild.containers.torch_files import as_tensor
from rebuild.errors import CheckpointError
from rebuild.graph.ports import Array, DType
from rebuild.readers.common.keys import Key, leaves
from rebuild.readers.common.observations import Observation

_NOT_OBSERVED = (
    "action_mask", "reward", "episode_reward", "done", "terminated", "truncated", "is_init", "state_value",
)  # fmt: skip
_DTYPES: dict[str, DType] = {"uint8": "uint8", "int64": "int64"}
_STEPS_READ = 512
"""How many steps are read from each end of the buffer."""


class ReplayBuffer:
    def __init__(self, saved: Any, group: str) -> None:
        storage = saved["_storage"]
        found = leaves(
            storage["_storage"], lambda node: node if isinstance(node, dict) else None, "The replay buffer"
        )
        tensors = {key: tensor for key, entry in found.items() if (tensor := as_tensor(entry))}
        if all(len(key) == 1 for key in tensors):  # Later releases of tensordict join the parts of a key.
            tensors = {tuple(key[0].split(".")): tensor for key, tensor in tensors.items()}
        self._group = group
        self._tensors = {key[1:]: tensor for key, tensor in tensors.items() if key[0] == group}
        self._next = {key[2:] for key in tensors if key[:2] == ("next", group)}
        if ("action",) not in self._tensors or ("next", "done") not in tensors:
            raise CheckpointError(f"The replay buffer of {group!r} has no actions.", UNEXPECTED)
        # Rows, and for a recurrent policy the steps within a row.
        self._batch = tensors["next", "done"].shape[:-1]
        self._filled = min(as_int(storage["_len"], "the buffer's length"), self._batch[0])

    @property
    def agents(self) -> int:
        return self.shape("action")[0]

    def __contains__(self, name: str) -> bool:
        return (name,) in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name,].shape[len(self._batch) :]

    def observations(self) -> dict[Key, Observation]:
        """What the environment gave the group at every step, in its order."""
        return {
            (self._group, *key): Observation(
                tensor.shape[len(self._batch) :], _DTYPES.get(tensor.dtype.name, "float32")
            )
            for key, tensor in self._tensors.items()
            if key in self._next and key[0] not in _NOT_OBSERVED and not key[0].startswith("_hidden_")
        }

    def sample(self, name: str) -> Array:
        """The same few steps of any entry: the oldest, where exploration is widest, and the newest."""
        tensor = self._tensors[name,]
        rows = min(-(-_STEPS_READ // max(1, math.prod(self._batch[1:]))), self._filled)
        ends = [tensor.rows(0, rows), tensor.rows(max(rows, self._filled - rows), self._filled)]
        return np.concatenate(ends).reshape(-1, *self.shape(name)).astype(np.float64)


def buffer_of(checkpoint: Mapping[str, Any], group: str) -> ReplayBuffer | None:
    """The group's replay buffer. None where it was left out, or was still empty."""
    saved = checkpoint.get(f"buffer_{group}")
    return ReplayBuffer(saved, group) if saved is not None and saved["_storage"]["_len"] else None
