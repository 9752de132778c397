"""What the env.yaml of Isaac Lab and of mjlab share: the terms of their observation managers."""

import re
from collections.abc import Sequence
from typing import Any

from rebuild.controller.description import (
    COMMAND,
    JOINT_TERMS,
    SENSORS,
    ActionTerm,
    Group,
    HistoryOrder,
    Selection,
    TargetType,
    Term,
    TermKind,
)
from rebuild.errors import CheckpointError, UnsupportedError, listed
from rebuild.readers.robots import terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.joints import Robot
from rebuild.readers.robots.controller.record import (
    MJLAB_STILL_BELOW,
    SINE_AND_COSINE,
    Record,
    frames,
    interval,
    numbers,
    positive,
    texts,
)

SENSOR = "the sensor"
"""How `Term.function` starts for a sensor of mjlab's XML."""

_STOCK = re.compile(r"(isaaclab|isaaclab_experimental|omni\.isaac\.lab|mjlab)\.envs\.mdp[\w.]*[.:](\w+)")
_KINDS: dict[str, TermKind] = {
    "base_ang_vel": "base_ang_vel", "base_lin_vel": "base_lin_vel", "projected_gravity": "projected_gravity",
    "joint_pos": "joint_pos", "joint_pos_rel": "joint_pos_rel", "joint_vel": "joint_vel",
    "joint_vel_rel": "joint_vel", "last_action": "last_action",
}  # fmt: skip
_PARAMETERS = {"asset_cfg", "action_name", "biased"}
_UNITREE_PHASES = {
    "unitree_rl_lab.tasks.locomotion.mdp.observations:gait_phase": {"period"},
    "mjlab.tasks.velocity.mdp.observations.phase": {"period", "command_name"},
    "src.tasks.velocity.mdp.observations.phase": {"period", "command_name"},
}
"""The functions that deploy.yaml's `gait_phase` stands for, with their parameters."""

_TERM_KEYS = (
    "func", "params", "noise", "clip", "scale", "history_length", "flatten_history_dim", "delay_min_lag",
    "delay_max_lag", "delay_per_env", "delay_hold_prob", "delay_update_period", "delay_per_env_phase",
)  # fmt: skip
_GROUP_KEYS = (
    "terms", "concatenate_terms", "concatenate_dim", "enable_corruption", "history_length",
    "flatten_history_dim", "history_order", "nan_policy", "nan_check_per_term",
)  # fmt: skip
_COMMAND_SIZES = {
    frozenset({"lin_vel_x", "lin_vel_y", "ang_vel_z"}): 3,
    frozenset({"pos_x", "pos_y", "pos_z", "roll", "pitch", "yaw"}): 7,
}
"""By the ranges that a command is drawn from, since mjlab does not record its class."""


def stock_name(function: Any) -> str | None:
    """The name of a function or class of the library's own. A task's module may reuse such a name."""
    return found[2] if (found := _STOCK.fullmatch(str(function))) else None


