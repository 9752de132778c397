"""The functions that change the size of an image."""

import math
from functools import partial
from typing import Any

from rebuild.errors import GraphError, NoRule
from rebuild.symbolic_torch.aten.layers import each
from rebuild.symbolic_torch.aten.resizing import FILTERS, NEAREST, resize
from rebuild.symbolic_torch.functions import layers
from rebuild.symbolic_torch.tensors import Function, Tensor


def interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Any:  # fmt: skip
    if (axes := input.rank - 2) < 1:
        raise GraphError(f"a tensor of shape {list(input.shape)} has no axis to resize")
    if size is None:
        factors = [scale_factor] * axes if isinstance(scale_factor, int | float) else scale_factor
        scaled = [old * factor for old, factor in zip(input.shape[2:], factors, strict=True)]
        size = list(map(math.floor, scaled))
        # torch's kernels then differ among themselves, in whether they go by the factor or by the sizes.
        if size != scaled and not recompute_scale_factor and mode != "area":
            raise NoRule("with a scale_factor that gives no whole size")
    if mode == "area" and axes < 3:
        return layers.FUNCTIONS[f"adaptive_avg_pool{axes}d"](input, size)
    if mode not in (*NEAREST, *FILTERS):
        raise NoRule(f"in the mode {mode!r:.40}")
    return layers.on_values(resize, input, each(size, axes), mode, bool(align_corners), antialias)


def _upsample(
    mode: str, axes: int, antialias: bool, input: Tensor, output_size: Any, *rest: Any, **named: Any
) -> Any:
    """ATen's form. After the size a filter has `align_corners`, and then come the scales, by many names."""
    if input.rank != axes + 2:
        raise GraphError(f"it takes {axes + 2} axes, not {list(input.shape)}")
    given = list(rest)
    align_corners = mode in FILTERS and (given.pop(0) if given else named.pop("align_corners"))
    scales = [scale for scale in (*given, *named.values()) if scale is not None]
    if output_size is not None and scales:
        raise NoRule("with both a size and a scale")
    return interpolate(
        input, output_size, scales[0] if scales else None, mode, align_corners, antialias=antialias
    )


def _image_shape(x: Tensor) -> tuple[int, ...]:
    if x.rank < 3:
        raise GraphError(f"a tensor of shape {list(x.shape)} is no image")
    return x.shape


def _pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    *lead, channels, height, width = _image_shape(input)
    factor, channels = upscale_factor, channels // upscale_factor**2
    cells = input.read().reshape(math.prod(lead) * channels, factor, factor, height, width)
    image = cells.transpose(0, 3, 1, 4, 2).reshape(*lead, channels, height * factor, width * factor)
    return Tensor.of(image, input.dtype)


def _pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    *lead, channels, height, width = _image_shape(input)
    factor, height, width = downscale_factor, height // downscale_factor, width // downscale_factor
    cells = input.read().reshape(math.prod(lead) * channels, height, factor, width, factor)
    return Tensor.of(cells.transpose(0, 2, 4, 1, 3).reshape(*lead, -1, height, width), input.dtype)


FUNCTIONS: dict[str, Function] = {
    **{f"upsample_nearest{axes}d": partial(_upsample, "nearest", axes, False) for axes in (1, 2)},
    **{
        f"_upsample_nearest_exact{axes}d": partial(_upsample, "nearest-exact", axes, False) for axes in (1, 2)
    },
    **{f"upsample_{mode}2d": partial(_upsample, mode, 2, False) for mode in ("bilinear", "bicubic")},
    **{f"_upsample_{mode}2d_aa": partial(_upsample, mode, 2, True) for mode in ("bilinear", "bicubic")},
    "upsample_linear1d": partial(_upsample, "linear", 1, False),
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
}
