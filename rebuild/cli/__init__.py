"""The `rebuild` command: arguments and printing only."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

import click

from rebuild.cli.commands import cli
from rebuild.errors import RebuildError, printable


def run() -> int:
    """`main` for a process of its own. Starting and ending one is most of the time that `extract` takes."""
    if sys.argv[1:2] in (["extract"], ["inspect"], ["torchscript"]):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Else importing NumPy starts one for each core.
    # Nearly all objects come from imports and stay, so looking for garbage among them finds none.
    gc.set_threshold(100_000)
    _prepare_streams()
    _clean_up_on_signals()
    try:
        status = main()
    except OSError as error:
        # Readers and writers report their own, so this is mostly stdout, which would fail again at exit.
        sys.stdout = None
        advice = "Check the current folder, and any file that the printed text is sent to."
        click.echo(f"error: {printable(error)}.\n{advice}", err=True)
        status = 1
    gc.freeze()
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 for an error, 2 for wrong usage, or 130 for an interrupt."""
    try:
        # On Windows click would take `--action-scale [2,3]` for a pattern, and match it with a file named 2.
        return int(cli.main(arguments, "rebuild", standalone_mode=False, windows_expand_args=False) or 0)
    except RebuildError as error:
        click.echo(f"error: {error}", err=True)
        return 1
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "rebuild"
        click.echo(f"error: {printable(error.format_message())}\nSee `{command} --help`.", err=True)
        return 2
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return 130


def _prepare_streams() -> None:
    """A stream may be closed, or have an encoding that lacks a letter of some name."""
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _clean_up_on_signals() -> None:
    """By default these end the process at once, and would leave a half-written output's scratch folder."""
    for stop in signal.Signals:
        if stop.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
