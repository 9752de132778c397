"""What a BenchMARL experiment has around a policy: its groups, and its task's transforms."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.live.torchrl.environments import as_keys, is_input, remembers, unwrapped
from rebuild.readers.torchrl.modules import Key


@dataclass(frozen=True)
class Transforms:
    """All of them are applied, where a trace picks those that it takes the policy to need."""

    chain: list[Any]
    blank: Any
    """One step of the bare environment, in zeros."""
    observed: list[Key]
    """The group's entries in it."""

    @classmethod
    def of(cls, path: Path, env: Any, group: str) -> "Transforms | None":
        base, chain = unwrapped(env)
        chain = [transform.eval() for transform in chain if not is_input(transform)]
        if names := [type(transform).__name__ for transform in chain if remembers(transform)]:
            raise UnsupportedError(
                f"The task of {path} has a {names[0]}, whose result depends on earlier observations.",
                "No bundle has that built in, so it cannot act like the library. Leave out --against.",
            )
        if not chain:
            return None
        keys = as_keys(base.full_observation_spec.keys(True, True))
        return cls(
            chain, base.fake_tensordict().reshape(-1)[0]["next"], [key for key in keys if key[0] == group]
        )

    def __str__(self) -> str:
        return ", ".join(type(transform).__name__ for transform in self.chain)

    def sources(self, reads: list[Key]) -> list[Key]:
        """The bare environment's entries, with the likeliest sources of the keys `reads` first."""
        for transform in reversed(self.chain):
            if set(as_keys(transform.out_keys)) & set(reads):
                reads = [*as_keys(transform.in_keys), *reads]
        present = as_keys(self.blank.keys(True, True))
        return [key for key in as_keys([*reads, *self.observed]) if key in present]

    @torch.no_grad()
    def __call__(self, given: Any) -> Any:
        data = self.blank.expand(len(given)).clone()
        for key, entry in given.items(True, True):
            data[key] = entry.to(data[key].dtype)
        for transform in self.chain:
            data = transform._step(data.empty(), data)
        return data


def choose_group(path: Path, experiment: Any, graph: Graph, given: str | None) -> str:
    groups = list(experiment.group_map)
    fitting = [group for group in groups if given in (None, group)]
    if len(fitting) > 1:
        shapes, specs = sorted(port.shape for port in graph.observations), experiment.observation_spec
        fitting = [
            g for g in groups if sorted(tuple(it.shape) for it in specs[g].values(True, True)) == shapes
        ]
    if len(fitting) != 1:
        problem = (
            f"has no group {given!r}" if given else "has several groups, and shapes do not tell the bundle's"
        )
        raise OptionError(f"{path} {problem}.", f"Pass --group with one of: {', '.join(groups)}.")
    return str(fitting[0])
