"""A pickled Flax train state, replayed layer by layer."""

from collections import Counter
from typing import Any

from rebuild.compose import layers
from rebuild.containers.arrays import as_array
from rebuild.containers.records import Record, describe, expect, is_call
from rebuild.errors import TRUST_CODE, GraphError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value

# Flax's and SBX's defaults, which no file records.
_LAYER_NORM_EPSILON = 1e-6
_BATCH_RENORM_EPSILON = 1e-3


class Scope:
    """One module's parameters. As in Flax, the n-th layer of a kind that is called is named `Kind_n`."""

    def __init__(self, params: Any, stats: Any, path: str) -> None:
        self._params, self._stats, self._path = _tree(params, path), _tree(stats, path), path
        self._counts: Counter[str] = Counter()
        self._used: dict[str, Scope | None] = {}

    @classmethod
    def of_state(cls, state: Record, path: str) -> "Scope":
        """The online parameters of a train state, never its target's."""
        params = _tree(state["params"], path)
        # CrossQ keeps one level less.
        inner = params["params"] if list(params) == ["params"] else params
        return cls(inner, state.get("batch_stats", {}), path)

    def child(self, kind: str) -> "Scope":
        name = self._next(kind)
        scope = self._used[name] = Scope(
            self._params[name], self._stats.get(name, {}), f"{self._path}/{name}"
        )
        return scope

    def skip(self, kind: str) -> None:
        """Pass over a layer whose result the module throws away."""
        self._used[self._next(kind)] = None

    def param(self, name: str) -> Array:
        self._require(name)
        self._used[name] = None
        return as_array(self._params[name], f"{self._path}/{name}")

    def dense(self, x: Value) -> Value:
        layer = self.child("Dense")
        return layers.linear(x, layer.param("kernel").T, layer.param("bias"))

    def dense_on_image(self, x: Value) -> Value:
        """Flax flattens an image as height, width, channel. The kernel's rows are reordered in its place."""
        layer, (channels, height, width) = self.child("Dense"), x.shape
        kernel = layer.param("kernel").reshape(height, width, channels, -1)
        return layers.linear(
            x.flatten(), kernel.transpose(3, 2, 0, 1).reshape(-1, x.size), layer.param("bias")
        )

    def conv(self, x: Value, stride: int) -> Value:
        layer = self.child("Conv")
        weight = layer.param("kernel").transpose(3, 2, 0, 1)
        return layers.conv2d(x, weight, layer.param("bias"), stride=(stride, stride))

    def layer_norm(self, x: Value) -> Value:
        layer = self.child("LayerNorm")
        return layers.layer_norm(x, layer.param("scale"), layer.param("bias"), _LAYER_NORM_EPSILON)

    def batch_renorm(self, x: Value) -> Value:
        layer = self.child("BatchRenorm")
        mean, variance = (as_array(layer._stats[name], f"{layer._path}/{name}") for name in ("mean", "var"))
        scale, bias = layer.param("scale"), layer.param("bias")
        return layers.batch_norm(x, mean, variance, scale, bias, _BATCH_RENORM_EPSILON)

    def require_all_used(self) -> None:
        for name in self._params:
            if name not in self._used:
                problem = (
                    f"The network has the parameter {describe(name)} in {self._path}, and stock SBX has not."
                )
                raise UnsupportedError(problem, TRUST_CODE)
            if scope := self._used[name]:
                scope.require_all_used()

    def _next(self, kind: str) -> str:
        name = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        self._require(name)
        return name

    def _require(self, name: str) -> None:
        if name not in self._params:
            raise GraphError(f"{self._path}/{name} is missing")


def _tree(saved: Any, path: str) -> dict[str, Any]:
    frozen = is_call(saved, "flax.core.frozen_dict", "FrozenDict")
    return expect(saved.args[0] if frozen else saved, dict, path)
