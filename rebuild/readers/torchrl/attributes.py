"""Every attribute that TorchRL 0.4 to 0.15, tensordict and torch save for the classes that are read."""

from collections.abc import Iterator
from typing import Any

from rebuild.containers.records import class_name, describe
from rebuild.readers.common.notes import refuse_custom
from rebuild.readers.common.torch_modules import Module, refuse_setting
from rebuild.symbolic_torch.modules import LAYERS

_EVERY_MODULE = """
    training _parameters _buffers _modules _non_persistent_buffers_set _compiled_call_impl
    _forward_hooks _forward_hooks_with_kwargs _forward_hooks_always_called _forward_pre_hooks
    _forward_pre_hooks_with_kwargs _backward_hooks _backward_pre_hooks _is_full_backward_hook
    _state_dict_hooks _state_dict_pre_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks
    _in_keys _out_keys _out_keys_apparent in_keys out_keys _spec safe
"""
_NETWORK = "module _kwargs method method_kwargs inplace strict _get_kwargs"
_SEQUENCE = f"{_NETWORK} partial_tolerant _select_before_return _complete_out_keys"
_NOISE = """
    action_key action_mask_key is_init_key annealing_num_steps eps eps_init eps_end sigma sigma_init sigma_end
    mean std
"""
_TRANSFORM = "_missing_tolerance _in_keys_inv _out_keys_inv in_keys_inv out_keys_inv _container _parent"
_BUILT_FROM = """
    in_features out_features depth num_cells kernel_sizes strides paddings activation_class activation_kwargs
    norm_class norm_kwargs bias_last_layer _activation_kwargs_iter _norm_kwargs_iter
"""

# Each is used by its class's rule, or is limited below, or has no effect on a deterministic action: it is for
# training or sampling, or repeats what a tensor or a child shows.
_KNOWN = {
    "TensorDictModule SafeModule Actor ValueOperator": _NETWORK,
    "TensorDictSequential SafeSequential ActorValueOperator ActorCriticOperator "
    "ActorCriticWrapper": _SEQUENCE,
    "ProbabilisticTensorDictSequential SafeProbabilisticTensorDictSequential ProbabilisticActor": (
        f"{_SEQUENCE} _det_part _requires_sample return_composite _ordered_dict"
    ),
    "QValueActor DistributionalQValueActor": f"{_SEQUENCE} action_space action_value_key make_log_softmax",
    "ProbabilisticTensorDictModule SafeProbabilisticModule": """
        distribution_class distribution_kwargs dist_keys num_samples return_log_prob log_prob_key
        _log_prob_key _log_prob_keys _custom_log_prob_keys _composite_lp_aggreate_at_init _trigger_warning_lpk
        default_interaction_type n_empirical_estimate cache_dist _dist _generator _generator_key
        _warn_default_out_key
    """,
    "QValueModule DistributionalQValueModule": """
        action_space action_mask_key var_nums strict_shape action_func_mapping action_value_func_mapping
    """,
    "EGreedyModule AdditiveGaussianModule OrnsteinUhlenbeckProcessModule EGreedyWrapper "
    "AdditiveGaussianWrapper OrnsteinUhlenbeckProcessWrapper": _NOISE,
    "TanhModule": "clamp non_trivial spec",
    "ConsistentDropoutModule": "input_shape input_dtype",
    "LSTMModule GRUModule": """
        _recurrent_mode recurrent_backend recurrent_compute_dtype recurrent_recompute
        recurrent_matmul_precision
    """,
    "LSTM GRU": """
        input_size hidden_size num_layers bias batch_first bidirectional proj_size dropout mode use_scan
        _all_weights _flat_weights _flat_weights_names _flat_weight_refs
    """,
    # Transforms
    "Compose GrayScale": _TRANSFORM,
    "ObservationNorm": f"{_TRANSFORM} eps",
    "ClipTransform": f"{_TRANSFORM} low_eps low_min high_eps high_max",
    "ToTensorImage": f"{_TRANSFORM} from_int shape_tolerant dtype unsqueeze",
    "Resize": f"{_TRANSFORM} w h interpolation",
    "FlattenObservation": f"{_TRANSFORM} _first_dim _last_dim",
    "UnsqueezeTransform SqueezeTransform": f"{_TRANSFORM} _dim _unsqueeze_dim allow_positive_dim",
    "PermuteTransform": f"{_TRANSFORM} dims",
    "DTypeCastTransform DoubleToFloat": f"{_TRANSFORM} dtype_in dtype_out",
    "CatTensors": f"{_TRANSFORM} dim unsqueeze_if_oor _initialized _del_keys _keys_to_exclude",
    "RenameTransform": f"{_TRANSFORM} create_copy",
    # Models
    "MLP": f"""
        {_BUILT_FROM} _reshape_out _out_features_num dropout single_bias_last_layer activate_last_layer
        layer_class layer_kwargs _layer_kwargs_iter
    """,
    "ConvNet": f"{_BUILT_FROM} aggregator_class aggregator_kwargs squeeze_output",
    "MultiAgentMLP MultiAgentConvNet": f"""
        {_BUILT_FROM} n_agents share_params centralized centralised agent_dim params _empty_net use_td_params
        n_agent_inputs n_agent_outputs initialized _vmap_randomness
    """,
    "DuelingMlpDQNet DuelingCnnDQNet": "out_features out_features_value",
    "SquashDims": "ndims_in",
    "SqueezeLayer Squeeze2dLayer": "dims",
    "NormalParamExtractor NormalParamWrapper AddStateIndependentNormalScale": (
        "scale_mapping scale_lb scale_shape"
    ),
    "biased_softplus": "bias min_val",
    # Layers, beside what their rows in `symbolic_torch.modules` name
    "NoisyLinear NoisyLazyLinear": "in_features out_features std_init bias_mu _use_exploration_type",
    "BatchRenorm1d": "num_features eps momentum max_r max_d warmup_steps smooth",
    "ConsistentDropout": "p inplace",
    "Conv1d Conv2d": "transposed output_padding",
    "Upsample UpsamplingNearest2d UpsamplingBilinear2d": "name",
    "MultiheadAttention": "head_dim _qkv_same_embed_dim",
    "TransformerEncoderLayer": "activation_relu_or_gelu",
    "TransformerEncoder": "use_nested_tensor",
    "NonDynamicallyQuantizableLinear": "in_features out_features",
}

