"""The tensordict that a policy passes from module to module.

An entry is computed only when it is asked for. So a critic that shares the policy's tensordict costs nothing,
and the layer that first uses an observation can tell its shape, which the file does not record.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rebuild.errors import CheckpointError, GraphError, OptionError, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import DType, Layout, Space
from rebuild.graph.values import Value
from rebuild.readers.options import Options
from rebuild.readers.report import TRUST_CODE, Report
from rebuild.readers.torchrl.modules import MOST_KEYS, Key, shown

LIVE = "pass the live policy to `rebuild.extract`"


@dataclass(frozen=True)
class Observation:
    """One entry of an environment's observation, for one sample: with the agents, without the batch."""

    shape: tuple[int, ...]
    dtype: DType = "float32"
    space: Space | None = None
    layout: Layout | None = None


@dataclass(frozen=True)
class Need:
    """What the reader of an entry knows about it."""

    width: int | None = None
    layout: Layout | None = None
    """Set for an image."""
    dtype: DType = "float32"
    agents: int | None = None
    tentative: bool = False
    """The reader has another way to find the width, should the entry not know it."""


class Entry(NamedTuple):
    get: Callable[[Need], Value]
    sources: frozenset[Key]
    """The observations that it is computed from."""


class _WidthUnknownError(Exception):
    pass


