"""What config.pkl says of an experiment."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from rebuild.containers import pickles
from rebuild.containers.records import Record, describe, expect
from rebuild.errors import TRUST_CODE, CheckpointError, UnsupportedError
from rebuild.readers.common.notes import refuse_custom
from rebuild.readers.common.torch_modules import Module, kind_of, refuse_setting

SAME_RUN = "Check that config.pkl and the checkpoint come from the same experiment."


def _mlp(prefix: str) -> str:
    fields = "num_cells layer_class activation_class activation_kwargs norm_class norm_kwargs"
    return " ".join(prefix + name for name in fields.split())


_PPO = """
    scale_mapping use_tanh_normal share_param_critic clip_epsilon entropy_coef critic_coef loss_critic_type
    lmbda minibatch_advantage
"""
_SAC = """
    scale_mapping use_tanh_normal share_param_critic num_qvalue_nets loss_function delay_qvalue target_entropy
    discrete_target_entropy_weight alpha_init min_alpha max_alpha fixed_alpha coupled_discrete_values
"""
# The fields of each config. Each is used, or is for the loss or the critic, or repeats a tensor's shape.
_FIELDS = {
    **dict.fromkeys(("MappoConfig", "IppoConfig"), _PPO),
    **dict.fromkeys(("MasacConfig", "IsacConfig"), _SAC),
    **dict.fromkeys(
        ("MaddpgConfig", "IddpgConfig"), "use_tanh_mapping share_param_critic loss_function delay_value"
    ),
    **dict.fromkeys(("QmixConfig", "VdnConfig", "IqlConfig"), "mixing_embed_dim loss_function delay_value"),
    **dict.fromkeys(("GruConfig", "LstmConfig"), f"hidden_size n_layers bias dropout compile {_mlp('mlp_')}"),
    "MlpConfig": f"{_mlp('')} num_feature_dims",
    "CnnConfig": f"""
        {_mlp("mlp_")} cnn_num_cells cnn_kernel_sizes cnn_strides cnn_paddings cnn_activation_class
        cnn_activation_kwargs cnn_norm_class cnn_norm_kwargs
    """,
    "DeepsetsConfig": """
        aggr out_features_local_nn local_nn_num_cells local_nn_activation_class global_nn_num_cells
        global_nn_activation_class
    """,
    "GnnConfig": """
        topology self_loops gnn_class gnn_kwargs position_key pos_features velocity_key vel_features
        exclude_pos_from_node_features edge_radius
    """,
    "SequenceModelConfig": "model_configs intermediate_sizes",
}
_REQUIRED = re.compile(r"\w*(_class|_kwargs|position_key|velocity_key|exclude_pos_from_node_features)")
"""The fields that are read with a default, since they may be None."""
_METHODS = ("get_model", "get_algorithm", "associated_class")


@dataclass(frozen=True)
class Configs:
    """The inert task, and the inert configs of the algorithm, the policy's model and the experiment."""

    task: Any
    algorithm: Record
    model: Record
    experiment: Record

    def is_on(self, setting: str) -> bool:
        """Whether this switch of the experiment is on."""
        return bool(as_config(self.experiment)[setting])

    def algorithm_of(self, group: str) -> Module:
        return _member(self.algorithm, "benchmarl.EnsembleAlgorithmConfig", "algorithm_configs_map", group)

    def model_of(self, group: str) -> Module:
        return _member(self.model, "benchmarl.EnsembleModelConfig", "model_configs_map", group)


def read_configs(data: bytes) -> Configs:
    # The critic's config and the user's callbacks follow, and are left unread.
    parts = list(itertools.islice(pickles.load_all(data, "config.pkl"), 6))
    if len(parts) < 6:
        raise CheckpointError(
            f"config.pkl holds {len(parts)} objects, where BenchMARL 1.5 writes the task and seven more.",
            "Use the config.pkl that the experiment wrote, or call `rebuild.extract(experiment)`.",
        )
    task, _task_config, algorithm, model, _seed, experiment = parts
    return Configs(task, *(expect(part, Record, "a config") for part in (algorithm, model, experiment)))


def as_config(saved: Any) -> Module:
    """A saved config, read as a module is: a class and its settings."""
    return Module(expect(saved, Record, "a config").callee, saved.attributes)


def fields_of(config: Module, unknown: list[str]) -> Module:
    """A stock config with its known fields alone. The names of the others are added to `unknown`."""
    for method in _METHODS:
        if method in config.settings:
            refuse_custom(f"The replaced {method} method of a {config.name}")
    known = (*_FIELDS[config.name].split(), "_is_critic")
    # A field that is None says that there is no such part. One that is missing says nothing.
    required = [name for name in known if _REQUIRED.fullmatch(name)]
    if missing := [name for name in required if name not in config.settings]:
        problem = f"The {config.name} in config.pkl lacks {missing[0]}, which BenchMARL always saves."
        raise CheckpointError(problem, "Use the config.pkl that the experiment wrote.")
    fields = {name: value for name, value in config.settings.items() if name in known}
    # Fields are saved in their order, and what a user adds comes after them.
    last = max((index for index, name in enumerate(config.settings) if name in known[:-1]), default=0)
    for index, (name, value) in enumerate(config.settings.items()):
        if name not in known and value is not None:
            if index < last:
                refuse_setting(config, name)
            unknown.append(f"{config.name}.{name}")
    return Module(config.cls, fields)


def keywords(saved: Any, what: str) -> dict[str, Any]:
    """The arguments that a config gives to a class."""
    if not isinstance(saved, dict | None):
        raise UnsupportedError(f"A model's {what} is {describe(saved)}, and not a plain dict.", TRUST_CODE)
    return dict(saved or {})


def _member(config: Record, ensemble: str, members: str, group: str) -> Module:
    if kind_of(config.callee) != ensemble:
        return as_config(config)
    if group not in config[members]:
        raise CheckpointError(f"The ensemble in config.pkl has nothing for the group {group!r}.", SAME_RUN)
    return as_config(config[members][group])
