"""The new stack's connector pipelines: from the environment to a module, and back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rebuild.containers.arrays import as_int
from rebuild.containers.records import Record, describe, expect
from rebuild.errors import CheckpointError, UnsupportedError, listed
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observed
from rebuild.readers.common.spaces import Box, Leaf, read_leaf, space_kind
from rebuild.readers.rllib import observations, spaces
from rebuild.readers.rllib.actions import ActionScaling
from rebuild.readers.rllib.layout import CONSTRUCTOR, WHOLE, Checkpoint
from rebuild.readers.rllib.observations import Filter, Parts
from rebuild.readers.rllib.saved import DESCRIBE, ray_name, refuse, refuse_custom, refuse_early_stack
from rebuild.readers.rllib.spaces import Tree

T = TypeVar("T")

# The second is for an algorithm with no local env runner, and the third for one that learns offline.
_RUNNERS = ("env_runner/", "", "eval_env_runner/")
_INBOUND, _OUTBOUND = "env_to_module_connector/", "module_to_env_connector/"

# These connectors only move data about.
_PLUMBING = frozenset((
    "AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch",
    "AgentToModuleMapping", "BatchIndividualItems", "NumpyToTensor", "GetActions", "TensorToNumpy",
    "UnBatchToIndividualItems", "ModuleToAgentUnmapping", "RemoveSingleTsTimeRankFromBatch",
    "ListifyDataForVectorEnv",
))  # fmt: skip


@dataclass(frozen=True)
class Flatten:
    """The FlattenObservations connector, with the keys that it removes."""

    dropped: tuple[str, ...]

    def kept(self, leaves: Mapping[spaces.LeafPath, T]) -> list[T]:
        return [leaf for path, leaf in leaves.items() if not (path and path[0] in self.dropped)]


@dataclass(frozen=True)
class Stack:
    """The FrameStacking connector."""

    frames: int


@dataclass(frozen=True)
class Route:
    """All that lies between one agent and its module."""

    observation: Tree
    steps: tuple[Flatten | Filter | Stack, ...]
    scaling: ActionScaling

    def observe(self, builder: Builder, notes: Notes) -> Value:
        """Declare the inputs, and give what the module sees."""
        has_images = not any(isinstance(step, Flatten) for step in self.steps)
        parts = observations.declare(builder, self.observation, notes, has_images)
        for step in self.steps:
            if isinstance(step, Flatten):
                flat = concat([observations.encoded(part, False).flatten() for part in step.kept(parts)])
                parts = {(): Observed.of_floats(flat)}
                notes.built_in.append("flattening of the observation")
            elif isinstance(step, Stack):
                parts = {(): Observed.of_floats(_stacked(builder, _only(parts), step.frames))}
                notes.built_in.append(f"stacking of the last {step.frames} frames, kept in the state")
            else:
                parts = step(parts, notes)
        return _only(parts)

    def shape(self) -> tuple[int, ...] | None:
        """The shape of what the module sees, unless that is a Dict or a Tuple."""
        shape = self.observation.only.shape if self.observation.only else None
        for step in self.steps:
            if isinstance(step, Flatten):
                shape = (sum(map(spaces.flat_size, step.kept(self.observation.leaves))),)
            elif isinstance(step, Stack) and shape:
                shape = (*shape[:-1], step.frames)
        return shape

    def signature(self) -> object:
        """A hashable key that is equal for routes that compute the same."""
        leaves = tuple(
            (path, spaces.signature(x, bounds=False)) for path, x in self.observation.leaves.items()
        )
        steps = tuple(step.signature() if isinstance(step, Filter) else step for step in self.steps)
        return leaves, steps, spaces.signature(self.scaling.space)


def read_route(checkpoint: Checkpoint, observation: Tree, action: Leaf, notes: Notes) -> Route:
    """The route of the module that has these spaces."""
    runner = _runner(checkpoint)
    if runner is None:
        return _default_route(checkpoint, observation, action)
    if runner:
        cls = checkpoint.constructor(runner)[0]
        if not (ray_name(cls, "env") or ray_name(cls, "offline")):
            refuse_custom(f"The env runner {describe(cls)}")
    (raw, _), inbound = _pipeline(checkpoint, runner + _INBOUND)
    (_, final), outbound = _pipeline(checkpoint, runner + _OUTBOUND)
    scaling = _action_scaling(outbound, action)
    transforms = _transforms(inbound)
    filters = read_filters(checkpoint) if "MeanStdFilter" in transforms else {}
    is_multi_agent = any(name == "AgentToModuleMapping" for name, _ in inbound)
    for name, settings in transforms.items():
        if settings.get("as_learner_connector") or bool(settings.get("multi_agent")) != is_multi_agent:
            refuse(f"{name} with these values of multi_agent and as_learner_connector")

    def route(agent: Any, raw: Any, final: Any) -> Route:
        steps = _steps(transforms, filters, agent)
        seen = spaces.from_record(raw, "the observation space") if transforms else observation
        space = action if final is None else spaces.action_leaf(spaces.from_record(final, "the action space"))
        return Route(seen, steps, replace(scaling, space=space))

    if not is_multi_agent:
        if None in filters and checkpoint.has_state(f"{runner}state"):
            steps = checkpoint.state(f"{runner}state").get("num_env_steps_sampled_lifetime")
            filters[None].check_seen_enough(steps, notes)
        return route(None, raw, final)
    if space_kind(final) != "Dict" or space_kind(raw) != "Dict":
        if transforms:
            refuse(f"{listed(transforms)} without a space for each agent")
        return route(None, raw, None)
    agents = [agent for agent, space in final["spaces"].items() if _acts_alike(space, action)]
    routes = {agent: route(agent, raw["spaces"][agent], final["spaces"][agent]) for agent in agents}
    shape = observation.only.shape if observation.only else None
    routes = {agent: found for agent, found in routes.items() if found.shape() == shape}
    return _common_route(checkpoint, routes, action, notes)


def read_filters(checkpoint: Checkpoint) -> dict[Any, Filter]:
    """The filter of each agent. A single agent's filter is under None."""
    stem = f"{_runner(checkpoint) or ''}{_INBOUND}MeanStdFilter/state"
    saved = checkpoint.state(stem) if checkpoint.has_state(stem) else {}
    return {agent: Filter.read(state) for agent, state in saved.items()}


