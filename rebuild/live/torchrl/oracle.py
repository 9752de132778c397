"""A TorchRL module, acting deterministically."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from rebuild.checking.actors import Outputs, Step
from rebuild.errors import OptionError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION
from rebuild.live.loading import Loaded
from rebuild.live.torchrl import one_hot
from rebuild.live.torchrl.environments import IS_INIT
from rebuild.live.torchrl.keys import action_key, can_be_split, has_head, state_keys
from rebuild.live.torchrl.plain import PlainModule
from rebuild.live.torchrl.transforms import as_keys
from rebuild.options import Options
from rebuild.readers.common.keys import Key

MODE = "in evaluation mode with deterministic exploration"


class Oracle:
    def __init__(self, loaded: Loaded, graph: Graph, options: Options) -> None:
        self._graph, self._starts, self._channels_last = graph, True, False
        self._agents: dict[str, int] = {}
        self._zero_state: dict[Key, Any] = {}
        self._state: dict[Key, Any] = {}
        self.notes: list[str] = []
        self.doubts: list[str] = []
        options.allow_only(str(loaded.source.path), "group", "action_output")
        self._options = options
        module, group = self._open(loaded, options.group)
        self.lacks_head = not has_head(module)
        self._action = action_key(module, group).key
        self._module = _acting_part(module, self._action).eval()
        self._carried = {key: ("next", *key) for key in self._zero_state} | state_keys(self._module)
        self._inputs = self._match_inputs(loaded.source.path)
        self._double = any(weight.dtype == torch.float64 for weight in self._module.parameters())

    def _open(self, loaded: Loaded, group: str | None) -> tuple[Any, str | None]:
        """The module, and the group that it acts for."""
        subject = f"The {type(loaded.live).__name__}, which torchrl {version('torchrl')} loaded"
        self.description = f"{subject} from {loaded.source.path}, {MODE}."
        return _with_keys(loaded.live, self._options), group

    def _sources(self, reads: list[Key]) -> list[Key]:
        """The entries of the bare environment that these keys may come from."""
        return reads

    def _transformed(self, data: Any) -> Any:
        return data

    def reset(self, rows: int) -> None:
        # TorchRL's own cells start from zeros when their state is missing.
        self._state = {key: zero.new_zeros(rows, *zero.shape) for key, zero in self._zero_state.items()}
        self._starts = True

    def step(self, step: Step) -> Outputs:
        try:
            data = self._call(step)
        except RuntimeError:
            # A module does not state its layout. If it cannot take the bundle's images, they may be turned.
            if self._channels_last or all(feed.ndim < 4 for feed in step):
                raise
            self._channels_last = True
            data = self._call(step)
        self._state, self._starts = {read: data[write] for read, write in self._carried.items()}, False
        if self.lacks_head and self._options.head:  # The scores must not be taken for a one-hot action.
            return {ACTION: data[self._action].numpy()}
        scores = (data.get((*self._action[:-1], name), None) for name in one_hot.SCORES)
        chosen_from = next((entry for entry in scores if entry is not None), None)
        return {ACTION: one_hot.as_exported(self._graph.action, data[self._action], chosen_from).numpy()}

    def _call(self, step: Step) -> Any:
        rows = len(step[0])
        groups = {group: TensorDict({}, [rows, count]) for group, count in self._agents.items()}
        data = TensorDict(groups, [rows])
        for key, feed in zip(self._inputs, step, strict=True):
            x = torch.tensor(np.moveaxis(feed, -1, -3) if self._channels_last and feed.ndim >= 4 else feed)
            data[key] = x.double() if self._double and x.is_floating_point() else x
        data = self._transformed(data)
        data[IS_INIT] = torch.full((rows, 1), self._starts)
        for key, state in self._state.items():
            data[key] = state
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC), set_recurrent_mode(False):
            return self._module(data)

    def _match_inputs(self, path: Path) -> list[Key]:
        """The module's key for each input but the state. Any other key is missing, which it may not mind."""
        graph = self._graph
        keys = [key for key in as_keys(self._module.in_keys) if key not in (IS_INIT, *self._carried)]
        keys = self._sources(keys)
        # A mask may have any name, but is read after the observation.
        keys.sort(key=lambda key: ("mask" in key[-1], key[-1] == "action_mask"))
        if graph.takes_dict:
            found = [key for port in graph.observations for key in keys if port.name in _public_names(key)]
        else:
            found = keys[:1]
        others = [key for key in keys if key not in found]
        found += others[-1:] if graph.mask else []
        names = [port.name for port in graph.inputs if port.role != "state"]
        if len(found) != len(names):
            raise OptionError(
                f"{path} reads {['.'.join(key) for key in keys]}, and the bundle takes {names}.",
                "Give the checkpoint that the bundle was extracted from.",
            )
        return found


def _with_keys(module: Any, options: Options) -> Any:
    """A plain module, as TorchRL's collectors would call it."""
    if hasattr(module, "in_keys"):
        return module
    if isinstance(module, torch.nn.Sequential) and all(hasattr(part, "in_keys") for part in module):
        return TensorDictSequential(*module)
    return PlainModule(module, options).with_keys()


def _acting_part(module: Any, action: Key) -> Any:
    """The module, without a critic or another group that would need inputs of its own."""
    if not isinstance(module, TensorDictSequential) or isinstance(module.module, torch.nn.ModuleDict):
        return module
    if not can_be_split(module):
        return module
    key = action[0] if len(action) == 1 else action
    part = TensorDictSequential(*module.module).select_subsequence(out_keys=[key])
    return part if set(as_keys(part.in_keys)) < set(as_keys(module.in_keys)) else module


def _public_names(key: Key) -> set[str]:
    """The names that a port for this key may have: with or without its group, and `observation`."""
    tails = [key, key[1:]]
    tails += [tuple(part for part in tail if part != "observation") for tail in tails]
    return set(map(".".join, tails))
