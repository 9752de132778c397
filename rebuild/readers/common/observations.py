"""From what a library says of an observation to an input of the graph."""

from typing import NamedTuple

import numpy as np

from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value
from rebuild.readers.common import spaces
from rebuild.readers.common.notes import Notes


class Observation(NamedTuple):
    """The observation or one entry of it, for one sample: with the agents, without the batch."""

    shape: tuple[int, ...]
    dtype: ports.DType = "float32"
    space: ports.Space | None = None
    layout: ports.Layout | None = None
    """The layout of an image's last three axes."""

    @classmethod
    def of_space(cls, space: spaces.Leaf, layout: ports.Layout | None = None) -> "Observation":
        match space:
            case spaces.Discrete(n, start):
                return cls((), "int64", ports.Discrete(n, start))
            case spaces.MultiDiscrete(nvec, shape, starts):
                return cls(shape, "int64", ports.MultiDiscrete(nvec, starts), layout)
            case spaces.MultiBinary(shape):
                return cls(shape, "float32", ports.MultiBinary(), layout)
        return cls(space.shape, "uint8" if space.dtype == np.uint8 else "float32", space.port_space(), layout)

    def declare(self, builder: Builder, key: str | None, notes: Notes, channels_last: bool = False) -> Value:
        """The input as the network takes it. With `channels_last`, callers give an image that way."""
        shape, dtype, space, layout = self
        if not (channels_last and layout == "chw"):
            layout = layout if len(shape) == 3 else None
            return builder.observation(dtype, shape, space, key=key, layout=layout)
        if isinstance(space, ports.Box):
            bounds = (np.array(bound, np.float64) for bound in (space.low, space.high))
            space = ports.Box.between(
                *(np.moveaxis(b.reshape(shape), -3, -1) if b.ndim else b for b in bounds)
            )
        notes.built_in.append("images turned from channel-last to channel-first")
        image = Observation((*shape[:-3], *shape[-2:], shape[-3]), dtype, space, "hwc")
        x = image.declare(builder, key, notes)
        return x.transpose(*range(x.rank - 3), -1, -3, -2)


class Observed(NamedTuple):
    """An observation on its way to the network, with the space that the library takes it to have."""

    value: Value
    space: spaces.Leaf

    @classmethod
    def of_floats(cls, value: Value) -> "Observed":
        bound = np.broadcast_to(np.float32(np.inf), value.shape)
        return cls(value, spaces.Box(-bound, bound, np.dtype("float32")))
