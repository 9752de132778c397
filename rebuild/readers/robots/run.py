"""A checkpoint with the files around it, and the steps that all three readers take."""

import math
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from rebuild.bundle import Bundle, Provenance
from rebuild.containers import msgpacks, pickles, torch_files
from rebuild.containers.archive import Archive, Folder, read_file
from rebuild.containers.arrays import as_array
from rebuild.containers.kinds import file_kind
from rebuild.errors import CheckpointError, OptionError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import Array, Box
from rebuild.graph.values import Value
from rebuild.options import Options
from rebuild.readers.common.bounds import GIVEN, check_bounds, given_bounds
from rebuild.readers.common.heads import Head
from rebuild.readers.common.keys import leaves
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.weights import Weights
from rebuild.readers.robots import contract
from rebuild.readers.robots.config import DESCRIBE, OWN_CONFIG, Config
from rebuild.readers.robots.locating import Found

_CONFIGS = ("params/agent.yaml", "agent.yaml", "cfgs.pkl", "config.yaml")
_BOUNDS = "Give the action space's bounds with --action-low and --action-high: each a number or a JSON list."


class Run:
    def __init__(self, found: Found, options: Options, key: str) -> None:
        """`key` is one that this library's config has, and that of another program does not."""
        self.library, self.saved, self.options = found.library, found.saved, options
        self.builder, self.notes = Builder(), Notes(specific=list(found.notes))
        self._places: list[tuple[Archive, str]] = [(found.archive, folder) for folder in found.folders]
        self._used_options = {"config", "outputs", "channels_last"}
        self.config, self.whole_config = self._find_config(found, key)

    def _find_config(self, found: Found, key: str) -> tuple[Config, Any]:
        """The library's own part of the config, and the whole file."""
        if self.options.config is not None:
            path = Path(self.options.config)
            whole = _parse(read_file(path, advice=OWN_CONFIG), str(path))
            if (own := _part_with(key, whole)) is None:
                raise OptionError(f"{path} is no config of {self.library}: it lacks `{key}`.", OWN_CONFIG)
            self._places.append((Folder(path.parent, found.source), ""))
            return Config(own, path.name), whole
        for name in _CONFIGS:
            if (own := _part_with(key, whole := self._read(name))) is not None:
                return Config(own, PurePosixPath(name).name), whole
            if whole is not None and name != "config.yaml":  # Many programs write one of that name.
                raise CheckpointError(f"{name} is no config of {self.library}: it lacks `{key}`.", OWN_CONFIG)
        return Config(), None

    def _read(self, *names: str) -> Any:
        for archive, folder in self._places:
            for name in names:
                if folder + name in archive:
                    return _parse(archive.read(folder + name), str(Path(archive.label, folder, name))) or {}
        return None

    def _optional(self, name: str) -> Config:
        try:
            values = self._read(f"params/{name}", name)
        except CheckpointError:
            values = ()
        if not isinstance(values, dict | None):
            self.notes.specific.append(f"{name} is damaged, or past a limit, and was not read.")
        return Config(values if isinstance(values, dict) else {}, name)

    @cached_property
    def env(self) -> Config:
        """Isaac Lab's or mjlab's settings of the environment."""
        return self._optional("env.yaml")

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
        """One that this policy has a use for. `finish` refuses any other."""
        self._used_options.add(name)
        return getattr(self.options, name)

    def activation(self, section: Config, known: Collection[str]) -> str:
        """Its name in the config or else in --activation, and never a default."""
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
        """That of an image which no file records. `form` gives the order of its axes."""
        if len(shape := tuple(self.option("obs_shape") or ())) != 3:
            problem = "The policy takes an image, whose size no file records."
            raise OptionError(problem, f"Give it with --obs-shape {form}.")
        return shape

    def bounds(self, size: int, why: str) -> tuple[Array, Array]:
        """The action space's, which only the user can tell. `why` says what the library does with them."""
        self._used_options |= {"action_low", "action_high"}
        if (bounds := given_bounds(self.options, (size,), _BOUNDS)) is None:
            raise OptionError(f"{why}, and no file records them.", _BOUNDS)
        check_bounds(*bounds, GIVEN, _BOUNDS)
        return bounds

    def clip(self, x: Value, what: str, limit: float) -> Value:
        """A wrapper's clip from -limit to limit."""
        if limit == math.inf:
            return x
        self.notes.built_in.append(f"the wrapper's clipping of the {what} at {limit:g}")
        return x.clip(-limit, limit)

    def clip_action(self, head: Head, limit: float) -> Head:
        if not isinstance(head.space, Box):
            return head
        bounds = [np.asarray(bound, np.float64) for bound in (head.space.low, head.space.high)]
        if all((np.abs(bound) <= limit).all() for bound in bounds):
            return head
        space = Box.between(*(bound.clip(-limit, limit) for bound in bounds))
        return head._replace(action=self.clip(head.action, "action", limit), space=space)

    def finish(self, head: Head, algorithm: str, groups: Sequence[str]) -> Bundle:
        """`groups` are the environment's groups of observations that the policy reads."""
        subject = f"{self.library} {algorithm} policy"
        graph = head.finish(self.builder, self.options, f"This {subject}")
        self.options.allow_only(f"this {subject}", *self._used_options)
        self.options.check_channels_last(any(port.layout for port in graph.observations))
        deploy = self._optional("deploy.yaml").values
        width = sum(port.type.size for port in graph.observations)
        if (recorded := contract.recorded_width(deploy)) not in (None, width):
            self.notes.specific.append(
                f"The terms in deploy.yaml add up to {recorded} numbers, but the policy takes {width}. The "
                "file may be another run's, so it was not read."
            )
            deploy = {}
        self.notes.general += contract.notes(self.env.values, deploy, self.whole_config, groups)
        if not self.options.frame_stack:
            self.notes.general += contract.stacking_flags(self.env.values, deploy, groups)
        scaling = [it is not None for it in (self.options.action_scale, self.options.action_offset)]
        if any(scaling):
            self.notes.specific.append(
                "If the observation holds the last action, as most robots' does, that is the action before "
                "your scaling. Feed back (action - offset) / scale, and not what the export gives."
            )
        if not all(scaling):
            self.notes.general += contract.scaling_flags(self.env.values, deploy, self.whole_config)
        self.notes.general.append(
            f"If you edited {self.library} itself, for example to add a tanh, the export lacks that change."
        )
        return self.notes.bundle(graph, Provenance(self.library, algorithm))


def _parse(data: bytes, label: str) -> Any:
    if file_kind(data) == "pickle" or label.endswith(".pkl"):
        return pickles.loads(data, label)
    from rebuild.containers import yamls

    return yamls.loads(data, label)


def _part_with(key: str, whole: Any) -> dict[Any, Any] | None:
    """Genesis saves a list of configs. Hydra has the library's under `train` or `agent`."""
    parts = whole if isinstance(whole, list | tuple) else [whole]
    if isinstance(whole, dict):
        parts = [whole, whole.get("train"), whole.get("agent")]
    return next((part for part in parts if isinstance(part, dict) and key in part), None)


def _branches(node: Any) -> dict[str, Any] | None:
    return {str(name): child for name, child in node.items()} if isinstance(node, dict) else None


def _is_plain(leaf: Any) -> bool:
    items = leaf if isinstance(leaf, list | tuple) else [leaf]
    return all(item is None or isinstance(item, str | int | float) for item in items)


def _array(saved: Any, name: str) -> Array:
    tensor = torch_files.as_tensor(saved)
    return tensor.read() if tensor else as_array(saved, name)
