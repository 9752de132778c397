"""The one form in which every record of a controller is held. A fact that no file has is None."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

BASE_ANG_VEL, BASE_LIN_VEL, BASE_QUAT, JOINT_POS, JOINT_VEL = SENSORS = (
    "base_ang_vel", "base_lin_vel", "base_quat_wxyz", "joint_pos", "joint_vel",
)  # fmt: skip
COMMAND = "command"

INPUT_MEANINGS = {
    BASE_ANG_VEL: "The base's angular velocity in rad/s, in its own frame",
    BASE_LIN_VEL: "The base's velocity in m/s, in its own frame",
    BASE_QUAT: "The base's orientation in the world, as the quaternion w, x, y, z",
    JOINT_POS: "Each motor's position in rad, or m for a sliding joint, with no pose taken off",
    JOINT_VEL: "Each motor's speed in rad/s, or m/s for a sliding joint",
    COMMAND: "The command as the task gave it, before its scale",
}
"""Any other input is a term that the caller computes, before its clip, scale and history."""

TermKind = Literal[
    "base_ang_vel", "base_lin_vel", "projected_gravity", "joint_pos", "joint_pos_rel", "joint_vel",
    "last_action", "phase", "input",
]  # fmt: skip
TargetType = Literal["position", "velocity", "effort"]
HistoryOrder = Literal["term", "time"]

TARGET_TYPES: tuple[TargetType, ...] = get_args(TargetType)
JOINT_TERMS = ("joint_pos", "joint_pos_rel", "joint_vel")

_Index = Annotated[int, Meta(ge=0)]
_Positive = Annotated[float, Meta(gt=0, le=3e38)]
Number = Annotated[float, Meta(ge=-3e38, le=3e38)]
Interval = tuple[Number | None, Number | None]
"""The ends of a clip. None is no bound."""

Numbers = Number | tuple[Number | None, ...] | dict[str, Number | None]
"""One number for all, or one each. Patterns of joint names remain only while the joints are unknown."""


class _Part(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Selection(_Part, frozen=True, kw_only=True):
    """The joints that a term reads or drives."""

    motors: tuple[_Index, ...] | None = None
    """Their motors, in the term's order."""
    patterns: tuple[str, ...] = ()
    """What selects them, while the joints are unknown. Empty for all joints."""
    preserve_order: bool = False
    """Whether they follow the patterns' order, and not the simulator's."""


class Term(_Part, frozen=True, kw_only=True):
    """One part of the observation. It is computed, clipped, scaled, and then kept in its history."""

    name: str
    """Its key in the file. If the caller computes the term, this names the input."""
    kind: TermKind
    size: int | None = None
    """In one frame."""
    function: str | None = None
    """What computed an input in training."""
    joints: Selection | None = None
    action: str | None = None
    """The one action term that a last action is of."""
    period: _Positive | None = None
    shifts: tuple[Number, ...] = ()
    """A phase is sin(2 pi (t / period + shift)) for each shift, with t = 0 at the first step."""
    still_below: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    """A phase gives zeros while the command's length is below this. Its clock runs on."""
    clip: Interval | None = None
    scale: Numbers = 1.0
    scale_first: bool = False
    history: int = 1


class Group(_Part, frozen=True, kw_only=True):
    """Terms that are joined. The frames are oldest first: within each term, or whole if ordered by time."""

    name: str
    terms: tuple[Term, ...]
    history_order: HistoryOrder | None = "term"


class ActionTerm(_Part, frozen=True, kw_only=True):
    """A slice of the network's action, which becomes `action * scale + offset` and is then clipped."""

    name: str
    type: TargetType | None
    joints: Selection
    scale: Numbers = 1.0
    offset: Numbers | None = None
    """None is the default pose."""
    clip: tuple[Interval, ...] | dict[str, Interval] | None = None


class Target(_Part, frozen=True, kw_only=True):
    """One element of the export's action."""

    motor: _Index
    type: TargetType


class Controller(_Part, frozen=True, kw_only=True):
    """The pose and the gains are in the order of `motors`, and None for a motor that no file has them of."""

    period: _Positive | None = None
    """The seconds from one action to the next."""
    motors: tuple[str | None, ...] | None = None
    """Their names, in the hardware's order, which is that of `joint_pos` and `joint_vel`."""
    joint_motors: tuple[_Index, ...] | None = None
    """The motor of each joint, in the simulator's order."""
    default_pose: Numbers | None = None
    stiffness: Numbers | None = None
    damping: Numbers | None = None
    observation: tuple[Group, ...] | None = None
    clip_observation: _Positive | None = None
    clip_action: _Positive | None = None
    action: tuple[ActionTerm, ...] | None = None
    idles_at_zero: bool = False
    """Whether training held a joint that has no position target at 0, and not in the default pose."""
    imitates_delay: bool = False
    """Whether training imitated the hardware's delay, which is not built in."""
    targets: tuple[Target, ...] | None = None
    """What each element of the export's action is. None unless the controller is built in."""

    def __post_init__(self) -> None:
        count = len(self.motors or ())
        selections = [term.joints for term in self.terms if term.joints]
        selections += [term.joints for term in self.action or ()]
        used = [motor for selection in selections for motor in selection.motors or ()]
        used += [*(self.joint_motors or ()), *(target.motor for target in self.targets or ())]
        if max(used, default=-1) >= count:
            raise ValueError(f"it names motor {max(used)}, and has {count} motors")
        if not self.is_built_in:
            return
        values = [x for x in (self.default_pose, self.stiffness, self.damping) if x is not None]
        if not (self.period and all(isinstance(x, tuple) and len(x) == count for x in values)):
            raise ValueError("a controller that is built in needs its period, and values for each motor")

    @property
    def is_built_in(self) -> bool:
        return self.targets is not None

    @property
    def terms(self) -> list[Term]:
        return [term for group in self.observation or () for term in group.terms]

    @property
    def width(self) -> int | None:
        """The size of the network's input, if that of every term is known."""
        if not self.terms or any(term.size is None for term in self.terms):
            return None
        return sum((term.size or 0) * term.history for term in self.terms)

    def fits(self, action_shape: tuple[int, ...]) -> bool:
        return self.targets is None or action_shape == (len(self.targets),)

    def motor_name(self, motor: int) -> str:
        return (self.motors or ())[motor] or f"motor {motor}"

    def by_motor(self, name: Literal["default_pose", "stiffness", "damping"]) -> tuple[float | None, ...]:
        """One value for each motor, which is None where no file has it."""
        values = getattr(self, name)
        return values if isinstance(values, tuple) else (None,) * len(self.motors or ())
