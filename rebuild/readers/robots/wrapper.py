"""What a run's wrapper does around the network. No export of the network has it."""

import math

from rebuild.controller.run_facts import RunFacts
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import clips, terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.files import RESTORE, SideFiles

_LATE_KEYS = {"clip_actions", "algorithm", "params", "trainer", "n_timesteps"}
"""A whole agent.yaml of rsl_rl, rl_games, skrl or Stable-Baselines3 has one of these."""


def read(files: SideFiles, env: Config, notes: Notes, is_bare: bool) -> RunFacts:
    """From agent.yaml and the task's own clips. `is_bare` says that the policy is only the run's network."""
    is_run = bool(env.get("decimation") or files.deploy)
    values = files.side_file("agent.yaml", holds_clips=is_run)
    agent = Config(values or {}, "agent.yaml", advice=RESTORE.format("agent.yaml"))
    sections = clips.sections(env, files.genesis)
    clips.doubt_unknown(sections, env, notes)
    observation, action = (clips.limit(sections, what) for what in ("observation", "action"))
    if terms.at(values, "params", "env"):
        own = agent.section("params", "env")
        if is_bare and (limit := own.limit("clip_actions")) not in (1, math.inf):
            seen = f"rl_games clips the network's action at 1, and then multiplies it by {limit:g}."
            notes.doubt(
                "wrappers", f"{seen} The file may lack both.", "Give the run's checkpoint in its place."
            )
        groups = own.section("obs_groups").items("obs")
        observation, action = (
            min(observation, own.limit("clip_observations")),
            min(action, own.limit("clip_actions")),
        )
    elif values is not None and (is_run or "num_steps_per_env" in values):
        clips.doubt_unapplied(agent, ["clip_actions"], notes)
        if not _LATE_KEYS & values.keys() or ("obs_groups" in values and is_run):
            clips.doubt_missing(agent, notes)
        # From rsl_rl 4 on each model has a section, and reads only the groups under that name.
        role = next((name for name in ("student", "actor") if agent.get(name)), "policy")
        groups = agent.section("obs_groups").items(role) if terms.at(values, "obs_groups") else []
        action = min(action, agent.limit("clip_actions"))
    else:
        return RunFacts((), *RunFacts((), observation, action).clips)
    return RunFacts(tuple(map(str, groups)), observation, action)


def merged(own: RunFacts, other: RunFacts, notes: Notes) -> RunFacts:
    """The facts of the policy's run, completed by those of the run that the controller's record lies in."""
    for name in ("clip_action", "clip_observation"):
        limits = getattr(own, name), getattr(other, name)
        if None not in limits and limits[0] != limits[1]:
            first, second = (f"{limit:g}" if limit < math.inf else "none" for limit in limits)
            seen = f"The policy's run has {name} {first}, and the run of the controller's record {second}."
            notes.doubt("config", seen, "Give the record of the policy's own run.")
    return own._replace(
        groups=own.groups or other.groups,
        clip_action=own.clip_action or other.clip_action,
        clip_observation=own.clip_observation or other.clip_observation,
    )
