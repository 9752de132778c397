"""How another tool's module is called, and which of its results is the action. Tracing it asks the same."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rebuild.errors import Advice, OptionError, Remedy, UnsupportedError, listed
from rebuild.options import Options

KEEP_THE_STATE = (
    "Give rebuild the checkpoint, or a scripted module that keeps its state in a buffer: torch.jit.trace can "
    "lose it. If the module takes its state as an argument, load it in Python and call "
    "rebuild.extract(function, example=obs, state=zeros)."
)
TAKES_NO_BATCH = (
    "The module does not work on a batch of one, so it is given the observation without that axis."
)
WIDTH_IS_INFERRED = "The observation is taken to be flat, and has the only width that fits the module's code."
CHECK_SHAPE = "Check --obs-shape, which is that of one observation without a batch axis."
_FIRST_OF_THREE = (
    "The module returns three tensors, shaped as Stable-Baselines3's action, value and log-probability are, "
    "and the first is taken. If the action is another, give its number with --action-output."
)
IN_PYTHON = "In Python, load it and call rebuild.extract(function, example=obs), with state= if it has one."


class Misfit(OptionError):
    """The code fails on an observation of this shape, as it would in torch."""


class UnknownCall(UnsupportedError):
    """The code makes a call that is not followed, and that torch may well run."""


def ask_for_shape(seen: str = "") -> NoReturn:
    """`seen` says why the module's code does not settle it."""
    raise OptionError(
        f"A TorchScript file does not say what shape its observation has. {seen}".rstrip(),
        Advice(
            "Give that of one observation with --obs-shape, such as --obs-shape 47 or --obs-shape 3,84,84.",
            Remedy.OBS_SHAPE,
        ),
    )


def refuse_arguments(names: Sequence[str], seen: str = "") -> NoReturn:
    problem = f"The module takes ({listed(names)}), and not just one tensor. {seen}"
    raise UnsupportedError(problem.rstrip(), IN_PYTHON)


def chosen_action(
    result: Any, options: Options, is_tensor: Callable[[Any], bool], if_none: str = IN_PYTHON
) -> tuple[Any, list[str]]:
    """The action among what the module returned, and any note on that choice.

    `if_none` is the advice for a module that returns no tensor.
    """
    if isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    parts = result.items() if isinstance(result, dict) else [(0, result)]
    choices = {str(name): part for name, part in parts if is_tensor(part)}
    likely = list(choices) if len(parts) == 1 else [name for name in choices if name in ("action", "actions")]
    name, notes = options.action_output, []
    if name is None and len(likely) == 1:
        (name,) = likely
    elif name is None and list(choices) == ["0", "1", "2"] and _ends_as_in_sb3(list(result.values())):
        name, notes = "0", [_FIRST_OF_THREE]
    if name not in choices:
        shown = listed(f"{name} of shape {list(x.shape)}" for name, x in choices.items())
        problem = (
            "It is not clear which result is the action" if name is None else f"There is no result {name!r}"
        )
        raise OptionError(
            f"{problem}: the module returns {shown or 'no tensor'}.",
            "Name it with --action-output." if choices else if_none,
        )
    return choices[name], notes


def _ends_as_in_sb3(parts: list[Any]) -> bool:
    shapes = [tuple(x.shape) if "float" in str(getattr(x, "dtype", "")) else None for x in parts[1:]]
    return shapes == [(1, 1), (1,)]
