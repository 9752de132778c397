"""Attention, and the encoder layer of a transformer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rebuild.compose import activations
from rebuild.compose.arithmetic import choose
from rebuild.errors import GraphError, NoRule
from rebuild.graph import ops
from rebuild.graph.values import Value, constant
from rebuild.symbolic_torch.aten import RULES
from rebuild.symbolic_torch.aten.layers import layer_norm, linear, matmul
from rebuild.symbolic_torch.functions.layers import on_values
from rebuild.symbolic_torch.refusals import refuse_sampling
from rebuild.symbolic_torch.tensors import Function, Tensor

Step = Callable[[Value], Value]
_PADDING_MASK = 1
"""torch's `mask_type` for a mask of [batch, keys]."""


def _scores(query: Value, key: Value, scale: float | None = None) -> Value:
    keys = key.transpose(*range(key.rank - 2), -1, -2)
    return matmul(query, keys) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)


def _scaled_dot_product(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    if dropout_p:
        refuse_sampling("attention with dropout")
    if enable_gqa:
        raise NoRule("with enable_gqa=True")

    def attend(queries: Value, keys: Value, values: Value) -> Value:
        scores = _scores(queries, keys, scale)
        if is_causal:
            scores = choose(constant(np.tri(scores.shape[-2], scores.shape[-1])), scores, -np.inf)
        if attn_mask is None:
            return matmul(scores.softmax(), values)
        mask = attn_mask.read()
        scores = choose(mask, scores, -np.inf) if attn_mask.dtype == "bool" else scores + mask
        return matmul(RULES["_safe_softmax"](scores, -1), values)

    return on_values(attend, query, key, value)


def multi_head(
    inputs: Sequence[Value],
    weights: Sequence[Value],
    bias: Value | None,
    heads: int,
    barred: Value | None = None,
) -> tuple[Value, Value]:
    """The joined heads, before the last projection, and each head's attention.

    The inputs are the query, key and value, as [batch, tokens, features]. They have a weight each, or one
    that holds all three. `barred` marks the scores that are masked out.
    """
    if any(x.rank != 3 for x in inputs):
        raise GraphError(f"attention takes a batch of sequences, not {inputs[0].type}")
    if len(weights) == 1 and len(set(inputs)) == 1:
        projected = linear(inputs[0], weights[0], bias).chunk(3)
    else:
        each = zip(
            weights if weights[1:] else weights[0].chunk(3, 0),
            bias.chunk(3) if bias else [None] * 3,
            strict=True,
        )
        projected = [linear(x, *layer) for x, layer in zip(inputs, each, strict=True)]
    query, key, value = (x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3) for x in projected)
    scores = _scores(query, key)
    attention = (scores if barred is None else choose(barred, -np.inf, scores)).softmax()
    return matmul(attention, value).transpose(0, 2, 1, 3).flatten(2), attention


def encoder_layer(x: Value, norm_first: bool, blocks: Sequence[tuple[Step, Step]]) -> Value:
    """Each block is a step with its norm: first the attention, then the feed-forward network."""
    for step, norm in blocks:
        x = x + step(norm(x)) if norm_first else norm(x + step(x))
    return x


def _barred(mask: Value | None, mask_type: int | None) -> Value | None:
    """The fused ops leave out every score whose mask is not zero."""
    if mask is None:
        return None
    if not _only_bars(mask):
        raise NoRule(
            "with a mask of numbers, which torch adds in training and only tests for zero at inference"
        )
    return mask.reshape(mask.shape[0], 1, 1, -1) if mask_type == _PADDING_MASK else mask


def barred_by(mask: Tensor | None, padding_mask: Tensor | None, is_causal: bool) -> Value | None:
    """The scores that a layer's two masks leave out. `is_causal` is only a hint on what `mask` holds."""
    if (mask is None and is_causal) or (mask is not None and mask.rank != 2):
        raise NoRule("with is_causal and no mask, or with a mask for each head")
    barred = None
    for given, mask_type in ((mask, None), (padding_mask, _PADDING_MASK)):
        if given is not None and (part := _barred(_additive(given).read(), mask_type)):
            barred = part if barred is None else barred + part
    return barred


def _additive(given: Any) -> Any:
    is_mask = isinstance(given, Tensor) and given.dtype == "bool"
    return Tensor.of(choose(given.read(), -np.inf, 0.0), "float32") if is_mask else given


def _only_bars(mask: Value) -> bool:
    """Whether each element is surely zero or minus infinity."""
    pending, seen = [mask], set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        if isinstance(
            part.op, ops.Reshape | ops.Broadcast | ops.Transpose | ops.Slice | ops.Concat | ops.Add
        ):
            pending += part.operands
        elif isinstance(part.op, ops.Where):
            pending += part.operands[1:]
        elif part.array is None or not np.isin(part.array, (0, -np.inf)).all():
            return False
    return True


def _fused(rule: Function, /, *args: Any, **keywords: Any) -> Any:
    """Older torch hands its fused ops a mask of truth values, and newer torch one to add."""
    return on_values(rule, *map(_additive, args), **{key: _additive(x) for key, x in keywords.items()})


def _native_multi_head(
    query: Value, key: Value, value: Value, embed_dim: int, num_head: int, qkv_weight: Value, qkv_bias: Value,
    proj_weight: Value, proj_bias: Value, mask: Value | None = None, need_weights: bool = True,
    average_attn_weights: bool = True, mask_type: int | None = None,
) -> tuple[Value, Value]:  # fmt: skip
    joined, attention = multi_head(
        [query, key, value], [qkv_weight], qkv_bias, num_head, _barred(mask, mask_type)
    )
    return linear(joined, proj_weight, proj_bias), attention.mean(1) if average_attn_weights else attention


def _native_encoder_layer(
    src: Value, embed_dim: int, num_heads: int, qkv_weight: Value, qkv_bias: Value, proj_weight: Value,
    proj_bias: Value, use_gelu: bool, norm_first: bool, eps: float, norm_weight_1: Value, norm_bias_1: Value,
    norm_weight_2: Value, norm_bias_2: Value, ffn_weight_1: Value, ffn_bias_1: Value, ffn_weight_2: Value,
    ffn_bias_2: Value, mask: Value | None = None, mask_type: int | None = None,
) -> Value:  # fmt: skip
    def attend(x: Value) -> Value:
        joined, _ = multi_head([x, x, x], [qkv_weight], qkv_bias, num_heads, _barred(mask, mask_type))
        return linear(joined, proj_weight, proj_bias)

    def feed_forward(x: Value) -> Value:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        return linear(
            activations.gelu(hidden) if use_gelu else activations.relu(hidden), ffn_weight_2, ffn_bias_2
        )

    return encoder_layer(src, norm_first, [
        (attend, lambda x: layer_norm(x, embed_dim, norm_weight_1, norm_bias_1, eps)),
        (feed_forward, lambda x: layer_norm(x, embed_dim, norm_weight_2, norm_bias_2, eps)),
    ])  # fmt: skip


FUNCTIONS: dict[str, Function] = {
    "scaled_dot_product_attention": _scaled_dot_product,
    "_native_multi_head_attention": partial(_fused, _native_multi_head),
    "_transformer_encoder_layer_fwd": partial(_fused, _native_encoder_layer),
}
