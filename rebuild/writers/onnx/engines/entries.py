"""The entries of a Godot game's get_action_space(), and where training put each in the policy's action."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rebuild.bundle import Bundle
from rebuild.errors import OptionError, listed
from rebuild.graph.ports import Box, MultiBinary
from rebuild.passes.record import Wrapping
from rebuild.writers.onnx.engines.actions import FlatAction

Order = Literal["game", "sorted", "unknown"]

_SPELLING = re.compile(r"(?P<name>.+?) *: *(?P<size>[1-9][0-9]{0,7})(?: *: *(?P<kind>discrete|continuous))?")
_EXAMPLE = "--actions steer:1,fire:2:discrete"
_LIST_THEM = (
    f"List the entries of get_action_space() in the game's order, as in {_EXAMPLE}. The size of a discrete "
    "entry is its number of choices."
)
_NUMBER_THEM = "number the names in --actions, as in 01steer:1,02fire:2:discrete"


class Entry(NamedTuple):
    name: str
    size: int
    is_discrete: bool

    def __str__(self) -> str:
        return f"{self.name}:{self.size}:discrete" if self.is_discrete else f"{self.name}:{self.size}"

    @property
    def elements(self) -> int:
        """How many elements of the policy's action the entry takes."""
        return 1 if self.is_discrete else self.size


class Placed(NamedTuple):
    entries: dict[Entry, range]
    """The entries in the game's order, each with its elements of the policy's flat action."""
    assumption: str = ""


def parse(actions: object) -> list[Entry]:
    """The entries in the text of --actions, or in a list with the text of each entry."""
    texts = actions.split(",") if isinstance(actions, str) else actions
    if not (isinstance(texts, Sequence) and texts):
        raise OptionError(f"--actions must be a list of the game's actions, not {actions!r}.", _LIST_THEM)
    entries: dict[str, Entry] = {}
    for text in texts:
        if not (found := isinstance(text, str) and _SPELLING.fullmatch(text.strip())):
            raise OptionError(f"{text!r} in --actions is not NAME:SIZE or NAME:SIZE:discrete.", _LIST_THEM)
        if (name := found["name"]) in entries:
            raise OptionError(f"--actions has the name {name!r} twice.", _LIST_THEM)
        entries[name] = Entry(name, int(found["size"]), found["kind"] == "discrete")
    return list(entries.values())


def only_possible(bundle: Bundle, action: FlatAction) -> Placed:
    """The entries, for an export without --actions. Raises if their order or their kinds could matter."""
    unknown = []
    if action.width > 1 and _training_order(bundle, action) != "game":
        unknown.append(
            "Training may have sorted them by name, and the plugin reads them in the game's order."
        )
    if action.width > 1 and not action.branches and _could_be_godots(bundle, action):
        unknown.append("Some may stand for discrete actions, which the plugin reads otherwise.")
    if unknown:
        raise OptionError(
            f"The policy does not record the game's actions behind its {action.width} action elements. "
            + " ".join(unknown),
            _LIST_THEM,
        )
    entries = [Entry(str(number), size, True) for number, size in enumerate(action.branches)]
    entries = entries or [Entry("0", action.width, False)]
    return Placed(_places(entries, entries))


def place(entries: list[Entry], bundle: Bundle, action: FlatAction) -> Placed:
    """Raises if the entries do not fit the policy, or if their order in training cannot be known."""
    by_name, trained = sorted(entries), _training_order(bundle, action)
    possible = [entries] if trained == "game" else [entries, by_name]
    fitting = [order for order in possible if _fits(order, action)]
    if not fitting:
        raise _misfit(entries, action)
    # Discrete entries of different sizes can show the order by themselves.
    if fitting[0] == fitting[-1]:
        return Placed(_places(entries, fitting[0]))
    names = listed(entry.name for entry in by_name)
    version = bundle.provenance.versions.get("gymnasium")
    if trained == "sorted":
        return Placed(
            _places(entries, by_name),
            f"Under Gymnasium {version}, godot-rl 0.8.2 trains on the actions sorted by name ({names}), so "
            "the file puts them back in the game's order. Its main branch has kept the game's order since "
            f"May 2025: if you trained with that, {_NUMBER_THEM}.",
        )
    cause = (
        f"Gymnasium {version} does not settle that for this policy."
        if version
        else "The policy does not record its Gymnasium, which decides that."
    )
    again = "" if version else "If this is an earlier bundle of a Stable-Baselines3 zip, extract it again. "
    raise OptionError(
        f"Training had the actions either in the game's order or sorted by name ({names}). {cause}",
        f"{again}If training kept the game's order, {_NUMBER_THEM}. If it sorted them, sort "
        "get_action_space() by name, and --actions too.",
    )


def _places(entries: list[Entry], trained: list[Entry]) -> dict[Entry, range]:
    places, start = {}, 0
    for entry in trained:
        places[entry] = range(start, start + entry.elements)
        start += entry.elements
    return {entry: places[entry] for entry in entries}


def _fits(trained: list[Entry], action: FlatAction) -> bool:
    if action.branches:
        return [(entry.size, entry.is_discrete) for entry in trained] == [(n, True) for n in action.branches]
    # In a Box, godot-rl gives a discrete entry one element, and takes a value above zero as choice 1.
    return sum(entry.elements for entry in trained) == action.width and all(
        entry.size == 2 and action.low[place.start] <= 0 < action.high[place.start]
        for entry, place in _places(trained, trained).items()
        if entry.is_discrete
    )


def _misfit(entries: list[Entry], action: FlatAction) -> OptionError:
    has = (
        f"is discrete, with {listed(action.branches)} choices in that order"
        if action.branches
        else f"has {action.width} continuous elements. A discrete entry takes one of those, must have two "
        "choices, and needs values on both sides of zero"
    )
    return OptionError(f"--actions {listed(entries)} do not fit: the policy's action {has}.", _LIST_THEM)


def _training_order(bundle: Bundle, action: FlatAction) -> Order:
    """godot-rl 0.7 to 0.8.2 puts the entries into an OrderedDict, which only Gymnasium 1.0 sorts. Before
    that, it was a plain dict, which every release sorts."""
    versions = bundle.provenance.versions
    gymnasium, baselines = (_release(versions.get(name, "")) for name in ("gymnasium", "stable-baselines3"))
    if not _could_be_godots(bundle, action):
        # A wrapper of the user's own may still have stood between the policy and godot-rl.
        return "unknown" if gymnasium == (1, 0) else "game"
    if versions.get("gymnasium") == "1.0.0":
        return "sorted"
    # Stable-Baselines3 2.3 is the first that came out after godot-rl 0.7.
    keeps_order = gymnasium > (1, 0) or (gymnasium[:1] == (0,) and baselines >= (2, 3))
    return "game" if keeps_order else "unknown"


def _could_be_godots(bundle: Bundle, action: FlatAction) -> bool:
    """Whether the action space is one that godot-rl makes: choices from 0, or a vector from -1 to 1."""
    port, scaling = bundle.graph.action, Wrapping.of(bundle).scaling
    if action.branches:
        return not (isinstance(port.space, MultiBinary) or action.low.any())
    space = scaling.space if scaling else port.space
    if not isinstance(space, Box) or space == Box():
        return True
    return len(port.shape) == 1 and Box.between(*replace(port, space=space).bounds()) == Box(-1, 1)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,6}", version)[:2]))
