"""From the raw observation, through VecNormalize, into a network, and out as a bundle."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.compose import layers
from rebuild.errors import OptionError, printable
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat
from rebuild.options import Options
from rebuild.readers.baselines import actions, stacking, training
from rebuild.readers.baselines.saved import GOAL_KEYS, Saved
from rebuild.readers.baselines.vecnormalize import DictKey, Statistics, VecNormalize, by_key, is_image
from rebuild.readers.common import spaces
from rebuild.readers.common.heads import Head
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation, Observed

_SDE = (
    "gSDE keeps one draw for many steps, so its exploration is smooth. The export draws each step by itself, "
    "from that step's own distribution."
)


class ForwardPass(NamedTuple):
    """A library's network, and what the shared handling of observations and actions must know of it."""

    algorithm: str
    forward: Callable[[Builder, dict[DictKey, Observed], Notes], Head]
    """Computes the head from the observation's entries, which come in the space's stored order."""
    convolved: Collection[DictKey] = ()
    """The entries that a CNN takes as channel-first images."""
    one_hot: bool = True
    """Whether discrete observations are one-hot encoded, which ignores where their space starts."""
    library: str = ""
    """The policy's library, if that is not the one that wrote the zip."""
    difference: str = ""
    """How `predict` and training differ, if they do. `forward` then goes by `notes.acts_as`."""


def assemble(
    saved: Saved,
    network: ForwardPass,
    options: Options,
    vecnormalize: VecNormalize | None,
    notes: Notes,
    has_wrappers: bool = False,
) -> Bundle:
    """The policy's bundle. With `has_wrappers`, the caller then builds in a live environment's wrappers."""
    builder = Builder()
    as_trained = training.is_chosen(network.difference, options, notes)
    entries = _observe(builder, saved, network, options, vecnormalize, notes)
    if saved.observation_space is not saved.policy_space:
        joined = concat([entries[key].value for key in GOAL_KEYS])
        entries = {None: Observed(joined, by_key(saved.policy_space)[None])}
        notes.built_in.append("observation and desired_goal joined, as HER did before 1.1")
    head = network.forward(builder, entries, notes)
    action_space = saved.model_action_space if as_trained else saved.action_space
    head = head._replace(space=actions.port_space(action_space, notes))
    graph = head.finish(builder, options, f"This {network.algorithm} policy")
    graph = zero_infinite_variance(graph, notes)
    if options.sample and saved.get("use_sde"):
        notes.specific.append(_SDE)
    if not has_wrappers:
        stacking.look_for_frames(saved.observation_space, options, notes)
    versions = {"stable-baselines3": printable(saved.version)} if saved.version else {}
    versions |= {"gymnasium": saved.gymnasium} if saved.gymnasium else {}
    return notes.bundle(graph, Provenance(network.library or saved.library, network.algorithm, versions))


def acts_on_frames(vecnormalize: VecNormalize | None, saved: Saved, options: Options) -> bool:
    """Whether the statistics can only be those of one frame, and so come before --frame-stack."""
    return bool(vecnormalize and options.frame_stack and vecnormalize.misfit(saved.observation_space))


