"""`rebuild verify`: its arguments, and its report in words."""

import contextlib
import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rebuild.cli.arguments import PATH, Command, extract_options, open_policy
from rebuild.cli.progress import progress
from rebuild.errors import OptionError, Remedy, UnsupportedError, printable
from rebuild.libraries import FILE_REFERENCE_OPTIONS, REFERENCE_OPTIONS, SOURCE_REFERENCE_OPTIONS
from rebuild.options import Options

if TYPE_CHECKING:
    from rebuild.policy import Policy
    from rebuild.verify.report import OutputScore, Report


@click.command(cls=Command)
@click.argument("path", type=PATH, metavar="BUNDLE")
@click.argument("exports", type=PATH, nargs=-1, metavar="[EXPORT]...")
@click.option(
    "--against",
    type=PATH,
    metavar="FILE",
    help="The reference: an .npz recording, another tool's ONNX or TorchScript file, a checkpoint, or "
    "weights with --source.",
)
@click.option("--env", metavar="ID", help="Also compare in seeded episodes of this Gymnasium environment.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
@extract_options
def verify(
    path: Path,
    exports: tuple[Path, ...],
    against: Path | None,
    env: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Check that exports act like the bundle, and the bundle like its library.

    An EXPORT is a TorchScript, .pt2 or ONNX file, or a C or PyTorch folder, and is run. The status is 1 if
    anything differs, or if the comparison proves nothing. With a bundle, the options for a checkpoint
    describe the one after --against, and most do not apply.
    """
    import msgspec

    from rebuild.bundle import is_bundle
    from rebuild.readers import with_implied_suffix
    from rebuild.verify import run
    from rebuild.verify.library import reference_kind

    against = against and with_implied_suffix(against)
    kind = against and reference_kind(against)
    loads = kind not in (None, "npz")
    is_file = kind in FILE_REFERENCE_OPTIONS
    # Beside any other reference, --source describes the checkpoint that stands in for the bundle.
    may_be_weights = kind in ("torch", "pickle", "safetensors") or (loads and not is_file and is_bundle(path))
    runs_source = options["source"] is not None and may_be_weights
    if runs_source and not options["trust_code"]:
        raise OptionError(
            f"--against with --source runs the code in {options['source']}, and any in {against}.",
            "If you trust both, add --trust-code.",
        )
    if loads and kind != "onnx" and not options["trust_code"]:
        loader = "torch" if kind in FILE_REFERENCE_OPTIONS else "its library"
        raise OptionError(
            f"--against loads {against} with {loader}, which runs the file's code.",
            "If you trust the file, add --trust-code.",
        )
    theirs = FILE_REFERENCE_OPTIONS.get(str(kind), REFERENCE_OPTIONS)
    theirs += ("action_output",) if kind == "torch" else ()  # A plain module may have several results.
    theirs = SOURCE_REFERENCE_OPTIONS if runs_source else theirs
    loading = Options(**{name: options[name] for name in theirs})
    # These options describe the source too, unless it is a bundle, or they are for a file of another format.
    is_shared = not is_bundle(path) and (not (is_file or runs_source) or reference_kind(path) == kind)
    taken = ("trust_code", *(() if is_shared else theirs))
    # Outermost, since the spinner puts back whichever stdout it found when it started.
    with contextlib.redirect_stdout(io.StringIO()), progress(f"Reading {path}") as say:
        policy = _independent(path, options, taken) if loads else open_policy(path, options)[0]
        report = run.verify(policy._bundle, exports, against, loading, env, say)
    if as_json:
        # By way of json, which writes ASCII: any encoding carries that, and no terminal acts on it.
        click.echo(json.dumps(json.loads(msgspec.json.encode(report)), indent=2))
    else:
        _print(report)
    for problem in report.problems:
        click.echo(f"error: {problem.problem}\n{problem.advice}".rstrip(), err=True)
    passed = report.verdict in ("match", "within rounding", "not compared")
    if not passed and not report.problems:
        click.echo(f"error: {printable(report.conclusion)}", err=True)
    return 0 if passed else 1


def _independent(path: Path, options: dict[str, Any], taken: tuple[str, ...]) -> "Policy":
    """The policy to hold against the library. The options `taken` are given for --against alone."""
    try:
        return open_policy(path, {name: value for name, value in options.items() if name not in taken})[0]
    except UnsupportedError as error:
        if error.remedy is not Remedy.TRUST_CODE:
            raise
        advice = (
            "--trust-code is for --against here. Run `rebuild extract --trust-code`, and verify its bundle."
        )
        raise UnsupportedError(error.problem, advice) from error


def _print(report: "Report") -> None:
    from statistics import fmean

    from rebuild.cli.summary import labelled, print_table

    samples = [
        f"{sample.name}: {sample.rows} rows" + (f", {sample.saturated} saturated" if sample.saturated else "")
        for sample in report.samples
    ]
    click.echo(labelled(("Reference", [report.reference_description]), ("Samples", samples)))
    if report.comparisons:
        columns = ["subject", "output", "against", "largest error", "agreement", "near-ties", "result"]
        print_table(columns, map(_row, report.comparisons))
    if report.returns:
        rows = (
            [player, f"{fmean(totals):.2f}", "  ".join(f"{total:.2f}" for total in totals)]
            for player, totals in report.returns.items()
        )
        print_table(["played by", "mean return", "returns, from seed 0 on"], rows)
    notes = [f"- {note}" for note in report.notes]
    click.echo(labelled(("Notes", notes), ("Result", [f"{report.verdict}: {report.conclusion}"])))


def _row(score: "OutputScore") -> list[str]:
    result = f"MISMATCH: {', '.join(score.wrong_in)}" if score.wrong else score.verdict
    error = f"{score.largest_error:.1e}"
    agreement = f"{score.rows - score.wrong - score.near_ties} of {score.rows}"
    return [score.subject, score.output, score.reference, error, agreement, str(score.near_ties), result]
