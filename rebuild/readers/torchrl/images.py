"""TorchRL's transforms of images, which act differently on integers and on floats."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rebuild.compose import layers
from rebuild.containers.records import Global, Record
from rebuild.errors import TRUST_CODE, GraphError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array, Layout
from rebuild.graph.values import Value, apply, gather, matmul
from rebuild.readers.common.torch_modules import Module, refuse_setting
from rebuild.readers.torchrl.flow import Entry, Flow, ShapeHint

FLOATS = (Global("torch", "float32"), Global("torch", "float64"))
BYTES = Global("torch", "uint8")


@dataclass(frozen=True)
class Image:
    """An entry that a transform is applied to."""

    flow: Flow
    transform: Module
    entry: Entry
    casts: int
    """The flow's `byte_casts` before the transform."""

    def get(self, hint: ShapeHint) -> Value:
        x = self.entry.get(hint).cast("float32")
        if x.rank < 3:
            raise GraphError(f"a {self.transform.name} takes an image of three axes, not {x.type}")
        self.flow.notes.built_in.append(self.transform.name)
        return x

    def channels_first(self, after: ShapeHint) -> Value:
        """For a transform that keeps the type, which may therefore show only later."""
        held_as = "uint8" if self.flow.byte_casts > self.casts else after.held_as
        return self.get(ShapeHint(layout="chw", held_as=held_as, takes_bytes=True, agents=after.agents))

    @property
    def is_integer(self) -> bool:
        """Known after `get`."""
        return self._is_as_observed and self.entry.sources <= self.flow.integers

    def is_rounded(self) -> bool:
        """Whether TorchRL rounds what it computes from the pixels. Where nothing shows it, a note says so."""
        if self._is_as_observed and not self.entry.sources <= {*self.flow.observations, *self.flow.integers}:
            self.flow.notes.specific.append(
                f"The file does not show the type of the pixels that {self.transform.name} is given, so they "
                "are taken for floats. If they were uint8, TorchRL rounded its result: pass the live policy "
                "and env= to `rebuild.extract`."
            )
        return self.is_integer

    @property
    def _is_as_observed(self) -> bool:
        return self.entry.keeps_type and not self.casts


def to_tensor_image(image: Image, after: ShapeHint) -> Value:
    module = image.transform
    layout: Layout | None = None if module.get("shape_tolerant") else "hwc"
    x = image.get(ShapeHint(layout=layout, dtype="uint8", held_as="uint8", agents=after.agents))
    is_scaled = image.is_integer if module["from_int"] is None else module["from_int"]
    stays_bytes = module.get("dtype") == BYTES and image.is_integer and not is_scaled
    if module.get("dtype", FLOATS[0]) not in FLOATS and not stays_bytes:
        refuse_setting(module, "dtype")
    if layout or x.shape[-1] == 3:
        x = x.transpose(*range(x.rank - 3), -1, -3, -2)
    return x / 255.0 if is_scaled else x


def gray_scale(image: Image, after: ShapeHint) -> Value:
    x = image.channels_first(after)
    if x.shape[-3] == 1:
        return x
    if not image.is_rounded():
        return (x * np.array([0.2989, 0.587, 0.114]).reshape(3, 1, 1)).sum(-3, keepdims=True)
    # In TorchRL's order, since the rounding of a sum can decide which integer it is cut to.
    red, green, blue = x.split([1, 1, 1], -3)
    return apply(ops.Floor, red * 0.2989 + green * 0.587 + blue * 0.114)


def resize(image: Image, after: ShapeHint) -> Value:
    x, module = image.channels_first(after), image.transform
    sizes = [(x.shape[-2], module.integer("w")), (x.shape[-1], module.integer("h"))]  # w counts the rows.
    if all(size == out for size, out in sizes):
        return x
    if not all(0 < size * out <= 1 << 22 for size, out in sizes):
        raise GraphError(f"{x.type} cannot be resized to {sizes[0][1]} by {sizes[1][1]}")
    mode = _interpolation(module)
    if mode not in _FILTERS:
        rows, columns = (_nearest(size, out, 0.0 if mode == "nearest" else 0.5) for size, out in sizes)
        return gather(gather(x, rows, -2), columns, -1)
    if image.is_rounded():
        raise UnsupportedError(
            f"A {mode} Resize of integers has many ties, whose rounding cannot be reproduced.",
            "Train with ToTensorImage first, or leave the Resize out of the saved policy.",
        )
    rows, columns = (_filter_weights(size, out, _FILTERS[mode]) for size, out in sizes)
    return matmul(rows, layers.linear(x, columns))


def _interpolation(module: Module) -> str:
    """An enum is pickled by its value or, in some releases of Python, by its name."""
    saved = module["interpolation"]
    mode = str(saved.args[-1] if isinstance(saved, Record) else saved).lower().replace("_", "-")
    if mode not in ("nearest", "nearest-exact", *_FILTERS):
        raise UnsupportedError(f"A Resize with the interpolation {mode!r} is not supported.", TRUST_CODE)
    return mode


def _nearest(size: int, out: int, offset: float) -> Array:
    """In float32 as in torch, where a product that should be whole may fall just below."""
    positions = (np.arange(out, dtype=np.float32) + np.float32(offset)) * (np.float32(size) / np.float32(out))
    return np.minimum(positions.astype(np.int64), size - 1)


def _filter_weights(size: int, out: int, kernel: Callable[[Array], Array]) -> Array:
    """The [out, size] matrix of an antialiased filter, which widens as the image shrinks."""
    scale = size / out
    offsets = np.arange(size) + 0.5 - (np.arange(out)[:, None] + 0.5) * scale
    weights = kernel(np.abs(offsets) / max(scale, 1))
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _cubic(x: Array) -> Array:
    """Keys' kernel with a = -0.5."""
    near, far = 1 + x * x * (1.5 * x - 2.5), -0.5 * (x - 1) * np.minimum(x - 2, 0) ** 2
    return np.asarray(np.where(x < 1, near, far))


_FILTERS: dict[str, Callable[[Array], Array]] = {
    "bilinear": lambda x: np.maximum(1 - x, 0),
    "bicubic": _cubic,
}
