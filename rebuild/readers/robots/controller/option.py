"""--controller FILE: the file, the record that it builds on, and the run's other files beside that."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace as with_fields

from rebuild.bundle import Bundle
from rebuild.containers import yamls
from rebuild.containers.archive import Folder, read_file
from rebuild.controller.description import Controller
from rebuild.controller.run_facts import RunFacts
from rebuild.errors import CheckpointError, OptionError
from rebuild.passes.record import Wrapping
from rebuild.readers.common import imported
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import terms, wrapper
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller import signs, written
from rebuild.readers.robots.controller.record import Record, names, positive
from rebuild.readers.robots.controller.run import RunRecords, describe, is_deploy, is_env
from rebuild.readers.robots.files import RESTORE, SideFiles

_GIVE = "Give a run's deploy.yaml or env.yaml, or a controller file that you wrote."
_FROM_THE_EXPORT = " Or extract the run's ONNX file, which names the joints."
_NEEDED = {
    "period": "the seconds from one action to the next",
    "observation": "the list of the observation's terms",
    "action": "how the network's action becomes joint targets",
}


def with_controller(bundle: Bundle, path: Path) -> Bundle:
    """The bundle with the description in that file, for the pass to build in."""
    if bundle.built_controller or (wrapping := Wrapping.of(bundle)).frames or wrapping.scaling:
        problem = "The policy has a controller, a history or a scale of its action built in already."
        raise OptionError(problem, "Give the checkpoint that this file came from, or leave out --controller.")
    notes, images = Notes(), [port.name for port in bundle.graph.observations if len(port.shape) == 3]
    controller = _read(path, bundle.run, notes, images, bundle.lacks_head)
    not_seen = bundle.not_seen.replace(imported.NOT_SEEN, "what else the program around the file does")
    return replace(
        bundle,
        controller=controller,
        notes=(*bundle.notes, *notes.specific),
        doubts=(*bundle.doubts, *notes.doubts),
        not_seen="; ".join(filter(None, [notes.not_seen, not_seen])),
    )


def recorded_width(path: Path) -> int | None:
    return _read(path, RunFacts(), Notes(), [], is_bare=True).width


def _read(path: Path, facts: RunFacts, notes: Notes, images: list[str], is_bare: bool) -> Controller:
    """`images` are the network's inputs that stay as they are. `is_bare` says that it lacks its wrapper."""
    own, record, record_path = _open(path)
    run = _run_of(record, record_path.parent, facts, notes, is_bare) if record else RunRecords(facts=facts)
    run = replace(run, facts=run.facts._replace(groups=tuple(x for x in run.facts.groups if x not in images)))

    joints, motors = names(own, "joints"), [name or None for name in names(own, "motors", has_gaps=True)]
    robot = (run.deployed_robot if is_deploy(record) else run.trained_robot)(joints, motors)
    records: list[Record] = [own_record := written.WrittenRecord(own, robot)]
    if record:
        records.append(run.deployed(robot) if is_deploy(record) else run.trained(robot))
    controller, obstacles = describe(records)
    if is_env(record) and not record.get("observations") and not controller.observation:
        raise OptionError(
            f"{record_path} lists no terms: the task builds its observation and its targets in code.",
            "Write a controller file with `joints`, `observation` and `action`, as that code has them. "
            "With `from`, it takes the period, the pose and the gains from this file.",
        )
    if obstacles:
        raise obstacles[0]
    _require_whole(controller, run, path, own)
    signs.review(controller, own, records[-1], run, notes)

    unseen = [] if set(joints) <= set(run.joints) else ["whether `joints` is in the simulator's order"]
    if record and is_bare and not (run.facts.clip_action or own.get("clip_action")):
        unseen.append(f"the run's clip_actions, as no agent.yaml lies beside {record.file}")
    notes.not_seen = "; ".join(unseen)
    observation_limit, action_limit = run.facts.clips
    return with_fields(
        controller,
        observation=own_record.completed(controller.observation or ()),
        clip_observation=_limit(own, "clip_observation", observation_limit, is_bare),
        clip_action=_limit(own, "clip_action", action_limit, is_bare),
    )


