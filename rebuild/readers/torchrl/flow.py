"""The tensordict that a policy passes from module to module.

An entry is computed only when it is asked for. So a critic that shares the policy's tensordict costs nothing,
and the layer that first uses an observation can tell its shape, which the file does not record.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rebuild.errors import TRUST_CODE, Advice, CheckpointError, GraphError, OptionError, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import DType, Layout
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common.keys import MOST_KEYS, Key, shown
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation
from rebuild.readers.common.torch_modules import Module

LIVE = "pass the live policy to `rebuild.extract`"


@dataclass(frozen=True)
class ShapeHint:
    """What the reader of an entry knows about it."""

    width: int | None = None
    layout: Layout | None = None
    """The order of the axes, if the entry is an image."""
    dtype: DType = "float32"
    held_as: DType = "float32"
    """The type that TorchRL holds it in, whatever type the export takes."""
    takes_bytes: bool = False
    """If `held_as` is uint8, the export takes uint8 in place of `dtype`."""
    agents: int | None = None
    tentative: bool = False
    """The reader has another way to find the width, should the entry not know it."""


@dataclass(frozen=True, eq=False)
class Entry:
    get: Callable[[ShapeHint], Value]
    sources: frozenset[Key]
    """The observations that it is computed from."""
    memory: frozenset[object] = frozenset()
    """Tokens for its storage. Entries that have one in common may be views of one tensor."""
    keeps_type: bool = False
    """TorchRL holds it in the type of its sources, and not as floats whatever they are."""
    is_observation: bool = False


class _WidthUnknownError(Exception):
    pass


@dataclass
class Flow:
    options: Options
    observations: Mapping[Key, Observation] = field(default_factory=dict)
    """The observations whose type is known."""
    builder: Builder = field(default_factory=Builder)
    notes: Notes = field(default_factory=Notes)
    entries: dict[Key, Entry] = field(default_factory=dict)
    """The entries that were written, with the latest last."""
    removed: set[Key] = field(default_factory=set)
    """The entries that a later module took out of the tensordict."""
    reads: list[tuple[Key, Entry]] = field(default_factory=list)
    """The entries that modules have read, in their order."""
    states: dict[Key, tuple[Key, Entry]] = field(default_factory=dict)
    """For the key of each recurrent state, where its module left the next one."""
    agents: dict[Key, int] = field(default_factory=dict)
    """The number of agents, by the key of their group."""
    inputs: dict[Key, Value] = field(default_factory=dict)
    """The observations that were asked for."""
    masks: dict[Key, Value] = field(default_factory=dict)
    """The action mask that was asked for, if any. A policy may take only one."""
    one_hot: set[Value] = field(default_factory=set)
    """The indices that stand for one-hot vectors."""
    integers: set[Key] = field(default_factory=set)
    """The observations that were asked for, and that TorchRL holds as integers."""
    byte_casts: int = 0
    """How many transforms so far have cast every uint8 entry."""
    _observed: dict[Key, Entry] = field(default_factory=dict)
    _names: dict[Key, str | None] = field(default_factory=dict)
    _shape_is_used: bool = False
    _has_image: bool = False

    def entry(self, key: Key) -> Entry:
        """The entry as it is now. One that nothing has written is an observation."""
        for group in (key[:length] for length in range(1, len(key))):
            if group in self.entries and not self.entries[group].is_observation:
                problem = f"A module writes all of {shown(group)} at once, and {shown(key)} is read from it."
                return _refusing(key, problem, TRUST_CODE)
        if key not in self.entries and key not in self._observed:
            own = frozenset([key])
            get = functools.partial(self._input, key)
            self._observed[key] = Entry(get, own, own, keeps_type=True, is_observation=True)
        entry = self.entries.get(key) or self._observed[key]
        self.reads.append((key, entry))
        return entry

    def set(self, key: Key, entry: Entry) -> None:
        self.entries.pop(key, None)
        self.entries[key] = entry
        self.removed.discard(key)

    def write(
        self,
        keys: Sequence[Key],
        reads: Sequence[Entry],
        compute: Callable[[ShapeHint], Sequence[Value]],
        is_view: bool = False,
        keeps_type: bool = False,
    ) -> None:
        """Set `keys` to the results of `compute`, which runs at most once and asks for all of `reads`.

        `is_view` says that torch may give the tensors that it was given, or views of them.
        """
        results: list[Value] = []
        sources = frozenset(key for entry in reads for key in entry.sources)
        shared = frozenset(part for entry in reads for part in entry.memory) if is_view else None
        keeps_type &= all(entry.keeps_type for entry in reads)

        if len(sources) > MOST_KEYS:
            raise CheckpointError(f"The policy is past the limit of {MOST_KEYS} observations.")

        def getter(index: int) -> Callable[[ShapeHint], Value]:
            def get(hint: ShapeHint) -> Value:
                if not results:
                    results.extend(compute(hint))
                if len(results) < len(keys):
                    raise GraphError(f"a module gives {len(results)} tensors for {len(keys)} keys")
                return results[index]

            return get

        for index, key in enumerate(keys):
            if key != ("_",):
                self.set(key, Entry(getter(index), sources, shared or frozenset([object()]), keeps_type))

    def map(
        self,
        source: Key,
        target: Key,
        function: Callable[[Value], Value],
        before: Callable[[ShapeHint], ShapeHint] = lambda hint: hint,
        is_view: bool = False,
        keeps_type: bool = False,
    ) -> None:
        """Write a function of one entry. `before` turns a hint for its result into one for its input."""
        entry = self.entry(source)
        self.write([target], [entry], lambda hint: [function(entry.get(before(hint)))], is_view, keeps_type)

    def forbid(self, key: Key, problem: str, advice: str | Advice = TRUST_CODE) -> None:
        """Refuse the policy, should it turn out to need this entry."""
        self.entries[key] = _refusing(key, problem, advice)

    def overwrite(self, entry: Entry) -> None:
        """An in-place activation changes this entry's tensor, under every key that holds a view of it."""
        for key, other in (self._observed | self.entries).items():
            if other.memory & entry.memory:
                self.forbid(key, f"An in-place activation overwrites {shown(key)}, which is read again.")
                if other.is_observation and other.sources == {key}:
                    self.removed.add(key)

    @contextlib.contextmanager
    def watching(self) -> Iterator[tuple[dict[Key, Entry], dict[Key, Entry | None]]]:
        """Fills in, at its end, what the block first read under each key, and what its writes replaced."""
        before, start = dict(self.entries), len(self.reads)
        reads: dict[Key, Entry] = {}
        replaced: dict[Key, Entry | None] = {}
        yield reads, replaced
        reads.update(reversed(self.reads[start:]))
        written = [key for key, entry in self.entries.items() if entry is not before.get(key)]
        replaced.update({key: before.get(key) for key in written})

    @contextlib.contextmanager
    def optional(self, setting: str, may_lose_entries: bool = False) -> Iterator[None]:
        """Wraps a module that TorchRL skips if a key is missing, so that the older entries stay in place.

        That is harmless if it has its keys whenever those do, or if the export takes the keys of both.
        """
        removed = frozenset(self.removed)
        with self.watching() as (reads, replaced):
            yield
        needs = {source for entry in reads.values() for source in entry.sources}
        may_lose_entries |= not removed.isdisjoint(reads)
        for key, old in replaced.items():
            if old is None:
                continue
            is_harmless = needs <= old.sources or needs | old.sources <= self.entries[key].sources
            if may_lose_entries or not is_harmless:
                self.forbid(
                    key,
                    f"With {setting}, which module writes {shown(key)} depends on the entries that the "
                    "environment gives, and the file does not record those.",
                    f"Save the modules of one task alone, or {LIVE} with env= or example=.",
                )

    def plain(self, x: Value, reader: Module) -> Value:
        """`x`, unless it stands for a one-hot vector: `reader` must see the very numbers that TorchRL has."""
        if x in self.one_hot:
            problem = f"A {reader.name} reads a discrete action that is one-hot, which is not supported."
            raise UnsupportedError(problem, TRUST_CODE)
        return x

    def side_by_side(self, entries: Sequence[Entry], hint: ShapeHint) -> list[Value]:
        """Entries that are about to be joined on their last axis, given what is known of the whole."""
        if len(entries) == 1:
            return [entries[0].get(hint)]
        values: dict[int, Value] = {}
        for index, entry in enumerate(entries):
            with contextlib.suppress(_WidthUnknownError):
                values[index] = entry.get(ShapeHint(agents=hint.agents, tentative=True))
        for index, entry in enumerate(entries):
            if index not in values:
                is_last = hint.width and len(values) == len(entries) - 1
                rest = (hint.width or 0) - sum(value.shape[-1] for value in values.values())
                values[index] = entry.get(ShapeHint(width=rest if is_last else None, agents=hint.agents))
        return [values[index] for index in range(len(entries))]

    def mask(self, key: Key, shape: Sequence[int]) -> Value:
        if key not in self.masks:
            if self.masks:
                raise UnsupportedError("The policy takes several action masks.", TRUST_CODE)
            self.masks[key] = self.builder.action_mask(shape)
            self.notes.built_in.append("action mask")
        return self.masks[key]

    def name_inputs(self, entries: Iterable[Entry], group: Key) -> None:
        """Settle what callers will call the observations that these entries need. Do so before any `get`."""
        keys = sorted({key for entry in entries for key in entry.sources})
        names = [_short_name(key, group) for key in keys]
        if len(set(names)) < len(names):
            names = [".".join(key) for key in keys]
        self._names = dict(zip(keys, names if len(keys) > 1 else [None] * len(keys), strict=True))

    def input_keys(self) -> dict[str, Key]:
        """The key of each observation that was asked for, by the name of its port."""
        return {self._names[key] or "obs": key for key in self.inputs}

    def check_options_were_used(self) -> None:
        self.options.check_channels_last(self._has_image)
        if self.options.obs_shape is not None and not self._shape_is_used:
            problem = "--obs-shape does not apply: the shape of each of the policy's observations is known."
            raise OptionError(problem, "Leave it out.")

    def _input(self, key: Key, hint: ShapeHint) -> Value:
        if ("next", *key) in self.entries or key in self.states:
            problem = (
                f"The policy carries {shown(key)} from step to step outside an LSTMModule or a GRUModule."
            )
            raise UnsupportedError(problem, TRUST_CODE)
        if key not in self.inputs:
            known = self.observations.get(key) or self._deduced(key, hint)
            layout = (known.layout or hint.layout) if len(known.shape) >= 3 else None
            self._has_image |= layout is not None
            value = self.inputs[key] = known._replace(layout=layout).declare(
                self.builder, self._names[key], self.notes, self.options.channels_last
            )
            if value.dtype != "float32" or (hint.held_as != "float32" and key not in self.observations):
                self.integers.add(key)
        return self.inputs[key]

    def _deduced(self, key: Key, hint: ShapeHint) -> Observation:
        if hint.agents and self.options.agents not in (None, hint.agents):
            problem = f"--agents is {self.options.agents}, but the policy has {hint.agents} agents."
            raise OptionError(problem, "Leave it out.")
        stated = self.options.agents or hint.agents
        agents = stated or self.agents.get(key[:-1]) or self.agents.get(key[:1])
        lead, given = (agents,) if agents else (), self.options.obs_shape
        is_alone = len(self._names) == 1
        dtype: DType = "uint8" if hint.takes_bytes and hint.held_as == "uint8" else hint.dtype
        if hint.tentative and not hint.width:
            raise _WidthUnknownError
        if given is not None and (is_alone or hint.layout or not (hint.width or self._shape_is_used)):
            self._shape_is_used = True
            # The shape may leave out the agents, where it is certain that they are there.
            has_lead = len(given) > (3 if hint.layout else 1) and tuple(given[:1]) == lead
            return Observation((*(lead if stated and not has_lead else ()), *given), dtype)
        if hint.width is not None or hint.dtype == "int64":
            return Observation(lead if hint.width is None else (*lead, hint.width), dtype)
        problem = f"The file does not record the shape of the observation {shown(key)}."
        if given is not None:
            raise OptionError(problem, f"--obs-shape can give only one shape, so {LIVE}.")
        example = {"chw": "3,84,84 for channels, height and width", "hwc": "84,84,3", None: "17"}[hint.layout]
        raise OptionError(problem, f"Give it with --obs-shape, such as --obs-shape {example}.")


def _refusing(key: Key, problem: str, advice: str | Advice) -> Entry:
    def get(hint: ShapeHint) -> Value:
        raise UnsupportedError(problem, advice)

    return Entry(get, frozenset([key]))


def _short_name(key: Key, group: Key) -> str:
    if group and key[: len(group)] == group:
        key = key[len(group) :]
    return ".".join([part for part in key if part != "observation"] or key)
