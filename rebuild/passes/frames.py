"""--frame-stack: the export takes one frame, and keeps the earlier ones in its state."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rebuild.bundle import Bundle
from rebuild.doubts import Doubt
from rebuild.errors import GraphError, OptionError
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array, Box, Discrete, Input, MultiBinary, MultiDiscrete, Space
from rebuild.graph.values import Value, concat, constant, gather, where
from rebuild.options import Options
from rebuild.passes.channels import first_channels, with_layout
from rebuild.passes.record import Frames, surrounded

VEC, GYMNASIUM, TORCHRL, ISAAC_LAB, NEWEST_FIRST = WAYS = (
    "VecFrameStack", "FrameStackObservation", "CatFrames", "IsaacLab", "newest-first",
)  # fmt: skip
_CHECK = "Check --frame-stack and --stacked-by against the training code."


class Stacking(NamedTuple):
    frames: int
    way: str
    terms: tuple[int, ...] = ()

    @classmethod
    def of(cls, options: Options) -> "Stacking":
        way = next((way for way in WAYS if way.lower() == str(options.stacked_by).lower()), None)
        if way is None:
            problem = f"--stacked-by {options.stacked_by} is not a way of stacking that rebuild knows."
            raise OptionError(problem, f"It can be: {', '.join(WAYS)}.")
        if way != GYMNASIUM and (way == ISAAC_LAB) != bool(options.frame_terms):
            raise OptionError(
                "--stacked-by IsaacLab and --frame-terms go together.",
                "Give the size of each term in one frame, as 3,3,12. FrameStackObservation may take it too.",
            )
        return cls(int(options.frame_stack or 1), way, tuple(map(int, options.frame_terms or ())))

    @property
    def repeats_first(self) -> bool:
        """Whether the frames before an episode are its first one, and not zeros."""
        return self.way not in (VEC, NEWEST_FIRST)

    def axis(self, port: Input) -> int:
        """The axis of the stack along which the frames lie."""
        return 0 if self.way == GYMNASIUM or port.layout == "chw" else len(port.shape) - 1

    def frame_port(self, port: Input) -> Input:
        shape = self.frame_shape(port)
        layout = port.layout if len(shape) == 3 else None
        return replace(port, shape=shape, space=_frame_space(port, self, shape), layout=layout)

    def frame_shape(self, port: Input) -> tuple[int, ...]:
        what, shape, axis, count = _named(port), port.shape, self.axis(port), self.frames
        if not shape or (len(shape) > 1 and (self.terms or self.way == NEWEST_FIRST)):
            raise OptionError(f"{self.way} does not give {what}, whose shape is {list(shape)}.", _CHECK)
        if self.way == VEC and port.layout and _is_ambiguous_image(shape, axis, count):
            problem = f"In an image as small as {what}, {list(shape)}, the frames could lie along either end."
            raise OptionError(problem, "In Python, pass the live model with env= to rebuild.extract.")
        is_new_axis = self.way == GYMNASIUM and len(shape) > 1
        if shape[axis] != count if is_new_axis else shape[axis] % count:
            problem = f"{count} frames do not make up axis {axis} of {what}, whose shape is {list(shape)}."
            raise OptionError(problem, _CHECK)
        if self.terms and sum(self.terms) * count != shape[0]:
            problem = f"--frame-terms add up to {sum(self.terms)}, but one of {count} frames of {what} has"
            raise OptionError(f"{problem} {shape[0] // count}.", "Give each term's size in one frame.")
        if is_new_axis or (self.way == GYMNASIUM and port.dtype == "int64" and shape == (count,)):
            return shape[1:]
        return (*shape[:axis], shape[axis] // count, *shape[axis + 1 :])


def _is_ambiguous_image(shape: tuple[int, ...], axis: int, count: int) -> bool:
    """Stable-Baselines3 takes an image's smallest axis for its channels. Stacked, that may be its height."""
    first, second, last = shape if axis == 0 else (shape[2], *shape[:2])
    is_plausible = last % count == 0 and last // count < first and second < 2 * first
    return is_plausible and (second != last or first == last)


def _doubts(graph: Graph, port: Input, how: Stacking) -> Iterator[Doubt]:
    """With no layout, the frames are taken to lie along the last axis. The network may show otherwise."""
    if port.layout or how.way not in (VEC, TORCHRL) or how.frames == 1:
        return
    shape, last, channels = port.shape, len(port.shape) - 1, first_channels(graph, port)
    if channels and all(seen.lie_along(last, how.frames) for seen in channels):
        return
    if any(seen.channel_count % how.frames == 0 and seen.are_cut_by(last, how.frames) for seen in channels):
        sign = "a convolution's channels lie elsewhere, and may be the frames"
    elif len(shape) > 2 and shape[0] % how.frames == 0 and shape[0] < min(shape[1:]):
        sign = "it looks like an image whose channels come first"
    else:
        return
    yield Doubt(
        "inputs",
        f"The frames of {_named(port)}, {list(shape)}, are taken to lie one after another along its last "
        f"axis, but {sign}. The export would then take a strip of each frame.",
        "Leave out --frame-stack and stack the frames in your program, or pass the live environment as env=.",
    )


