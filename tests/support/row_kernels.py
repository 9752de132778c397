"""A small policy for the builds that must reach the C of sines, fused chains and many short rows."""

import functools

import numpy as np

from rebuild.compose import activations, layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply


@functools.cache
def row_kernels():
    """No row is a whole number of vectors."""
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (7, 43), ports.Box(-2, 2))
    pairs = x.reshape(7, 1, 43) + x
    scores = (activations.leaky_relu(pairs, 0.2) * (rng.normal(size=43) / 8)).sum(-1)
    # These products are exact, and some lanes of a vector go to libm while others do not.
    angles = x * 2.0 ** rng.integers(0, 18, 43)
    further = {
        "sines": apply(ops.Sin, angles),
        "cosines": apply(ops.Cos, angles),
        "gated": activations.gelu(x) * rng.normal(size=x.shape) + x,
        "roots": apply(ops.Sqrt, apply(ops.Abs, x)),
        "scaled": activations.relu(x * x.slice(0, 1) + rng.normal(size=43)),
        "normed": layers.layer_norm(x, *rng.normal(size=(2, 43)), 0.1),
        "floors": apply(ops.Floor, x),
    }
    return builder.finish(scores.softmax(), None, further)
