"""A live policy whose `predict` is not what the environment got in training, and one whose `predict` is."""

import copy
from typing import Any

from rebuild.live.loading import is_a
from rebuild.readers.baselines import actions, training
from rebuild.readers.baselines.saved import Saved


def difference_of(policy: Any, saved: Saved) -> str:
    """How `predict` differs from what training did, as a sentence. Empty if it does not."""
    if saved.is_sbx and is_a(policy, "PPOPolicy"):
        return training.sbx_ppo_difference(saved, bool(policy.squash_output))
    if not is_a(policy, "ActorCriticPolicy"):
        return ""
    is_recurrent = is_a(policy, "RecurrentActorCriticPolicy")
    return training.actor_critic_difference(saved, policy.squash_output, policy.use_sde, is_recurrent)


def as_trained(policy: Any, saved: Saved) -> Any:
    """A copy with the same weights, whose `predict` only clips to the model's bounds."""
    trained, bounds = copy.copy(policy), actions.box(saved.model_action_space)
    trained._squash_output, trained.action_space = False, copy.copy(policy.action_space)
    trained.action_space.low, trained.action_space.high = bounds.low, bounds.high
    return trained
