"""Where the action of `predict` is not the one that the environment got in training.

On-policy training clips the action to the model's bounds. `predict` goes by the policy's bounds, and
rescales to them if the policy has `squash_output`.
"""

import re

import numpy as np

from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.baselines import actions
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.common import spaces
from rebuild.readers.common.notes import Notes

_OTHER_BOUNDS = (
    "The model was given other action bounds after its policy was made. Training clipped to the model's, "
    "and `predict` keeps to the policy's."
)
_SBX = (
    "Before SBX 0.20, PPO's `predict` clips to [-1, 1] and rescales to the action bounds, while training "
    "only clipped to the bounds."
)
_SQUASHED = (
    "With squash_output, `predict` rescales to the action bounds, while {} only clipped to them in training."
)
_WITHOUT_TANH = (
    "With squash_output but no gSDE, as releases before 2.2 allow, `predict` rescales with no tanh and no "
    "clipping, so its actions can leave their bounds. Training only clipped to the bounds."
)


def sbx_ppo_difference(saved: Saved, is_squashed: bool) -> str:
    """How `predict` and training differ in SBX's PPO, as a sentence. Empty if they do not."""
    if have_other_bounds(saved.action_space, saved.model_action_space):
        return _OTHER_BOUNDS
    return _SBX if is_squashed and _rescales(saved.action_space) else ""


def actor_critic_difference(saved: Saved, is_squashed: bool, has_tanh: bool, is_recurrent: bool) -> str:
    """How `predict` and training differ on-policy in Stable-Baselines3 and sb3-contrib. Empty if not."""
    release = re.match(r"(\d{1,4})\.(\d{1,4})", saved.version)
    is_early = release is not None and (int(release[1]), int(release[2])) < (2, 2)
    if not (is_squashed and (is_early or is_recurrent) and isinstance(saved.action_space, spaces.Box)):
        return ""
    if not has_tanh:
        return _WITHOUT_TANH
    trainer = "RecurrentPPO" if is_recurrent else "Stable-Baselines3 before 2.2"
    return _SQUASHED.format(trainer) if _rescales(saved.action_space) else ""


def is_chosen(difference: str, options: Options, notes: Notes) -> bool:
    """Whether the export is to act as in training. The user must say, if there is a difference."""
    if difference == _WITHOUT_TANH and options.act_as is None:
        notes.specific.append(
            f"{difference} The export follows `predict`, unless you pass --act-as training."
        )
        return False
    return bool(difference) and notes.acts_as_in_training(options, difference)


def action(x: Value, saved: Saved, notes: Notes) -> Value:
    """What training sent to the environment for the policy's output `x`."""
    return actions.clipped(x, actions.box(saved.model_action_space), notes)


def have_other_bounds(a: spaces.Space, b: spaces.Space) -> bool:
    if not (isinstance(a, spaces.Box) and isinstance(b, spaces.Box)):
        return False
    return not (np.array_equal(a.low, b.low) and np.array_equal(a.high, b.high))


def _rescales(space: spaces.Leaf) -> bool:
    return isinstance(space, spaces.Box) and not (np.all(space.low == -1) and np.all(space.high == 1))
