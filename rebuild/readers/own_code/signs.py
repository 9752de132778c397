"""Signs, in the source and in the files, that the followed method is not the whole policy."""

import ast
import re

from rebuild.errors import OptionError, listed
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.statistics import normaliser_names
from rebuild.readers.own_code.outcomes import Acted
from rebuild.readers.own_code.project import SUFFIXES
from rebuild.readers.own_code.saved import CRITIC

_NORMALISING = ("NormalizeObservation", "VecNormalize", "VectorEnvNormObs", "ZFilter")
_WRAPPERS = re.compile(
    r"(Transform|Rescale|Clip|Flatten|Resize|Gray[sS]cale|Filter)(Observation|Action)|FrameStack\w*|"
    r"AtariPreprocessing|(Observation|Action)Wrapper"
)
_STATISTICS_FILE = re.compile(
    r"(?<![a-z])rms(?![a-z])|normali[sz]|scaler|vec_?norm|obs_?(norm|stat|mean)", re.IGNORECASE
)
_PREPARES = re.compile(
    r"pre_?pro|(normali[sz]e|scale|encode|process|transform)_?(state|obs|frame)|(state|obs)\w*_to_",
    re.IGNORECASE,
)
_DATA = (".pkl", ".pickle", ".npz", ".npy", ".pt", ".pth", ".json", ".joblib")


def check(acted: Acted, options: Options, notes: Notes) -> None:
    run, label = acted.run, acted.call.subject.label
    _check_normaliser(acted, options, notes)
    if places := run.unfollowed_hooks():
        notes.doubt(
            "custom",
            f"The source adds a hook to a module ({places[0]}) outside the constructors that are followed, "
            "and the export lacks it.",
            "Register it in the network's constructor.",
        )
    if (
        acted.action.size == 1
        and not acted.is_integer
        and CRITIC.search(f"{run.saved.path.stem} {run.saved.key}")
    ):
        notes.doubt(
            "output",
            f"{run.saved.label} is named like a critic's weights, and {label} gives one number, as a critic "
            "does.",
            "Give the actor's weights.",
        )
    files = {run.context.project.main, *([run.method.scope.file] if run.method else [])}
    functions = (x.node for file in files for each in file.bindings.values() for x in each)
    unused = (x.name for x in functions if isinstance(x, ast.FunctionDef) and x not in run.entered)
    if preparing := sorted(name for name in unused if _PREPARES.search(name)):
        notes.specific.append(
            f"{label} does not call {listed(preparing)}. If your script does, call it before the export too."
        )
    if wrappers := [name for name in run.context.changes.names if _WRAPPERS.fullmatch(name)]:
        notes.specific.append(
            f"The source uses {listed(wrappers)}. The export takes and gives what {label} does, so it "
            "stands inside such wrappers."
        )


def _check_normaliser(acted: Acted, options: Options, notes: Notes) -> None:
    sign = _normaliser(acted)
    if sign and not options.no_normalize:
        raise OptionError(
            f"{sign} Without it, the actions would be wrong.",
            "To build it in, write a subclass whose `act` method applies the statistics, and give its file to "
            f"--source. It may read them with torch.load({acted.run.saved.path.name!r})[KEY]. If it has them "
            "from elsewhere, or you normalise before the export, or training did not, pass --no-normalize.",
        )
    if options.no_normalize:
        unneeded = "--no-normalize changed nothing: neither the source nor the file shows a normaliser."
        notes.specific.append(f"{sign} That was said to be meant." if sign else unneeded)


def _normaliser(acted: Acted) -> str:
    run, label = acted.run, acted.call.subject.label
    saved, used = run.saved, run.used_names()
    for name in _NORMALISING:
        if place := run.context.changes.names.get(name):
            return f"The source normalises observations with {name} ({place}), which {label} does not apply."
    statistics = normaliser_names(list(saved.tensors), used)
    is_own = set(saved.names.values()).__contains__
    # The same layer of a target network is no normaliser.
    layers = {name.rpartition(".")[0] for name in saved.tensors if name.endswith("num_batches_tracked")}
    unused = [
        x
        for forms in statistics
        if used.isdisjoint(forms)
        for x in forms
        if is_own(x) or x.rpartition(".")[0] not in layers
    ]
    unused = [x for x in unused if is_own(x) or not any(x.endswith(f".{name}") for name in saved.names)]
    if unused:
        return (
            f"{saved.path.name} holds what looks like a normaliser, which {label} does not apply: "
            f"{listed(unused, 6)}."
        )
    beside = (
        path for path in saved.path.parent.iterdir() if path.suffix in _DATA and path.suffix not in SUFFIXES
    )
    if files := sorted(
        path.name for path in beside if _STATISTICS_FILE.search(path.stem) and path.name != saved.path.name
    ):
        return f"{files[0]}, beside the weights, looks like a normaliser, which {label} does not apply."
    return ""
