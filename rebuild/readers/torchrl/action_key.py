"""Which entry is a policy's action. Files, live policies and `verify` all ask here."""

from collections.abc import Collection, Sequence

from rebuild.errors import OptionError, UnsupportedError
from rebuild.readers.common.keys import Key, shown

_NOT_ACTIONS = (
    "loc", "scale", "logits", "probs", "action_value", "chosen_action_value", "state_value",
    "state_action_value", "_",
)  # fmt: skip


def choose_action(
    written: Sequence[Key], of_heads: Collection[Key], read: Collection[Key], group: str | None
) -> Key:
    """The key `action`, or else what a head writes, or else the last result that may be an action.

    `written` are the policy's results in their order, without its state. `read` are all its modules' inputs.
    """
    written = [key for key in written if key[0] != "next" and not key[-1].endswith("log_prob")]
    results = [key for key in written if key not in read or key == written[-1]]
    keys = (
        [key for key in written if "action" in key]
        or [key for key in written if key in of_heads]
        or [key for key in results if key[-1] not in _NOT_ACTIONS][-1:]
    )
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
        return keys[0]
    actions = ", ".join(map(shown, keys))
    if group is None and len(set(groups)) == len(keys):
        raise OptionError(f"The policy has several groups, and writes several actions: {actions}.", choose)
    raise UnsupportedError(
        f"The policy writes several actions: {actions}.",
        "An export has one action: save a policy for each, or trace a function that joins them.",
    )


def note_action(key: Key) -> list[str]:
    if key[-1] == "action":
        return []
    return [f"The policy writes no 'action', so {shown(key)} is given as the action."]
