"""Which entry is a policy's action. Files, live policies and `verify` all ask here."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rebuild.errors import OptionError, UnsupportedError
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.notes import Notes

_NOT_ACTIONS = (
    "loc", "scale", "logits", "probs", "action_value", "chosen_action_value", "state_value",
    "state_action_value", "_",
)  # fmt: skip


class ActionKey(NamedTuple):
    key: Key
    rivals: tuple[Key, ...] = ()
    """Other results that could as well be the action."""

    def tell(self, notes: Notes) -> None:
        taken = f"The policy writes no 'action', so {shown(self.key)} is given as the action."
        if self.rivals:
            notes.doubt(
                "output",
                f"{taken} It could as well be {', '.join(map(shown, self.rivals))}.",
                "Call `policy.select_out_keys` with the action's key, or pass the live policy and env=.",
            )
        elif self.key[-1] != "action":
            notes.specific.append(taken)


def choose_action(
    written: Sequence[Key], of_heads: Collection[Key], read: Collection[Key], group: str | None
) -> ActionKey:
    """The key `action`, or else what a head writes, or else the last result that may be an action.

    `written` are the policy's results in their order, without its state. `read` are all its modules' inputs.
    """
    written = [key for key in written if key[0] != "next" and not key[-1].endswith("log_prob")]
    results = [key for key in written if key not in read or key == written[-1]]
    named = [key for key in written if "action" in key] or [key for key in written if key in of_heads]
    guessed = [] if named else [key for key in results if key[-1] not in _NOT_ACTIONS]
    keys = named or guessed[-1:]
    if not keys:
        raise UnsupportedError(
            f"The module writes no action, only {', '.join(map(shown, written)) or 'nothing'}.",
            "Give the whole policy, with its ProbabilisticActor or QValueModule.",
        )
    groups = [key[0] for key in keys if len(key) > 1]
    choose = f"Choose one with --group: {', '.join(groups)}." if groups else "Leave out --group."
    if group is not None and group not in groups:
        raise OptionError(f"The policy has no group {group!r}.", choose)
    keys = [key for key in keys if group in (None, key[0])]
    if len(keys) == 1:
        # A whole group that was renamed is no result if its entries are read.
        rivals = [key for key in guessed[:-1] if not any(other[: len(key)] == key for other in read)]
        return ActionKey(keys[0], tuple(rivals))
    actions = ", ".join(map(shown, keys))
    if group is None and len(set(groups)) == len(keys):
        raise OptionError(f"The policy has several groups, and writes several actions: {actions}.", choose)
    raise UnsupportedError(
        f"The policy writes several actions: {actions}.",
        "An export has one action: save a policy for each, or trace a function that joins them.",
    )
