"""The sizes of a controller's terms, and whether they fit the network."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rebuild.controller.description import ActionTerm, Controller, Group, Term
from rebuild.errors import OptionError, listed

_THREE = ("base_ang_vel", "base_lin_vel", "projected_gravity")
_CHECK = "Check the terms, their histories and `joints`, and that the file is of this very policy."


def with_evident_sizes(controller: Controller) -> Controller:
    """The controller with the size of each term that its kind, its joints or its scale shows."""
    if controller.observation is None:
        return controller
    groups = _resized(controller.observation, lambda term: term.size or _evident_size(term, controller))
    return replace(controller, observation=groups)


def _evident_size(term: Term, controller: Controller) -> int | None:
    if term.kind in _THREE:
        return 3
    if term.kind == "phase":
        return len(term.shifts)
    if term.joints and term.joints.motors:
        return len(term.joints.motors)
    if term.kind == "last_action":
        sizes = [len(x.joints.motors or ()) for x in controller.action or () if term.action in (None, x.name)]
        if sizes and all(sizes):
            return sum(sizes)
    return len(term.scale) if isinstance(term.scale, tuple) and len(term.scale) > 1 else None


def fitted(groups: Sequence[Group], width: int) -> tuple[Group, ...]:
    """The groups, as an input of this width. One size that is unknown is what remains."""
    terms = [term for group in groups for term in group.terms]
    sizes = _input_sizes(terms)
    groups = _resized(groups, lambda term: sizes.get(term.name) if term.kind == "input" else term.size)
    terms = [term for group in groups for term in group.terms]
    rest = width - sum(term.size * term.history for term in terms if term.size)
    unknown = [term for term in terms if term.size is None]
    copies = sum(term.history for term in unknown)
    if len(names := dict.fromkeys(term.name for term in unknown)) > 1:
        example = ", ".join(f"{name}: N" for name in names)
        raise OptionError(
            f"No file has the sizes of the terms {listed(names)}, which make up {rest} of the network's "
            f"{width} inputs.",
            f"Add `sizes: {{{example}}}` to the controller file, with each size in one frame. For a run's "
            "record, write a file with `from` for that.",
        )
    if (rest <= 0 or rest % copies) if unknown else rest:
        parts = (f"{x.name} {x.size or '?'}{f' x {x.history}' if x.history > 1 else ''}" for x in terms)
        without = f" without {unknown[0].name}" if unknown else ""
        raise OptionError(
            f"The terms add up to {width - rest} numbers{without}, and the network takes {width}. They are: "
            f"{listed(parts, 40)}.",
            _CHECK,
        )
    groups = _resized(groups, lambda term: term.size or rest // copies)
    for term in (term for group in groups for term in group.terms):
        if isinstance(term.scale, tuple) and len(term.scale) not in (1, term.size):
            problem = f"The term {term.name} has {term.size} numbers, and its scale has {len(term.scale)}."
            raise OptionError(problem, _CHECK)
    return groups


def _input_sizes(terms: Sequence[Term]) -> dict[str, int]:
    """Several terms may read one input."""
    sizes: dict[str, int] = {}
    for term in terms:
        if term.kind == "input" and term.size and sizes.setdefault(term.name, term.size) != term.size:
            problem = f"The input {term.name} has both {sizes[term.name]} and {term.size} numbers."
            raise OptionError(problem, "Give each input one size, or a name of its own.")
    return sizes


def check_action(controller: Controller, size: int) -> None:
    """The action terms must take the network's whole action, and give each motor at most one target."""
    terms: Sequence[ActionTerm] = controller.action or ()
    driven = [motor for term in terms for motor in term.joints.motors or ()]
    if len(driven) != size:
        parts = listed(f"{term.name} {len(term.joints.motors or ())}" for term in terms)
        raise OptionError(
            f"The action terms drive {len(driven)} joints ({parts}), and the network gives {size} numbers.",
            "Check `joints` and the action's own, and that the file is of this very policy.",
        )
    if twice := [motor for motor in driven if driven.count(motor) > 1]:
        raise OptionError(
            f"Two action terms drive {controller.motor_name(twice[0])}, which can have only one target.",
            "Give each term joints of its own, or leave out --controller.",
        )
    names = [term.name for term in terms]
    if lost := [term for term in controller.terms if term.action not in (None, *names)]:
        problem = f"The term {lost[0].name} is the last action of {lost[0].action}, which is no action term."
        raise OptionError(
            problem, f"They are {listed(names)}. If you replace `action`, give `observation` too."
        )


def _resized(groups: Sequence[Group], size: Callable[[Term], int | None]) -> tuple[Group, ...]:
    return tuple(replace(x, terms=tuple(replace(term, size=size(term)) for term in x.terms)) for x in groups)
