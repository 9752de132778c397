"""A checkpoint with the files around it, and the steps that all three readers take."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.containers import msgpacks, torch_files
from rebuild.containers.arrays import as_array
from rebuild.controller.run_facts import RunFacts
from rebuild.errors import OptionError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array, Box
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common.bounds import GIVEN, check_bounds, given_bounds
from rebuild.readers.common.heads import Head
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.keys import leaves
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots import clips
from rebuild.readers.robots.config import DESCRIBE, OWN_CONFIG, Config
from rebuild.readers.robots.files import Files
from rebuild.readers.robots.locating import Found
from rebuild.readers.robots.task import Task

_BOUNDS = "Give the action space's bounds with --action-low and --action-high: each a number or a JSON list."


class Run:
    def __init__(self, found: Found, options: Options, keys: Sequence[str]) -> None:
        """`keys` tell this library's config from that of another program."""
        self.library, self.saved, self.options = found.library, found.saved, options
        self.builder, self.notes = Builder(), Notes(specific=list(found.notes))
        self._used_options = {"config", "outputs", "channels_last"}
        self._limits = {"observation": math.inf, "action": math.inf}
        self.files = Files(found, options.config, keys, self.notes)
        self.config = self.files.config

    @property
    def env(self) -> Config:
        return self.files.env

    def assume(self, defaults: str) -> None:
        """Raise the doubt that, for want of a config, the export relies on `defaults`."""
        seen = f"There is no config, so the export assumes {defaults}. Otherwise its action is wrong."
        self.notes.doubt("defaults", seen, OWN_CONFIG)

    def tensors(self, irrelevant: str) -> Weights[Any]:
        """All that the file holds but plain values and the parts that match `irrelevant`, by dotted names."""
        parts = {
            name: msgpacks.loads(part, f"{name} in the checkpoint") if isinstance(part, bytes) else part
            for name, part in self.saved.items()
            if not re.fullmatch(irrelevant, str(name))
        }
        found = {".".join(key): leaf for key, leaf in leaves(parts, _branches, "The checkpoint").items()}
        # torch.compile adds this to each name.
        named = {name.replace("_orig_mod.", ""): leaf for name, leaf in found.items() if not _is_plain(leaf)}
        return Weights(named, _array, f"a stock policy of {self.library}", DESCRIBE)

    def option(self, name: str) -> Any:
        """The value of an option that this policy has a use for. `finish` refuses any other."""
        self._used_options.add(name)
        return getattr(self.options, name)

    def activation(self, section: Config, known: Collection[str]) -> str:
        """The activation's name in the config or else in --activation, and never a default."""
        given = self.option("activation")
        if section.get("activation") is not None:
            recorded = section.choice("activation", known, any_case=True)
            if given is not None and given.lower() != recorded:
                problem = (
                    f"--activation {given} contradicts {section.place('activation')}, which is {recorded}."
                )
                raise OptionError(problem, "Leave it out.")
            return recorded
        if given is None:
            problem = f"This {self.library} checkpoint does not record its activation, and no config does."
            raise OptionError(problem, "Give the run's config with --config FILE, or --activation NAME.")
        if given.lower() not in known:
            problem = f"{self.library} has no activation {given!r}."
            raise OptionError(problem, f"--activation can be: {', '.join(known)}.")
        return str(given.lower())

    def obs_shape(self, form: str) -> tuple[int, ...]:
        """The shape of an image which no file records. `form` gives the order of its axes."""
        if len(shape := tuple(self.option("obs_shape") or ())) != 3:
            problem = "The policy takes an image, whose size no file records."
            raise OptionError(problem, f"Give it with --obs-shape {form}.")
        return shape

    def bounds(self, size: int, why: str) -> tuple[Array, Array]:
        """The action bounds, which only the user can tell. `why` says what the library does with them."""
        self._used_options |= {"action_low", "action_high"}
        if (bounds := given_bounds(self.options, (size,), _BOUNDS)) is None:
            raise OptionError(f"{why}, and no file records them.", _BOUNDS)
        check_bounds(*bounds, GIVEN, _BOUNDS)
        return bounds

    @cached_property
    def _clipping(self) -> list[Config]:
        return clips.sections(self.env, self.files.genesis)

    def _limit(self, what: str, of_wrapper: float) -> float:
        """The tighter of the wrapper's clip and the task's own. It is kept even where it changes nothing."""
        self._limits[what] = min(of_wrapper, clips.limit(self._clipping, what))
        return self._limits[what]

    def _clip(self, x: Value, what: str, limit: float) -> Value:
        if limit == math.inf:
            return x
        self.notes.built_in.append(f"clipping of the {what} at {limit:g}")
        return x.clip(-limit, limit)

    def clip_observation(self, x: Value, limit: float = math.inf) -> Value:
        """Apply the task's own clip, and its wrapper's from -limit to limit."""
        return self._clip(x, "observation", self._limit("observation", limit))

    def clip_action(self, head: Head, limit: float = math.inf) -> Head:
        """Apply the wrapper's clip from -limit to limit, and the task's own."""
        limit = self._limit("action", limit)
        if not isinstance(head.space, Box):
            return head
        bounds = [np.asarray(bound, np.float64) for bound in (head.space.low, head.space.high)]
        if all((np.abs(bound) <= limit).all() for bound in bounds):
            return head
        space = Box.between(*(bound.clip(-limit, limit) for bound in bounds))
        return head._replace(action=self._clip(head.action, "action", limit), space=space)

    def finish(self, head: Head, algorithm: str, groups: Sequence[str], not_seen: str = "") -> Bundle:
        """The bundle. `groups` are the environment's groups of observations that the policy reads."""
        subject = f"{self.library} {algorithm} policy"
        graph = zero_infinite_variance(head.finish(self.builder, self.options, f"This {subject}"), self.notes)
        self.options.allow_only(f"this {subject}", *self._used_options)
        self.options.check_channels_last(any(port.layout for port in graph.observations))
        clips.doubt_unknown(self._clipping, self.env, self.notes)
        facts = RunFacts(tuple(map(str, groups)), self._limits["observation"], self._limits["action"])
        if not self.config:
            facts = RunFacts(facts.groups, *facts.clips)
        controller, unseen = None, [not_seen]
        if not self.options.controller:
            task = Task(self.files, self.notes, sum(port.type.size for port in graph.observations), facts)
            controller, unseen = task.review(self.options), [not_seen, task.not_seen]
        self.notes.not_seen = "; ".join(filter(None, [*unseen, f"edits to {self.library}"]))
        return replace(
            self.notes.bundle(graph, Provenance(self.library, algorithm)), controller=controller, run=facts
        )


def _branches(node: Any) -> dict[str, Any] | None:
    return {str(name): child for name, child in node.items()} if isinstance(node, dict) else None


def _is_plain(leaf: Any) -> bool:
    items = leaf if isinstance(leaf, list | tuple) else [leaf]
    return all(item is None or isinstance(item, str | int | float) for item in items)


def _array(saved: Any, name: str) -> Array:
    tensor = torch_files.as_tensor(saved)
    return tensor.read() if tensor else as_array(saved, name)
