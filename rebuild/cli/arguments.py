"""The arguments that several commands share, and the policy that they lead to."""

import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import rebuild
from rebuild.options import Options, flags, given, source_parts

if TYPE_CHECKING:
    from rebuild.policy import Policy

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        problem = f"{text!r} is not a list of sizes: whole numbers above zero, with commas between them."
        raise ValueError(problem)
    return tuple(map(int, sizes))


def _sensors(text: str) -> list[tuple[int, ...]]:
    if not re.fullmatch(r"\d+([,x]\d+)*", sizes := re.sub(r" *([,x]) *", r"\1", text.strip())):
        raise ValueError(f"{text!r} is not a list of sizes, such as 56,4 or 3x84x84,4.")
    return [tuple(map(int, sensor.split("x"))) for sensor in sizes.split(",")]


def _numbers(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("[") else float(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{text!r} is not a number or a JSON list of numbers.") from None


def _names(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


def _pairs(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    pairs = {name: other for name, _, other in (text.partition("=") for text in texts) if name and other}
    if len(pairs) < len(texts):
        raise click.BadParameter("Give each as IN=OUT, and name each input once.")
    return pairs


def _values(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    parts = (text.partition("=") for text in texts)
    values = {name.strip(): value for name, equals, value in parts if name.strip() and equals}
    if len(values) < len(texts):
        raise click.BadParameter("Give each as NAME=VALUE, and each name once.")
    return values


SPELLINGS: dict[str, dict[str, Any]] = {
    "flag": {"is_flag": True},
    "path": {"type": PATH, "metavar": "FILE"},
    "statistics": {"type": PATH, "metavar": "FILE"},
    "name": {"metavar": "NAME"},
    "names": {"multiple": True, "callback": _names, "metavar": "NAMES"},
    "size": {"type": click.IntRange(min=1), "metavar": "N"},
    "shape": {"type": _shape, "metavar": "3,84,84"},
    "sizes": {"type": _shape, "metavar": "3,3,12"},
    "pairs": {"multiple": True, "callback": _pairs, "metavar": "IN=OUT"},
    "code": {"metavar": "FILE[:NAME[.METHOD]]"},
    "values": {"multiple": True, "callback": _values, "metavar": "NAME=VALUE"},
    "numbers": {"type": _numbers, "metavar": "X"},
    "integer": {"type": int, "metavar": "N"},
    "sensors": {"type": _sensors, "metavar": "56,56,4"},
    "branches": {"type": _shape, "metavar": "3,2"},
    "actions": {"metavar": "steer:1,fire:2:discrete"},
}
"""How each kind of option is written on the command line."""

force_option = click.option("--force", is_flag=True, help="Replace something that rebuild did not write.")


def extract_options(command: F) -> F:
    """Add the options that apply wherever a checkpoint is taken."""
    for option in reversed(fields(Options)):
        spelling = SPELLINGS[option.metadata["kind"]]
        command = click.option(flags([option.name]), help=option.metadata["help"], **spelling)(command)
    return command


class Command(click.Command):
    """Its help lists the options for a checkpoint by the source that they apply to."""

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which click would cut to fit one line."""
        return super().get_short_help_str(sys.maxsize)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        headings: dict[str | None, str] = {field.name: field.metadata["section"] for field in fields(Options)}
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(headings.get(parameter.name, "Options"), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def output_option(default: str) -> Callable[[F], F]:
    return click.option(
        "-o", "--output", type=PATH, default=default, show_default=True, help="Where to write."
    )


def open_policy(path: Path, options: dict[str, Any]) -> tuple["Policy", bool]:
    """The policy in a bundle or a checkpoint, and whether it was extracted just now."""
    from rebuild.bundle import is_bundle
    from rebuild.readers import with_implied_suffix

    if not os.path.lexists(with_implied_suffix(path)):
        advice = "Give a checkpoint, or a bundle that `rebuild extract` wrote."
        raise rebuild.CheckpointError(f"{path} does not exist.", advice)
    if not is_bundle(path):
        return rebuild.extract(path, **given(options)), True
    if extra := flags(given(options)):
        problem = f"{extra} applies to a checkpoint, and {path} is a bundle."
        raise rebuild.OptionError(problem, "Pass it to `rebuild extract`.")
    return rebuild.load(path), False


def protect_inputs(written: Sequence[Path], path: Path, options: dict[str, Any]) -> None:
    """Refuse to write over a file that this very command reads, even with --force."""
    from rebuild.bundle import DESCRIPTOR_FILE, WEIGHTS_FILE

    read = [path, path / DESCRIPTOR_FILE, path / WEIGHTS_FILE]
    read += [value for value in options.values() if isinstance(value, Path)]
    if options.get("source") is not None:
        read.append(source_parts(options["source"])[0])
    for file in filter(os.path.isfile, written):
        if any(map(file.samefile, filter(os.path.isfile, read))):
            raise rebuild.ExportError(f"{file} is an input of this command.", "Choose another path with -o.")
