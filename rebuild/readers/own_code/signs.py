"""Signs, in the source and in the files, that the followed method is not the whole policy."""

import ast
import re
from pathlib import Path

from rebuild.errors import OptionError, listed
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.statistics import normaliser_names
from rebuild.readers.own_code.following.memory import SAVED_NOISE
from rebuild.readers.own_code.outcomes import Acted
from rebuild.readers.own_code.saved import CRITIC
from rebuild.readers.own_code.subjects import ACTS

_NORMALISING = ("NormalizeObservation", "VecNormalize", "VectorEnvNormObs", "ZFilter")
_WRAPPERS = re.compile(
    r"(Transform|Rescale|Clip|Flatten|Resize|Gray[sS]cale|Filter)(Observation|Action)|FrameStack\w*|"
    r"AtariPreprocessing|(Observation|Action)Wrapper"
)
_OWN_NORMALISER = re.compile(
    r"Running(Mean_?Std|Stat\w*|Norm\w*)|\w*Normali[sz](ation|er)|(Standard|MinMax)Scaler"
)
_STATISTICS_FILE = re.compile(
    r"(?<![a-z])rms(?![a-z])|normali[sz]|scaler|vec_?norm|^(mean|std)$|"
    r"(obs|state|input)s?_?(norm|stat|mean|std)",
    re.IGNORECASE,
)
_PREPARES = re.compile(
    r"pre_?pro|(normali[sz]e|scale|encode|process|transform)_?(state|obs|frame)|(state|obs)\w*_to_",
    re.IGNORECASE,
)
_DATA = (".pkl", ".pickle", ".npz", ".npy", ".pt", ".pth", ".json", ".joblib")


def check(acted: Acted, options: Options, notes: Notes) -> None:
    _check_normaliser(acted, options, notes)
    _doubt_hooks_and_critics(acted, notes)
    _doubt_own_memory(acted, notes)
    _note_other_steps(acted, notes)


def _doubt_hooks_and_critics(acted: Acted, notes: Notes) -> None:
    saved, is_one_number = acted.run.saved, acted.action.size == 1 and not acted.is_integer
    if places := acted.run.unfollowed_hooks():
        notes.doubt(
            "custom",
            f"The source adds a hook to a module ({places[0]}) outside the constructors that are followed, "
            "and the export lacks it.",
            "Register it in the network's constructor.",
        )
    if is_one_number and CRITIC.search(f"{saved.path.stem} {saved.key}"):
        notes.doubt(
            "output",
            f"{saved.label} is named like a critic's weights, and {acted.call.subject.label} gives one "
            "number, as a critic does.",
            "Give the actor's weights.",
        )


def _doubt_own_memory(acted: Acted, notes: Notes) -> None:
    """Doubt an argument that is left at None and is also a result, as a hand-written cell's state is."""
    run = acted.run
    if not run.method or not acted.part or acted.call.state:
        return
    returned = {text for _, texts in run.trace.result_names.values() for text in texts} - {acted.part.text}
    for name, default in run.method.defaults.items():
        if default is None and name in returned and name not in run.context.settings:
            notes.doubt(
                "memory",
                f"{acted.call.subject.label} takes {name} and returns it, which looks like a memory that the "
                "export would lack.",
                f"If your script never passes it, say so with --set {name}=None.",
            )


def _note_other_steps(acted: Acted, notes: Notes) -> None:
    run, label = acted.run, acted.call.subject.label
    files = {run.context.project.main, *([run.method.scope.file] if run.method else [])}
    functions = (x.node for file in files for each in file.bindings.values() for x in each)
    unused = (x.name for x in functions if isinstance(x, ast.FunctionDef) and x not in run.trace.entered)
    if preparing := sorted(filter(_PREPARES.search, unused)):
        notes.specific.append(
            f"{label} does not call {listed(preparing)}. If your script does, call it before the export too."
        )
    if noise := [name for name in sorted(run.used_names()) if SAVED_NOISE.search(f".{name}")]:
        notes.specific.append(
            f"{label} applies the noise that is saved in {listed(noise, 2)}, and so does the export."
        )
    if wrappers := list(filter(_WRAPPERS.fullmatch, run.context.changes.names)):
        notes.specific.append(
            f"The source uses {listed(wrappers)}. The export takes and gives what {label} does, so it "
            "stands inside such wrappers."
        )


