"""A loss module, which many scripts save in place of the policy that is inside it."""

import re
from collections.abc import Iterable
from typing import Any

from rebuild.errors import Advice, Remedy, UnsupportedError

_NETWORKS = ("actor_network", "local_value_network", "value_network")
"""The attributes that can hold the policy. The last is a critic if there is another."""


def refuse_loss(children: Iterable[Any]) -> None:
    """Refuse a module with these children if it is a loss, which keeps each network's weights apart."""
    if network := _policy_among(children):
        raise UnsupportedError(
            f"This is a TorchRL loss module, and its policy is its {network}.",
            f"In Python, call rebuild.extract(loss.{network}). If the loss is in a file, load it first with "
            "torch.load(FILE, weights_only=False), which runs the file's code.",
        )


def refuse_state_of_loss(saved: Any, label: object) -> None:
    """Refuse the state dict of a loss, alone or as a part of a checkpoint, such as a Trainer's."""
    parts = [saved, *saved.values()] if isinstance(saved, dict) else []
    if network := _policy_among(name for part in parts if isinstance(part, dict) for name in part):
        advice = (
            "In Python, build the loss as in training, load its state dict with loss.load_state_dict, and "
            f"call rebuild.extract(loss.{network}). Or describe the network under {network}_params with "
            "--architecture FILE."
        )
        raise UnsupportedError(
            f"{label} holds the state_dict of a TorchRL loss module: no activations, distribution or action "
            "bounds.",
            Advice(advice, Remedy.DESCRIPTOR),
        )


def _policy_among(names: Iterable[Any]) -> str:
    found = {
        match[1] for name in names if isinstance(name, str) and (match := re.match(r"(\w+)_params\b", name))
    }
    return next((network for network in _NETWORKS if network in found), "")