# The settings that are read with these values only.
_LIMITED: dict[str, dict[str, tuple[Any, ...]]] = {
    "TensorDictModule SafeModule Actor ValueOperator": {
        "method": (None, "forward"), "method_kwargs": (None, {}), "_kwargs": (None, []),
    },
    "ProbabilisticTensorDictModule SafeProbabilisticModule": {"num_samples": (None,)},
    "LSTM GRU": {"bidirectional": (False,), "proj_size": (0,), "batch_first": (True,)},
    "CatTensors": {"unsqueeze_if_oor": (False,)},
    "MultiAgentMLP": {"agent_dim": (-2, 1)},
    "MultiAgentConvNet": {"agent_dim": (-4, 1)},
}  # fmt: skip

# What a call goes through. An attribute of one of these names takes the method's place.
_METHODS = (
    "forward", "_call_impl", "_call_module", "_write_to_tensordict", "_run_module", "_module_iter",
    "get_dist", "get_dist_params", "_dist_sample", "_draw_dist_sample", "_support_expected", "_call",
    "_apply_transform", "_affine", "_lstm", "_lstm_cell", "_gru", "_gru_cell", "_pre_forward_check",
    "vmap_func_module", "_should_use_noise", "_conv_forward", "_apply_instance_norm", "_sa_block",
    "_ff_block",
)  # fmt: skip

_OF_CLASS = {name: set(known.split()) for names, known in _KNOWN.items() for name in names.split()}
_OF_CLASS |= {
    name: {*row.parameters, *row.also_reads, *_OF_CLASS.get(name, ())} for name, row in LAYERS.items()
}
_LIMITS_OF_CLASS = {name: limits for names, limits in _LIMITED.items() for name in names.split()}
_COMMON = set(_EVERY_MODULE.split())
# These may be set after the constructor has ended, and so after a user's own.
_SET_LATE = ("module", "params", "bias", "bias_mu", "use_scan")


def check(module: Module) -> None:
    """Refuse what would make a call of this module differ from its class's rule, forward hooks apart."""
    for hook in module.get("_forward_pre_hooks", {}).values():
        refuse_custom(f"The hook {describe(hook)} on a {module.name}")
    for method in _METHODS:
        if method in module.settings:
            refuse_custom(f"The replaced {method} method of a {module.name}")
    for setting, allowed in _LIMITS_OF_CLASS.get(module.name, {}).items():
        if module.get(setting, allowed[0]) not in allowed:
            refuse_setting(module, setting)
    for setting in unknown(module):
        if _is_from_constructor(module, setting):
            refuse_setting(module, setting)


def check_plain(module: Module) -> None:
    """`check`, and refuse forward hooks too: no library puts one on a module that takes tensors."""
    check(module)
    for hook in module.hooks:
        refuse_custom(f"The hook {describe(hook)} on a {module.name}")


def is_listed(module: Module) -> bool:
    return bool(module.kind) and module.name in _OF_CLASS


def unknown(module: Module) -> Iterator[str]:
    """The attributes that the table lacks: a user's own, or a later release's. Empty ones do nothing."""
    known = _OF_CLASS.get(module.name, set())
    for name, value in module.settings.items():
        is_empty = value is None or (isinstance(value, dict | list | tuple | set) and not value)
        # `TensorDict.to_module` leaves weights, or placeholders for them, as plain attributes.
        is_tensor = name in module.tensors or class_name(value).startswith("torch._utils._rebuild")
        if not (is_empty or is_tensor or name in _COMMON or name in known):
            yield name


def note_unknown(names: list[str]) -> list[str]:
    """The note on what `unknown` found and `check` let pass. `names` are as `Class.attribute`."""
    if not names:
        return []
    return [
        f"rebuild does not know, and so ignores, {', '.join(sorted(set(names))[:8])}. An attribute that you "
        "added does no harm. If it is a setting of a newer release, check with `rebuild verify --against`."
    ]


def _is_from_constructor(module: Module, setting: str) -> bool:
    """Attributes are saved in the order in which they were set, and a user's come after the constructor's."""
    names = list(module.settings)
    later = set(names[names.index(setting) :]) & _OF_CLASS.get(module.name, set())
    return any(not name.startswith("_") and name not in _SET_LATE for name in later)
