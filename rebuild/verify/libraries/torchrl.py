"""A TorchRL module, or one group's policy in a BenchMARL experiment, acting deterministically."""

from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, MultiDiscrete
from rebuild.readers.options import Options
from rebuild.tracing.loading import Loaded
from rebuild.verify.actors import Step

Key = tuple[str, ...]

_IS_INIT = ("is_init",)


class TorchRL:
    def __init__(self, path: Path, loaded: Loaded, graph: Graph, options: Options) -> None:
        self._graph, self._module = graph, loaded.live
        self._group: Key = ()
        self._agents: tuple[int, ...] = ()
        self._zero_state: dict[Key, Any] = {}
        self._state: dict[Key, Any] = {}
        self._starts = True
        self.doubts: list[str] = []
        if options.vecnormalize is not None:
            raise OptionError(f"--vecnormalize does not apply to {path}.", "Leave it out.")
        if loaded.library == "benchmarl":
            group = _choose_group(path, loaded.live, graph, options.group)
            self._enter_group(loaded.live, group)
            subject = f"The policy of the group {group!r}, which benchmarl {version('benchmarl')} reloaded"
        elif hasattr(self._module, "in_keys"):
            subject = f"The {type(self._module).__name__}, which torchrl {version('torchrl')} loaded"
        else:
            raise UnsupportedError(
                f"{path} holds a {type(self._module).__name__}, which is no TorchRL module, so it has no "
                "agreed way to act.",
                "Compare its actions with those of rebuild.load(BUNDLE).predict in Python.",
            )
        self.description = f"{subject} from {path}, in evaluation mode with deterministic exploration."
        self._module.eval()
        results = _keys(self._module.out_keys)
        actions = [key for key in results if key[-1] == "action"]
        self._action = (actions or [key for key in results if key[0] != "next"])[-1]
        self._carried = [key[1:] for key in results if key[0] == "next"] or list(self._zero_state)
        self._inputs = self._match_inputs(path)

    def reset(self, rows: int) -> None:
        # TorchRL's own cells start from zeros when their state is missing.
        self._state = {key: zero.new_zeros(rows, *zero.shape) for key, zero in self._zero_state.items()}
        self._starts = True

    def act(self, step: Step) -> Array:
        torch, tensordict = import_module("torch"), import_module("tensordict")
        exploration = import_module("torchrl.envs.utils")
        rows = len(step[0])
        data = tensordict.TensorDict({}, [rows])
        if self._group:
            data[self._group] = tensordict.TensorDict({}, [rows, *self._agents])
        data[_IS_INIT] = torch.full((rows, 1), self._starts)
        for key, tensor in [
            *zip(self._inputs, map(torch.from_numpy, step), strict=True),
            *self._state.items(),
        ]:
            data[key] = tensor
        with torch.no_grad(), exploration.set_exploration_type(exploration.ExplorationType.DETERMINISTIC):
            data = self._module(data)
        self._state, self._starts = {key: data[("next", *key)] for key in self._carried}, False
        return self._as_indices(data[self._action].numpy())

    def _enter_group(self, experiment: Any, group: str) -> None:
        self._module = experiment.group_policies[group]
        self._group, self._agents = (group,), (len(experiment.group_map[group]),)
        for key in _keys(self._module.in_keys):
            if key[-1].startswith("_hidden"):
                self._zero_state[key] = _unbatched_spec(experiment)[key].zero()

    def _match_inputs(self, path: Path) -> list[Key]:
        """The module's key for each input but the state, by the rule that names an export's inputs."""
        graph = self._graph
        keys = [key for key in _keys(self._module.in_keys) if key not in (_IS_INIT, *self._carried)]
        masks = [key for key in keys if "mask" in key[-1]] if graph.mask else []
        masks = [key for key in masks if key[-1] == "action_mask"] or masks
        entries = [key for key in keys if key not in masks]
        matches = [
            [key for key in entries if not graph.takes_dict or port.name in _public_names(key)]
            for port in graph.observations
        ] + [masks] * (graph.mask is not None)
        found = [match[0] for match in matches if len(match) == 1]
        if len(found) < len(matches) or sorted(found) != sorted(keys):
            names = [port.name for port in graph.inputs if port.role != "state"]
            raise OptionError(
                f"{path} reads {['.'.join(key) for key in keys]}, and the bundle takes {names}.",
                "Give the checkpoint that the bundle was extracted from.",
            )
        return found

    def _as_indices(self, action: Array) -> Array:
        """A one-hot action is exported as its index."""
        port = self._graph.action
        if port.dtype != "int64" or action.shape[1:] == port.shape or not np.isin(action, (0, 1)).all():
            return action
        if action.ndim == len(port.shape) + 2:
            return np.asarray(action.argmax(-1))
        if not isinstance(port.space, MultiDiscrete):
            return action
        blocks = np.split(action, np.cumsum(port.space.nvec[: port.shape[-1]])[:-1], -1)
        return np.stack([block.argmax(-1) for block in blocks], -1)


def _keys(keys: Any) -> list[Key]:
    return list(dict.fromkeys((key,) if isinstance(key, str) else tuple(key) for key in keys))


def _public_names(key: Key) -> set[str]:
    """With and without its first part, which may be a group, and with and without `observation`."""
    tails = (key, key[1:])
    return {".".join(tail) for tail in tails} | {
        ".".join(part for part in tail if part != "observation") for tail in tails
    }


def _unbatched_spec(experiment: Any) -> Any:
    return experiment.test_env.full_observation_spec_unbatched


def _choose_group(path: Path, experiment: Any, graph: Graph, given: str | None) -> str:
    groups = list(experiment.group_map)
    if given is None and len(groups) > 1:
        # The only one that takes what the bundle takes, if there is such a one.
        shapes = sorted(port.shape for port in graph.observations)
        specs = experiment.observation_spec
        fitting = [
            g for g in groups if sorted(tuple(it.shape) for it in specs[g].values(True, True)) == shapes
        ]
    else:
        fitting = [group for group in groups if given in (None, group)]
    if len(fitting) != 1:
        problem = (
            f"has no group {given!r}" if given else "has several groups, and shapes do not tell the bundle's"
        )
        raise OptionError(f"{path} {problem}.", f"Pass --group with one of: {', '.join(groups)}.")
    return str(fitting[0])
