"""Products, convolutions, pools and norms. Their parameters have torch's names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.compose import activations, arithmetic, layers, windows
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value, computed
from rebuild.symbolic_torch.aten.pointwise import Rule, scaled

Sizes = int | Sequence[int]
Weight = Value | None


def matmul(input: Value, other: Value) -> Value:
    return arithmetic.multiply_matrices(input, other)


def _product(rank: int, input: Value, mat2: Value) -> Value:
    if input.rank != rank or mat2.rank != rank:
        raise GraphError(f"it takes {rank} axes, not {input.type} and {mat2.type}")
    return matmul(input, mat2)


def _added(product: Value, input: Value, beta: float = 1, alpha: float = 1) -> Value:
    return scaled(product, alpha) if beta == 0 else scaled(product, alpha) + scaled(input, beta)


def _addmm(input: Value, mat1: Value, mat2: Value, **factors: float) -> Value:
    return _added(_product(2, mat1, mat2), input, **factors)


def _addbmm(input: Value, batch1: Value, batch2: Value, **factors: float) -> Value:
    rows, columns = batch1.transpose(1, 0, 2).flatten(1), batch2.reshape(-1, batch2.shape[-1])
    return _addmm(input, rows, columns, **factors)


def _is_stored(*weights: Weight) -> bool:
    return all(weight is None or weight.type.constant for weight in weights)


def linear(input: Value, weight: Value, bias: Weight = None) -> Value:
    """A weight of three axes holds a matrix for each row of the input, as under vmap."""
    if weight.rank > 1 and _is_stored(weight, bias) and (bias is None or bias.shape == weight.shape[:-1]):
        return layers.linear(input, weight, bias)
    y = matmul(input, weight.transpose(*range(weight.rank)[::-1]))
    return y if bias is None else y + bias


def each(sizes: Sizes, count: int) -> list[int]:
    """A setting with a number for each of `count` axes. One number stands for all."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * (count // len(sizes))


