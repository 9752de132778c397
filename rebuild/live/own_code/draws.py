"""Random numbers in the user's code. Noise is zero, a sample is the mode, and any other is a stand-in.

Nothing is patched for the process: torch's draws are caught by a mode, and the others are what the user's
imports give. torch's distributions run as they are, on top of these draws.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rebuild.live.own_code.stand_ins import Stage, StandIn, leaves, stand_in_among

EXPLORATION = "a random number, as when it explores"
_MOST_ELEMENTS = 1 << 27
"""A tensor of zeros that is larger than this is a replay buffer."""


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **keywords: Any) -> Any:
    return mean + torch.zeros(size if size is not None else torch.as_tensor(std).shape)


def _multinomial(input: Any, num_samples: int, *args: Any, **keywords: Any) -> Any:
    return input.topk(num_samples).indices if num_samples > 1 else input.argmax(-1, keepdim=True)


def _gumbel_softmax(logits: Any, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1) -> Any:
    if not hard:
        return (logits / tau).softmax(dim)
    return torch.zeros_like(logits).scatter(dim, logits.argmax(dim, keepdim=True), 1.0)


def _batch_norm(input: Any, *args: Any, **keywords: Any) -> Any:
    """One vector has no statistics of its own, so the running ones are used in either mode."""
    keywords["training"] &= input.numel() > input.shape[1]
    return torch.nn.functional.batch_norm(input, *args, **keywords)


def _zeros(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, generator=None, **keywords: make(*args, **keywords)


_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_MODES: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "normal_": lambda x, mean=0.0, *args, **keywords: x.fill_(mean),
    "uniform_": lambda x, low=0.0, high=1.0, **keywords: x.fill_((low + high) / 2),
    "randn": _zeros(torch.zeros),
    "randn_like": _zeros(torch.zeros_like),
    "multinomial": _multinomial,
    "bernoulli": lambda input, **keywords: (input > 0.5).to(input.dtype),
    "gumbel_softmax": _gumbel_softmax,
    "batch_norm": _batch_norm,
    **dict.fromkeys(_DROPOUTS, lambda input, *args, **keywords: input),
}
_WITHOUT_A_MODE = ("rand", "rand_like", "randint", "randint_like", "randperm")


class TorchDraws(TorchFunctionMode):
    """Also notes when the code computes with the file's weights."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stage, name, keywords = self._stage, getattr(func, "__name__", ""), kwargs or {}
        if not stage.is_acting:
            sizes = [size for size in leaves(args) if isinstance(size, int)]
            if name in ("zeros", "ones") and math.prod(sizes) > _MOST_ELEMENTS:
                return StandIn(stage, "a tensor that is too large to make")
            return func(*args, **keywords)
        if not stage.has_used_weights and name != "__get__":
            stage.has_used_weights = any(id(x) in stage.weights for x in leaves((args, keywords)))
        if name in _WITHOUT_A_MODE:
            return StandIn(stage, EXPLORATION)
        return _MODES.get(name, func)(*args, **keywords)


class Draws:
    """Takes the place of `random`, of `numpy.random`, and of their generators."""

    def __init__(self, stage: Stage, library: Any) -> None:
        self._stage, self._library = stage, library

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("default_rng", "RandomState", "Generator", "Random", "SystemRandom"):
            return lambda *args, **keywords: self
        return lambda *args, **keywords: StandIn(self._stage, EXPLORATION)

    def _noise(self, size: Any) -> Any:
        if not self._stage.is_acting:
            return StandIn(self._stage, "a random number that the file does not hold")
        if stand_in_among(size) is not None:
            return np.zeros(1)
        return 0.0 if size in (None, ()) else np.zeros(size)

    def randn(self, *size: Any) -> Any:
        return self._noise(size)

    def standard_normal(self, size: Any = None, dtype: Any = None) -> Any:
        return self._noise(size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return (loc.numpy() if isinstance(loc, torch.Tensor) else loc) + self._noise(size)

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return mu + self._noise(None)

    normalvariate = gauss

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        # Chances that are known before the network has run are those of exploring.
        if p is None or size not in (None, 1) or not self._stage.has_used_weights:
            return StandIn(self._stage, EXPLORATION)
        index = int(np.argmax(np.asarray(p)))
        chosen = index if isinstance(a, int | np.integer) else a[index]
        return chosen if size is None or self._library is random else np.array([chosen])

    def choices(self, population: Any, weights: Any = None, *, k: int = 1) -> Any:
        return [self.choice(population, k, p=weights)]
