"""What the environment did around the policy, in words. The robot's own code must do it too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from rebuild.errors import listed
from rebuild.readers.robots import terms
from rebuild.readers.robots.terms import Section, at

_MOST_TERMS = 64
_LONGEST_NOTE = 4000
_NOT_SETTINGS = (
    "func", "class_type", "noise", "debug_vis", "asset_name", "entity_name", "flatten_history_dim",
)  # fmt: skip
_JOINT_ACTIONS = ("JointPositionAction", "JointVelocityAction", "JointEffortAction")


def facts(env: Section, deploy: Section, genesis: Sequence[Section], groups: Sequence[str]) -> list[str]:
    """Notes from deploy.yaml, env.yaml or Genesis's cfgs.pkl. The policy reads the observation `groups`."""
    if deploy.get("joint_ids_map"):
        found = _deployment(deploy)
    elif env.get("observations") or env.get("decimation"):
        found = _isaac_lab(env, groups)
    else:
        found = _genesis(genesis)
    return [note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}..." for note in found]


def not_seen(env: Section, deploy: Section) -> str:
    """The part of the environment that these files leave open. Empty if there is none."""
    if deploy.get("joint_ids_map"):
        return ""
    if at(env, "observations"):
        return "the joints' order and the terms' sizes"
    return "the task's own clips, scales and joint order"


def scaling_flags(env: Section, deploy: Section, genesis: Sequence[Section]) -> Iterator[str]:
    """A note with the scale and offset to pass, where these fully give the action's one term of targets."""
    if len(actions := terms.of_action(env, deploy)) == 1:
        ((name, term),) = actions.items()
        if _text(term.get("class_type", name)) not in _JOINT_ACTIONS or term.get("clip"):
            return
        scale, offset = term.get("scale"), None if term.get("use_default_offset") else term.get("offset")
    elif genesis:
        pose, joints = at(genesis[0], "default_joint_angles"), _joints(genesis[0])
        scale = genesis[0].get("action_scale")
        offset = [pose.get(str(joint)) for joint in joints] if isinstance(joints, list) else None
    else:
        return
    if given := _as_flag(scale):
        added = _as_flag(offset) or "'[...]', with each joint's offset in the policy's order"
        yield f"For joint targets from the export, pass --action-scale {given} --action-offset {added}."


def observes_last_action(env: Section, deploy: Section, groups: Sequence[str]) -> bool:
    functions = (term["func"] for group in terms.of_groups(env, groups).values() for term in group.values())
    return "last_action" in at(deploy, "observations") or "last_action" in map(terms.short_name, functions)


def _as_flag(numbers: Any) -> str:
    items = numbers if isinstance(numbers, list) else [numbers]
    if not (0 < len(items) <= 200 and all(map(_is_number, items))):
        return ""
    return _text(items[0]) if len(set(items)) == 1 else f"'[{','.join(map(_text, items))}]'"


def _isaac_lab(env: Section, groups: Sequence[str]) -> Iterator[str]:
    """Notes from Isaac Lab's env.yaml, or from mjlab's, which differs only in a few names."""
    step = at(env, "sim").get("dt") or at(env, "sim", "mujoco").get("timestep")
    count = env.get("decimation")
    yield from _period(step * count if _is_number(step) and _is_number(count) else None)
    for name, group in terms.of_groups(env, groups).items():
        yield from _terms(f"The terms of {name}" if len(groups) > 1 else "The observation", group)
    yield from _terms("The action", terms.listed_under(env, "actions"))
    if not at(env, "observations") and (scaling := _settings(env, "action_scale", "action_offset")):
        yield f"The action: {scaling}."
    robot = at(env, "scene", "robot") or at(env, "scene", "entities", "robot") or at(env, "robot")
    if pose := at(robot, "init_state", "joint_pos"):
        yield f"The default pose: {_text(pose)}."
    drives = terms.listed_under(robot, "actuators")
    names = ("joint_names_expr", "stiffness", "damping")
    actuators = {key: {name: drive.get(name) for name in names} for key, drive in drives.items()}
    yield from _terms("The actuators", actuators)


