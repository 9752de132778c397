"""A model of skrl's instantiator: containers of layers, joined by expressions."""

import re
from collections.abc import Mapping
from typing import Any

from rebuild.compose import layers
from rebuild.containers.records import describe
from rebuild.errors import GraphError, OptionError, UnsupportedError, listed
from rebuild.graph.ports import Layout
from rebuild.graph.values import Value
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots import networks
from rebuild.readers.robots.config import DESCRIBE, OWN_CONFIG, Config
from rebuild.readers.robots.run import Run
from rebuild.readers.robots.skrl.expressions import ACTIVATIONS, Expression

_SETTINGS = (
    r"class|network|output|clip_(mean_)?actions|(clip|min|max|initial|fixed)_log_std|reduction|"
    r"unnormalized_log_prob|input_shape|hiddens|hidden_activation|output_(shape|activation|scale)"
)
_ARGUMENTS = {
    "linear": ("out_features", "bias", "in_features"),
    "conv2d": (
        "out_channels", "kernel_size", "stride", "padding", "bias", "in_channels", "dilation", "groups",
    ),
    "flatten": ("start_dim", "end_dim"),
}  # fmt: skip
"""The arguments of each kind of layer. A config can give the first few as a list, in this order."""
_FLAX_NAMES = {"strides": "stride", "use_bias": "bias"}


class ContainerModel:
    def __init__(self, run: Run, tensors: Weights[Any], role: str) -> None:
        self._run, self.role, self._is_jax = run, role, isinstance(run.saved[role], bytes)
        self.weights = tensors.under(f"{role}.params" if self._is_jax else role)
        models = run.config.section("models")
        self.settings = models.section(role)
        self.settings.allow_only(_SETTINGS)
        if run.config and not self.settings:
            raise models.misfit(role, "one")
        self._is_first_release = "hiddens" in self.settings.values and self.weights.has_module("net")
        stock = r"\w+_container\.|log_std_parameter$|(policy|value)_layer\."
        if self._is_first_release:
            stock += r"|(mean_|value_)?net\.\d"
        if stray := [name for name in self.weights.names() if not re.match(stock, name)]:
            hint = "" if run.config else " skrl 1.1's instantiator needs --config FILE."
            raise UnsupportedError(
                f"This skrl {role} is a hand-written class, with the tensors {listed(stray, 4)}. Only its "
                f"code can tell what it computes.{hint}",
                DESCRIBE,
            )
        # The head of a model that the policy and the critic share.
        shared = f"{role}_layer"
        if self._is_first_release:
            shared = "mean_net.0" if role == "policy" else "value_net.0"
        self._head = shared if self.weights.has_module(shared) else None
        # The JAX runner has no shared models, and ignores this setting.
        if run.config and not self._is_jax:
            models.confirm("separate", self._head is None)
        # From 1.4, a shared model has the layers of whichever role comes first.
        first = next((name for name in models.values if name != "separate"), role) if self._head else role
        if first != role == "policy" and models.section(first).get("network") != self.settings.get("network"):
            problem = f"The policy shares a model with {first}, but their networks differ in the config."
            raise UnsupportedError(
                f"{problem} Releases of skrl disagree on which counts.", "Make them the same."
            )
        for name in ("hidden_activation", "output_activation") if self._is_first_release else ():
            if name not in self.settings.values:  # Its default changed between releases.
                raise self.settings.wrong(name, "an activation, or null,")
        self._containers = _containers(models.section(first)) if run.config else [self._assumed()]
        saved = {name.partition("_container.")[0] for name in self.weights.names() if "_container." in name}
        if unlisted := sorted(saved - {container.text("name") for container in self._containers}):
            raise self.settings.misfit("network", f"a container named {describe(unlisted[0])}")

    def _assumed(self) -> Config:
        """The one container of a checkpoint that has no config."""
        own = {name.rpartition(".")[0] for name in self.weights.names() if "_container." in name}
        count = len(own) if self._head else len(own) - 1
        if own != {self._name("net", 2 * index) for index in range(len(own))} or not self._is_linear("net"):
            raise OptionError("The checkpoint does not record how its layers are joined.", OWN_CONFIG)
        activation = self._run.activation(Config(), ACTIVATIONS)
        self._run.assume(
            "that the network takes the observation as it is, that the action is its last layer with no tanh "
            "or clip, and that a saved scaler is the observation's and has its defaults"
        )
        linears: list[Any] = [{"linear": {}}] * count
        return Config({"name": "net", "input": "OBSERVATIONS", "layers": linears, "activations": activation})

    @property
    def width(self) -> int | None:
        """The width of the observation, if a linear layer takes it as it is."""
        name, source = self._containers[0].text("name"), self._containers[0].text("input")
        if source.removeprefix("Shape.") in ("OBSERVATIONS", "STATES") and self._is_linear(name):
            return int(self._matrix(self._name(name, 0)).shape[1])
        return None

    @property
    def takes_vectors(self) -> bool:
        return all(self._is_linear(container.text("name")) for container in self._containers)

    @property
    def image_layout(self) -> Layout:
        is_permuted = any("permute" in container.text("input") for container in self._containers)
        return "hwc" if self._is_jax or is_permuted else "chw"

    def forward(self, inputs: Mapping[str, Any]) -> Value:
        names = dict(inputs)
        for container in self._containers:
            name = container.text("name")
            source = Expression(container.text("input"), container.place("input"), self._is_jax)
            names[name], index = self._container(container, source.value(names))
        output = Expression(_output(self.settings), self.settings.place("output"), self._is_jax)
        if token := next((token for token in ("ONE", "ACTIONS") if token in output.text), None):
            names[token] = self._linear(self._head or self._name(name, index), names[name], True)
            names[name] = names[name] if self._head else names[token]
        if (result := output.value(names)).rank != 1:
            raise GraphError(f"the output of {self.role} is {result.type}, not a vector")
        return result

    def _container(self, container: Config, x: Value) -> tuple[Value, int]:
        """A container's result, and the index that another layer would take."""
        entries, index = container.items("layers"), 0
        given = container.get("activations")
        chosen = [given] if isinstance(given, str) else container.items("activations")
        if len(chosen) not in (0, 1, len(entries)):
            raise container.wrong("activations", "one name, or one for each layer,")
        for entry, activation in zip(entries, (chosen or [None]) * len(entries), strict=False):
            kind, settings = _layer(entry, container)
            name, index = self._name(container.text("name"), index), index + 1
            if kind == "flatten":
                x = x.flatten()
                continue
            if kind == "linear":
                x = self._linear(name, x, settings.flag("bias", True))
                if not isinstance(settings.get("out_features"), str):
                    settings.confirm("out_features", x.shape[-1])
            elif self._is_jax:
                raise UnsupportedError(
                    "rebuild does not read the convolutions of skrl's JAX models.", DESCRIBE
                )
            else:
                has_bias = settings.flag("bias", True)
                x = networks.conv(self.weights.under(name), x, settings, "out_channels", "stride", has_bias)
            if function := ACTIVATIONS.get(str(activation).lower()):
                x = function(x)
            elif activation:
                self._run.notes.specific.append(
                    f"skrl has no activation {describe(activation)}, and built none in its place. "
                    "The export has none either."
                )
            index += 1 if function or self._is_first_release else 0
        return x, index

    def _name(self, container: str, index: int) -> str:
        if self._is_first_release:
            return f"net.{index}"
        return f"{container}_container.layers_{index}" if self._is_jax else f"{container}_container.{index}"

    def _is_linear(self, container: str) -> bool:
        name = f"{self._name(container, 0)}.{'kernel' if self._is_jax else 'weight'}"
        return name in self.weights and self.weights[name].ndim == 2

    def _matrix(self, name: str) -> Any:
        return self.weights[f"{name}.kernel"].T if self._is_jax else self.weights[f"{name}.weight"]

    def _linear(self, name: str, x: Value, has_bias: bool) -> Value:
        if (matrix := self._matrix(name)).ndim != 2:
            raise GraphError(f"{name} is not a linear layer, as the config has it")
        return layers.linear(x, matrix, self.weights[f"{name}.bias"] if has_bias else None)


