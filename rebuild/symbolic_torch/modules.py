"""The classes of `torch.nn`, a row for each, as they act in evaluation mode."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from rebuild.errors import NoRule
from rebuild.graph.values import Value
from rebuild.symbolic_torch.functions import FUNCTIONS, attention
from rebuild.symbolic_torch.functions.functional import FUNCTIONAL as F
from rebuild.symbolic_torch.functions.layers import on_values
from rebuild.symbolic_torch.tensors import Function, Tensor

# Constructors' arguments that only size the tensors, or only matter in training.
_NOT_READ = """
    in_features out_features in_channels out_channels num_features num_channels num_parameters num_embeddings
    embedding_dim affine elementwise_affine init momentum p padding_idx norm_type scale_grad_by_freq sparse
    bias
"""


@dataclass(frozen=True)
class Layer:
    forward: Function
    """Takes the inputs, and by keyword all that the other fields name."""
    signature: str = ""
    """The constructor's parameters, as Python spells them, but for `device` and `dtype`."""
    tensors: tuple[str, ...] = ()
    """The names of the tensors that `forward` takes. One that a layer lacks is None."""
    also_reads: tuple[str, ...] = ()
    """The attributes that `forward` takes beside its `settings`."""
    children: Mapping[str, str] = field(default_factory=dict)
    """The layers that `forward` takes, as functions, each with the class that the constructor gives it."""
    needs_batch_axis: bool = False
    """Whether `forward` counts axes from the front, as to find the channels."""

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The constructor's parameters in order, each with its default, or with `...` if it has none."""
        parts = (part.rstrip(",").partition("=") for part in self.signature.split())
        return {name: ast.literal_eval(default or "...") for name, _, default in parts}

    @cached_property
    def settings(self) -> list[str]:
        """The constructor's arguments that `forward` takes. A layer with children hands them on instead."""
        return [] if self.children else [name for name in self.parameters if name not in _NOT_READ.split()]

    def attributes(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """What a call of the constructor sets. An argument that it needs and is not given is left out."""
        by_keyword = [*list(self.parameters)[len(args) :], "device", "dtype"]
        if len(args) > len(self.parameters) or keywords.keys() - by_keyword:
            raise NoRule("with arguments that rebuild does not know")
        given = self.parameters | dict(zip(self.parameters, args, strict=False)) | dict(keywords)
        return {name: given[name] for name in self.parameters if given[name] is not ...}


def _conv(
    input: Tensor, weight: Tensor, bias: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any,
    groups: int, padding_mode: str, _reversed_padding_repeated_twice: Any = None,
) -> Any:  # fmt: skip
    if padding_mode != "zeros":
        # torch settles these widths in the constructor, and does not look at `padding` again.
        input, padding = F["pad"](input, _reversed_padding_repeated_twice, padding_mode), 0
    return F["conv1d" if weight.rank == 3 else "conv2d"](
        input, weight, bias, stride, padding, dilation, groups
    )


def _batch_norm(input: Tensor, track_running_stats: bool, **attributes: Any) -> Any:
    """In evaluation mode, torch uses running statistics whenever it has them."""
    return F["batch_norm"](input, training=attributes["running_mean"] is None, **attributes)


def _instance_norm(axes: int, input: Tensor, track_running_stats: bool, **attributes: Any) -> Any:
    if not track_running_stats:
        attributes |= {"running_mean": None, "running_var": None}
    batch = FUNCTIONS["unsqueeze"](input, 0) if input.rank == axes + 1 else input
    normal = F["instance_norm"](batch, use_input_stats=not track_running_stats, **attributes)
    return FUNCTIONS["view"](normal, input.shape)


def _unflatten(input: Tensor, dim: int, unflattened_size: Sequence[int]) -> Any:
    return FUNCTIONS["unflatten"](input, dim, unflattened_size)


def _pad(mode: str, input: Tensor, padding: Any, value: float | None = None) -> Any:
    return F["pad"](input, padding, mode, value)


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Any = None, need_weights: bool = True,
    attn_mask: Any = None, average_attn_weights: bool = True, is_causal: bool = False, *, num_heads: int,
    batch_first: bool, add_zero_attn: bool, in_proj_weight: Any, q_proj_weight: Any, k_proj_weight: Any,
    v_proj_weight: Any, in_proj_bias: Any, bias_k: Any, out_proj: Function,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if add_zero_attn or bias_k:
        raise NoRule("with add_zero_attn or add_bias_kv")
    if not batch_first:
        raise NoRule("with batch_first=False, so that it attends across the batch")
    weights = [in_proj_weight] if in_proj_weight else [q_proj_weight, k_proj_weight, v_proj_weight]
    barred = attention.barred_by(attn_mask, key_padding_mask, is_causal)
    joined, shares = on_values(
        attention.multi_head, [query, key, value], weights, in_proj_bias, num_heads, barred
    )
    shares = FUNCTIONS["mean"](shares, 1) if average_attn_weights else shares
    return out_proj(joined), shares if need_weights else None


def _encoder_layer(
    src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False, *,
    norm_first: bool, self_attn: Function, **children: Function,
) -> Tensor:  # fmt: skip
    if children.keys() - ATTENTION["TransformerEncoderLayer"].children.keys():
        raise NoRule("with arguments that rebuild does not know")

    def attend(x: Value) -> Value:
        tokens = Tensor.of(x, src.dtype)
        masks = src_key_padding_mask, False, src_mask, True, is_causal
        return through("dropout1")(self_attn(tokens, tokens, tokens, *masks)[0].read())

    def through(*names: str) -> attention.Step:
        return lambda x: _in_turn(Tensor.of(x, src.dtype), [children[name] for name in names]).read()

    feed_forward = through("linear1", "activation", "dropout", "linear2", "dropout2")
    blocks = [(attend, through("norm1")), (feed_forward, through("norm2"))]
    return Tensor.of(attention.encoder_layer(src.read(), norm_first, blocks), src.dtype)


def _encoder(
    src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None, *,
    layers: Sequence[Function], norm: Function | None,
) -> Tensor:  # fmt: skip
    if src_key_padding_mask is not None:
        raise NoRule("with padded tokens, which torch may set to zero at inference and not in training")
    for layer in layers:
        src = layer(src, mask, None, bool(is_causal))
    return norm(src) if norm else src


def _in_turn(input: Tensor, layers: Sequence[Function]) -> Tensor:
    for layer in layers:
        input = layer(input)
    return input


def _activations(names: str, signature: str = "") -> dict[str, Layer]:
    """The rows of classes whose functions have the same names in lower case."""
    return {name: Layer(F[name.lower()], signature) for name in names.split()}


ACTIVATIONS = {
    **_activations("Tanh Sigmoid Softsign LogSigmoid Tanhshrink"),
    **_activations("ReLU SiLU Mish SELU Hardswish Hardsigmoid", "inplace=False"),
    **_activations("ELU CELU", "alpha=1.0, inplace=False"),
    **_activations("Softshrink Hardshrink", "lambd=0.5"),
    **_activations("Softmax Softmin", "dim=None"),
    **_activations("Hardtanh", "min_val=-1.0, max_val=1.0, inplace=False"),
    **_activations("GELU", "approximate='none'"),
    **_activations("Softplus", "beta=1.0, threshold=20.0"),
    **_activations("Threshold", "threshold, value, inplace=False"),
    **_activations("RReLU", f"lower={1 / 8}, upper={1 / 3}, inplace=False"),
    "LeakyReLU": Layer(F["leaky_relu"], "negative_slope=0.01, inplace=False"),
    "LogSoftmax": Layer(F["log_softmax"], "dim=None"),
    "ReLU6": Layer(partial(F["hardtanh"], min_val=0, max_val=6), "inplace=False", (), ("min_val", "max_val")),
    "Identity": Layer(lambda input: input),
}
"""The layers that keep the shape and have no tensors."""

DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout")
BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d")

_AFFINE = ("weight", "bias")
_STATISTICS = (*_AFFINE, "running_mean", "running_var")
_NORM = "num_features, eps=1e-5, momentum=0.1, affine={0}, track_running_stats={0}, bias=True"
_batched = partial(Layer, needs_batch_axis=True)

NORMS = {
    **dict.fromkeys(BATCH_NORMS, _batched(_batch_norm, _NORM.format(True), _STATISTICS)),
    "InstanceNorm1d": _batched(partial(_instance_norm, 1), _NORM.format(False), _STATISTICS),
    "InstanceNorm2d": _batched(partial(_instance_norm, 2), _NORM.format(False), _STATISTICS),
    "GroupNorm": _batched(
        F["group_norm"], "num_groups, num_channels, eps=1e-5, affine=True, bias=True", _AFFINE
    ),
    "LayerNorm": Layer(
        F["layer_norm"], "normalized_shape, eps=1e-5, elementwise_affine=True, bias=True", _AFFINE
    ),
    "RMSNorm": Layer(F["rms_norm"], "normalized_shape, eps=None, elementwise_affine=True", ("weight",)),
}

_CONV = """in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, groups=1, bias=True,
    padding_mode='zeros'"""
_EMBEDDING = """num_embeddings, embedding_dim, padding_idx=None, max_norm=None, norm_type=2.0,
    scale_grad_by_freq=False, sparse=False"""
_MAX_POOL = "kernel_size, stride=None, padding=0, dilation=1, return_indices=False, ceil_mode=False"
_AVG_POOL = "kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True"
_UPSAMPLE = "size=None, scale_factor=None, mode='nearest', align_corners=None, recompute_scale_factor=None"
_UPSAMPLE_MODE = ("mode", "align_corners", "recompute_scale_factor")

ATTENTION = {
    "MultiheadAttention": _batched(
        _multi_head_attention,
        """embed_dim, num_heads, dropout=0.0, bias=True, add_bias_kv=False, add_zero_attn=False, kdim=None,
        vdim=None, batch_first=False""",
        ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_bias", "bias_k"),
        ("num_heads", "batch_first", "add_zero_attn"),
        {"out_proj": "Linear"},
    ),
    "TransformerEncoderLayer": _batched(
        _encoder_layer,
        """d_model, nhead, dim_feedforward=2048, dropout=0.1, activation='relu', layer_norm_eps=1e-5,
        batch_first=False, norm_first=False, bias=True""",
        also_reads=("norm_first",),
        children={
            "self_attn": "MultiheadAttention", "linear1": "Linear", "linear2": "Linear", "norm1": "LayerNorm",
            "norm2": "LayerNorm", "dropout": "Dropout", "dropout1": "Dropout", "dropout2": "Dropout",
            "activation": "ReLU",
        },
    ),
    "TransformerEncoder": _batched(
        _encoder,
        "encoder_layer, num_layers, norm=None, enable_nested_tensor=True, mask_check=True",
        children={"layers": "TransformerEncoderLayer", "norm": "LayerNorm"},
    ),
}  # fmt: skip

LAYERS = {
    **ACTIVATIONS,
    **NORMS,
    **ATTENTION,
    **dict.fromkeys(DROPOUTS, Layer(lambda input, inplace: input, "p=0.5, inplace=False")),
    **dict.fromkeys(
        ("Conv1d", "Conv2d"), Layer(_conv, _CONV, _AFFINE, ("_reversed_padding_repeated_twice",))
    ),
    "Linear": Layer(F["linear"], "in_features, out_features, bias=True", _AFFINE),
    "Embedding": Layer(F["embedding"], _EMBEDDING, ("weight",)),
    "PReLU": _batched(F["prelu"], "num_parameters=1, init=0.25", ("weight",)),
    "GLU": Layer(F["glu"], "dim=-1"),
    "Flatten": Layer(FUNCTIONS["flatten"], "start_dim=1, end_dim=-1"),
    "Unflatten": Layer(_unflatten, "dim, unflattened_size"),
    "AvgPool1d": Layer(F["avg_pool1d"], _AVG_POOL),
    "AvgPool2d": Layer(F["avg_pool2d"], f"{_AVG_POOL}, divisor_override=None"),
    "PixelShuffle": Layer(F["pixel_shuffle"], "upscale_factor"),
    "PixelUnshuffle": Layer(F["pixel_unshuffle"], "downscale_factor"),
    "Upsample": _batched(F["interpolate"], _UPSAMPLE),
    **dict.fromkeys(
        ("UpsamplingNearest2d", "UpsamplingBilinear2d"),
        _batched(F["interpolate"], "size=None, scale_factor=None", also_reads=_UPSAMPLE_MODE),
    ),
}
for _axes in ("1d", "2d"):
    LAYERS |= {
        f"MaxPool{_axes}": Layer(F[f"max_pool{_axes}"], _MAX_POOL),
        f"AdaptiveAvgPool{_axes}": Layer(F[f"adaptive_avg_pool{_axes}"], "output_size"),
        f"AdaptiveMaxPool{_axes}": Layer(F[f"adaptive_max_pool{_axes}"], "output_size, return_indices=False"),
        f"ConstantPad{_axes}": Layer(partial(_pad, "constant"), "padding, value"),
        f"ZeroPad{_axes}": Layer(partial(_pad, "constant"), "padding", also_reads=("value",)),
        f"ReflectionPad{_axes}": Layer(partial(_pad, "reflect"), "padding"),
        f"ReplicationPad{_axes}": Layer(partial(_pad, "replicate"), "padding"),
        f"CircularPad{_axes}": Layer(partial(_pad, "circular"), "padding"),
    }