def _conv(
    input: Value, weight: Value, bias: Weight = None, stride: Sizes = 1, padding: Any = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Value:  # fmt: skip
    axes = weight.rank - 2
    if input.rank not in (axes + 1, axes + 2):
        raise GraphError(f"cannot apply a weight of {weight.type} to {input.type}")
    stride, dilation = each(stride, axes), each(dilation, axes)
    if padding == "same":
        widths = windows.same_padding(input, windows.spans(weight.shape[2:], dilation), stride)
    else:
        widths = [(width, width) for width in each(0 if padding == "valid" else padding, axes)]
    # Never folded, since small stored operands can ask for any amount of work.
    convolve = partial(windows.convolve, computed(input), weight, stride, widths, dilation, groups)
    return (
        convolve(bias) if _is_stored(bias) else layers.affine(convolve(), None, bias, input.rank - axes - 1)
    )


def _convolution(
    input: Value, weight: Value, bias: Weight, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sequence[int], groups: int, benchmark: bool = False,
    deterministic: bool = False, cudnn_enabled: bool = False, allow_tf32: bool = False,
) -> Value:  # fmt: skip
    """The form that a trace has. The last four arguments choose a GPU's kernel."""
    if transposed or any(output_padding):
        raise NoRule("transposed")
    return _conv(input, weight, bias, stride, padding, dilation, groups)


def _planes(x: Value, axes: int) -> Value:
    """The graph pools over two axes, so a single axis becomes a plane of one row."""
    return computed(x if axes == 2 else x.reshape(*x.shape[:-1], 1, -1))


def _for_planes(sizes: Sizes, axes: int, across_one_row: int = 1) -> list[int]:
    return [across_one_row] * (2 - axes) + each(sizes, axes)


def _max_pool(
    axes: int, input: Value, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:  # fmt: skip
    kernel, steps, gaps = (
        _for_planes(sizes, axes) for sizes in (kernel_size, stride or kernel_size, dilation)
    )
    y = windows.max_pool(_planes(input, axes), kernel, steps, _for_planes(padding, axes, 0), gaps, ceil_mode)
    return y.reshape(*input.shape[:-axes], *y.shape[-axes:])


def _avg_pool(
    axes: int, input: Value, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    kernel, steps = (_for_planes(sizes, axes) for sizes in (kernel_size, stride or kernel_size))
    planes, widths = _planes(input, axes), _for_planes(padding, axes, 0)
    y = windows.average_pool(planes, kernel, steps, widths, ceil_mode, count_include_pad, divisor_override)
    return y.reshape(*input.shape[:-axes], *y.shape[-axes:])


def _adaptive_pool(op: type[ops.Pool], axes: int, input: Value, output_size: Sizes) -> Value:
    """A size of None keeps that axis as it is."""
    planes, wanted = _planes(input, axes), _for_planes(output_size, axes)
    sizes = [old if new is None else new for old, new in zip(planes.shape[-2:], wanted, strict=True)]
    limits.spend(nodes=sum(map(abs, sizes)))
    return windows.adaptive_pool(op, planes, sizes).reshape(*input.shape[:-axes], *sizes[-axes:])


def normalized_rows(x: Value, normalized_shape: Sizes) -> Value:
    """x, with the axes that are normalised together merged into the last."""
    shape = [normalized_shape] if isinstance(normalized_shape, int) else list(normalized_shape)
    if list(x.shape[-len(shape) :]) != shape:
        raise GraphError(f"{x.type} does not end in {shape}")
    return x.flatten(-len(shape))


def layer_norm(
    input: Value, normalized_shape: Sizes, weight: Weight = None, bias: Weight = None, eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:  # fmt: skip
    rows, weight, bias = (
        normalized_rows(input, normalized_shape),
        weight and weight.flatten(),
        bias and bias.flatten(),
    )
    if _is_stored(weight, bias):
        return layers.layer_norm(rows, weight, bias, eps).reshape(*input.shape)
    normal = layers.layer_norm(rows, None, None, eps)
    return layers.affine(normal, weight, bias, rows.rank - 1).reshape(*input.shape)


def _group_norm(
    input: Value, num_groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:  # fmt: skip
    if input.rank < 2 or input.shape[1] % num_groups:
        raise GraphError(f"{input.type} does not have {num_groups} groups of channels")
    return layers.group_norm(input, 1, num_groups, weight, bias, eps)


def _batch_norm(
    input: Value, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    momentum: float, eps: float, cudnn_enabled: bool = True,
) -> Value:  # fmt: skip
    if training:
        raise NoRule("with the statistics of the batch, as in training mode")
    if input.rank < 2:
        raise GraphError(f"{input.type} has no channels")
    if _is_stored(running_mean, running_var, weight, bias):
        given = (
            running_mean.array,
            running_var.array,
            weight.array if weight else 1,
            bias.array if bias else 0,
        )
        mean, variance, scale, shift = (layers.per_channel(np.asarray(part), input, 1) for part in given)
        return layers.batch_norm(input, mean, variance, scale, shift, eps)
    inverse_std = 1.0 / arithmetic.sqrt(running_var + eps)
    centred = input - layers.per_channel(running_mean, input, 1)
    return layers.affine(centred, inverse_std * weight if weight else inverse_std, bias, 1)


def _instance_norm(
    input: Value, weight: Weight, bias: Weight, running_mean: Weight, running_var: Weight,
    use_input_stats: bool, momentum: float, eps: float, cudnn_enabled: bool = True,
) -> Value:  # fmt: skip
    if use_input_stats and running_mean is None and running_var is None:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return _batch_norm(input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps)


def _native_batch_norm(x: Value, weight: Weight, bias: Weight, *rest: Any) -> list[Value]:
    """In a trace, instance norm is this op in training mode, with a sample's channels as a batch of one."""
    *statistics, training, momentum, eps = rest
    if training and x.shape[0] == 1:
        return [_group_norm(x, x.shape[1], weight, bias, eps)]
    # One overload leaves out the running statistics.
    mean, variance = statistics or (None, None)
    return [_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)]


def _glu(input: Value, dim: int = -1) -> Value:
    value, gate = input.chunk(2, dim)
    return value * activations.sigmoid(gate)


def _prelu(input: Value, weight: Value) -> Value:
    slopes = layers.per_channel(weight, input, 1) if weight.size > 1 else weight.reshape()
    return activations.prelu(input, slopes)


PUBLIC: dict[str, Rule] = {
    "linear": linear,
    "matmul": matmul,
    "mm": partial(_product, 2),
    "bmm": partial(_product, 3),
    "addmm": _addmm,
    "baddbmm": lambda input, batch1, batch2, **factors: _added(_product(3, batch1, batch2), input, **factors),
    "addbmm": _addbmm,
    "addmv": lambda input, mat, vec, **factors: _added(matmul(mat, vec), input, **factors),
    **dict.fromkeys(("conv1d", "conv2d", "_convolution_mode"), _conv),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2)},
    **{f"avg_pool{axes}d": partial(_avg_pool, axes) for axes in (1, 2)},
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, ops.AvgPool2d, axes) for axes in (1, 2)},
    "layer_norm": layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "glu": _glu,
    "prelu": _prelu,
}
"""The layers that code calls by these names. Each gives one result, in its right shape."""

RULES: dict[str, Rule] = {
    **PUBLIC,
    "_sparse_addmm": _addmm,
    "max_pool2d_with_indices": lambda *args: [_max_pool(2, *args)],
    "_adaptive_avg_pool2d": PUBLIC["adaptive_avg_pool2d"],
    "adaptive_max_pool1d": lambda x, sizes: [_adaptive_pool(ops.MaxPool2d, 1, x, sizes)],
    "adaptive_max_pool2d": lambda x, sizes: [_adaptive_pool(ops.MaxPool2d, 2, x, sizes)],
    "native_layer_norm": lambda *args: [layer_norm(*args)],
    "native_group_norm": lambda x, weight, bias, batch, channels, area, groups, eps: [
        _group_norm(x, groups, weight, bias, eps)
    ],
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit"), _native_batch_norm),
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, momentum, eps: [
        _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    ],
}