@dataclass
class Flow:
    options: Options
    observations: Mapping[Key, Observation] = field(default_factory=dict)
    """Those whose type is known."""
    builder: Builder = field(default_factory=Builder)
    report: Report = field(default_factory=Report)
    entries: dict[Key, Entry] = field(default_factory=dict)
    """Those that were written, with the latest last."""
    agents: dict[Key, int] = field(default_factory=dict)
    """The number of agents, by the key of their group."""
    inputs: dict[Key, Value] = field(default_factory=dict)
    """The observations that were asked for."""
    _names: dict[Key, str | None] = field(default_factory=dict)
    _masks: dict[Key, Value] = field(default_factory=dict)
    _shape_is_used: bool = False
    _has_image: bool = False

    def entry(self, key: Key) -> Entry:
        """The entry as it is now. One that nothing has written is an observation."""
        return self.entries.get(key) or Entry(lambda need: self._input(key, need), frozenset([key]))

    def set(self, key: Key, entry: Entry) -> None:
        self.entries.pop(key, None)
        self.entries[key] = entry

    def write(
        self, keys: Sequence[Key], reads: Iterable[Entry], compute: Callable[[Need], Sequence[Value]]
    ) -> None:
        """Set `keys` to the results of `compute`, which runs at most once and asks for all of `reads`."""
        results: list[Value] = []
        sources = frozenset(key for entry in reads for key in entry.sources)

        if len(sources) > MOST_KEYS:
            raise CheckpointError(f"The policy is past the limit of {MOST_KEYS} observations.")

        def getter(index: int) -> Callable[[Need], Value]:
            def get(need: Need) -> Value:
                if not results:
                    results.extend(compute(need))
                if len(results) < len(keys):
                    raise GraphError(f"a module gives {len(results)} tensors for {len(keys)} keys")
                return results[index]

            return get

        for index, key in enumerate(keys):
            if key != ("_",):
                self.set(key, Entry(getter(index), sources))

    def map(
        self,
        source: Key,
        target: Key,
        function: Callable[[Value], Value],
        before: Callable[[Need], Need] = lambda need: need,
    ) -> None:
        """Write a function of one entry. `before` turns a need for its result into one for its input."""
        entry = self.entry(source)
        self.write([target], [entry], lambda need: [function(entry.get(before(need)))])

    def forbid(self, key: Key, problem: str) -> None:
        """Refuse the policy, should it turn out to need this entry."""

        def get(need: Need) -> Value:
            raise UnsupportedError(problem, TRUST_CODE)

        self.set(key, Entry(get, frozenset()))

    def side_by_side(self, entries: Sequence[Entry], need: Need) -> list[Value]:
        """Entries that are about to be joined on their last axis, given what is known of the whole."""
        if len(entries) == 1:
            return [entries[0].get(need)]
        values: dict[int, Value] = {}
        for index, entry in enumerate(entries):
            with contextlib.suppress(_WidthUnknownError):
                values[index] = entry.get(Need(agents=need.agents, tentative=True))
        for index, entry in enumerate(entries):
            if index not in values:
                is_last = need.width and len(values) == len(entries) - 1
                rest = (need.width or 0) - sum(value.shape[-1] for value in values.values())
                values[index] = entry.get(Need(width=rest if is_last else None, agents=need.agents))
        return [values[index] for index in range(len(entries))]

    def mask(self, key: Key, shape: Sequence[int]) -> Value:
        if key not in self._masks:
            if self._masks:
                raise UnsupportedError("The policy takes several action masks.", TRUST_CODE)
            self._masks[key] = self.builder.action_mask(shape)
            self.report.built_in.append("action mask")
        return self._masks[key]

    def name_inputs(self, entries: Iterable[Entry], group: Key) -> None:
        """Settle what callers will call the observations that these entries need. Do so before any `get`."""
        keys = sorted({key for entry in entries for key in entry.sources})
        names = [_short_name(key, group) for key in keys]
        if len(set(names)) < len(names):
            names = [".".join(key) for key in keys]
        self._names = dict(zip(keys, names if len(keys) > 1 else [None] * len(keys), strict=True))

    def check_options_were_used(self) -> None:
        if self.options.channels_last and not self._has_image:
            raise OptionError("--channels-last does not apply: the policy takes no image.", "Leave it out.")
        if self.options.obs_shape is not None and not self._shape_is_used:
            problem = "--obs-shape does not apply: the shape of each of the policy's observations is known."
            raise OptionError(problem, "Leave it out.")

    def _input(self, key: Key, need: Need) -> Value:
        if ("next", *key) in self.entries:
            problem = (
                f"The policy carries {shown(key)} from step to step outside an LSTMModule or a GRUModule."
            )
            raise UnsupportedError(problem, TRUST_CODE)
        if key not in self.inputs:
            known = self.observations.get(key) or self._deduced(key, need)
            shape, layout = known.shape, (known.layout or need.layout) if len(known.shape) >= 3 else None
            self._has_image |= layout is not None
            flip = self.options.channels_last and layout == "chw"
            if flip:
                shape, layout = (*shape[:-3], *shape[-2:], shape[-3]), "hwc"
            value = self.builder.observation(
                known.dtype,
                shape,
                None if flip else known.space,
                key=self._names[key],
                layout=layout if len(shape) == 3 else None,
            )
            if flip:
                self.report.built_in.append("image transposed to channels first")
            self.inputs[key] = value.transpose(*range(value.rank - 3), -1, -3, -2) if flip else value
        return self.inputs[key]

    def _deduced(self, key: Key, need: Need) -> Observation:
        if need.agents and self.options.agents not in (None, need.agents):
            problem = f"--agents is {self.options.agents}, but the policy has {need.agents} agents."
            raise OptionError(problem, "Leave it out.")
        stated = self.options.agents or need.agents
        agents = stated or self.agents.get(key[:-1]) or self.agents.get(key[:1])
        lead, given = (agents,) if agents else (), self.options.obs_shape
        is_alone = len(self._names) == 1
        if need.tentative and not need.width:
            raise _WidthUnknownError
        if given is not None and (is_alone or need.layout or not (need.width or self._shape_is_used)):
            self._shape_is_used = True
            # The shape may leave out the agents, where it is certain that they are there.
            has_lead = len(given) > (3 if need.layout else 1) and tuple(given[:1]) == lead
            return Observation((*(lead if stated and not has_lead else ()), *given), need.dtype)
        if need.width is not None or need.dtype == "int64":
            return Observation((*lead, *([need.width] if need.width is not None else [])), need.dtype)
        problem = f"The file does not record the shape of the observation {shown(key)}."
        if given is not None:
            raise OptionError(problem, f"--obs-shape can give only one shape, so {LIVE}.")
        example = {"chw": "3,84,84 for channels, height and width", "hwc": "84,84,3", None: "17"}[need.layout]
        raise OptionError(problem, f"Give it with --obs-shape, such as --obs-shape {example}.")


def _short_name(key: Key, group: Key) -> str:
    if group and key[: len(group)] == group:
        key = key[len(group) :]
    return ".".join([part for part in key if part != "observation"] or key)
