"""A controller in words."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from rebuild.controller.description import ActionTerm, Controller, Group, Interval, Selection, Term
from rebuild.errors import listed

_MOST_ITEMS = 200
_LONGEST_SENTENCE = 4000


def in_words(controller: Controller) -> list[str]:
    """One sentence for each fact that is known."""
    sentences = _sentences(controller)
    return [
        text if len(text) <= _LONGEST_SENTENCE else f"{text[:_LONGEST_SENTENCE]}..." for text in sentences
    ]


def _sentences(controller: Controller) -> Iterator[str]:
    if period := controller.period:
        yield f"The policy acts every {period:g} s ({1 / period:g} Hz)."
    yield from _orders(controller)
    groups = [group for group in controller.observation or () if group.terms]
    for group in groups:
        subject = f"The observation's group {group.name}" if len(groups) > 1 else "The observation"
        yield f"{subject}{_layout(group)}: {'; '.join(_term(term, controller) for term in group.terms)}."
    if controller.clip_observation:
        yield f"The whole observation is clipped at {controller.clip_observation:g}."
    if controller.clip_action:
        yield f"The network's action is clipped at {controller.clip_action:g}."
    if terms := controller.action:
        yield f"The action: {'; '.join(_action_term(term, controller) for term in terms)}."
    values = {
        "default pose": controller.default_pose,
        "stiffness": controller.stiffness,
        "damping": controller.damping,
    }
    for name, value in values.items():
        if value is not None:
            order = ", in the motors' order" if isinstance(value, tuple) and len(set(value)) > 1 else ""
            yield f"The {name}{order}: {shown(value)}."
    if text := idle_joints(controller):
        yield text
    if controller.imitates_delay:
        yield "Training imitated the hardware's delay. Do not add one."


def idle_joints(controller: Controller) -> str:
    """A sentence on any joints that a loop would be wrong to hold in the default pose."""
    terms, pose = controller.action or (), controller.by_motor("default_pose")
    if not (controller.idles_at_zero and terms and all(term.joints.motors for term in terms)):
        return ""
    placed = {motor for term in terms if term.type == "position" for motor in term.joints.motors or ()}
    idle = [motor for motor in controller.joint_motors or () if motor not in placed and pose[motor]]
    names = listed(map(controller.motor_name, sorted(idle)), _MOST_ITEMS)
    return names and (
        f"No action gives a position to {names}. Training held such a joint at 0, and not in the default "
        "pose, unless the task's own code moved it."
    )


def _orders(controller: Controller) -> Iterator[str]:
    if controller.motors is None or (joint_motors := controller.joint_motors) is None:
        return
    count, joints = len(controller.motors), listed(map(controller.motor_name, joint_motors), _MOST_ITEMS)
    if not any(controller.motors):
        yield f"Of {count} motors, the joints in the simulator's order have {list(joint_motors)}."
    elif joint_motors == tuple(range(count)):
        yield f"The joints and the motors, in the simulator's order: {joints}."
    else:
        yield f"The joints, in the simulator's order: {joints}."
        motors = listed((name or "(none)" for name in controller.motors), _MOST_ITEMS)
        yield f"The motors, in the hardware's order: {motors}."


def _layout(group: Group) -> str:
    if all(term.history == 1 for term in group.terms) or group.history_order is None:
        return ""
    return f", {'in whole frames' if group.history_order == 'time' else 'term by term'}, oldest first"


def _term(term: Term, controller: Controller) -> str:
    source: str = term.kind if term.kind != term.name else ""
    if term.kind == "input":
        source = f"an input: {term.function}" if term.function else "an input"
    steps = [f"clip {_interval(term.clip)}" if term.clip else "", _scale(term.scale)]
    details = [
        source,
        f"of {term.action}" if term.action else "",
        f"period {shown(term.period)} s, shifts {shown(term.shifts)}" if term.kind == "phase" else "",
        f"zero while the command is below {term.still_below:g}" if term.still_below else "",
        f"{term.size} number{'s' if term.size > 1 else ''}" if term.size else "",
        _joints(term.joints, controller) if term.joints else "",
        ", then ".join(filter(None, reversed(steps) if term.scale_first else steps)),
        f"{term.history} frames" if term.history > 1 else "",
    ]
    return _with_details(term.name, details)


def _action_term(term: ActionTerm, controller: Controller) -> str:
    if term.type is None:
        return f"{term.name} (of a kind that is not known)"
    clips: Any = term.clip
    if clips:
        clips = (
            {x: _interval(clips[x]) for x in clips}
            if isinstance(clips, dict)
            else list(map(_interval, clips))
        )
    has_offset = term.offset is not None and _values(term.offset) != {0.0}
    details = [
        f"{term.type} targets",
        _joints(term.joints, controller),
        _scale(term.scale),
        "plus the default pose"
        if term.offset is None
        else f"plus {shown(term.offset)}"
        if has_offset
        else "",
        f"then clip {shown(clips)}" if clips else "",
    ]
    return _with_details(term.name, details)


def _with_details(name: str, details: list[str]) -> str:
    return f"{name} ({text})" if (text := ", ".join(filter(None, details))) else name


def _joints(joints: Selection, controller: Controller) -> str:
    """Empty for all joints in the simulator's order."""
    if joints.motors is not None:
        is_all = joints.motors == controller.joint_motors
        return "" if is_all else f"joints [{listed(map(controller.motor_name, joints.motors), _MOST_ITEMS)}]"
    if joints.patterns in ((), (".*",)):
        return ""
    order = "this" if joints.preserve_order else "the simulator's"
    return f"joints [{listed(joints.patterns, _MOST_ITEMS)}] in {order} order"


def _scale(scale: Any) -> str:
    return "" if _values(scale) == {1.0} else f"scale {shown(scale)}"


def _values(numbers: Any) -> set[Any]:
    return set(
        numbers.values()
        if isinstance(numbers, dict)
        else numbers
        if isinstance(numbers, tuple)
        else [numbers]
    )


def _interval(ends: Interval) -> str:
    low, high = ends
    return f"[{'-inf' if low is None else shown(low)}, {'inf' if high is None else shown(high)}]"


def shown(value: Any, depth: int = 3) -> str:
    """A value of a record, briefly. A long list of one number is that number "for all"."""
    if isinstance(value, dict) and depth:
        items = (f"{key}: {shown(x, depth - 1)}" for key, x in islice(value.items(), _MOST_ITEMS))
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple) and depth:
        texts = [shown(item, depth - 1) for item in value[:_MOST_ITEMS]]
        return f"{texts[0]} for all" if len(texts) > 2 and len(set(texts)) == 1 else f"[{', '.join(texts)}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    return "none" if value is None else str(value) if isinstance(value, str | int) else "..."
