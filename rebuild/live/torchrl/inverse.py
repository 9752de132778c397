"""What a TorchRL environment does to the policy's action before the bare environment gets it."""

from dataclasses import dataclass
from typing import Any

import torch
from torchrl import envs

from rebuild.errors import UnsupportedError
from rebuild.live.loading import is_a
from rebuild.live.torchrl.transforms import as_keys, has_own, is_custom, unwrapped
from rebuild.readers.common.keys import Key, shown

_ONLY_MOVE = ("DeviceCastTransform", "RenameTransform", "Stack")
"""The transforms that leave the action's numbers as they are."""


@dataclass(frozen=True)
class Inverse:
    env: Any
    transforms: tuple[Any, ...]
    """The transforms that the action passes, in that order, which is from the outside in."""
    written: frozenset[Key]
    """The policy's action, and the entries or groups that the transforms make of it."""
    action: Key
    """The entry in which the policy gives its action."""

    @classmethod
    def of(cls, env: Any, action: Key) -> "Inverse | None":
        """The inverse for this action, or None if the bare environment gets the policy's own numbers."""
        keys, passed = {action}, []
        for transform in reversed(unwrapped(env)[1]):
            reads = as_keys(transform.out_keys_inv)
            if _may_touch_any(transform) or any(_overlap(read, key) for read in reads for key in keys):
                passed.append(transform)
                keys |= set(as_keys(transform.in_keys_inv))
        if all(map(_keeps_numbers, passed)):
            return None
        return cls(env, tuple(passed), frozenset(keys), action)

    @property
    def names(self) -> list[str]:
        return [type(transform).__name__ for transform in self.transforms if not _keeps_numbers(transform)]

    @property
    def spec(self) -> Any:
        """The spec of the action that the bare environment takes."""
        return unwrapped(self.env)[0].full_action_spec_unbatched[self._target()]

    def __call__(self, data: Any) -> Any:
        """The action that the bare environment gets, from the tensordict that the policy gave."""
        data, actions = data.clone(), self.env.full_action_spec_unbatched
        # A transform may be for other groups too, whose actions this policy does not give.
        for key in set(as_keys(self.env.action_keys)) - set(as_keys(data.keys(True, True))):
            data.set(key, actions[key].zero(data.batch_size))
        if self.env.batch_size:
            return self._undone(data)
        # The transforms of a single environment need not take a batch.
        return torch.stack([self._undone(row) for row in data.unbind(0)])

    def _undone(self, data: Any) -> Any:
        outermost, env = [], self.env
        while isinstance(env, envs.TransformedEnv):
            outermost.append(env.transform)
            env = env.base_env
        for transform in self.transforms:
            if is_a(transform, "MultiAction"):
                raise UnsupportedError("Its inverse steps the environment, once for each part of the action.")
            # An environment calls `inv`, whereas a Compose calls `_inv_call` of its parts.
            data = transform.inv(data) if transform in outermost else transform._inv_call(data)
        return data.get(self._target())

    def _target(self) -> Key:
        keys = as_keys(unwrapped(self.env)[0].action_keys)
        if len(as_keys(self.env.action_keys)) > 1:
            keys = [key for key in keys if any(_overlap(key, written) for written in self.written)]
        if len(keys) != 1:
            problem = f"The bare environment gets {shown(self.action)} as {len(keys)} entries, not as one."
            raise UnsupportedError(problem)
        return keys[0]


def _may_touch_any(transform: Any) -> bool:
    """Whether a transform's keys do not tell which entries its inverse changes."""
    if is_a(transform, "ModuleTransform") and transform.inverse:
        return True
    if is_a(transform, "DTypeCastTransform") and transform.in_keys_inv is None:
        return True
    if isinstance(transform, envs.Compose) or is_a(transform, "_InvertTransform", "RayTransform"):
        return True
    return has_own(transform, "inv", "_inv_call")


def _keeps_numbers(transform: Any) -> bool:
    if is_custom(transform) or has_own(transform, "inv", "_inv_call", "_inv_apply_transform"):
        return False
    if is_a(transform, "DTypeCastTransform"):
        return bool(transform.dtype_in.is_floating_point or not transform.dtype_out.is_floating_point)
    return is_a(transform, *_ONLY_MOVE)


def _overlap(one: Key, other: Key) -> bool:
    """Whether the two are the same entry, or one is a group that holds the other."""
    return one[: len(other)] == other[: len(one)]