def _deployment(deploy: Section) -> Iterator[str]:
    """Notes from unitree_rl_lab's file, in which the simulator has settled sizes and the joints' order."""
    yield from _period(deploy.get("step_dt"))
    has_scale_first = at(deploy, "observations").get("scale_first")
    subject = "The observation, with scale_first" if has_scale_first else "The observation"
    yield from _terms(subject, terms.listed_under(deploy, "observations"))
    yield from _terms("The action", terms.listed_under(deploy, "actions"))
    yield f"In the policy's order of joints: {_settings(deploy, 'joint_ids_map', 'default_joint_pos')}."
    if gains := _settings(deploy, "stiffness", "damping"):
        yield f"In the motors' order: {gains}."


def _genesis(configs: Sequence[Section]) -> Iterator[str]:
    env, observation = (*configs, {}, {})[:2]
    if joints := _joints(env):
        yield f"The joints, in order: {_text(joints)}."
    if scales := at(observation, "obs_scales"):
        yield f"The observation's scales: {_text(scales)}."
    names = ("action_scale", "default_joint_angles", "kp", "kd", "simulate_action_latency")
    if settings := _settings(env, *names):
        yield f"The action: {settings}."


def _joints(genesis: Section) -> Any:
    return genesis.get("joint_names") or genesis.get("dof_names")


def _period(seconds: Any) -> Iterator[str]:
    if _is_number(seconds) and seconds > 0:
        yield f"The policy acts every {seconds:g} s ({1 / seconds:g} Hz)."


def _terms(subject: str, own: Mapping[Any, Section]) -> Iterator[str]:
    # A history that all terms share has a note of its own.
    is_shared = len({_text(term.get("history_length") or 1) for term in own.values()}) == 1
    hidden = (*_NOT_SETTINGS, "history_length") if is_shared else _NOT_SETTINGS
    texts = []
    for name, term in list(own.items())[:_MOST_TERMS]:
        source = _text(term.get("func") or term.get("class_type") or name)
        # deploy.yaml has a scale for each element.
        size = f"{len(scale)} numbers" if isinstance(scale := term.get("scale"), list) else ""
        settings = _settings(term, *(key for key in term if key not in hidden))
        details = ", ".join(filter(None, [source if source != name else "", size, settings]))
        texts.append(f"{name} ({details})" if details else str(name))
    if texts:
        more = f"; and {len(own) - len(texts)} more" if len(own) > len(texts) else ""
        yield f"{subject}: {'; '.join(texts)}{more}."


def _settings(values: Section, *names: Any) -> str:
    """Each of the named settings that is switched on, with its value, as text."""
    texts = {name: _text(values[name]) for name in names if _is_on(name, values.get(name))}
    return ", ".join(f"{name} {text}" for name, text in texts.items() if text != "{}")


def _is_on(name: Any, value: Any) -> bool:
    if str(name).startswith("delay_") and not str(name).endswith("_lag"):
        return False
    if isinstance(value, dict) and name == "params":
        return any(_text(param) != "{name: robot}" for param in value.values())  # The whole robot is usual.
    return value not in (None, False, [], (), "") or (name == "scale" and value == 0)


def _text(value: Any, depth: int = 4) -> str:
    if name := terms.short_name(value):
        return name
    if isinstance(value, dict) and depth:
        # In a selection of joints or bodies, only what was chosen tells anything.
        if "joint_ids" in value:
            value = {key: x for key, x in value.items() if _is_on(key, x) and not key.endswith("_ids")}
        return f"{{{listed((f'{key}: {_text(x, depth - 1)}' for key, x in list(value.items())[:200]), 200)}}}"
    if isinstance(value, list | tuple) and depth:
        if len(texts := [_text(item, depth - 1) for item in value[:200]]) > 2 and len(set(texts)) == 1:
            return f"{texts[0]} for all"
        return f"[{', '.join(texts)}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    return str(value) if isinstance(value, str | int | None) else "..."


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < 1e30
