"""What was put around a library's policy. A bundle keeps it, for `verify` to do the same to the library."""

from dataclasses import replace
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rebuild.bundle import Bundle
from rebuild.errors import BundleError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Input, Space

_KEY = "rebuild.around"


class Frames(Struct, frozen=True):
    count: int
    way: str
    terms: tuple[int, ...]
    inputs: tuple[Input, ...]
    """The inputs of the library's own policy, which take whole stacks."""


class LastStep(Struct, frozen=True, omit_defaults=True):
    """What --head added. `likeliest` is an arg-max in the place of each sample of an ONNX file."""

    kind: Literal["argmax", "likeliest", "tanh", "clip"]
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()


class Scaling(Struct, frozen=True):
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    space: Space | None
    """The action's space before the scaling."""


class Clips(Struct, frozen=True):
    """Those of a robot run's wrapper, each from minus this number to plus it."""

    observation: float | None = None
    action: float | None = None


class Wrapping(Struct, frozen=True, omit_defaults=True):
    frames: Frames | None = None
    head: LastStep | None = None
    clips: Clips | None = None
    scaling: Scaling | None = None
    wrappers: tuple[str, ...] = ()
    """The wrappers of a live environment that were built in."""
    rounded: tuple[str, ...] = ()
    """The tensors that --weights changed."""

    @classmethod
    def of(cls, bundle: Bundle) -> "Wrapping":
        try:
            return msgspec.convert(bundle.metadata.get(_KEY, {}), cls)
        except msgspec.ValidationError as error:
            problem = f"The bundle's metadata {_KEY} is invalid: {error}."
            raise BundleError(problem, "Extract it again.") from None


def surrounded(bundle: Bundle, graph: Graph, before: list[str], after: list[str], **record: Any) -> Bundle:
    """The bundle with a pass's graph, and the words for the steps that it put before and after the policy."""
    data = msgspec.json.decode(msgspec.json.encode(msgspec.structs.replace(Wrapping.of(bundle), **record)))
    metadata = {**bundle.metadata, **({_KEY: data} if data else {})}
    return replace(bundle, graph=graph, built_in=(*before, *bundle.built_in, *after), metadata=metadata)