def _runner(checkpoint: Checkpoint) -> str | None:
    return next((runner for runner in _RUNNERS if runner + _INBOUND + CONSTRUCTOR in checkpoint), None)


def _default_route(checkpoint: Checkpoint, observation: Tree, action: Leaf) -> Route:
    """An algorithm that learns offline saves no connectors, but its settings tell whether it has any."""
    _, arguments, keywords = checkpoint.constructor("")
    config = arguments[0] if arguments else keywords.get("config")
    config = config.attributes if isinstance(config, Record) else expect(config, dict, "the settings")
    if config.get("_is_online", True):
        raise CheckpointError(f"This RLlib checkpoint has no env_runner/{_INBOUND}{CONSTRUCTOR}.", WHOLE)
    for setting in ("_env_to_module_connector", "_module_to_env_connector"):
        if config[setting] is not None:
            refuse_custom(f"{setting[1:]}, whose connectors were not saved,")
    return Route(observation, (), ActionScaling.from_settings(action, config))


def _pipeline(checkpoint: Checkpoint, folder: str) -> tuple[list[Any], list[tuple[str, dict[str, Any]]]]:
    """The observation and action spaces of a pipeline, and its connectors' names and settings."""
    pipeline, given, keywords = checkpoint.constructor(folder)
    _connector_name(pipeline)
    if "connectors" not in keywords:
        refuse_early_stack("a Ray that does not save the order of its connectors")
    return given, [
        (_connector_name(cls), expect(settings, dict, "a connector"))
        for cls, _, settings in keywords["connectors"]
    ]


def _connector_name(cls: Any) -> str:
    if not (name := ray_name(cls, "connectors")):
        refuse_custom(f"The connector {describe(cls)}")
    return name.lstrip("_")


