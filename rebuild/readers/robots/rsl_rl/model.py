"""An actor, a student or a critic, wherever its release of rsl_rl keeps the parts."""

import re
from typing import Any

import numpy as np

from rebuild.compose import activations as act
from rebuild.compose import layers
from rebuild.compose.activations import Activation
from rebuild.errors import OptionError
from rebuild.graph.values import Value, concat
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots import networks
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.run import Run

ACTIVATIONS: dict[str, Activation] = {
    "elu": act.elu, "selu": act.selu, "relu": act.relu, "crelu": act.elu, "lrelu": act.leaky_relu,
    "tanh": act.tanh, "sigmoid": act.sigmoid, "softplus": act.softplus, "gelu": act.gelu, "swish": act.silu,
    "mish": act.mish, "identity": act.identity,
}  # fmt: skip


def class_name(settings: Config, known: tuple[str, ...], name: str = "class_name") -> str:
    """The name of one of rsl_rl's own classes, which may be written with its module. Empty if none is set."""
    value = re.sub(r"^rsl_rl[\w.]*[.:]", "", settings.text(name))
    return Config({name: value}, settings.file, settings.path).choice(name, ("", *known))


def is_first_release(config: Config) -> bool:
    """Whether a config is of rsl_rl 1.0, which alone names the policy's class only in `runner`."""
    in_runner = config.section("runner").get("policy_class_name")
    return bool(in_runner and not config.section("policy").get("class_name"))


class RoleNetwork:
    def __init__(self, run: Run, tensors: Weights[Any], role: str) -> None:
        self._run, self.role, groups = run, role, run.config.section("obs_groups")
        if not tensors.has_module("model_state_dict"):
            self.own, self.settings = tensors.under(f"{role}_state_dict"), run.config.section(role)
            self.prefix, self.groups = "", groups.items(role)
            self.mlp, self.rnn = self.own.under("mlp"), self.own.under("rnn.rnn")
            self.normaliser, self.cnns = self.own.under("obs_normalizer"), self.own.under("cnns")
        else:
            # Up to 3.x the roles share a state dict and a section, and a prefix tells them apart.
            self.own, self.settings = tensors.under("model_state_dict"), run.config.section("policy")
            self.prefix, self.groups = f"{role}_", groups.items(role if role == "critic" else "policy")
            self.mlp, self.rnn = self.own.under(role), self.own.under(f"memory_{role[0]}.rnn")
            self.normaliser = self.own.under(f"{role}_obs_normalizer")
            self.cnns = self.own.under(f"{role}_cnns")
            # 2.x keeps the normalisers outside it.
            for name in ("critic_obs", "privileged_obs") if role == "critic" else ("obs",):
                if tensors.has_module(f"{name}_norm_state_dict") and not self.normaliser.names():
                    self.normaliser = tensors.under(f"{name}_norm_state_dict")
        self.cameras = list(dict.fromkeys(name.rsplit(".", 2)[0] for name in self.cnns.names()))
        self._is_residual = self.mlp.has_module("input_layer")

    @property
    def stock_names(self) -> str:
        """A pattern for the start of each tensor's name."""
        parts = (re.escape(part.prefix) for part in (self.mlp, self.rnn, self.normaliser, self.cnns))
        return "|".join([*parts, rf"{self.own.prefix}((log_)?std$|distribution\.)"])

    @property
    def width(self) -> int:
        """The input width of the RNN, or else of the MLP."""
        if self.rnn.names():
            return int(self.rnn["weight_ih_l0"].shape[-1])
        return int(self.mlp["input_layer.weight" if self._is_residual else "0.weight"].shape[-1])

    def forward(self, vector: Value | None, features: list[Value]) -> Value:
        """The output of the last layer, before any head."""
        settings = self.settings
        x = concat(features if vector is None else [self._normalised(vector), *features])
        if self.rnn.names():
            kind, _, depth = networks.rnn_layout(self.rnn)
            if settings.text("rnn_type", kind).lower() != kind:
                raise settings.misfit("rnn_type", kind)
            settings.confirm("rnn_num_layers", depth)
            x = networks.rnn(self.rnn, self._run.builder, x)
        names_residual = bool(class_name(settings.section("network_cfg"), ("ResidualMLP",)))
        if settings and names_residual != self._is_residual:
            raise settings.misfit("network_cfg", "a ResidualMLP" if self._is_residual else "a plain MLP")
        if self._is_residual:
            return _residual(self.mlp, x)
        hidden = networks.widths(self.mlp)[:-1]
        sizes = settings.items(name := f"{self.prefix}hidden_dims")
        if sizes and [x.size if size == -1 else size for size in sizes] != hidden:
            raise settings.misfit(name, str(hidden))
        x = networks.mlp(self.mlp, x, self._activation(), len(hidden))
        return self.mlp.linear(x, str(2 * len(hidden)), has_bias=True)

    def _normalised(self, x: Value) -> Value:
        if not self.normaliser.names():
            return x
        self.normaliser.skip("_var", "count")
        mean, std = (self.normaliser[name].reshape(x.shape) for name in ("_mean", "_std"))
        return layers.standardize(x, mean, std + np.float32(0.01))

    def _activation(self) -> Activation:
        run, settings = self._run, self.settings
        if (name := run.activation(settings, ACTIVATIONS)) != "crelu":
            return ACTIVATIONS[name]
        if not run.config:
            raise OptionError(
                "crelu is ReLU in rsl_rl 1.0, and ELU from 2.2.", "Give --activation relu or elu."
            )
        return act.relu if is_first_release(run.config) else act.elu


def _residual(mlp: Weights[Any], x: Value) -> Value:
    x = mlp.linear(networks.norm("BatchNorm1d", mlp.under("input_norm"), x), "input_layer", has_bias=False)
    for index in range(sum(name.endswith("linear1.weight") for name in mlp.names())):
        block, y = mlp.under(f"blocks.{index}"), x
        for half in "12":
            y = block.linear(y, f"linear{half}", has_bias=False)
            y = act.relu(networks.norm("BatchNorm1d", block.under(f"norm{half}"), y))
        x = x + y
    return mlp.linear(layers.rms_norm(x, 1e-6) * mlp["output_norm.weight"], "output_layer", has_bias=True)
