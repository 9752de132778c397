"""One group's policy in a BenchMARL experiment, behind its task's transforms."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from rebuild.checking.actors import Step
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.live.loading import Loaded
from rebuild.live.torchrl import oracle
from rebuild.live.torchrl.inverse import Inverse
from rebuild.live.torchrl.transforms import after_transforms, as_keys, is_input, remembers, unwrapped
from rebuild.readers.common.keys import Key


class Oracle(oracle.Oracle):
    """Applies all of the task's transforms, whereas a trace picks those that the policy seems to need."""

    def _open(self, loaded: Loaded, group: str | None) -> tuple[Any, str]:
        experiment, path = loaded.live, loaded.source.path
        group = _choose_group(path, experiment, self._graph, group)
        policy, specs = experiment.group_policies[group], experiment.test_env.full_observation_spec_unbatched
        self._agents[group] = len(experiment.group_map[group])
        hidden = [key for key in as_keys(policy.in_keys) if key[-1].startswith("_hidden")]
        self._zero_state = {key: specs[key].zero() for key in hidden}
        subject = f"The policy of the group {group!r}, which benchmarl {version('benchmarl')} reloaded"
        self.description = f"{subject} from {path}, {oracle.MODE}."

        base, chain = unwrapped(experiment.test_env)
        self._chain = [transform.eval() for transform in chain if not is_input(transform)]
        if names := [type(transform).__name__ for transform in self._chain if remembers(transform)]:
            raise UnsupportedError(
                f"The task of {path} has a {names[0]}, whose result depends on earlier observations.",
                "No bundle has that built in, so it cannot act like the library. Leave out --against.",
            )
        if self._chain:
            self._blank = base.fake_tensordict().reshape(-1)[0]["next"]
            keys = as_keys(base.full_observation_spec.keys(True, True))
            self._observed = [key for key in keys if key[0] == group]
            listed = ", ".join(type(transform).__name__ for transform in self._chain)
            self.description += f" The task's transforms come first: {listed}."
            self.doubts.append(
                "The library applied the task's transforms. A bundle has them built in only if it was "
                "extracted with --trust-code, or from the live experiment."
            )
        self._inverse = Inverse.of(experiment.test_env, (group, "action"))
        return policy, group

    @torch.no_grad()
    def _call(self, step: Step) -> Any:
        data = super()._call(step)
        return data.set(self._action, self._inverse(data)) if self._inverse else data

    def _sources(self, reads: list[Key]) -> list[Key]:
        if not self._chain:
            return reads
        # The likeliest sources come first.
        for transform in reversed(self._chain):
            if set(as_keys(transform.out_keys)) & set(reads):
                reads = [*as_keys(transform.in_keys), *reads]
        present = as_keys(self._blank.keys(True, True))
        return [key for key in as_keys([*reads, *self._observed]) if key in present]

    @torch.no_grad()
    def _transformed(self, given: Any) -> Any:
        if not self._chain:
            return given
        data = self._blank.expand(len(given)).clone()
        for key, entry in given.items(True, True):
            data[key] = entry.to(data[key].dtype)
        return after_transforms(self._chain, data)


def _choose_group(path: Path, experiment: Any, graph: Graph, given: str | None) -> str:
    groups = list(experiment.group_map)
    fitting = [group for group in groups if given in (None, group)]
    if len(fitting) > 1:
        shapes, specs = sorted(port.shape for port in graph.observations), experiment.observation_spec
        by_group = {name: [tuple(spec.shape) for spec in specs[name].values(True, True)] for name in groups}
        fitting = [name for name in groups if sorted(by_group[name]) == shapes]
    if len(fitting) != 1:
        problem = (
            f"has no group {given!r}" if given else "has several groups, and shapes do not tell the bundle's"
        )
        raise OptionError(f"{path} {problem}.", f"Pass --group with one of: {', '.join(groups)}.")
    return str(fitting[0])
