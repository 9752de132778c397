"""The tensors in a checkpoint, for a user who describes its network."""

from typing import Any

from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.readers.common.notes import Notes
from rebuild.readers.rllib import connectors, old_stack
from rebuild.readers.rllib.layout import WHOLE, Checkpoint
from rebuild.readers.rllib.observations import Filter

_FILTER = "observation_filter"


def saved_weights(checkpoint: Checkpoint, module: str | None, notes: Notes) -> dict[Any, Any]:
    """One policy's weights with its filter's statistics. The notes say what the descriptor must see to."""
    name = checkpoint.choose(module)
    folder, is_old = checkpoint.policies[name], checkpoint.is_old_stack(name)
    state = checkpoint.state(f"{folder}{'policy' if is_old else 'module'}_state")
    weights = state["weights"] if is_old else state
    tree = dict(weights if isinstance(weights, dict) else enumerate(weights))
    notes.specific += checkpoint.notes
    notes.not_seen = "RLlib's preprocessors, connectors and rescaling of actions, beyond the descriptor"
    try:
        if is_old:
            filters = {None: old_stack.read_filter(checkpoint, name, state)}
        else:
            filters = {**connectors.read_filters(checkpoint)}
    except (UnsupportedError, CheckpointError) as refusal:
        notes.doubt(
            "statistics",
            f"{refusal.problem} Without that filter the policy gets other observations than in training.",
            f"{WHOLE} If the filter is your own, apply it to the observation yourself.",
        )
        return tree
    for agent, found in filters.items():
        if found is not None:
            found.check_range(notes)
            tree[_FILTER if agent is None else f"{_FILTER}.{agent}"] = _statistics(found)
            formula = ("x - mean" if found.centres else "x") + (", divided by std" if found.scales else "")
            clip = f", clipped to [-{found.clip:g}, {found.clip:g}]" if found.clip else ""
            notes.specific.append(
                f"The policy was trained with a MeanStdFilter ({_FILTER}.*): {formula}{clip}."
            )
    return tree


def _statistics(found: Filter) -> Any:
    leaves = [{"mean": moments.mean, "std": moments.std} for moments in found.moments]
    return leaves[0] if len(leaves) == 1 else leaves
