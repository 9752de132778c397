"""BenchMARL's models as a policy uses them, which is never centralised."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rebuild import limits
from rebuild.containers.arrays import as_int
from rebuild.containers.records import describe
from rebuild.containers.torch_files import SavedTensor
from rebuild.errors import TRUST_CODE, CheckpointError, GraphError, UnsupportedError
from rebuild.graph.values import Value, concat
from rebuild.readers.benchmarl import gnn
from rebuild.readers.benchmarl.configs import SAME_RUN, as_config, fields_of, keywords
from rebuild.readers.benchmarl.sequential import Sequential
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.torch_modules import Module, refuse
from rebuild.readers.common.weights import Weights
from rebuild.readers.torchrl.flow import Flow

Inputs = Mapping[Key, Value]
"""A model's inputs by key, each with the agents as its first axis."""

_LISTED = ("gnns.", "local_deepsets.")
# What the first layer's weight is called, for the models that can take one plain vector.
_FIRST_WEIGHTS = (
    "gru.params.grus.0.weight_ih", "lstm.params.lstms.0.weight_ih", "mlp.params.0.weight",
    "mlp.params.0.weight_mu", "gnns.0.lin_root.weight", "gnns.0.lin_l.weight",
)  # fmt: skip


@dataclass(frozen=True)
class Stage:
    """One stage of a policy's model."""

    config: Module
    weights: Weights[SavedTensor]
    is_shared: bool

    def agents(self) -> int | None:
        """How many agents have weights of their own."""
        names = self.weights.names()
        if self.is_shared or not names:
            return None
        if names[0].startswith(_LISTED):
            return len({name.split(".")[1] for name in names})
        return self.weights.tensors[self.weights.prefix + names[0]].shape[0]

    @property
    def has_dropout(self) -> bool:
        config = self.config
        if config.kind == _GNN:
            return bool(keywords(config.get("gnn_kwargs"), "gnn_kwargs").get("dropout"))
        is_layer = any(
            "Dropout" in describe(value) for name, value in config.settings.items() if "_class" in name
        )
        return is_layer or bool(config.get("dropout") and config.integer("n_layers") > 1)

    def input_width(self) -> int:
        for name in _FIRST_WEIGHTS:
            if name in self.weights:
                return self.weights.use(name).shape[-1]
        raise CheckpointError(
            "The policy's first layer is not one that takes this task's observation.", SAME_RUN
        )

    def network(self, prefix: str) -> Sequential:
        return Sequential.mlp(self.config, prefix, self.weights.under("mlp.params"), not self.is_shared)


def stages(config: Module, weights: Weights[SavedTensor], is_shared: bool, unknown: list[str]) -> list[Stage]:
    """The stages of a model, in order. `unknown` collects the config's fields that no rule knows."""
    parts = [(config, weights)]
    if config.kind == "benchmarl.SequenceModelConfig":
        configs = fields_of(config, unknown)["model_configs"]
        parts = [(as_config(part), weights.under(f"models.module.{i}")) for i, part in enumerate(configs)]
    if not parts:
        raise CheckpointError("The sequence of models in config.pkl is empty.", SAME_RUN)
    for part, _ in parts:
        if part.kind not in (*_MODELS, _GNN):
            refuse(part.cls, "The model")
        if part.kind == _GNN:
            gnn.check_supported(part)
    return [Stage(fields_of(part, unknown), own, is_shared) for part, own in parts]


def forward(models: list[Stage], inputs: Inputs, flow: Flow) -> Value:
    for model in models:
        if model.has_dropout:
            flow.notes.specific.append(
                "BenchMARL leaves dropout on even when it evaluates. The export has none."
            )
        if (kind := model.config.kind) == _GNN:
            _require_ranks(inputs, 2)
            y = gnn.forward(model.config, model.weights, model.is_shared, inputs)
        else:
            y = _MODELS[kind](model, inputs, flow)
        inputs = {("",): y}
    return y


def _require_ranks(inputs: Inputs, *ranks: int) -> None:
    for key, x in inputs.items():
        if x.rank not in ranks:
            raise GraphError(f"the model cannot take {shown(key)} of shape {list(x.shape)}")


def _of_rank(inputs: Inputs, rank: int) -> list[Value]:
    return [x for x in inputs.values() if x.rank == rank]


def _mlp(model: Stage, inputs: Inputs, flow: Flow) -> Value:
    _require_ranks(inputs, 1 + as_int(model.config.get("num_feature_dims", 1), "num_feature_dims"))
    return model.network("")(concat([x.flatten(1) for x in inputs.values()]))


def _cnn(model: Stage, inputs: Inputs, flow: Flow) -> Value:
    _require_ranks(inputs, 2, 4)
    images = concat(_of_rank(inputs, 4)).transpose(0, 3, 1, 2)
    features = Sequential.cnn(model.config, model.weights.under("cnn.params"), not model.is_shared)(images)
    flow.notes.built_in.append("images transposed to channels first, not scaled")
    return model.network("mlp_")(concat([features.flatten(1), *_of_rank(inputs, 2)]))


def _recurrent(name: str, model: Stage, inputs: Inputs, flow: Flow) -> Value:
    _require_ranks(inputs, 2)
    x, config = concat(list(inputs.values())), model.config
    depth = config.integer("n_layers")
    for layer in range(depth):
        weights = model.weights.under(f"{name}.params.{name}s.{layer}")
        x = weights.recurrent(flow.builder, x, "", is_lstm=name == "lstm", has_bias=config["bias"])
    return model.network("mlp_")(x)


def _deep_sets(model: Stage, inputs: Inputs, flow: Flow) -> Value:
    _require_ranks(inputs, 2, 3)
    sets, vectors = concat(_of_rank(inputs, 3)), _of_rank(inputs, 2)

    def apply(index: int, sets: Value, vectors: list[Value]) -> Value:
        local, joint = (
            Sequential.mlp(
                model.config, f"{name}_", model.weights.under(f"local_deepsets.{index}.{name}"), False
            )
            for name in ("local_nn", "global_nn")
        )
        return joint(concat([_pooled(local(sets), model.config["aggr"]), *vectors]))

    if model.is_shared:
        return apply(0, sets, vectors)
    agents = range(sets.shape[0])
    return concat(
        [apply(i, sets.slice(i, i + 1, 0), [x.slice(i, i + 1, 0) for x in vectors]) for i in agents], 0
    )


def _pooled(members: Value, how: object) -> Value:
    match how:
        case "sum" | "add":
            return members.sum(-2)
        case "mean":
            return members.mean(-2)
        case "max":
            return members.max(-2)
        case "min":
            return -(-members).max(-2)
        case "mul" if members.shape[-2] <= limits.NODES:
            return functools.reduce(Value.__mul__, (members.select(i, -2) for i in range(members.shape[-2])))
    raise UnsupportedError(f"DeepSets with aggr={describe(how)} is not supported.", TRUST_CODE)


_GNN = "benchmarl.GnnConfig"
_MODELS: dict[str, Callable[[Stage, Inputs, Flow], Value]] = {
    "benchmarl.MlpConfig": _mlp,
    "benchmarl.CnnConfig": _cnn,
    "benchmarl.GruConfig": functools.partial(_recurrent, "gru"),
    "benchmarl.LstmConfig": functools.partial(_recurrent, "lstm"),
    "benchmarl.DeepsetsConfig": _deep_sets,
}