def _named(port: Input) -> str:
    return f"the entry {port.name!r}" if port.role == "entry" else "the observation"


def stack(bundle: Bundle, how: Stacking, each_frame: Callable[[Input, Value], Value] | None = None) -> Bundle:
    """`each_frame` acts on a frame before it is kept."""
    builder, given = Builder(), {}
    inputs, doubts = list(bundle.graph.inputs), list(bundle.doubts)
    try:
        for index, port in enumerate(bundle.graph.observations):
            inputs[index] = port = with_layout(bundle.graph, port)
            frame = builder.declare(own := how.frame_port(port))
            doubts += _doubts(bundle.graph, port, how)
            given[port.name] = _stacked(builder, each_frame(own, frame) if each_frame else frame, port, how)
        outputs = builder.call(bundle.graph, given)
        graph = builder.finish(outputs.pop(ACTION), bundle.graph.action.space, outputs)
    except GraphError as error:
        raise OptionError(f"The frames cannot be stacked: {error.problem}.", _CHECK) from None
    step = f"{how.frames} frames, stacked as by {how.way}. The earlier ones are kept in the state"
    bundle = dataclasses.replace(bundle, doubts=tuple(doubts))
    return surrounded(bundle, graph, [step], [], frames=Frames(*how, tuple(inputs)))


def history(builder: Builder, frame: Value, count: int, repeats_first: bool) -> Value:
    """The last `count` frames along a new first axis, oldest first, in floats."""
    frame = frame.cast("float32").reshape(1, *frame.shape)
    if count == 1:
        return frame
    earlier = kept = builder.state(count - 1, *frame.shape[1:])
    if repeats_first:
        has_started = builder.state(1)
        builder.update(has_started, constant([1]))
        earlier = where(has_started.cast("bool"), kept, frame)
    frames = concat([earlier, frame], 0)
    builder.update(kept, frames.slice(1, count, 0))
    return frames


def joined(builder: Builder, frame: Value, count: int, repeats_first: bool, axis: int) -> Value:
    """The last `count` frames, one after another along an axis that they have."""
    # With that axis first each frame is one block, which is quick to move, and as a CNN wants it.
    order = [axis % frame.rank, *(other for other in range(frame.rank) if other != axis % frame.rank)]
    frames = history(builder, frame.transpose(*order), count, repeats_first)
    return frames.reshape(-1, *frames.shape[2:]).transpose(*np.argsort(order))


def _stacked(builder: Builder, frame: Value, port: Input, how: Stacking) -> Value:
    if how.way in (VEC, TORCHRL):
        return joined(builder, frame, how.frames, how.repeats_first, how.axis(port))
    frames = history(builder, frame, how.frames, how.repeats_first)
    if how.way == NEWEST_FIRST:
        frames = gather(frames, np.arange(how.frames)[::-1])
    if how.terms:
        frames = concat([term.flatten() for term in frames.split(how.terms)])
    return frames.reshape(*port.shape)


def _frame_space(port: Input, how: Stacking, shape: tuple[int, ...]) -> Space | None:
    if port.space is None or isinstance(port.space, MultiBinary):
        return port.space
    low, high = (_frame_bound(bound, port, how).reshape(shape) for bound in port.bounds())
    if isinstance(port.space, Box):
        return Box.between(low, high)
    sizes, starts = (tuple(array.astype(np.int64).ravel().tolist()) for array in (high - low + 1, low))
    if not shape:
        return Discrete(sizes[0], starts[0])
    return MultiDiscrete(sizes, starts if any(starts) else ())


def _frame_bound(bound: Array, port: Input, how: Stacking) -> Array:
    if how.terms:
        terms = np.split(bound, np.cumsum(how.terms)[:-1] * how.frames)
        return np.concatenate([term[-size:] for term, size in zip(terms, how.terms, strict=True)])
    bound = np.moveaxis(bound, axis := how.axis(port), 0)
    # VecFrameStack repeats each bound in its place, which is not how it stacks the frames.
    firsts = bound[:: how.frames]
    is_repeated = how.way == VEC and np.array_equal(np.repeat(firsts, how.frames, 0), bound)
    return np.moveaxis(firsts if is_repeated else bound[-len(firsts) :], 0, axis)
