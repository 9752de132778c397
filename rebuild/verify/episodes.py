"""`verify --env`: seeded Gymnasium episodes."""

import contextlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking.actors import Actor, Episode
from rebuild.checking.agreement import UNBOUNDED
from rebuild.errors import OptionError, blaming
from rebuild.graph import feeds
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array, Input, Port
from rebuild.live.loading import importing_from_here, quietly
from rebuild.packages import needing_packages
from rebuild.verify.comparing import Comparer
from rebuild.verify.report import BUNDLE
from rebuild.verify.surroundings import Surroundings

_EPISODES = 5
_PAIRED_EPISODES = 20
"""The count for rounded weights, whose returns enter the verdict. Actions are compared in the first five."""
_MOST_STEPS = 2000


class _Played(NamedTuple):
    episode: Episode
    actions: Array
    total_reward: float
    ended: bool


class Environment:
    def __init__(self, name: str, env: Any, graph: Graph, to_theirs: Callable[[Array], Array]) -> None:
        self.name, self._env, self._graph, self._to_theirs = name, env, graph, to_theirs

    def play(self, actor: Actor, seed: int) -> _Played:
        env, space = self._env, self._env.action_space
        episode: Episode = []
        actions, total, ended = [], 0.0, False
        actor.reset(1)
        with self._blaming():
            obs, _ = env.reset(seed=seed)
        while not ended and len(episode) < _MOST_STEPS:
            with self._blaming():
                step, _ = feeds.prepare(self._graph, obs, None, None, self._mask())
            # Copies, since an environment may write its next observation into the same array.
            episode.append([feed.copy() for feed in (step[:-1] if self._graph.state else step)])
            actions.append(actor.step(episode[-1])[ACTION])
            action = self._to_theirs(actions[-1]).reshape(space.shape).astype(space.dtype)
            with self._blaming():
                obs, reward, terminated, truncated, _ = env.step(action[()])
                total, ended = total + float(reward), bool(terminated or truncated)
        return _Played(episode, np.concatenate(actions), total, ended)

    def _mask(self) -> Array | None:
        if self._graph.mask is None:
            return None
        return np.reshape(self._env.get_wrapper_attr("action_masks")(), self._graph.mask.shape)

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        return blaming(OptionError, f"The environment {self.name} failed")


@contextlib.contextmanager
def open_environment(name: str, bundle: Bundle) -> Iterator[Environment]:
    """The environment, if its spaces are the policy's."""
    with needing_packages(OptionError, "--env"):
        gymnasium = import_module("gymnasium")
    advice = "Give a registered Gymnasium ID, or MODULE:ID if importing your module registers it."
    with importing_from_here(), quietly():
        with blaming(OptionError, f"The environment {name} could not be made", advice):
            env = gymnasium.make(name)
        with contextlib.closing(env):
            # The environment of training takes the action as it was before any scaling.
            graph, surroundings = bundle.graph, Surroundings(bundle)
            is_unscaled = _fits(surroundings.inside.action, env.action_space, gymnasium.spaces)
            action = surroundings.inside.action if is_unscaled else graph.action
            if misfit := _misfit(graph, action, env, gymnasium.spaces):
                raise OptionError(
                    f"The spaces of {name} differ from the policy's: {misfit}.",
                    "Give the environment that it was trained in. No wrapper is added to it.",
                )
            yield Environment(name, env, graph, surroundings.unscaled if is_unscaled else np.asarray)


def run_episodes(environment: Environment, comparer: Comparer, say: Callable[[str], None]) -> None:
    """The reference acts, and each subject is asked what it would have done. Then each plays for itself."""
    report, name = comparer.report, environment.name
    returns, cut_short = report.returns, False
    count = _PAIRED_EPISODES if comparer.rounded and comparer.library else _EPISODES
    for seed in range(count):
        say(f"{name}: episode {seed + 1} of {count}")

        def play_alone(subject: str, actor: Actor, seed: int = seed) -> None:
            total = environment.play(actor, seed).total_reward
            returns.setdefault(subject, []).append(total)

        played = environment.play(comparer.library or comparer.bundle, seed)
        returns.setdefault(report.reference, []).append(played.total_reward)
        cut_short |= not played.ended
        if seed < _EPISODES:
            comparer.judge(name, [played.episode], played.actions)
        if comparer.library:
            play_alone(BUNDLE, comparer.bundle)
        comparer.with_each_export(play_alone)
    if cut_short:
        report.notes.append(f"Episodes of {name} were stopped after {_MOST_STEPS} steps.")


def _misfit(graph: Graph, action: Port, env: Any, spaces: Any) -> str:
    """How the environment's spaces differ from the graph's. Empty if they do not."""
    space, keys = env.observation_space, [port.name for port in graph.observations]
    if graph.takes_dict and not (isinstance(space, spaces.Dict) and set(keys) <= set(space.spaces)):
        return f"its observation is {space}, and the policy takes a Dict with the keys {keys}"
    if graph.mask and not env.has_wrapper_attr("action_masks"):
        return "it has no method action_masks, and the policy takes a mask"
    pairs: list[tuple[str, Port, Any]] = [
        (f"observation {port.name!r}", port, space[port.name])
        if graph.takes_dict
        else ("observation", port, space)
        for port in graph.observations
    ]
    for what, port, leaf in [*pairs, ("action", action, env.action_space)]:
        if not _fits(port, leaf, spaces):
            low, high = (
                np.array2string(bound.ravel(), threshold=6, formatter={"all": "{:g}".format})
                for bound in port.bounds()
            )
            text = f"its {what} is {leaf}, and the policy's is {port.type} from {low} to {high}"
            return " ".join(text.split())
    return ""


def _fits(port: Port, leaf: Any, spaces: Any) -> bool:
    if isinstance(leaf, spaces.Box):
        theirs = [leaf.low, leaf.high]
    elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        theirs = [leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1]
    elif isinstance(leaf, spaces.MultiBinary):
        theirs = [np.zeros(leaf.shape), np.ones(leaf.shape)]
    else:
        return False
    if isinstance(port, Input) and port.other_layout and leaf.shape == port.other_layout[0]:
        theirs = [bound.transpose(port.other_layout[1]) for bound in theirs]
    if np.shape(theirs[0]) != port.shape or (port.is_discrete and leaf.dtype.kind == "f"):
        return False
    # A bound that the checkpoint does not record cannot differ.
    pairs = zip(port.bounds(), theirs, strict=True)
    return all((np.isclose(ours, bound) | (np.abs(ours) > UNBOUNDED)).all() for ours, bound in pairs)
