"""What the environment did around the policy, in words. The robot's own code must do it too."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from rebuild.containers.records import Global
from rebuild.errors import listed

_MOST_TERMS = 64
_LONGEST_NOTE = 4000
_NOT_SETTINGS = (
    "func",
    "class_type",
    "noise",
    "debug_vis",
    "asset_name",
    "entity_name",
    "flatten_history_dim",
)
_ORDER = (
    "Not recorded: the order of the joints, and the size of each term. The simulator took both from the "
    "robot's asset, whose order is rarely the hardware's. Print the joint names in the simulator."
)
_NOTHING = (
    "No file here records the environment's side: the order and scale of the observation's terms, the "
    "action's scale and offset, the control period, and the order of the joints. See the task's code."
)


def notes(env: Mapping[Any, Any], deploy: Mapping[Any, Any], config: Any, groups: Sequence[str]) -> list[str]:
    """From deploy.yaml, env.yaml or Genesis's cfgs.pkl. `groups` are those that the policy reads."""
    if deploy.get("joint_ids_map"):
        found = list(_deployment(deploy))
    elif env.get("observations") or env.get("decimation"):
        found = list(_isaac_lab(env, groups))
    elif isinstance(config, list | tuple) and len(config) > 2:
        found = list(_genesis(_at(config[0]), _at(config[1])))
    else:
        return [_NOTHING]
    found.insert(
        0, "In training the environment did the steps below. Your control loop must do those not built in."
    )
    return [note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}..." for note in found]


def stacking_flags(env: Mapping[Any, Any], deploy: Mapping[Any, Any], groups: Sequence[str]) -> Iterator[str]:
    """Where every term has the same history."""
    terms = list(map(_at, _at(deploy, "observations").values()))
    terms = terms or [term for group in _groups(env, groups).values() for term in group.values()]
    counts = [term.get("history_length") for term in terms]
    if counts and isinstance(count := counts[0], int) and count > 1 and counts == [count] * len(counts):
        sizes = (
            ",".join(str(len(term["scale"])) for term in terms) if recorded_width(deploy) else "SIZE,SIZE,..."
        )
        yield f"Build the history in with --frame-stack {count} --stacked-by IsaacLab --frame-terms {sizes}."


def scaling_flags(env: Mapping[Any, Any], deploy: Mapping[Any, Any], config: Any) -> Iterator[str]:
    """Where the action is one term of joint targets, with one scale or one for each joint."""
    terms = {name: it for name, it in (_at(deploy, "actions") or _at(env, "actions")).items() if _at(it)}
    if len(terms) == 1:
        ((name, term),) = terms.items()
        if _text(term.get("class_type", name)) not in (
            "JointPositionAction",
            "JointVelocityAction",
            "JointEffortAction",
        ):
            return
        scale, offset = term.get("scale"), None if term.get("use_default_offset") else term.get("offset")
    elif isinstance(config, list | tuple) and (term := _at(config[0])):
        pose, joints = _at(term, "default_joint_angles"), term.get("joint_names") or term.get("dof_names")
        scale = term.get("action_scale")
        offset = [pose.get(str(joint)) for joint in joints] if isinstance(joints, list) else None
    else:
        return
    if given := _as_flag(scale):
        added = _as_flag(offset) or "'[...]', with the default pose in the policy's order of joints"
        clip = " The clip is not among them." * bool(term.get("clip") or term.get("clip_actions"))
        yield f"For joint targets from the export, pass --action-scale {given} --action-offset {added}.{clip}"


def _as_flag(numbers: Any) -> str:
    items = numbers if isinstance(numbers, list) else [numbers]
    if not (0 < len(items) <= 200 and all(map(_is_number, items))):
        return ""
    return _text(items[0]) if len(set(items)) == 1 else f"'[{','.join(map(_text, items))}]'"


def recorded_width(deploy: Mapping[Any, Any]) -> int | None:
    """That of the observation, where deploy.yaml has the size of every term."""
    width = 0
    for term in map(_at, _at(deploy, "observations").values()):
        scale, frames = term.get("scale"), term.get("history_length") or 1
        if not (isinstance(scale, list) and isinstance(frames, int)):
            return None
        width += len(scale) * frames
    return width or None


def _isaac_lab(env: Mapping[Any, Any], groups: Sequence[str]) -> Iterator[str]:
    """mjlab's file differs only in a few names."""
    step = _at(env, "sim").get("dt") or _at(env, "sim", "mujoco").get("timestep")
    count = env.get("decimation")
    yield from _period(step * count if _is_number(step) and _is_number(count) else None)
    for name, terms in _groups(env, groups).items():
        yield from _observations(terms, f" in {name}" if len(groups) > 1 else "")
    yield from _actions(_at(env, "actions"))
    if not _at(env, "observations"):
        scale = f" env.yaml has {it}." if (it := _settings(env, "action_scale", "action_offset")) else ""
        yield f"This task builds its observation and applies its action in its own code.{scale}"
    robot = _at(env, "scene", "robot") or _at(env, "scene", "entities", "robot") or _at(env, "robot")
    if pose := _at(robot, "init_state", "joint_pos"):
        yield f"The default pose, by patterns of joint names, and 0 elsewhere: {_text(pose)}."
    for name, drive in list(_at(robot, "actuators").items())[:_MOST_TERMS]:
        yield f"The actuators {name}: {_settings(_at(drive), 'joint_names_expr', 'stiffness', 'damping')}."
    yield _ORDER


