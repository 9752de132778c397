"""One run of `verify`, from its arguments to its report."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from rebuild.bundle import Bundle
from rebuild.checking.actors import MissingRuntimeError
from rebuild.checking.agreement import TOLERANCE
from rebuild.errors import ExportError, InputError, OptionError, UnsupportedError
from rebuild.libraries import LIBRARIES
from rebuild.options import Options
from rebuild.verify import foreign_exports, recording
from rebuild.verify.comparing import Comparer
from rebuild.verify.episodes import open_environment, run_episodes
from rebuild.verify.exports import open_export
from rebuild.verify.library import open_library, reference_kind
from rebuild.verify.report import BUNDLE, FILE, LIBRARY, RECORDING, SOURCE, Report
from rebuild.verify.samples import FAR_OUT, ROUND, draw_samples

_BUNDLE_ONLY = (
    "The bundle itself, run in NumPy. This shows only that exports agree with the bundle, and not that the "
    "bundle agrees with the trained agent: for that, pass --against with a recording or a checkpoint."
)


def verify(
    bundle: Bundle,
    exports: Sequence[Path],
    against: Path | None,
    options: Options,
    env: str | None,
    say: Callable[[str], None],
) -> Report:
    """`options` tell how to load `against`, and `say` is told what is going on."""
    graph, kind = bundle.graph, against and reference_kind(against)
    if against is not None and kind == "npz":
        if env is not None:
            raise OptionError("--env does not go with a recording.", "Run verify once for each.")
        return _against_recording(bundle, exports, against)
    origin, is_file = bundle.provenance.library, kind in foreign_exports.KINDS
    loadable = (row for row in LIBRARIES if row.is_live or row.package in foreign_exports.KINDS)
    cannot_load = any(origin in row.names for row in set(LIBRARIES) - set(loadable))
    if cannot_load and options.source is None and kind not in (None, *foreign_exports.KINDS):
        raise UnsupportedError(
            f"--against cannot load {origin}'s checkpoints.",
            "Record its observations and actions in an .npz file, and give that, or an ONNX or TorchScript "
            "file of the policy. Or judge it by --env ID.",
        )
    with contextlib.ExitStack() as stack:
        environment = library = None
        if env is not None:
            say(f"Making {env}")
            environment = stack.enter_context(open_environment(env, bundle))
        if against is not None:
            say(f"Loading {against}" if is_file or options.source else f"Loading {against} with its library")
            library = stack.enter_context(open_library(against, bundle, options))
        report = Report(
            reference=FILE if is_file else SOURCE if options.source else LIBRARY if library else BUNDLE,
            reference_description=library.policy.description if library else _BUNDLE_ONLY,
            tolerance=TOLERANCE,
        )
        comparer = Comparer(bundle, library, report)
        for path in dict.fromkeys(exports):
            say(f"Loading {path}")
            _add_export(path, bundle, comparer)
        for name, episodes in draw_samples(graph, with_noise=library is None, far_out=is_file):
            say(f"Comparing: {name}")
            # A policy need not be defined so far out.
            with contextlib.suppress(InputError) if name == FAR_OUT else contextlib.nullcontext():
                comparer.judge(name, episodes)
        say(f"Comparing: {ROUND}")
        comparer.judge_round()
        if environment:
            run_episodes(environment, comparer, say)
        comparer.finish()
        if library and (caveat := getattr(library.policy, "caveat", "")):
            report.conclusion += f" {caveat}"
        report.notes += library.policy.notes if library else []
        if library and library.surroundings.stacking:
            report.notes.append(
                "A match does not show that --frame-stack and --stacked-by are right: the library was given "
                "frames stacked in the same way. Only --against with a recording shows that."
            )
        if library and library.surroundings.added_head:
            report.notes.append(
                f"The {report.reference}'s result was given the bundle's --head. So a match does not show "
                "that this head is right, and a result that has it already may differ for that reason."
            )
        if library and any(score.subject == BUNDLE and score.wrong for score in report.comparisons):
            report.notes += library.policy.doubts
    report.notes += _on_decisions(bundle, report)
    return report


def _on_decisions(bundle: Bundle, report: Report) -> list[str]:
    """What --accept and --act-as mean for this verdict."""
    notes, differs = [], any(score.subject == BUNDLE and score.wrong for score in report.comparisons)
    if bundle.accepted and differs:
        notes.append(
            f"The bundle was extracted with --accept {','.join(bundle.accepted)}, which may explain the "
            "difference. Its own notes say what was seen."
        )
    elif bundle.accepted and report.comparisons and report.reference != RECORDING:
        notes.append(
            f"The bundle was extracted with --accept {','.join(bundle.accepted)}. A match does not settle "
            f"that, since the {report.reference} may have the same fault. A recording of training does."
        )
    is_followed = bundle.acts_as == "training" and report.reference == LIBRARY
    if bundle.acts_as and differs and report.verdict == "mismatch" and not is_followed:
        notes.append(
            f"The bundle was extracted with --act-as {bundle.acts_as}, and the {report.reference} may give "
            "the other action."
        )
    return notes


def _against_recording(bundle: Bundle, exports: Sequence[Path], path: Path) -> Report:
    recorded = recording.read(path, bundle.graph)
    description = f"The actions that {path} records."
    report = Report(reference=RECORDING, reference_description=description, tolerance=TOLERANCE)
    comparer = Comparer(bundle, None, report)
    for export in dict.fromkeys(exports):
        _add_export(export, bundle, comparer)
    comparer.judge(RECORDING, *recorded)
    comparer.finish()
    report.notes += _on_decisions(bundle, report)
    return report


def _add_export(path: Path, bundle: Bundle, comparer: Comparer) -> None:
    # A folder may be called `bundle`, and must not be taken for the subject of that name.
    name = (
        f"./{path}"
        if str(path) in (BUNDLE, LIBRARY, FILE, SOURCE)
        else f"{path}/"
        if path.is_dir()
        else str(path)
    )
    try:
        export = open_export(path, bundle)
        ours = bundle.interface()
        if export.description is None:
            comparer.report.notes.append(f"{name} does not say which bundle it came from.")
        elif export.description.get("fingerprint") != ours["fingerprint"]:
            foreign = ExportError(
                f"{name} was made from another bundle.", "Name that bundle, or export this one again."
            )
            if any(_types(export.description, side) != _types(ours, side) for side in ("inputs", "outputs")):
                raise foreign
            # It takes the same inputs, so it is still run, to show how far apart they are.
            comparer.fail(name, foreign)
        comparer.exports[name] = export.start()
        comparer.exports |= {f"{name} ({call})": actor for call, actor in export.other_calls().items()}
    except MissingRuntimeError:
        raise
    except ExportError as error:
        comparer.fail(name, error)


def _types(description: dict[str, object], side: str) -> object:
    ports = description.get(side)
    if not (isinstance(ports, list) and all(isinstance(port, dict) for port in ports)):
        return None
    return [[port.get(field) for field in ("name", "dtype", "shape")] for port in ports]
