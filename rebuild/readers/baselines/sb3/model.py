"""A saved policy's settings and state dict, and the stock building blocks that its families share."""

from typing import Any

from rebuild.compose import activations, layers
from rebuild.compose.activations import Activation
from rebuild.containers import torch_files
from rebuild.containers.arrays import as_float
from rebuild.containers.records import Global, as_partial, describe, expect
from rebuild.errors import TRUST_CODE, GraphError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, concat, one_hot
from rebuild.readers.baselines.actions import equal_runs
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import DictKey, by_key, is_image
from rebuild.readers.common import saved_layers, spaces
from rebuild.readers.common.notes import Notes, refuse_custom
from rebuild.readers.common.observations import Observed
from rebuild.readers.common.weights import Weights

# Every argument that a stock policy has had. Another one would be from a release that may act otherwise.
_SETTINGS = {
    "activation_fn", "batch_norm", "batch_norm_eps", "batch_norm_momentum", "clip_mean", "device",
    "enable_critic_lstm", "features_extractor_class", "features_extractor_kwargs", "full_std", "log_std_init",
    "lstm_hidden_size", "lstm_kwargs", "n_critics", "n_lstm_layers", "n_quantiles", "net_arch",
    "normalize_images", "optimizer_class", "optimizer_kwargs", "ortho_init", "renorm_warmup_steps",
    "sde_net_arch", "share_features_extractor", "shared_lstm", "squash_output", "use_expln", "use_sde",
    "with_bias",
}  # fmt: skip
_EXTRACTORS = [
    Global(f"stable_baselines3.common.{module}", name)
    for module in ("torch_layers", "policies")  # The second one in 0.6.
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]


class PolicyWeights(Weights[object]):
    def __init__(self, saved: Saved, policy_class: Global, default_activation: Activation) -> None:
        self.saved, self.policy_class = saved, policy_class
        self.settings: dict[str, Any] = expect(saved["policy_kwargs"] or {}, dict, "policy_kwargs")
        if unknown := [name for name in self.settings if name not in _SETTINGS]:
            problem = f"The policy has the setting {describe(unknown[0])}, which rebuild does not know."
            raise UnsupportedError(problem, TRUST_CODE)
        extractor = self.settings.get("features_extractor_class")
        if extractor is not None and extractor not in _EXTRACTORS:
            refuse_custom(f"The features extractor {describe(extractor)}")
        chosen = self.settings.get("activation_fn")
        self._activation = default_activation if chosen is None else _read_activation(chosen)
        super().__init__(saved.weights, _read_tensor, f"a stock {policy_class.name}", TRUST_CODE)

    def sequential(self, x: Value, name: str, activate_last: bool) -> Value:
        """Linear layers with activations between them and, in CrossQ, a batch renorm before each."""
        index, needs_activation = 0, False
        while True:
            following = index + 1 if needs_activation else index
            more = any(f"{name}.{following}.{part}" in self for part in ("weight", "ra_mean"))
            if needs_activation and (more or activate_last):
                x, index = self._activate(x, f"{name}.{index}"), index + 1
            if not more:
                return x
            needs_activation = f"{name}.{index}.ra_mean" not in self
            x = (self.linear if needs_activation else self._batch_renorm)(x, f"{name}.{index}")
            index += 1

    def convolved(self, extractor: str) -> list[DictKey]:
        """The entries of the observation that this features extractor has a CNN for."""
        keys = by_key(self.saved.policy_space)
        return [key for key in keys if f"{_branch(extractor, key)}.cnn.0.weight" in self]

    def features(self, entries: dict[DictKey, Observed], extractor: str, notes: Notes) -> Value:
        convolved, parts = self.convolved(extractor), []
        for key, entry in entries.items():
            x = preprocess(entry, bool(self.settings.get("normalize_images", True)), notes)
            parts.append(self._nature_cnn(x, _branch(extractor, key)) if key in convolved else x.flatten())
        return concat(parts)

    def _activate(self, x: Value, name: str) -> Value:
        if self._activation is None:
            return activations.prelu(x, self[f"{name}.weight"])
        return self._activation(x)

    def _nature_cnn(self, x: Value, name: str) -> Value:
        # Always ReLU, whatever activation_fn is.
        for index, stride in ((0, 4), (2, 2), (4, 1)):
            weight, bias = (self[f"{name}.cnn.{index}.{part}"] for part in ("weight", "bias"))
            x = activations.relu(layers.conv2d(x, weight, bias, stride=(stride, stride)))
        return activations.relu(self.linear(x.flatten(), f"{name}.linear.0"))

    def _batch_renorm(self, x: Value, name: str) -> Value:
        self.used.add(f"{name}.steps")
        mean, var, scale, bias = (self[f"{name}.{part}"] for part in ("ra_mean", "ra_var", "scale", "bias"))
        epsilon = as_float(self.settings.get("batch_norm_eps", 0.001), "batch_norm_eps")
        return layers.batch_norm(x, mean, var, scale, bias, epsilon)


def preprocess(entry: Observed, normalize_images: bool, notes: Notes) -> Value:
    """The library's `preprocess_obs`: what every features extractor is given."""
    x, space = entry
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        notes.built_in.append("one-hot encoding")
        if isinstance(space, spaces.Discrete):
            return one_hot(x, space.n)
        runs = equal_runs(space.nvec)
        parts = x.flatten().split([count for count, _ in runs])
        return concat([one_hot(part, size).flatten() for part, (_, size) in zip(parts, runs, strict=True)])
    if normalize_images and is_image(space):
        notes.built_in.append("pixels divided by 255")
        return x.cast("float32") / 255.0
    return x.cast("float32")


def _read_tensor(saved: object, name: str) -> Array:
    if (tensor := torch_files.as_tensor(saved)) is None:
        raise GraphError(f"policy.pth has no tensor {name}")
    return tensor.read()


def _branch(extractor: str, key: DictKey) -> str:
    return extractor if key is None else f"{extractor}.extractors.{key}"


def _read_activation(chosen: Any) -> Activation | None:
    """The policy's `activation_fn`. None stands for PReLU, which has weights."""
    cls, args, keywords = as_partial(chosen) or (chosen, (), {})
    if saved_layers.layer_name(cls) == "PReLU":
        return None
    return saved_layers.activation(cls, args, keywords) or refuse_custom(
        f"The activation_fn {describe(chosen)}"
    )
