"""The torch modules that a config makes of a policy's tensors."""

from collections.abc import Sequence
from typing import Any

from rebuild.containers.records import Global, as_partial, describe
from rebuild.containers.torch_files import SavedTensor
from rebuild.errors import TRUST_CODE, CheckpointError, UnsupportedError
from rebuild.graph.values import Value
from rebuild.readers.benchmarl.configs import SAME_RUN, keywords
from rebuild.readers.common.saved_layers import configured, layer_name, tensor_name
from rebuild.readers.common.torch_modules import Module, integers, refuse, refuse_setting
from rebuild.readers.common.weights import Weights
from rebuild.readers.torchrl import attributes, networks
from rebuild.symbolic_torch.modules import LAYERS

_LINEAR = Global("torch.nn.modules.linear", "Linear")
_SEQUENTIAL = Global("torch.nn.modules.container", "Sequential")
_CONV = Global("torch.nn.modules.conv", "Conv2d")
_NOISY = tuple(f"{name}_{part}" for name in ("weight", "bias") for part in ("mu", "sigma", "epsilon"))


class Sequential:
    """A `torch.nn.Sequential`, as TorchRL's MLP and ConvNet put one together."""

    def __init__(self, weights: Weights[SavedTensor], is_stacked: bool) -> None:
        self._weights, self._is_stacked = weights, is_stacked
        self._layers: dict[str, Module] = {}
        self._tensors: dict[str, SavedTensor] = {}

    @classmethod
    def mlp(
        cls, config: Module, prefix: str, weights: Weights[SavedTensor], is_stacked: bool
    ) -> "Sequential":
        """An MLP, from the fields of `config` that start with `prefix`."""
        net, layer = cls(weights, is_stacked), config.get(f"{prefix}layer_class", _LINEAR)
        if layer_name(layer) != "Linear":
            refuse(layer, "The layer")
        for depth, width in enumerate(_sizes(config[f"{prefix}num_cells"])):
            net._add_weighted(Module(layer), width)
            net._add_configured(config, f"{prefix}norm", depth)
            net._add_configured(config, f"{prefix}activation", depth)
        net._add_weighted(Module(layer), None)
        return net

    @classmethod
    def cnn(cls, config: Module, weights: Weights[SavedTensor], is_stacked: bool) -> "Sequential":
        net = cls(weights, is_stacked)
        for depth, width in enumerate(_sizes(config["cnn_num_cells"])):
            stride, padding = (_at_depth(config[f"cnn_{name}"], depth) for name in ("strides", "paddings"))
            net._add_weighted(configured(_CONV, (None, width, None, stride, padding)), width)
            net._add_configured(config, "cnn_activation", depth)
            net._add_configured(config, "cnn_norm", depth)
        return net

    def __call__(self, x: Value) -> Value:
        net = Module(_SEQUENTIAL, children=self._layers)
        if self._is_stacked:
            return networks.per_agent(net, self._tensors, x)
        # A ConvNet folds the agents into the batch, and an MLP does not.
        return networks.call(net.with_tensors(self._tensors), x, 1 if self._layers["0"].cls == _CONV else 0)

    def _add(self, layer: Module) -> None:
        index = str(len(self._layers))
        self._layers[index] = layer
        own = _NOISY if layer.kind == "torchrl.NoisyLinear" else LAYERS[layer_name(layer.cls)].tensors
        self._weights.skip(f"{index}.num_batches_tracked")
        for name in (f"{index}.{name}" for name in own):
            if name in self._weights:
                self._tensors[name] = self._weights.use(name)

    def _add_weighted(self, layer: Module, width: int | None) -> None:
        name = f"{len(self._layers)}.{tensor_name(layer, 'weight')}"
        shape, rank = self._weights.use(name).shape, 4 if layer.cls == _CONV else 2
        if len(shape) != rank + self._is_stacked or width not in (None, shape[-rank]):
            problem = f"The tensor {self._weights.prefix}{name} has shape {list(shape)}, unlike its config."
            raise CheckpointError(problem, SAME_RUN)
        self._add(layer)

    def _add_configured(self, config: Module, name: str, depth: int) -> None:
        if (cls := config.get(f"{name}_class")) is None:
            return
        settings = keywords(_at_depth(config.get(f"{name}_kwargs") or None, depth), f"{name}_kwargs")
        if (partial := as_partial(cls)) and not partial.args:
            cls, settings = partial.function, partial.keywords | settings
        if layer_name(cls) not in networks.KEEP_SHAPE:
            refuse(cls, f"The {name}_class")
        layer = configured(cls, (), {key: settings[key] for key in settings.keys() - {"device", "dtype"}})
        for setting in attributes.unknown(layer) if layer.kind != "nn.Identity" else ():
            refuse_setting(layer, setting)
        self._add(layer)


def _sizes(saved: Any) -> Sequence[int]:
    if not isinstance(saved, list | tuple | None):
        raise UnsupportedError(f"A model's num_cells is {describe(saved)}, and not a list.", TRUST_CODE)
    return integers(saved or [], "num_cells")


def _at_depth(setting: Any, depth: int) -> Any:
    """A setting that is one for all layers, or a list with one for each."""
    return setting[depth] if isinstance(setting, list | tuple) else setting