def file_with_an_agent(acted: Acted) -> Path | None:
    """Another file that imports the network and has an acting method, if only `forward` was followed."""
    project, network = acted.run.context.project, acted.run.network
    if acted.call.subject.method != "forward" or network is None:
        return None
    for file in project.files.values():
        imports = network.name in file.bindings or project.main.path.stem in file.bindings
        names = (node.name for node in ast.walk(file.tree) if isinstance(node, ast.FunctionDef))
        if imports and file is not project.main and any(map(ACTS.fullmatch, names)):
            return file.path
    return None


def _check_normaliser(acted: Acted, options: Options, notes: Notes) -> None:
    sign = _normaliser(acted)
    if sign and not options.no_normalize:
        raise OptionError(
            f"{sign} Without it, the actions would be wrong.",
            "To build it in, write a subclass whose `act` method applies the statistics, and give its file "
            f"to --source. It may read them with torch.load({acted.run.saved.path.name!r})[KEY]. If it has "
            "them from elsewhere, or you normalise before the export, or training did not, pass "
            "--no-normalize.",
        )
    if options.no_normalize:
        unneeded = "--no-normalize changed nothing: neither the source nor the file shows a normaliser."
        notes.specific.append(f"{sign} That was said to be meant." if sign else unneeded)


def _normaliser(acted: Acted) -> str:
    """A sentence on the first sign of a normaliser that the method does not apply, if there is one."""
    run, lacks = acted.run, f"which {acted.call.subject.label} does not apply"
    saved, changes = run.saved, run.context.changes
    for name in _NORMALISING:
        if place := changes.names.get(name):
            return f"The source normalises observations with {name} ({place}), {lacks}."
    classes = {name for name in changes.names if _OWN_NORMALISER.fullmatch(name)}
    is_applied = any(_OWN_NORMALISER.fullmatch(instance.name) for instance in run.instances)
    for statement, place in changes.normalising.items() if classes and not is_applied else ():
        if statement not in run.trace.executed:
            return f"The source normalises observations with its {min(classes)} ({place}), {lacks}."
    if unused := _unused_statistics(acted):
        return f"{saved.path.name} holds what looks like a normaliser, {lacks}: {listed(unused, 6)}."
    beside = (path for path in saved.path.parent.iterdir() if path.suffix in _DATA and path != saved.path)
    if files := sorted(path.name for path in beside if _STATISTICS_FILE.search(path.stem)):
        return f"{files[0]}, beside the weights, looks like a normaliser, {lacks}."
    return ""


def _unused_statistics(acted: Acted) -> list[str]:
    saved, used = acted.run.saved, acted.run.used_names()
    own, tree = set(saved.names.values()), saved.tree if isinstance(saved.tree, dict) else {}
    width = acted.call.observation.size
    lists = [
        key for key, x in tree.items() if isinstance(key, str) and isinstance(x, list) and len(x) == width
    ]
    statistics = normaliser_names([*saved.tensors, *lists], used)
    # A batch norm of another network in the file, or the same buffer of a target network, is no normaliser.
    norms = {name.rpartition(".")[0] for name in saved.tensors if name.endswith("num_batches_tracked")}
    copies = tuple(f".{name}" for name in saved.names)
    unused = (name for forms in statistics if used.isdisjoint(forms) for name in forms)
    named = [x for x in unused if x in own or not (x.rpartition(".")[0] in norms or x.endswith(copies))]
    # In a list, as in `[mean, std, state_dict]`, they have no names.
    vectors = [
        name for name, x in saved.tensors.items() if name.isdigit() and len(x.shape) == 1 and name not in used
    ]
    return named or [f"item {name}" for name in vectors if vectors[1:]]