def _transforms(inbound: list[tuple[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The connectors that change the observation, in order."""
    transforms: dict[str, dict[str, Any]] = {}
    taken_by = ""
    for name, settings in inbound:
        if name in ("FlattenObservations", "MeanStdFilter", "FrameStacking"):
            if taken_by or name in transforms:
                refuse(f"The connector {name} after {taken_by or 'another of its kind'}")
            transforms[name] = settings
        elif name not in _PLUMBING:
            refuse(f"The connector {name}")
        if name in ("AddObservationsFromEpisodesToBatch", "FrameStacking"):
            taken_by = name
    return transforms


def _steps(
    transforms: Mapping[str, dict[str, Any]], filters: Mapping[Any, Filter], agent: Any
) -> tuple[Flatten | Filter | Stack, ...]:
    steps: list[Flatten | Filter | Stack] = []
    for name, settings in transforms.items():
        if name == "MeanStdFilter":
            if agent not in filters:
                raise CheckpointError("This RLlib checkpoint lacks the state of its MeanStdFilter.", WHOLE)
            steps.append(filters[agent])
        elif name == "FrameStacking":
            steps.append(Stack(as_int(settings["num_frames"], "num_frames")))
        elif agent is None or settings.get("agent_ids") is None or agent in settings["agent_ids"]:
            steps.append(Flatten(tuple(map(str, settings.get("keys_to_remove") or ()))))
    return tuple(steps)


def _action_scaling(outbound: list[tuple[str, dict[str, Any]]], action: Leaf) -> ActionScaling:
    scaling = ActionScaling(action, normalize=False, clip=False)
    for name, settings in outbound:
        if name == "NormalizeAndClipActions":
            # Each starts again from the module's own action, so the last one that does anything decides.
            if settings["normalize_actions"] or settings["clip_actions"]:
                scaling = ActionScaling.from_settings(action, settings)
        elif name not in _PLUMBING:
            refuse(f"The connector {name}")
    return scaling


def _acts_alike(saved: Any, action: Leaf) -> bool:
    """Whether an agent's action space is the module's, but for its bounds."""
    if space_kind(saved) != type(action).__name__:
        return False
    own = read_leaf(saved, "an agent's action space")
    return own.shape == action.shape if isinstance(own, Box) else own == action


def _common_route(checkpoint: Checkpoint, routes: dict[Any, Route], action: Leaf, notes: Notes) -> Route:
    """Which agents a module plays is decided by code, so all that it might play must be treated alike."""
    if not routes:
        raise UnsupportedError("The spaces of no agent fit this module.", DESCRIBE)
    own = spaces.signature(action)
    likely = {
        agent: route for agent, route in routes.items() if spaces.signature(route.scaling.space) == own
    } or routes
    if len({route.signature() for route in likely.values()}) > 1:
        raise UnsupportedError(
            f"The agents {listed(likely)} all fit this module, but differ in their spaces or their "
            "MeanStdFilter statistics, and only the code of policy_mapping_fn tells which of them it plays.",
            DESCRIBE,
        )
    # An agent with other bounds is taken to be played by a module that has those, if there is one.
    unplayed = [
        agent
        for agent, route in routes.items()
        if agent not in likely and not _has_module_for(checkpoint, route.scaling.space)
    ]
    if unplayed and next(iter(likely.values())).scaling.uses_bounds:
        notes.doubt(
            "bounds",
            f"Actions have the module's own bounds, which are those of {listed(likely)}. The module seems to "
            f"play {listed(unplayed)} too, whose bounds differ, and whose action would be wrong.",
            "For an agent with other bounds, describe the policy with --architecture FILE.",
        )
    elif len(likely) < len(routes):
        notes.built_in.append(f"the action bounds of {listed(likely)}")
    return next(iter(likely.values()))


def _has_module_for(checkpoint: Checkpoint, action: Leaf) -> bool:
    """Whether some module has this very action space."""
    folders = (folder for folder in checkpoint.policies.values() if folder + CONSTRUCTOR in checkpoint)
    saved = (checkpoint.constructor(folder)[2].get("action_space") for folder in folders)
    alike = (read_leaf(space, "a module's action space") for space in saved if _acts_alike(space, action))
    return spaces.signature(action) in map(spaces.signature, alike)


def _only(parts: Parts) -> Value:
    if () not in parts or not isinstance(parts[()].space, Box):
        refuse("An observation that is not a Box, without the FlattenObservations connector,")
    return parts[()].value


def _stacked(builder: Builder, frame: Value, frames: int) -> Value:
    """The last frames, oldest first, with zeros before the episode's start."""
    if frame.rank != 3 or frame.shape[-1] != 1:
        refuse(f"FrameStacking of {frame.type}")
    if frames == 1:
        return frame
    earlier = builder.state(*frame.shape[:2], frames - 1)
    stacked = concat([earlier, frame])
    builder.update(earlier, stacked.slice(1, frames))
    return stacked
