"""The parameters of a Flax module, replayed layer by layer."""

from collections import Counter
from typing import Any

from rebuild.compose import layers
from rebuild.containers.arrays import as_array
from rebuild.containers.records import is_call
from rebuild.errors import Advice
from rebuild.graph.values import Value
from rebuild.readers.common import channels_last
from rebuild.readers.common.keys import leaves
from rebuild.readers.common.weights import Weights

# Flax's and SBX's defaults, which no file records.
LAYER_NORM_EPSILON = 1e-6
_BATCH_RENORM_EPSILON = 1e-3


class Scope:
    """One module's parameters. As in Flax, the n-th layer of a kind that is called is named `Kind_n`."""

    def __init__(self, params: Weights[object], statistics: Weights[object]) -> None:
        self.params, self._statistics = params, statistics
        self._counts: Counter[str] = Counter()

    @classmethod
    def read(cls, params: object, statistics: object, name: str, network: str, advice: Advice) -> "Scope":
        """The scope of the trees `params` and `batch_stats`. The other arguments go into refusals."""

        def flat(tree: object) -> Weights[object]:
            found = leaves({name: tree}, branches, name)
            # A dot within a name must not make it read like another path.
            saved = {".".join(part.replace(".", r"\.") for part in key): leaf for key, leaf in found.items()}
            return Weights(saved, as_array, network, advice).under(name)

        return cls(flat(params), flat(statistics))

    def child(self, kind: str) -> "Scope":
        name = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        return Scope(self.params.under(name), self._statistics.under(name))

    def skip(self, kind: str) -> None:
        """Pass over a layer whose result the module throws away."""
        params = self.child(kind).params
        params.skip(*params.names())

    def has(self, kind: str) -> bool:
        """Whether another layer of this kind follows."""
        return self.params.has_module(f"{kind}_{self._counts[kind]}")

    def dense(self, x: Value, kind: str = "Dense") -> Value:
        layer = self.child(kind)
        return channels_last.dense(x, layer.params["kernel"], layer.params["bias"])

    def dense_on_image(self, x: Value) -> Value:
        """The next Dense layer, of an image with its channels first, which Flax has last when it flattens."""
        return self.dense(channels_last.channels_last(x).flatten())

    def conv(self, x: Value, stride: int, is_padded: bool = False, has_bias: bool = True) -> Value:
        """The next convolution, of an image with its channels first. `is_padded` is Flax's SAME."""
        params = self.child("Conv").params
        kernel, bias = params["kernel"], params["bias"] if has_bias else None
        return channels_last.convolve(x, kernel, bias, (stride, stride), "same" if is_padded else "valid")

    def layer_norm(self, x: Value) -> Value:
        layer = self.child("LayerNorm")
        return layers.layer_norm(x, layer.params["scale"], layer.params["bias"], LAYER_NORM_EPSILON)

    def batch_renorm(self, x: Value) -> Value:
        layer = self.child("BatchRenorm")
        mean, variance = layer._statistics["mean"], layer._statistics["var"]
        scale, bias = layer.params["scale"], layer.params["bias"]
        return layers.batch_norm(x, mean, variance, scale, bias, _BATCH_RENORM_EPSILON)


def branches(saved: Any) -> dict[Any, Any] | None:
    """The children of a dict or a FrozenDict. None for a leaf."""
    tree = saved.args[0] if is_call(saved, "flax.core.frozen_dict", "FrozenDict") else saved
    return tree if isinstance(tree, dict) else None