def _limit(own: Config, name: str, recorded: float | None, is_bare: bool) -> float | None:
    """The written clip replaces the run's. A checkpoint's policy has that of its run inside it."""
    if (given := positive(own, name)) and recorded and given > recorded and not is_bare:
        problem = f"{own.place(name)} is {given:g}, but the checkpoint's run clips at {recorded:g}."
        raise OptionError(problem, "Take it out.")
    return given or recorded


def _open(path: Path) -> tuple[Config, Config, Path]:
    """The written file and the record, either of which may be empty, and the record's path."""
    given = _load(path)
    has_own_keys = bool(given.values.keys() & set(written.KEYS))
    # A written file may have a record's key by a slip, such as `observations`.
    if is_deploy(given) or (is_env(given) and (given.values.keys() & {"sim", "scene"} or not has_own_keys)):
        return Config(), given, path
    if not has_own_keys:
        raise OptionError(f"{path} describes no controller.", _GIVE)
    given = replace(given, advice="Mend the file.")
    written.check_keys(given, written.KEYS)
    if not (name := given.text("from")):
        return given, Config(), path
    record = _load(record_path := path.parent / PureWindowsPath(name).as_posix())
    if not (is_deploy(record) or is_env(record)):
        problem = f"`from` in {path.name} names {record_path}, which is no deploy.yaml or env.yaml."
        raise OptionError(problem, "Name one of these, relative to this file.")
    return given, record, record_path


def _load(path: Path) -> Config:
    values = yamls.loads(read_file(path, advice=_GIVE), str(path), has_unique_keys=True)
    return Config(values if isinstance(values, dict) else {}, path.name, advice=RESTORE.format(path.name))


def _run_of(record: Config, folder: Path, facts: RunFacts, notes: Notes, is_bare: bool) -> RunRecords:
    """The run with this record, and with the other kind and agent.yaml if they lie beside it in `folder`."""
    if is_env(record) and terms.ends_early(record.values):
        raise CheckpointError(f"{record.file} lacks the action's terms, and may be cut short.", record.advice)
    with contextlib.ExitStack() as stack:
        files = SideFiles([(Folder(folder, stack), "")], notes)
        if is_env(record):
            env, deploy = record, files.deploy if is_deploy(files.deploy) else Config()
        else:
            env, deploy = files.env if is_env(files.env) else Config(), record
            if "env.yaml" in files.damaged:
                seen = f"{record.file} could not be compared with the damaged env.yaml beside it."
                notes.doubt("config", seen, RESTORE.format("env.yaml"))
        return RunRecords(env, deploy, wrapper.merged(facts, wrapper.read(files, env, notes, is_bare), notes))


def _require_whole(controller: Controller, run: RunRecords, path: Path, own: Config) -> None:
    if controller.joint_motors is None:
        order = "[FIRST, SECOND, ...]"
        lines = f"joints: {order}, motors: {order}"
        where = f"Add to {path}" if own else f"Write {path.with_name('controller.yaml')}, and give that"
        source = "" if own else f"from: {json.dumps(path.name, ensure_ascii=False)}, "
        raise OptionError(
            f"{path} does not have the order of the joints, and rebuild never guesses it.",
            f"{where}: {{{source}{lines}}}. `joints` is in the simulator's order, as "
            "env.scene['robot'].joint_names prints it. `motors` is in the hardware's, and may be left out if "
            f"that is the same.{_FROM_THE_EXPORT if run.is_mjlab else ''}",
        )
    for name, meaning in _NEEDED.items():
        if getattr(controller, name) is None:
            where = "Add it" if own else "The file may be cut short. Copy it again, or write one with `from`"
            raise OptionError(f"{path} does not give `{name}`, {meaning}.", f"{where}.")