def _groups(env: Mapping[Any, Any], groups: Sequence[str]) -> dict[str, dict[Any, Any]]:
    """The terms of each group that the policy reads. A group's history overrides its terms'."""
    found = {}
    for name in groups or [name for name in ("actor", "policy") if _at(env, "observations", name)][:1]:
        group = _at(env, "observations", name)
        shared = {} if (frames := group.get("history_length")) is None else {"history_length": frames}
        found[name] = {
            key: it | shared for key, it in (_at(group, "terms") or group).items() if "func" in _at(it)
        }
    return found


def _deployment(deploy: Mapping[Any, Any]) -> Iterator[str]:
    """unitree_rl_lab's file, in which the simulator has settled each size and the joints' order."""
    yield from _period(deploy.get("step_dt"))
    yield from _observations(_at(deploy, "observations"), "")
    yield from _actions(_at(deploy, "actions"))
    yield f"The robot's motor for each of the policy's joints, by index: {_text(deploy['joint_ids_map'])}."
    yield f"In the policy's order: {_settings(deploy, 'default_joint_pos')}."
    yield f"In the motors' order: {_settings(deploy, 'stiffness', 'damping')}."


def _genesis(env: Mapping[Any, Any], observation: Mapping[Any, Any]) -> Iterator[str]:
    if joints := env.get("joint_names") or env.get("dof_names"):
        yield f"The joints, in order: {_text(joints)}."
    names = ("clip_actions", "action_scale", "default_joint_angles", "kp", "kd", "simulate_action_latency")
    if settings := _settings(env, *names):
        yield f"The action's settings: {settings}."
    if scales := _at(observation, "obs_scales"):
        yield f"The observation's scales: {_text(scales)}."
    missing = "the order of the observation's terms, the control period" + ", the order of the joints" * (
        not joints
    )
    yield f"Not recorded: {missing}, and how the settings are applied. Take them from the task's code."


def _period(seconds: Any) -> Iterator[str]:
    if _is_number(seconds) and seconds > 0:
        yield f"The policy acts every {seconds:g} s ({1 / seconds:g} Hz)."
    else:
        yield "Not recorded: the control period."


def _observations(terms: Mapping[Any, Any], where: str) -> Iterator[str]:
    yield from _terms("Observation", {key: it for key, it in terms.items() if _at(it)}, where)
    if any(_at(term).get("clip") and _at(term).get("scale") for term in terms.values()):
        yield "A term is clipped first, and then scaled."
    if any(_at(term).get("history_length") not in (None, 0, 1) for term in terms.values()):
        yield "Each term keeps its own history, oldest first. At a reset it is filled with the first frame."


def _actions(terms: Mapping[Any, Any]) -> Iterator[str]:
    yield from _terms("Action", terms := {key: it for key, it in terms.items() if _at(it)}, "")
    if any({"scale", "offset"} <= term.keys() for term in terms.values()):
        is_posed = any(term.get("use_default_offset") for term in terms.values())
        pose = " With use_default_offset, the offset is the default pose or velocity." * is_posed
        yield f"A JointPositionAction or its like gives action * scale + offset, then any clip.{pose}"


def _terms(kind: str, terms: Mapping[Any, Any], where: str) -> Iterator[str]:
    for index, (name, term) in enumerate(list(terms.items())[:_MOST_TERMS], 1):
        source = term.get("func") or term.get("class_type")
        settings = {key: it for key, it in term.items() if key not in _NOT_SETTINGS}
        # deploy.yaml has a scale for each element.
        size = [f"{len(scale)} numbers"] if isinstance(scale := term.get("scale"), list) else []
        details = [*([_text(source)] if source else []), *size, _settings(settings, *settings)]
        yield f"{kind} term {index} of {len(terms)}{where}, {name}: {'; '.join(filter(None, details))}."


def _settings(values: Mapping[Any, Any], *names: Any) -> str:
    """Those that are switched on."""
    texts = {name: _text(values[name]) for name in names if _is_on(name, values.get(name))}
    return ", ".join(f"{name} {text}" for name, text in texts.items() if text != "{}")


def _is_on(name: Any, value: Any) -> bool:
    if str(name).startswith("delay_") and not str(name).endswith("_lag"):
        return False
    return value not in (None, False, [], (), "") or (name == "scale" and value == 0)


def _text(value: Any, depth: int = 4) -> str:
    if isinstance(value, Global) or (isinstance(value, str) and re.fullmatch(r"[\w.]+:\w+", value)):
        return re.split("[.:]", str(value))[-1]
    if isinstance(value, dict) and depth:
        # In a selection of joints or bodies, only what was chosen tells anything.
        is_selection = "joint_ids" in value
        items = [
            it for it in value.items() if not is_selection or (_is_on(*it) and not it[0].endswith("_ids"))
        ]
        return f"{{{listed((f'{key}: {_text(it, depth - 1)}' for key, it in items[:200]), 200)}}}"
    if isinstance(value, list | tuple) and depth:
        if len(texts := [_text(item, depth - 1) for item in value[:200]]) > 2 and len(set(texts)) == 1:
            return f"{texts[0]} for all"
        return f"[{', '.join(texts)}]"
    return (
        f"{value:.7g}"
        if isinstance(value, float)
        else str(value)
        if isinstance(value, str | int | None)
        else "..."
    )


def _at(values: Any, *names: Any) -> Mapping[Any, Any]:
    """Empty where there is no section: a file of another shape must not stop the export."""
    for name in names:
        values = _at(values).get(name)
    return values if isinstance(values, dict) else {}


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < 1e30
