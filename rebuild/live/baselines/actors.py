"""A Stable-Baselines3 or SBX policy as one function of flat arrays, which can be traced or run.

That function takes the entries of the observation, the mask if any, and the pieces of the state. It gives the
result of `_predict`, the further outputs that were asked for, and the pieces of the next state.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rebuild.graph.ports import Array
from rebuild.live.loading import is_a
from rebuild.readers.baselines.vecnormalize import DictKey
from rebuild.tracing.torch.tracer import Tracer

StepFunction = Callable[..., list[Any]]


class FlatTorchPolicy:
    def __init__(self, policy: Any) -> None:
        self.policy, tracer = policy, Tracer(policy.device)
        self.trace, self.runner = tracer.trace, tracer.runner
        self._head = getattr(getattr(policy, "actor", policy), "action_dist", None)
        self._q_values = _q_function(policy)
        # A distribution of the user's own may draw in any way.
        self.samples = type(self._head).__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        self._is_recurrent = hasattr(policy, "lstm_hidden_state_shape")
        is_masked = is_a(policy, "MaskableActorCriticPolicy")
        self.mask_size = _logit_count(policy.action_space) if is_masked else 0
        is_continuous = is_a(policy.action_space, "Box")
        self.extra_outputs: list[str] = []
        if self._head or (self._q_values and not is_continuous):
            self.extra_outputs += ["mean", "log_std"] if is_continuous else ["scores"]
        if hasattr(policy, "predict_values"):
            self.extra_outputs.append("value")

    def state_sizes(self, names: Sequence[str]) -> list[int]:
        """The sizes of each layer's h and c: the actor's, and then the critic's if its value is asked for."""
        if not self._is_recurrent:
            return []
        layers, _, size = self.policy.lstm_hidden_state_shape
        return [size] * (2 * layers * (2 if "value" in names and self.policy.lstm_critic is not None else 1))

    def step(self, keys: Sequence[DictKey], names: Sequence[str]) -> StepFunction:
        def step(*tensors: torch.Tensor) -> list[torch.Tensor]:
            obs = tensors[0] if keys == [None] else dict(zip(keys, tensors, strict=False))
            rest = tensors[len(keys) :]
            with self._keeping_logits() as logits:
                action, states = self._act(obs, rest)
            extra_outputs = {}
            if "scores" in names:
                extra_outputs["scores"] = self._q_values(obs) if self._q_values else logits[0]
            if {"mean", "log_std"} & set(names):
                normal = self._head.distribution  # type: ignore[union-attr]
                extra_outputs |= {"mean": normal.loc, "log_std": normal.scale.log()}
            if "value" in names:
                extra_outputs["value"], critic_states = self._value(obs, rest)
                states += critic_states
            return [action, *(extra_outputs[name] for name in names), *states]

        return step

    def predict(
        self, predict: Callable[..., Any], obs: Any, masks: list[Array], pieces: list[Array]
    ) -> tuple[Array, list[Array]]:
        if not pieces:
            return predict(obs, deterministic=True, **({"action_masks": masks[0]} if masks else {}))[0], []
        own = pieces[: len(self.state_sizes([]))]
        action, state = predict(obs, (np.stack(own[::2]), np.stack(own[1::2])), deterministic=True)
        return action, _interleaved(state)

    def _act(self, obs: Any, rest: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if self.mask_size:
            return self.policy._predict(obs, deterministic=True, action_masks=rest[0]), []
        if not self._is_recurrent:
            return self.policy._predict(obs, deterministic=True), []
        state, starts = _lstm_arguments(rest[: len(self.state_sizes([]))])
        action, state = self.policy._predict(
            obs, lstm_states=state, episode_starts=starts, deterministic=True
        )
        return action, _interleaved(state)

    def _value(self, obs: Any, rest: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if not self._is_recurrent:
            return self.policy.predict_values(obs), []
        from sb3_contrib.common.recurrent.type_aliases import RNNStates

        count = len(self.state_sizes([]))
        (actor, starts), (critic, _) = _lstm_arguments(rest[:count]), _lstm_arguments(rest[-count:])
        _, value, _, states = self.policy(obs, RNNStates(actor, critic), starts, deterministic=True)
        return value, _interleaved(states.vf) if len(rest) > count else []

    @contextlib.contextmanager
    def _keeping_logits(self) -> Iterator[list[torch.Tensor]]:
        """A distribution keeps its logits only normalised, so they are taken on their way in."""
        logits: list[torch.Tensor] = []
        if self._head is None:
            yield logits
            return
        head = self._head
        original, replaced = head.proba_distribution, vars(head).get("proba_distribution")

        def keep(*args: Any, **kwargs: Any) -> Any:
            logits.extend([*args, *kwargs.values()][:1])
            return original(*args, **kwargs)

        head.proba_distribution = keep
        try:
            yield logits
        finally:
            del head.proba_distribution
            if replaced is not None:
                head.proba_distribution = replaced


class FlatSbxPolicy:
    mask_size = 0

    def __init__(self, policy: Any) -> None:
        from rebuild.tracing.jax import tracer as jax_trace

        self.policy, self.trace, self.runner = policy, jax_trace.trace, jax_trace.runner
        self.samples = not is_a(policy, "DQNPolicy")
        own = ["mean", "log_std"] if is_a(policy.action_space, "Box") else ["scores"]
        value = ["value"] if is_a(policy, "PPOPolicy") else []
        self.extra_outputs = [] if is_a(policy, "TD3Policy") else own + value

    def state_sizes(self, names: Sequence[str]) -> list[int]:
        return []

    def step(self, keys: Sequence[DictKey], names: Sequence[str]) -> StepFunction:
        from jax import numpy as jnp

        def step(*arrays: Any) -> list[Any]:
            obs = jnp.concatenate(arrays, axis=1) if len(arrays) > 1 else arrays[0]
            action = self.policy._predict(obs, deterministic=True)
            return [action, *(self._output(name, obs) for name in names)]

        return step

    def predict(
        self, predict: Callable[..., Any], obs: Any, masks: list[Array], pieces: list[Array]
    ) -> tuple[Array, list[Array]]:
        import jax

        with jax.default_matmul_precision("float32"):
            return predict(obs, deterministic=True)[0], []

    def _output(self, name: str, obs: Any) -> Any:
        from jax import numpy as jnp

        policy = self.policy
        if name == "value" or not hasattr(policy, "actor_state"):
            state = policy.vf_state if name == "value" else policy.qf_state
            return state.apply_fn(state.params, obs)
        state = policy.actor_state
        if hasattr(state, "batch_stats"):
            variables = {"params": state.params, "batch_stats": state.batch_stats}
            outer = state.apply_fn(variables, obs, train=False)
        else:
            outer = state.apply_fn(state.params, obs)
        inner = outer if hasattr(outer, "loc") else getattr(outer, "distribution", outer)
        if name != "scores":
            return inner.loc if name == "mean" else jnp.log(inner.stddev())
        # The choices of a MultiDiscrete action are padded to the same length.
        sizes = getattr(policy.action_space, "nvec", ())
        parts = [inner.logits[:, index, :size] for index, size in enumerate(sizes)]
        return jnp.concatenate(parts, axis=1) if parts else inner.logits


FlatPolicy = FlatTorchPolicy | FlatSbxPolicy


def _q_function(policy: Any) -> Callable[[Any], torch.Tensor] | None:
    if is_a(policy, "QNetwork"):
        return lambda obs: policy(obs)
    if is_a(policy, "QuantileNetwork"):
        return lambda obs: policy(obs).mean(dim=1)
    if hasattr(policy, "quantile_net"):
        return lambda obs: policy.quantile_net(obs).mean(dim=1)
    if is_a(policy, "ARSPolicy"):
        return lambda obs: policy.action_net(policy.extract_features(obs, policy.features_extractor))
    return getattr(policy, "q_net", None)


def _logit_count(space: Any) -> int:
    if is_a(space, "MultiDiscrete"):
        return int(space.nvec.sum())
    return int(space.n) * (2 if is_a(space, "MultiBinary") else 1)


def _lstm_arguments(pieces: Sequence[torch.Tensor]) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """The LSTM's (h, c), and no episode starts: for those, the caller zeroes the state."""
    state = torch.stack(list(pieces[::2])), torch.stack(list(pieces[1::2]))
    return state, torch.zeros(len(pieces[0]), device=pieces[0].device)


def _interleaved(state: Sequence[Any]) -> list[Any]:
    return [piece for layer in zip(*state, strict=True) for piece in layer]