class ManagerRecord(Record):
    def __init__(self, file: Config, robot: Robot, groups: Sequence[str]) -> None:
        """`groups` are those that the policy reads, if the run's config names them."""
        super().__init__(file, robot)
        self._groups = groups
        drivers = (term.get("asset_name") or term.get("entity_name") for term in self._action_terms())
        self.asset = next((name for name in drivers if isinstance(name, str)), "robot")
        """The robot's name in the scene."""

    def _action_terms(self) -> list[terms.Section]:
        return list(terms.listed_under(self.file.values, "actions").values())

    @property
    def articulation(self) -> Config:
        """The robot's own settings. A direct task has them outside the scene."""
        places = (("scene", "entities", self.asset), ("scene", self.asset), ("robot",), ("robot_cfg",))
        return next(
            (self.file.section(*path) for path in places if terms.at(self.file.values, *path)), Config()
        )

    def idles_at_zero(self) -> bool:
        """The simulator's targets start as zeros. Isaac Lab's reset can be told to set them to the pose."""
        events = terms.listed_under(self.file.values, "events").values()
        sets_targets = any(terms.at(event, "params").get("reset_joint_targets") for event in events)
        return bool(self._action_terms()) and not sets_targets

    def period(self) -> float | None:
        simulation = self.file.section("sim")
        step = positive(simulation, "dt") or positive(simulation.section("mujoco"), "timestep")
        steps = positive(self.file, "decimation")
        return float(f"{step * steps:.12g}") if step and steps else None

    def observation(self) -> tuple[Group, ...] | None:
        if not (observations := self.file.section("observations")):
            return None
        chosen = self._groups or [name for name in ("actor", "policy") if observations.get(name)][:1]
        if missing := [name for name in chosen or ["policy"] if not observations.get(name)]:
            raise CheckpointError(
                f"The policy reads the observation group {missing[0]!r}, but {self.file.file} has only "
                f"{listed(observations.values)}.",
                "Give the env.yaml of this very run, with its agent.yaml beside it.",
            )
        groups = {name: observations.section(name) for name in chosen}
        own = {name: _terms_of(group) for name, group in groups.items()}
        every = [(key, term) for found in own.values() for key, term in found.items()]
        commands = {str(term.get("params")) for _, term in every if _is_command(term)}
        result = tuple(self._group(name, groups[name], own[name], len(commands) == 1) for name in chosen)
        self._check_inputs([term for group in result for term in group.terms], [term for _, term in every])
        return result

    def _group(self, name: str, group: Config, own: dict[str, Config], has_one_command: bool) -> Group:
        self.require_known(group, (*_GROUP_KEYS, *own), "observation")
        # A group's history replaces that of each term.
        holders = [group if group.get("history_length") is not None else term for term in own.values()]
        lengths = [frames(holder, "history_length") for holder in holders]
        found = tuple(
            self._term(key, term, length, has_one_command)
            for (key, term), length in zip(own.items(), lengths, strict=True)
        )
        if (order := _history_order(group, holders, lengths)) is None:
            problem = (
                f"rebuild does not know how the group {name} in {group.file} joins its terms and frames."
            )
            self.cannot_build(problem, "observation")
        return Group(name=name, terms=found, history_order=order)

    def _term(self, key: str, term: Config, history: int, has_one_command: bool) -> Term:
        self.require_known(term, _TERM_KEYS, "observation")
        self.imitates_delay |= bool(term.get("delay_max_lag"))
        self.check_term(term)
        parameters, function = term.section("params"), stock_name(term.get("func"))
        scale = numbers(term, "scale")
        common: dict[str, Any] = {"clip": interval(term, "clip"), "history": history}
        common["scale"] = 1.0 if scale is None else scale
        asset = parameters.section("asset_cfg")
        is_stock = parameters.values.keys() <= _PARAMETERS and asset.get("name", "robot") == self.asset
        if function == "last_action":
            return Term(name=key, kind="last_action", action=parameters.text("action_name") or None, **common)
        if function in _KINDS and is_stock:
            kind = _KINDS[function]
            if function == "joint_vel_rel":
                self.require_no_default_speed("observation")
            return Term(
                name=key, kind=kind, joints=self._joints(asset) if kind in JOINT_TERMS else None, **common
            )
        source, size = str(term.get("func")), None
        rests = "command_name" in parameters.values
        # A fork whose command has more numbers decides for itself which of them make the phase rest.
        is_plain = not rests or self._command_size(parameters) == 3
        if parameters.values.keys() == _UNITREE_PHASES.get(source) and is_plain:
            parameters.require("the task", "period")
            common |= {"period": positive(parameters, "period"), "shifts": SINE_AND_COSINE}
            return Term(name=key, kind="phase", still_below=MJLAB_STILL_BELOW if rests else None, **common)
        if _is_command(term):
            key, size = COMMAND if has_one_command else key, self._command_size(parameters)
            source = f"the command {parameters.text('command_name')}"
        elif function == "builtin_sensor":
            source = f"{SENSOR} {parameters.text('sensor_name')}"
            size = 3 if key in SENSORS[:2] else None
        return Term(name=key, kind="input", function=source, size=size, **common)

    def _command_size(self, parameters: Config) -> int | None:
        ranges = terms.at(self.file.values, "commands", str(parameters.values.get("command_name")), "ranges")
        return _COMMAND_SIZES.get(frozenset(ranges.keys() - {"heading"}))

    def check_term(self, term: Config) -> None:
        """Note any setting of an observation's term that some releases of the library ignore."""

    def pose_spread(self) -> float:
        """How far an event at start-up, such as BeyondMimic's, moves each environment's default pose."""
        events = terms.listed_under(self.file.values, "events").values()
        moves = (terms.at(x, "params") for x in events if "joint_default_pos" in str(x.get("func")))
        ends = (interval(Config(dict(x), self.file.file), "pos_distribution_params") or () for x in moves)
        return max((abs(end or 0) for pair in ends for end in pair), default=0.0)

    def _joints(self, asset: Config) -> Selection:
        if not (patterns := texts(asset, "joint_names")):
            return self.indexed(asset)
        return self.robot.select(patterns, asset.flag("preserve_order"), asset.place("joint_names"))

    def _check_inputs(self, found: list[Term], records: list[Config]) -> None:
        """An input is known by its name alone, so that name must mean one thing."""
        meanings: dict[str, str] = {}
        kinds = {str(term.kind) for term in found}
        for term, record in zip(found, records, strict=True):
            if term.kind != "input":
                continue
            meaning = f"{record.get('func')} {record.get('params')}"
            # mjlab reads the gyro and the base's velocity from the sensors in the robot's XML.
            is_base_sensor = term.name in SENSORS[:2] and stock_name(record.get("func")) == "builtin_sensor"
            is_taken = term.name in SENSORS and (not is_base_sensor or term.name in kinds)
            if is_taken or meanings.setdefault(term.name, meaning) != meaning:
                rival = "sensor" if is_taken else "other term"
                problem = (
                    f"The term {term.name} in {self.file.file} is {term.function}, which your program must "
                    f"compute. But as an input it would be taken for the {rival} of that name."
                )
                advice = (
                    f"Give the term another key in {self.file.file}. The export takes it under that name."
                )
                self.obstacles.append(UnsupportedError(problem, advice))

    def action(self) -> tuple[ActionTerm, ...] | None:
        actions = self.file.section("actions")
        keys = terms.listed_under(self.file.values, "actions")
        return tuple(self.action_term(str(key), actions.section(key)) for key in keys) or None

    def action_term(self, key: str, term: Config) -> ActionTerm:
        raise NotImplementedError

    def joint_action(self, key: str, type: TargetType, term: Config, joints: Selection) -> ActionTerm:
        offset = self.per_joint(term, "offset", joints, 0.0)
        # The default replaces the offset: the pose for positions, and the default speed for velocities.
        if type != "effort" and term.flag("use_default_offset"):
            offset = None if type == "position" else 0.0
            if type == "velocity":
                self.require_no_default_speed("action")
        return self.scaled_action(key, type, term, joints, offset)

    def require_no_default_speed(self, part: str) -> None:
        speeds = self.articulation.section("init_state", "joint_vel")
        if any(speeds.number(pattern, 0) for pattern in speeds.values):
            problem = f"The default speeds, {speeds.path[:-1]} in {self.file.file}, are not all zero."
            self.cannot_build(problem, part)


def _is_command(term: Config) -> bool:
    return stock_name(term.get("func")) == "generated_commands"


def _terms_of(group: Config) -> dict[str, Config]:
    holder = group.section("terms") or group
    return {str(key): holder.section(key) for key, term in holder.values.items() if "func" in terms.at(term)}


def _history_order(group: Config, holders: list[Config], lengths: list[int]) -> HistoryOrder | None:
    """`holders` have the settings of each term's history."""
    if not group.flag("concatenate_terms", True):
        return None
    # Terms that keep an axis for their frames are joined frame by frame.
    has_axis = [bool(x.get("history_length")) and not x.flag("flatten_history_dim", True) for x in holders]
    if any(has_axis):
        is_plain = all(has_axis) and len(set(lengths)) == 1 and group.get("concatenate_dim", -1) == -1
        return "time" if is_plain else None
    if (order := group.get("history_order", "term")) == "time" and group.get("history_length"):
        return "time"
    # Isaac Lab orders by time only where the group itself has the history.
    return "term" if order in ("term", "time") else None
