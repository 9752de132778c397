"""A network's tensors by name. One that is left over shows that the network is not what was rebuilt."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from rebuild.compose import layers
from rebuild.containers.records import describe
from rebuild.errors import Advice, CheckpointError, GraphError, RebuildError, UnsupportedError, listed
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array
from rebuild.graph.values import Value

Saved = TypeVar("Saved")


class Weights(Generic[Saved]):
    """Saved tensors, with a record of which were used. `read` makes an array of a saved tensor and its name.
    `network`, such as "a stock DQNPolicy", and `advice` go into refusals."""

    def __init__(
        self,
        saved: Mapping[Any, Saved],
        read: Callable[[Saved, str], Array],
        network: str,
        advice: str | Advice,
    ) -> None:
        self.tensors, self._read, self._network, self._advice = saved, read, network, advice
        self.prefix = ""
        self.used: set[str] = set()

    def under(self, name: str) -> "Weights[Saved]":
        """The tensors of one module, by their names within it. What is used there counts as used here."""
        part = copy.copy(self)
        part.prefix += f"{name}."
        return part

    def names(self) -> list[str]:
        texts = (name for name in self.tensors if isinstance(name, str))
        return [name.removeprefix(self.prefix) for name in texts if name.startswith(self.prefix)]

    def has_module(self, name: str) -> bool:
        return bool(self.under(name).names())

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def use(self, name: str) -> Saved:
        """The tensor as it was saved, with its data still unread."""
        if name not in self:
            problem = f"The policy has no tensor {self.prefix + name}, which {self._network} needs."
            raise CheckpointError(problem, self._advice)
        self.used.add(self.prefix + name)
        return self.tensors[self.prefix + name]

    def skip(self, *names: str) -> None:
        """Count these tensors as used, if they exist, since the action does not depend on them."""
        self.used.update(self.prefix + name for name in names)

    def __getitem__(self, name: str) -> Array:
        return self._read(self.use(name), self.prefix + name)

    def optional(self, name: str) -> Array | None:
        return None if name not in self else self[name]  # noqa: SIM401

    def require_all_used(self, irrelevant: str = "", error: type[RebuildError] = UnsupportedError) -> None:
        """Refuse a tensor that was not used, unless its name starts with a match of `irrelevant`."""
        left = (
            key if isinstance(key, str) else describe(key) for key in self.tensors if key not in self.used
        )
        if names := [name for name in left if not (irrelevant and re.match(irrelevant, name))]:
            problem = f"The policy has tensors that {self._network} does not explain: {listed(names)}."
            raise error(problem, self._advice)

    def linear(self, x: Value, layer: str, has_bias: bool | None = None, suffix: str = "") -> Value:
        """torch's Linear. Unless `has_bias` says, it has a bias if the file does."""
        weight, bias = self[f"{layer}.weight{suffix}"], f"{layer}.bias{suffix}"
        if weight.ndim != 2:
            raise GraphError(f"{self.prefix}{layer}.weight is not a matrix")
        has_bias = bias in self if has_bias is None else has_bias
        return layers.linear(x, weight, self[bias] if has_bias else None)

    def recurrent(self, builder: Builder, x: Value, suffix: str, *, is_lstm: bool, has_bias: bool) -> Value:
        """torch's LSTMCell or GRUCell or, with a suffix such as `_l0`, one layer of its LSTM or GRU."""
        weights = [self[name + suffix] for name in layers.cell_weights(has_bias)]
        return layers.recurrent(builder, x, weights, is_lstm=is_lstm)
