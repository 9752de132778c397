"""Which entries of a live TorchRL policy's tensordict are its action and its state."""

from collections.abc import Collection
from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictSequential
from torchrl import modules

from rebuild.live.torchrl.transforms import STOCK_PACKAGES, as_keys
from rebuild.readers.common.keys import Key
from rebuild.readers.torchrl.action_key import ActionKey, choose_action

_HEADS = (
    ProbabilisticTensorDictModule, modules.QValueModule, modules.TanhModule, modules.EGreedyModule,
    modules.AdditiveGaussianModule, modules.OrnsteinUhlenbeckProcessModule,
)  # fmt: skip


def action_key(policy: Any, group: str | None, of_environment: Collection[Key] = ()) -> ActionKey:
    """The entry that holds the action. The environment's action keys decide, if they are known."""
    parts, states = list(policy.modules()), state_keys(policy)
    heads = [key for part in parts if isinstance(part, _HEADS) for key in as_keys(part.out_keys)[:1]]
    read = {key for part in parts for key in as_keys(getattr(part, "in_keys", ()))}
    written = [key for key in as_keys(policy.out_keys) if key not in states]
    if taken := [key for key in written if key in of_environment]:
        return choose_action(taken, taken, read, group)
    return choose_action(written, heads, read, group)


def has_head(policy: Any) -> bool:
    """Whether a module of TorchRL's makes the action, so that it is more than a network's result."""
    return any(isinstance(part, _HEADS) or vars(part).get("safe") is True for part in policy.modules())


def state_keys(policy: Any) -> dict[Key, Key]:
    """For each entry that the policy carries from step to step, the key under which it gives the next one."""
    reads, writes = as_keys(policy.in_keys), as_keys(policy.out_keys)
    states = {key[1:]: key for key in writes if key[0] == "next" and key[1:] in reads}
    for part in policy.modules():
        if isinstance(part, modules.LSTMModule | modules.GRUModule):
            pairs = zip(as_keys(part.in_keys)[1:], as_keys(part.out_keys)[1:], strict=False)
            states |= {read: write for read, write in pairs if read == write and write in writes}
    return states


def is_tolerant(policy: Any) -> bool:
    """Whether the policy skips the modules whose keys are missing."""
    return any(vars(part).get("partial_tolerant") for part in policy.modules())


def can_be_split(policy: Any) -> bool:
    """Whether `select_subsequence` keeps its action: that builds new sequences, with no hooks or settings."""
    sequences = [part for part in policy.modules() if isinstance(part, TensorDictSequential)]
    if is_tolerant(policy) or any(part._forward_hooks or part._forward_pre_hooks for part in sequences):
        return False
    return all(part.forward.__module__.startswith(STOCK_PACKAGES) for part in sequences)