def _containers(model: Config) -> list[Config]:
    if "hiddens" not in model.values:
        if not (containers := model.sections("network")):
            raise model.wrong("network", "a list of containers")
        return containers
    net = {"name": "net", "input": model.text("input_shape", "STATES"), "layers": model.items("hiddens")}
    return [Config(net | {"activations": model.items("hidden_activation")}, model.file, model.path)]


def _output(model: Config) -> str:
    if "hiddens" not in model.values:
        return model.text("output", "" if model else "ACTIONS")
    last, scale = model.text("output_shape", "ACTIONS"), model.number("output_scale", 1)
    output = f"{model.text('output_activation')}({last})"
    return output if scale == 1 else f"{scale} * {output}"


def _layer(entry: Any, container: Config) -> tuple[str, Config]:
    """A layer's kind, and its arguments by torch's names."""
    entry = {"flatten": {}} if entry == "flatten" else entry if isinstance(entry, dict) else {"linear": entry}
    ((kind, given),) = entry.items()
    section = Config({"layers": kind}, container.file, container.path)
    kind = section.choice("layers", _ARGUMENTS, any_case=True)
    known = _ARGUMENTS[kind]
    if not isinstance(given, dict):
        if isinstance(given, str):
            raise container.wrong("layers", "a number, linear, conv2d or flatten")
        given = dict(zip(known, given if isinstance(given, list) else [given], strict=False))
    renamed = {(_FLAX_NAMES | {"features": known[0]}).get(name, name): value for name, value in given.items()}
    settings = Config(renamed, container.file, f"{container.path}layers.{kind}.")
    settings.allow_only("|".join(known))
    if (settings.get("start_dim", 1), settings.get("end_dim", -1)) != (1, -1):
        raise UnsupportedError(f"{container.place('layers')} has a flatten of only some axes.", DESCRIBE)
    return kind, settings
