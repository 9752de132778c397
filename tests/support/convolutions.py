"""Graphs that reach the convolutions which only processors with vectors get."""

import functools

import numpy as np

from rebuild.compose import activations, layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from tests.support.c_builds import float16, weights


def conv(rng, x, outputs, kernel=(3, 3), stride=(1, 1), padding=None):
    """With random weights. By default the padding keeps the size."""
    padding = [size // 2 for size in kernel] * 2 if padding is None else padding
    return layers.conv2d(x, *weights(rng, outputs, x.shape[-3], *kernel), stride=stride, padding=padding)


def residual_block(rng, x):
    inner = activations.relu(conv(rng, activations.relu(x), x.shape[-3]))
    return x + conv(rng, inner, x.shape[-3])


@functools.cache
def convolutions():
    """Winograd layers with four, five and six points, with all that they fuse, and a sliding depthwise one.

    The block on `far` gets pixels so large that it falls back to the direct kernel.
    """
    rng, builder = np.random.default_rng(0), Builder()
    image = builder.observation("uint8", (3, 75, 74), ports.Box(0, 255), key="camera", layout="chw")
    depth = builder.observation("float32", (9, 8, 13), ports.Box(-1, 1), key="depth", layout="hwc")
    x = activations.relu(conv(rng, image.cast("float32") / 255.0, 19, (8, 8), (4, 4), (0, 0, 0, 0)))
    x = activations.relu(conv(rng, x, 37, (4, 4), (2, 2), (2, 2, 1, 1)))
    x = layers.conv2d(x, *float16(rng, 37, 1, 5, 7), stride=(2, 1), padding=(2, 3, 2, 3), groups=37)
    near = depth.transpose(2, 0, 1)
    further = {
        name: activations.relu(residual_block(rng, pixels))
        for name, pixels in (("near", near), ("far", near * 1000.0))
    }
    return builder.finish(layers.linear(x.flatten(), *weights(rng, 5, x.size)), None, further)
