"""TorchRL's transforms of images, which act differently on integers and on floats."""

from dataclasses import dataclass

import numpy as np

from rebuild.containers.records import Global, Record
from rebuild.errors import TRUST_CODE, GraphError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Layout
from rebuild.graph.values import Value, apply
from rebuild.readers.common.torch_modules import Module, refuse_setting
from rebuild.readers.torchrl.flow import Entry, Flow, ShapeHint
from rebuild.symbolic_torch.aten import resizing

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
        """The image for a transform that keeps its type, which may therefore show only later."""
        held_as = "uint8" if self.flow.byte_casts > self.casts else after.held_as
        return self.get(ShapeHint(layout="chw", held_as=held_as, takes_bytes=True, agents=after.agents))

    @property
    def is_integer(self) -> bool:
        """Whether the pixels are integers, which is known only after `get`."""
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
    sizes = module.integer("w"), module.integer("h")  # w counts the rows.
    if x.shape[-2:] == sizes:
        return x
    mode = _interpolation(module)
    if mode not in resizing.NEAREST and image.is_rounded():
        raise UnsupportedError(
            f"A {mode} Resize of integers has many ties, whose rounding cannot be reproduced.",
            "Train with ToTensorImage first, or leave the Resize out of the saved policy.",
        )
    return resizing.resize(x, sizes, mode, antialias=True)


def _interpolation(module: Module) -> str:
    """The mode of a Resize. Its enum is pickled by its value or, in some releases of Python, by its name."""
    saved = module["interpolation"]
    mode = str(saved.args[-1] if isinstance(saved, Record) else saved).lower().replace("_", "-")
    if mode not in (*resizing.NEAREST, "bilinear", "bicubic"):
        raise UnsupportedError(f"A Resize with the interpolation {mode!r} is not supported.", TRUST_CODE)
    return mode
