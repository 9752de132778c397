"""Finds the checkpoint and its run's folder, from a file, a folder or a zip, and tells whose it is."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from rebuild.containers import pickles, torch_files
from rebuild.containers.archive import Archive, Folder
from rebuild.containers.kinds import file_kind
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, listed

_SUBFOLDERS = ("nn", "checkpoints")
_CHECKPOINT = re.compile(r"(?P<run>(?:.*?/)??)(?P<folder>nn/|checkpoints/)?(?P<name>[^/]+\.(pth?|pickle))")
_NUMBERED = re.compile(
    r"(?:model_|agent_|(?:last_)?(?P<series>.*?)_?(?:ep|frame)_?(?=\d+_?rew))(?P<number>\d{1,18})"
)
_REWARD = re.compile(r"\d_?rew[_\[]*(-?\d+(\.\d+)?(e[+-]\d+)?)")
_ROLES = {"policy", "q_network"}


class Found(NamedTuple):
    library: str
    saved: dict[Any, Any]
    source: Source
    archive: Archive
    folders: tuple[str, ...]
    """Where in `archive` the run's other files may be, nearest first."""
    notes: tuple[str, ...] = ()


def locate(source: Source) -> Found | None:
    if source.archive is not None and source.kind in ("folder", "zip", "npz"):
        return _in_archive(source, source.archive)
    is_flax = source.kind == "pickle" and _ROLES & set(pickles.leading_names(source.head)[:2])
    if not ((source.kind == "torch" or is_flax) and (library := _library(source.tree))):
        return None
    return Found(library, source.tree, source, *_around(source, source.path.parent))


def _around(source: Source, folder: Path) -> tuple[Archive, tuple[str, ...]]:
    # Only the folder is resolved: in a download cache, each file is a link to somewhere else.
    if (real := folder.resolve()).name in _SUBFOLDERS:
        return Folder(real.parent, source), (f"{real.name}/", "")
    return Folder(folder, source), ("",)


def _library(saved: Any) -> str | None:
    if not isinstance(saved, dict):
        return None
    has_model = any(f"{part}_state_dict" in saved for part in ("model", "actor", "student"))
    if has_model and {"iter", "infos"} <= saved.keys():
        return "rsl_rl"
    if _has(saved.get("model"), "a2c_network.") or (
        _has(saved.get("actor"), "trunk.") and {"frame", "steps"} & saved.keys()
    ):
        return "rl_games"
    # IPPO and MAPPO have a level for each agent.
    for roles in (saved, *(part for part in saved.values() if isinstance(part, dict))):
        policy = roles.get("policy", roles.get("q_network"))
        if isinstance(policy, bytes) or _has(policy, "_container.", "log_std_parameter"):
            return "skrl"
        if isinstance(policy, dict) and any(str(role).endswith("_preprocessor") for role in roles):
            return "skrl"
    return None


def _has(state: Any, *marks: str) -> bool:
    return isinstance(state, dict) and any(mark in str(name) for name in state for mark in marks)


def _in_archive(source: Source, archive: Archive) -> Found | None:
    runs: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, archive.names())):
        if "exported" not in match["run"].split("/"):
            runs.setdefault(match["run"], []).append(match)
    every = [file for files in runs.values() for file in files]
    # Files under other names, such as an export, count only where there is nothing else.
    runs = {run: files for run, files in runs.items() if any(map(_is_usual, files))} or runs
    if not runs:
        return None
    run, files = next(iter(runs.items()))
    latest = max(files, key=_rank)
    try:
        saved = _load(archive, latest[0])
    except CheckpointError:
        if _is_usual(latest):
            raise
        return None
    if (library := _library(saved)) is None:
        return None
    if len(runs) > 1:
        names = listed(name.rstrip("/") or "." for name in reversed(runs))
        raise OptionError(f"{archive.label} holds several runs: {names}.", "Give the folder of one.")
    if _number(latest) < 0 and sum(_rank(file) == _rank(latest) for file in files) > 1:
        names = listed(file[0] for file in files)
        raise OptionError(f"{archive.label} holds several checkpoints: {names}.", "Give one of them.")
    if _number(latest) >= 0:
        _refuse_rivals(archive, library, latest, every)
    notes = []
    if len(every) > 1:
        notes.append(f"Of {len(every)} files that may be checkpoints, {latest['name']} was read.")
    if others := [file[0] for file in every if _number(file) < 0 and file is not latest]:
        notes[0] += f" To read one with no number, give its path: {listed(others, 4)}."
    folder = run + (latest["folder"] or "")
    around = _around(source, source.path / folder) if source.path.is_dir() else (archive, (folder, run))
    return Found(library, saved, source, *around, tuple(notes))


def _refuse_rivals(archive: Archive, library: str, latest: re.Match[str], files: list[re.Match[str]]) -> None:
    """Refuse to choose the last checkpoint where a best one, or another run's, lies beside it."""
    newest = {_series(file): file[0] for file in sorted(files, key=_number) if _number(file) >= 0}
    if len(newest) > 1:
        problem = f"{archive.label} holds the checkpoints of several runs: {listed(newest.values())}."
        raise OptionError(problem, "Give the path of one.")
    best = [file for file in files if file is not latest and _may_be_best(file, library)]
    if best:
        kept = listed((f"{file[0]}{_saved_reward(archive, file[0])}" for file in best[:4]), 4)
        reward = f" (reward {float(found[1]):g})" if (found := _REWARD.search(latest["name"])) else ""
        raise OptionError(
            f"{archive.label} holds both a best checkpoint, {kept}, and a last one, {latest[0]}{reward}. "
            "They may act very differently.",
            "Give the path of the one that you want. If this is a zip, unpack it first.",
        )


def _may_be_best(file: re.Match[str], library: str) -> bool:
    """Whether a file is named like a best checkpoint, which rl_games saves under the run's bare name."""
    if library == "rl_games":
        return _number(file) < 0 and file["name"].endswith(".pth")
    return "best" in re.split(r"[\W_\d]", file["name"].lower())


def _saved_reward(archive: Archive, name: str) -> str:
    """The best mean reward so far, which rl_games' PPO saves, as words that follow the file's name."""
    with contextlib.suppress(CheckpointError):
        saved = _load(archive, name)
        if isinstance(saved, dict) and isinstance(reward := saved.get("last_mean_rewards"), int | float):
            return f" (reward {reward:g})"
    return ""


def _series(file: re.Match[str]) -> str | None:
    """The name of the run, which rl_games puts into that of a numbered checkpoint."""
    return found["series"] if (found := _NUMBERED.match(file["name"])) else None


def _rank(file: re.Match[str]) -> tuple[int, bool]:
    return _number(file), _is_usual(file)


def _is_usual(file: re.Match[str]) -> bool:
    return _number(file) >= 0 or file["name"].startswith("best_agent.") or file["folder"] == "nn/"


def _number(file: re.Match[str]) -> int:
    return int(found["number"]) if (found := _NUMBERED.match(file["name"])) else -1


def _load(archive: Archive, name: str) -> Any:
    label = str(Path(archive.label, name))
    if file_kind(archive.head(name)) == "pickle":
        return pickles.loads(archive.read(name), label)
    return torch_files.load(archive.open(name), label)
