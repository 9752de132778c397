"""Finds the checkpoint at, above or below the path that the user gave, and the policies in it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rebuild.containers import msgpacks, pickles
from rebuild.containers.archive import Archive, Folder
from rebuild.containers.damage import damaged
from rebuild.containers.records import expect
from rebuild.containers.source import Source
from rebuild.errors import Advice, CheckpointError, OptionError, Remedy, UnsupportedError, listed

CONSTRUCTOR = "class_and_ctor_args.pkl"
MODULES = "learner_group/learner/rl_module/"
WHOLE = "Give the whole checkpoint, as `Algorithm.save()` or `save_to_path()` wrote it."

# Early releases of the new stack name a plain pickle `.pt`.
_SUFFIXES = (".pkl", ".pt", ".msgpack", ".msgpck")
_ALGORITHM_FILES = ("algorithm_state.pkl", "algorithm_state.msgpack", "algorithm_state.msgpck")
_WEIGHT_FILES = tuple(f"{kind}_state{suffix}" for kind in ("policy", "module") for suffix in _SUFFIXES)
# Not the weights' files, whose names anyone might give to a state dict.
_MARKS = ("rllib_checkpoint.json", CONSTRUCTOR, *_ALGORITHM_FILES)
_NUMBERED = re.compile(r"(.*)checkpoint_(\d{1,18})/")


@dataclass(frozen=True)
class Checkpoint:
    """The folder of an algorithm, or of a part of one that was saved or copied alone."""

    archive: Archive
    root: str = ""
    pointed_at: str | None = None
    """The policy whose own folder the user gave."""
    notes: tuple[str, ...] = ()

    def __contains__(self, name: str) -> bool:
        return self.root + name in self.archive

    def has_state(self, stem: str) -> bool:
        return any(stem + suffix in self for suffix in _SUFFIXES)

    def state(self, stem: str) -> dict[Any, Any]:
        """A state file, whether it is a pickle or msgpack."""
        found = [stem + suffix for suffix in _SUFFIXES if stem + suffix in self]
        if len(found) > 1:
            problem = f"The checkpoint has both {found[0]} and {found[1]}, so it is unclear which is meant."
            raise CheckpointError(problem, "Remove the stale one, or save into an empty folder.")
        return self._load(found[0] if found else f"{stem}.pkl")

    def constructor(self, folder: str) -> tuple[Any, list[Any], dict[str, Any]]:
        """The class, arguments and keywords of the component in a folder of the new stack."""
        saved = self._load(folder + CONSTRUCTOR)
        arguments, keywords = saved["ctor_args_and_kwargs"]
        return saved["class"], list(arguments), expect(keywords, dict, f"the keywords in {folder}")

    @cached_property
    def ray_version(self) -> str:
        """The release of Ray that wrote the checkpoint. Empty if it does not say."""
        for name in ("rllib_checkpoint.json", f"{MODULES}metadata.json", "metadata.json"):
            if name in self:
                try:
                    return str(json.loads(self.archive.read(self.root + name)).get("ray_version", ""))[:40]
                except ValueError:
                    raise damaged(name, "JSON file", self.archive.head(self.root + name)) from None
        return ""

    @property
    def release(self) -> tuple[int, int] | None:
        found = re.match(r"(\d+)\.(\d+)", self.ray_version)
        return (int(found[1]), int(found[2])) if found else None

    @cached_property
    def policies(self) -> dict[str, str]:
        """The folder of each module (new stack) or policy (old stack), by its id."""
        if self.has_state("policy_state"):
            return {"default_policy": ""}
        paths = (name.rpartition("/") for name in self.archive.names() if name.startswith(self.root))
        folders = [folder[len(self.root) :] for folder, _, file in paths if file in _WEIGHT_FILES]
        if all(any(folder.startswith(parent) for folder in folders) for parent in ("policies/", MODULES)):
            problem = "The folder holds checkpoints of both API stacks, so it is unclear which is meant."
            raise CheckpointError(problem, "Remove the stale one, or save into an empty folder.")
        # A learner group, a learner or a multi-module that was saved alone holds its modules less deep.
        for parent in ("policies/", MODULES, "learner/rl_module/", "rl_module/", ""):
            names = (folder[len(parent) :] for folder in folders if folder.startswith(parent))
            if inside := {name: f"{parent}{name}/" for name in names if name and "/" not in name}:
                return inside
        return {"default_policy": ""} if self.has_state("module_state") else {}

    def is_old_stack(self, policy: str) -> bool:
        return self.has_state(f"{self.policies[policy]}policy_state")

    def choose(self, wanted: str | None) -> str:
        """The id of the policy that --module or the path names, or of the only one."""
        if not self.policies and any(
            name.startswith(f"{self.root}learner/module_state/") for name in self.archive.names()
        ):
            problem = "This is the new API stack of a Ray before 2.40, which is not supported."
            advice = "Give a module_state.pt from under learner/module_state, with --architecture."
            raise UnsupportedError(problem, Advice(advice, Remedy.DESCRIPTOR))
        if not self.policies:
            raise CheckpointError("This RLlib checkpoint holds no policy's weights.", WHOLE)
        if None not in (wanted, self.pointed_at) and wanted != self.pointed_at:
            problem = f"The path is the folder of {self.pointed_at!r}, but --module names {wanted!r}."
            raise OptionError(problem, "Give the checkpoint's own folder, or leave out --module.")
        wanted = self.pointed_at if wanted is None else wanted
        if wanted is None and len(self.policies) == 1:
            return next(iter(self.policies))
        if wanted is None or wanted not in self.policies:
            problem = "holds several modules" if wanted is None else f"has no module {wanted!r}"
            raise OptionError(
                f"This RLlib checkpoint {problem}.",
                f"Choose with --module: {listed(sorted(map(str, self.policies)))}.",
            )
        return wanted

    def _load(self, name: str) -> dict[Any, Any]:
        if name not in self:
            raise CheckpointError(f"This RLlib checkpoint has no {name}.", WHOLE)
        loads = pickles.loads if name.endswith((".pkl", ".pt")) else msgpacks.loads
        return expect(loads(self.archive.read(self.root + name), name), dict, name)


def find(source: Source) -> Checkpoint | None:
    """The checkpoint that `source` is, is a part of, or holds. None if it has nothing of RLlib."""
    path = source.path
    if path.is_dir():
        return _in_folder(path.resolve(), source)
    if path.name in _MARKS + _WEIGHT_FILES and _is_marked(path.parent):
        return _in_folder(path.parent.resolve(), source)
    if path.name in ("policy_state.pkl", "policy_state.msgpck") and b"weights" in source.head[:32]:
        return Checkpoint(Folder(path.parent, source))
    if source.archive is not None:
        marked = (name.rpartition("/") for name in source.archive.names())
        roots = {folder + slash for folder, slash, file in marked if file in _MARKS}
        if not roots:
            return None
        root, notes = _latest(roots, source)
        return Checkpoint(source.archive, root, notes=notes)
    if re.fullmatch(r"checkpoint-\d+", path.name):
        raise _too_old(source)
    return None


def _in_folder(folder: Path, source: Source) -> Checkpoint | None:
    if _is_marked(folder) or (folder.name == "policies" and _is_marked(folder.parent)):
        root = folder
        while (enclosing := _enclosing(root)) is not None:
            root = enclosing
        is_policy = root != folder and folder.parent.name in ("policies", "rl_module")
        return Checkpoint(Folder(root, source), "", folder.name if is_policy else None)
    # Only where Tune puts checkpoints, so that a large folder of something else costs little.
    below = (inner for pattern in ("*/", "*/checkpoint_*/") for inner in folder.glob(pattern))
    roots = {f"{inner.relative_to(folder).as_posix()}/" for inner in below if _is_marked(inner)}
    if roots:
        latest, notes = _latest(roots, source)
        return Checkpoint(Folder(folder / latest, source), notes=notes)
    if any(folder.glob("checkpoint-*.tune_metadata")):
        raise _too_old(source)
    if (folder / "params.pkl").is_file() and (folder / "params.json").is_file():
        raise CheckpointError(
            f"{source.path} is a Tune trial that saved no checkpoint that rebuild knows.",
            "Train with `CheckpointConfig(checkpoint_at_end=True)`.",
        )
    return None


def _is_marked(folder: Path) -> bool:
    try:
        return folder.is_dir() and any((folder / mark).is_file() for mark in _MARKS)
    except PermissionError:
        return False


def _enclosing(folder: Path) -> Path | None:
    """The folder of the component that this one is a part of."""
    if folder == folder.parent or any((folder / name).is_file() for name in _ALGORITHM_FILES):
        return None
    if folder.name == "policies" or folder.parent.name == "policies":
        root = folder.parent if folder.name == "policies" else folder.parent.parent
        return root if _is_marked(root) else None
    return folder.parent if (folder.parent / CONSTRUCTOR).is_file() else None


def _latest(marked: set[str], source: Source) -> tuple[str, tuple[str, ...]]:
    """The only checkpoint among these folders, or the last one of a Tune trial, with a note that says so."""
    roots: list[str] = []
    for folder in sorted(marked):
        if not (roots and folder.startswith(roots[-1])):
            roots.append(folder)
    if len(roots) == 1:
        return roots[0], ()
    numbered = [match for root in roots if (match := _NUMBERED.fullmatch(root))]
    if len(numbered) < len(roots) or len({match[1] for match in numbered}) > 1:
        trials = {match[0]: match[1] for match in numbered}
        choices = {trials.get(root) or root for root in roots}
        raise CheckpointError(
            f"{source.path} holds several RLlib checkpoints or trials: {listed(sorted(choices))}.",
            "Give the folder of one of them.",
        )
    last = max(numbered, key=lambda match: int(match[2]))
    note = f"This is the last of the trial's {len(roots)} checkpoints, checkpoint_{last[2]}."
    return last[0], (note,)


def _too_old(source: Source) -> UnsupportedError:
    problem = f"{source.path} looks like a checkpoint of Ray 2.0 or earlier, which is not supported."
    advice = (
        "Restore it in Ray, save the policy's `model.state_dict()`, and describe that with --architecture."
    )
    return UnsupportedError(problem, Advice(advice, Remedy.DESCRIPTOR))
