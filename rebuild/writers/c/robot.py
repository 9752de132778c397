"""What the headers of a built-in controller say of the robot: its sensors, motors, gains and targets."""

import textwrap
from collections.abc import Iterable
from typing import Literal, get_args

from rebuild.controller.description import INPUT_MEANINGS, TARGET_TYPES, Controller
from rebuild.controller.wording import idle_joints
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.literals import comment, number, string

CPP_TYPES = ("TargetType",)
"""The types that `cpp_constants` defines, whose names no argument's type may take."""

PerMotor = Literal["stiffness", "damping", "default_pose"]
_BY_MOTOR: tuple[PerMotor, ...] = get_args(PerMotor)
_MEANINGS = {
    "stiffness": "Each motor's stiffness (kp) in training, in N m/rad, or N/m for a sliding joint.",
    "damping": "Each motor's damping (kd) in training, in N m s/rad, or N s/m for a sliding joint.",
    "default_pose": "Each motor's position in the default pose, in rad, or m for a sliding joint.",
}
_TARGET_UNITS = {"position": "rad, or m", "velocity": "rad/s, or m/s", "effort": "N m, or N"}
_OTHER_INPUT = "A term that the caller computes, before its clip, scale and history"


def act_meaning(interface: Interface) -> str:
    return f"Computes the joint targets from the sensors. Call it every {interface.macro('period')} seconds."


def input_meaning(controller: Controller, key: str) -> str:
    terms = (term for term in controller.terms if term.kind == "input" and term.name == key)
    function = next((term.function for term in terms), None)
    origin = f"In training: {function}" if function else None
    sentences = INPUT_MEANINGS.get(key, _OTHER_INPUT), origin
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def action_meaning(interface: Interface) -> str:
    motors, types = interface.macro("action_motors"), interface.macro("action_types")
    return f"The joint targets of the driven motors. See {motors} and {types}."


def c_constants(controller: Controller, interface: Interface) -> str:
    """Macros and not arrays, since gcc keeps an unused array at -O0, and AVR would hold it in RAM."""
    macro, targets = interface.macro, controller.targets or ()
    sections = [
        comment([f"The seconds from one call of {interface.name}_act to the next."])
        + f"#define {macro('period')} {controller.period!r}\n",
        comment(
            ["The motors are numbered in the hardware's order, which is that of joint_pos and joint_vel."]
        )
        + f"#define {macro('motor_count')} {len(controller.motors or ())}\n",
        comment(
            [
                "Each list below initialises an array, and takes no memory unless it is used:",
                f"    static const int motors[] = {macro('action_motors')};",
            ]
        ),
        *([comment([text])] if (text := idle_joints(controller)) else []),
        _names(controller, macro("motor_names")),
        *(_values(controller, name, macro(name)) for name in _BY_MOTOR),
        comment(["The motor of each element of the action."])
        + _list(macro("action_motors"), (str(target.motor) for target in targets)),
        comment(["What each element of the action is. The second unit is that of a sliding joint."])
        + "".join(
            f"#define {macro(f'target_{type}')} {code} /* {_TARGET_UNITS[type]} */\n"
            for code, type in enumerate(TARGET_TYPES)
        )
        + _list(macro("action_types"), (macro(f"target_{target.type}") for target in targets)),
    ]
    return "".join(f"{section}\n" for section in sections)


def cpp_constants(controller: Controller, interface: Interface) -> str:
    macro = interface.macro

    def array(type: str, size: str, name: str) -> str:
        return f"inline constexpr std::array<{type}, {size}> {name}{{{macro(name)}}};"

    types = _wrapped(f"TargetType::{target.type}" for target in controller.targets or ())
    lines = [
        f"// The robot. {interface.name}.h gives the meaning and the unit of each constant.",
        f"inline constexpr double period = {macro('period')};",
        f"inline constexpr std::size_t motor_count = {macro('motor_count')};",
        *([array("const char *", "motor_count", "motor_names")] if any(controller.motors or ()) else []),
        *(array("float", "motor_count", name) for name in _BY_MOTOR if not _lacking(controller, name)),
        "",
        "enum class TargetType {",
        *(f"    {type} = {macro(f'target_{type}')}," for type in TARGET_TYPES),
        "};",
        "",
        "// For each element of the action, its motor and what it is.",
        array("std::size_t", macro("action_size"), "action_motors"),
        f"inline constexpr std::array<TargetType, {macro('action_size')}> action_types{{{{",
        *types,
        "}};",
    ]
    return "\n".join(lines) + "\n\n"


def _names(controller: Controller, macro: str) -> str:
    names = controller.motors or ()
    if not any(names):
        return comment([f"No file names the motors, so there is no {macro}."])
    lines = (f"    /* {motor} */ {string(name or '')}, \\\n" for motor, name in enumerate(names))
    return f"/* Each motor's name, in UTF-8. */\n#define {macro} {{ \\\n{''.join(lines)}}}\n"


def _lacking(controller: Controller, name: PerMotor) -> list[int]:
    """The driven motors that no file has this value of. With any, the list is left out."""
    values = controller.by_motor(name)
    return sorted({target.motor for target in controller.targets or () if values[target.motor] is None})


def _values(controller: Controller, name: PerMotor, macro: str) -> str:
    values, words = controller.by_motor(name), name.replace("_", " ")
    unknown = [motor for motor, value in enumerate(values) if value is None]
    if lacking := _lacking(controller, name):
        whose = "any motor" if len(unknown) == len(values) else _motors(lacking)
        return comment([f"No file gives the {words} of {whose}, so there is no {macro}."])
    gaps = [f"The policy does not drive {_motors(unknown)}. No file gives a value there, so the list has 0."]
    literals = (number(value or 0.0) for value in values)
    return comment([_MEANINGS[name], *(gaps if unknown else [])]) + _list(macro, literals)


def _motors(motors: list[int]) -> str:
    return f"{'motors' if len(motors) > 1 else 'motor'} {', '.join(map(str, motors))}"


def _list(macro: str, items: Iterable[str]) -> str:
    lines = "".join(f"{line} \\\n" for line in _wrapped(items))
    return f"#define {macro} {{ \\\n{lines}}}\n"


def _wrapped(items: Iterable[str]) -> list[str]:
    """Indented lines of these items, which hold no spaces."""
    text = " ".join(f"{item}," for item in items)
    return [
        f"    {line}" for line in textwrap.wrap(text, 104, break_long_words=False, break_on_hyphens=False)
    ]
