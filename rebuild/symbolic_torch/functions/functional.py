"""`torch.nn.functional`, whose parameters often differ from those of ATen's op of the same name."""

from functools import partial
from typing import Any

from rebuild.errors import NoRule
from rebuild.symbolic_torch.functions import FUNCTIONS
from rebuild.symbolic_torch.functions.resizing import interpolate
from rebuild.symbolic_torch.tensors import Function, Tensor

_SETTINGS_BEFORE_INPLACE = {
    **dict.fromkeys(("relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid"), 0),
    "elu": 1, "celu": 1, "leaky_relu": 1, "hardtanh": 2, "threshold": 2, "rrelu": 3,
}  # fmt: skip
_AS_IN_ATEN = """
    linear conv1d conv2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d layer_norm group_norm
    rms_norm gelu glu prelu softplus softshrink hardshrink softsign tanhshrink sigmoid tanh pad one_hot
    pixel_shuffle pixel_unshuffle scaled_dot_product_attention cosine_similarity
"""


def _activation(name: str, /, input: Tensor, *args: Any, inplace: bool = False, **settings: Any) -> Any:
    count = _SETTINGS_BEFORE_INPLACE[name]
    (inplace,) = args[count:] or (inplace,)
    return FUNCTIONS[f"{name}_" if inplace else name](input, *args[:count], **settings)


def _softmax(
    name: str, input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Any:
    implied = 0 if input.rank in (0, 1, 3) else 1
    return FUNCTIONS[name](input, implied if dim is None else dim, dtype)


def _without_indices(pooled: Tensor, return_indices: bool) -> Tensor:
    if return_indices:
        raise NoRule("with return_indices=True")
    return pooled


def _max_pool(
    name: str, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor:  # fmt: skip
    return _without_indices(
        FUNCTIONS[name](input, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


def _adaptive_max_pool(name: str, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    return _without_indices(FUNCTIONS[name](input, output_size)[0], return_indices)


def _batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    return FUNCTIONS["batch_norm"](input, weight, bias, running_mean, running_var, training, momentum, eps)


def _instance_norm(
    input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    return FUNCTIONS["instance_norm"](
        input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps
    )


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, norm_type: float = 2.0,
    scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    if max_norm is not None:
        raise NoRule(f"with max_norm={max_norm}")
    return FUNCTIONS["embedding"](weight, input)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return FUNCTIONS["dropout"](input, p, training)


def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Any:
    return FUNCTIONS["div"](input, FUNCTIONS["clamp_min"](FUNCTIONS["norm"](input, p, dim, True), eps))


FUNCTIONAL: dict[str, Function] = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d"), _dropout),
    **{name: FUNCTIONS[name] for name in _AS_IN_ATEN.split()},
    **{name: partial(_activation, name) for name in _SETTINGS_BEFORE_INPLACE},
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
    **{name: partial(_max_pool, name) for name in ("max_pool1d", "max_pool2d")},
    **{name: partial(_adaptive_max_pool, name) for name in ("adaptive_max_pool1d", "adaptive_max_pool2d")},
    "softmin": lambda input, *args, **settings: _softmax(
        "softmax", FUNCTIONS["neg"](input), *args, **settings
    ),
    "logsigmoid": FUNCTIONS["log_sigmoid"],
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "embedding": _embedding,
    "normalize": _normalize,
    "interpolate": interpolate,
}