def stack_normalised(bundle: Bundle, vecnormalize: VecNormalize, options: Options) -> Bundle:
    """Stack frames, normalising each first, in a bundle that was assembled without these statistics."""
    from rebuild.passes import frames

    how, notes = frames.Stacking.of(options), Notes()
    keys = {port.name: port.name if port.role == "entry" else None for port in bundle.graph.observations}
    shapes = {keys[port.name]: (how.frame_shape(port), port.layout) for port in bundle.graph.observations}
    for key, statistics in vecnormalize.statistics.items():
        own, layout = shapes.get(key, ((), None))
        transposed = (*own[1:], *own[:1]) if layout == "chw" else own
        if key not in shapes or statistics.mean.shape not in (own, transposed):
            raise OptionError(
                f"The statistics in {vecnormalize.label} have the shape {list(statistics.mean.shape)}. "
                f"That is not the whole observation's, nor that of one of {how.frames} frames, {list(own)}.",
                "Check --frame-stack, and give this run's own VecNormalize file.",
            )
        if isinstance(theirs := vecnormalize.space.get(key), spaces.Box) and theirs.dtype.kind != "f":
            stacking.refuse_truncated()

    def each_frame(port: ports.Input, x: Value) -> Value:
        statistics = vecnormalize.statistics.get(key := keys[port.name])
        return normalise(x, statistics, key, notes) if statistics else x

    bundle = frames.stack(bundle, how, each_frame)
    return replace(bundle, built_in=(*map(printable, notes.built_in), *bundle.built_in))


def _observe(
    builder: Builder,
    saved: Saved,
    network: ForwardPass,
    options: Options,
    vecnormalize: VecNormalize | None,
    notes: Notes,
) -> dict[DictKey, Observed]:
    if vecnormalize:
        vecnormalize.require_fit(saved.observation_space)
        if not vecnormalize.statistics:
            notes.specific.append("This VecNormalize has norm_obs off, so observations are not normalised.")
    entries, has_image = {}, False
    for key, space in by_key(saved.observation_space).items():
        hidden = vecnormalize is not None and key in vecnormalize.hidden_images
        layout = _layout(space, key in network.convolved, hidden)
        has_image |= layout is not None
        known = Observation.of_space(_counted_from_zero(space, notes) if network.one_hot else space, layout)
        if hidden:
            known = known._replace(dtype="uint8", space=ports.Box(0, 255))
        x = known.declare(builder, key, notes, options.channels_last)
        if vecnormalize and key in vecnormalize.statistics:
            x = normalise(x, vecnormalize.statistics[key], key, notes)
            _note_rounding(space, key, vecnormalize, notes)
        entries[key] = Observed(x, space)
    options.check_channels_last(has_image)
    return entries


def _layout(space: spaces.Leaf, convolved: bool, hidden: bool) -> ports.Layout | None:
    if is_image(space) or (convolved and len(space.shape) == 3):
        return "chw"
    if not hidden:
        return None
    # Nothing transposed an image that VecNormalize hid. The library takes the smallest axis for the channels.
    return "chw" if np.argmin(space.shape) == 0 else "hwc"


def _counted_from_zero(space: spaces.Leaf, notes: Notes) -> spaces.Leaf:
    if not (isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and space.start):
        return space
    notes.specific.append(
        "A discrete observation space does not start at 0, but the library one-hot encodes each value as "
        "it is. So does the export: a value must be from 0 to n - 1."
    )
    return replace(space, start=0) if isinstance(space, spaces.Discrete) else replace(space, start=())


def normalise(x: Value, statistics: Statistics, key: DictKey, notes: Notes) -> Value:
    mean, std, clip = statistics.mean, statistics.std, statistics.clip
    if mean.shape != x.shape:
        mean, std, clip = (part.transpose(2, 0, 1) if part.ndim else part for part in (mean, std, clip))
    bound = "a bound for each element" if clip.ndim else f"+-{clip:g}"
    notes.built_in.append(f"VecNormalize{'' if key is None else f' on {key!r}'}, clipped to {bound}")
    return layers.standardize(x.cast("float32"), mean, std).clip(-clip, clip)


def _note_rounding(space: spaces.Leaf, key: DictKey, vecnormalize: VecNormalize, notes: Notes) -> None:
    statistics, theirs = vecnormalize.statistics[key], vecnormalize.space.get(key)
    if not (isinstance(space, spaces.Box) and isinstance(theirs, spaces.Box)):
        return
    what = "The observation" if key is None else f"The entry {key!r}"
    if np.float64 in (space.dtype, theirs.dtype):
        notes.note_rounding(what, statistics.mean, statistics.std)
