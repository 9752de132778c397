"""The arguments that several commands share, and the policy that they lead to."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import rebuild

if TYPE_CHECKING:
    from rebuild.policy import Policy

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(f"{text!r} is not a list of sizes, such as 3,84,84.")
    return tuple(map(int, sizes))


def _numbers(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("[") else float(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{text!r} is not a number or a JSON list of numbers.") from None


_EXTRACT_OPTIONS = (
    click.option("--vecnormalize", type=PATH, metavar="FILE", help="SB3, SBX: the model's statistics."),
    click.option("--no-vecnormalize", is_flag=True, help="SB3, SBX: observations were not normalised."),
    click.option("--channels-last", is_flag=True, help="Take images as height, width, channels."),
    click.option("--outputs", metavar="NAMES", help="Return more: action,scores,mean,log_std,value."),
    click.option("--group", metavar="NAME", help="BenchMARL, TorchRL: the group of agents to read."),
    click.option("--module", metavar="NAME", help="RLlib: the module or policy to read."),
    click.option(
        "--agents", type=click.IntRange(min=1), metavar="N", help="The number of agents, if unrecorded."
    ),
    click.option(
        "--obs-shape", type=_shape, metavar="3,84,84", help="The observation's shape, if unrecorded."
    ),
    click.option(
        "--action-low", type=_numbers, metavar="X", help="Lower action bound: a number or a JSON list."
    ),
    click.option(
        "--action-high", type=_numbers, metavar="X", help="Upper action bound: a number or a JSON list."
    ),
    click.option(
        "--architecture", type=PATH, metavar="FILE", help="A descriptor for a file of bare weights."
    ),
    click.option(
        "--trust-code",
        is_flag=True,
        help="Load the checkpoint with its library. This runs the file's code: you must trust it.",
    ),
)

force_option = click.option("--force", is_flag=True, help="Replace something that rebuild did not write.")


def extract_options(command: F) -> F:
    """Add the options that apply wherever a checkpoint is taken."""
    for option in reversed(_EXTRACT_OPTIONS):
        command = option(command)
    return command


def output_option(default: str) -> Callable[[F], F]:
    return click.option(
        "-o", "--output", type=PATH, default=default, show_default=True, help="Where to write."
    )


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were on the command line."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def open_policy(source: Path, options: dict[str, Any]) -> tuple["Policy", bool]:
    """The policy in a bundle or a checkpoint, and whether it was extracted just now."""
    from rebuild.bundle import is_bundle
    from rebuild.readers import with_implied_suffix

    if not os.path.lexists(with_implied_suffix(source)):
        advice = "Give a checkpoint, or a bundle that `rebuild extract` wrote."
        raise rebuild.CheckpointError(f"{source} does not exist.", advice)
    if not is_bundle(source):
        return rebuild.extract(source, **given(options)), True
    if flags := [f"--{name.replace('_', '-')}" for name in given(options)]:
        problem = f"{', '.join(flags)} applies to a checkpoint, and {source} is a bundle."
        raise rebuild.OptionError(problem, "Pass it to `rebuild extract`.")
    return rebuild.load(source), False


def protect_inputs(written: Sequence[Path], source: Path, options: dict[str, Any]) -> None:
    """Refuse to write over a file that this very command reads, even with --force."""
    from rebuild.bundle import DESCRIPTOR_FILE, WEIGHTS_FILE

    read = [
        source,
        source / DESCRIPTOR_FILE,
        source / WEIGHTS_FILE,
        options["architecture"],
        options["vecnormalize"],
    ]
    for path in written:
        if os.path.isfile(path) and any(it and os.path.isfile(it) and path.samefile(it) for it in read):  # noqa: PTH113
            raise rebuild.ExportError(f"{path} is an input of this command.", "Choose another path with -o.")
