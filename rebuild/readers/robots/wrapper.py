"""What a run's wrapper does around the network. No export of the network has it."""

import math

from msgspec.structs import replace

from rebuild.controller.description import Controller, Group
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import clips, terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.files import RESTORE, SideFiles


def described(groups: list[str], observation_limit: float, action_limit: float) -> Controller:
    """The wrapper's part of a controller: its clips, and the names of the groups that it joins."""
    return Controller(
        observation=tuple(Group(name=str(name), terms=()) for name in groups) or None,
        clip_observation=observation_limit if observation_limit < 3e38 else None,
        clip_action=action_limit if action_limit < 3e38 else None,
    )


def read(files: SideFiles, env: Config, notes: Notes) -> Controller:
    """From the agent.yaml of rsl_rl or rl_games, and from the task's own clips."""
    is_run = bool(env.get("decimation") or files.deploy)
    values = files.side_file("agent.yaml", holds_clips=is_run) or {}
    agent = Config(values, "agent.yaml", advice=RESTORE.format("agent.yaml"))
    sections = clips.sections(env, files.genesis)
    clips.doubt_unknown(sections, env, notes)
    observation, action = (clips.limit(sections, what) for what in ("observation", "action"))
    if terms.at(values, "params", "env"):
        own = agent.section("params", "env")
        groups = own.section("obs_groups").items("obs")
        return described(
            groups, min(observation, own.limit("clip_observations")), min(action, own.limit("clip_actions"))
        )
    if not (is_run or "num_steps_per_env" in values):
        return described([], observation, action)
    clips.doubt_unapplied(agent, ["clip_actions"], notes)
    clips.doubt_cut_short(agent, env, notes)
    sets = agent.section("obs_groups")
    groups = sets.items("student") or sets.items("actor") or sets.items("policy")
    return described(groups, observation, min(action, agent.limit("clip_actions", math.inf)))


def merged(of_source: Controller, of_record: Controller, notes: Notes) -> Controller:
    """The wrapper by the files beside the policy, completed by those beside the controller's record."""
    for name in ("clip_action", "clip_observation"):
        own, other = getattr(of_source, name), getattr(of_record, name)
        if own and other and own != other:
            seen = f"The policy's run has {name} {own:g}, and the run of the controller's record {other:g}."
            notes.doubt("config", seen, "Give the record of the policy's own run.")
    return replace(
        of_source,
        observation=of_source.observation or of_record.observation,
        clip_action=of_source.clip_action or of_record.clip_action,
        clip_observation=of_source.clip_observation or of_record.clip_observation,
    )
