"""Which axis of each input is the batch, if any, and the shape of one sample."""

import re
from typing import NamedTuple

from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.options import Options
from rebuild.readers.onnx.model import Port
from rebuild.readers.onnx.wiring import Wiring

_ANY_BATCH = re.compile(r"|.*batch.*|unk__\d+|s\d+|.*_dynamic_axes_\d+", re.IGNORECASE)
"""Exporters make up a name for each input's axis, so that these say nothing by differing."""


class Shape(NamedTuple):
    sample: tuple[int, ...]
    batch: int | str | None
    """The first axis, as it is declared, if it is the batch."""

    @property
    def whole(self) -> tuple[int, ...]:
        """The input's shape at a batch of one."""
        return self.sample if self.batch is None else (1, *self.sample)


def input_shapes(wiring: Wiring, options: Options) -> dict[str, Shape]:
    """The shape of every input of the part. State has no batch axis here, since it may lie anywhere."""
    asked = tuple(map(int, options.obs_shape or ()))
    told = {port.name: shape for port in wiring.observations if asked and (shape := _told(port, asked))}
    if asked and not told:
        raise OptionError(
            f"--obs-shape {','.join(map(str, asked))} does not fit {listed(wiring.observations)}.",
            "It is needed only for an axis that the file leaves open.",
        )
    shapes = {port.name: told.get(port.name) or _declared(port) for port in wiring.given}
    # An input whose dynamic axis was fixed needs no batch axis of the others' kind.
    fixed = [port for port in wiring.given if shapes[port.name].batch is None and port.dims != port.shape()]
    _require_shared_batch([port for port in wiring.given if port not in fixed], shapes)
    for port in wiring.part.inputs:
        if port.name not in shapes:
            if port.dims is None or sum(isinstance(dim, str) for dim in port.dims) > 1:
                raise UnsupportedError(
                    f"The input {port} has an open axis besides the batch, and is no observation.",
                    "Export the policy with only its batch axis dynamic.",
                )
            shapes[port.name] = Shape(port.shape(), None)
    return shapes


def _told(port: Port, asked: tuple[int, ...]) -> Shape | None:
    if port.takes((1, *asked)):
        return Shape(asked, port.dims[0] if port.dims else "")
    return Shape(asked, None) if port.takes(asked) else None


def _declared(port: Port) -> Shape:
    if port.dims is None or any(isinstance(dim, str) for dim in port.dims[1:]):
        raise OptionError(
            f"The file leaves the shape of the input {port} open.",
            "Give it with --obs-shape, without the batch axis. If it is recurrent state, pass --state-pair.",
        )
    dims = port.dims
    # The one axis of a vector holds its features, unless it is dynamic.
    if dims and (isinstance(dims[0], str) or (dims[0] == 1 and len(dims) > 1)):
        return Shape(port.shape()[1:], dims[0])
    return Shape(port.shape(), None)


def _require_shared_batch(ports: list[Port], shapes: dict[str, Shape]) -> None:
    batches = [shapes[port.name].batch for port in ports]
    dynamic = [batch for batch in batches if isinstance(batch, str)]
    names = {name for name in dynamic if not _ANY_BATCH.fullmatch(name)}
    is_mixed = bool(names) and len(set(dynamic)) > 1
    if is_mixed or 0 < len(dynamic) < len(batches):
        raise OptionError(
            f"The inputs {listed(ports)} do not share their dynamic axis, so it is not a batch.",
            "Fix its size with --obs-shape, by giving the whole shape of the input that has it.",
        )
