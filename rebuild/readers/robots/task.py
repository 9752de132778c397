"""Compares an export with what the files record of its task, and says what is left to the control loop."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from rebuild.controller.description import Controller
from rebuild.controller.run_facts import RunFacts
from rebuild.controller.wording import in_words, shown
from rebuild.errors import RebuildError, listed
from rebuild.options import Options
from rebuild.passes.frames import Stacking
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import history, terms
from rebuild.readers.robots.config import Config
from rebuild.readers.robots.controller.checked import CheckedRecord
from rebuild.readers.robots.controller.record import Record
from rebuild.readers.robots.controller.run import RunRecords, describe, is_deploy, is_env, of_genesis
from rebuild.readers.robots.files import RESTORE, SideFiles

_MOST_OBSTACLES = 4


class Task:
    def __init__(self, files: SideFiles, notes: Notes, width: int, facts: RunFacts) -> None:
        """`width` is that of the policy's observation."""
        self._files, self._notes, self._facts = files, notes, facts
        env, deploy = files.env, files.deploy
        self._unusable = set(files.damaged)
        is_ours = is_env(env) or files.has("params/env.yaml") or not env
        if files.has_env and is_ours and "env.yaml" not in self._unusable and terms.ends_early(env.values):
            notes.specific.append("env.yaml lacks the action's terms, and may be cut short.")
            self._unusable.add("env.yaml")
        run = RunRecords(env if is_env(env) else Config(), deploy if is_deploy(deploy) else Config(), facts)

        self._remarks: dict[str, list[str]] = {}
        self._deployed = (
            self._read("deploy.yaml", lambda: run.deployed(run.deployed_robot())) if run.deploy else None
        )
        if self._deployed and self._deployed.width not in (None, width):
            notes.specific.append(
                f"The terms in deploy.yaml add up to {self._deployed.width} numbers, but the policy takes "
                f"{width}. The file may be cut short or another run's, so it was not read."
            )
            self._deployed = None
        if not (self._deployed and self._deployed.observation):
            if self._deployed:
                notes.specific.append(" ".join(["deploy.yaml was not read.", *self._remarks["deploy.yaml"]]))
            self._deployed, run = None, RunRecords(run.env, Config(), facts)
            self._unusable |= {"deploy.yaml"} if files.has("params/deploy.yaml", "deploy.yaml") else set()
        self._trained = self._read("env.yaml", lambda: run.trained(run.trained_robot())) if run.env else None
        if self._trained and run.env.get("observations") and not self._trained.observation:
            self._unusable.add("env.yaml")

    def _read(self, name: str, record: Callable[[], Record]) -> Controller | None:
        """What one file describes. Its faults are only remarks, since nothing of it is built in."""
        try:
            controller, faults = describe([opened := record()])
        except RebuildError as fault:
            self._notes.specific.append(f"{name} was not read. {fault.problem}")
            self._unusable.add(name)
            return None
        disagreements = opened.disagreements if isinstance(opened, CheckedRecord) else []
        self._remarks[name] = [*(fault.problem for fault in faults), *disagreements][:_MOST_OBSTACLES]
        return controller

    @property
    def not_seen(self) -> str:
        """The part of the environment that the files leave open. Empty if there is none."""
        if not ((described := self._deployed or self._trained) and described.observation):
            return "the task's own clips, scales and joint order"
        return "" if described.joint_motors else "the joints' order and the terms' sizes"

    def review(self, options: Options) -> Controller | None:
        """The controller as far as it is recorded, after the notes on it and the doubts about `options`."""
        name, described = ("deploy.yaml", self._deployed) if self._deployed else ("env.yaml", self._trained)
        if described is None and self._files.genesis:
            name, described = "cfgs.pkl", self._read("cfgs.pkl", lambda: of_genesis(self._files.genesis[0]))
        if described:
            self._notes.specific += [*in_words(described), *self._other_settings(), *self._remarks[name]]
            if described.observation and not self._remarks[name]:
                self._notes.specific.append(
                    f"These steps are left to your control loop. To build them all in, give the run's {name} "
                    "to --controller."
                )
        self._review_frames(options)
        self._review_scaling(options, described or Controller())
        observation_limit, action_limit = self._facts.clips
        controller = replace(
            described or Controller(), clip_observation=observation_limit, clip_action=action_limit
        )
        return None if controller == Controller() else controller

    def _other_settings(self) -> Iterator[str]:
        """What a task that builds its observation and its targets in code has recorded of them."""
        env, genesis = self._files.env.values, self._files.genesis
        if "decimation" in env and "observations" not in env:
            for name in ("action_scale", "action_offset"):
                if env.get(name) is not None:
                    yield f"The task has {name} {shown(env[name])}."
        if genesis[1:] and (scales := terms.at(genesis[1].values, "obs_scales")):
            yield f"The observation's scales: {shown(scales)}."

    def _review_frames(self, options: Options) -> None:
        recorded = history.recorded(self._trained, self._deployed, "env.yaml" in self._unusable)
        if not options.frame_stack:
            if recorded:
                recorded.describe(self._notes)
        elif recorded:
            recorded.check(Stacking.of(options), self._notes)
        else:
            self._doubt_unless_whole("how frames were stacked")

    def _review_scaling(self, options: Options, described: Controller) -> None:
        given = [option is not None for option in (options.action_scale, options.action_offset)]
        if not all(given) and not described.observation:
            self._notes.specific += _scaling_flags(described)
        if not any(given):
            return
        # The files are asked directly, since an action class that we do not know may clip too.
        if clipped := [
            name
            for record in (self._files.deploy if self._deployed else Config(), self._files.env)
            for name, term in terms.listed_under(record.values, "actions").items()
            if term.get("clip")
        ]:
            self._notes.doubt(
                "wrappers",
                f"The environment clips the action's term {listed(dict.fromkeys(clipped))} after its scale "
                "and offset. The export lacks that clip, so its targets can lie beyond it.",
                "Leave out --action-scale and --action-offset, and pass --controller, or scale and then clip "
                "in your control loop.",
            )
        elif not (self._deployed and self._deployed.action):
            self._doubt_unless_whole("whether the scaled action was clipped")
        if any(term.kind == "last_action" for term in described.terms):
            self._notes.specific.append(
                "The observation holds the last action before its scale. Feed back (action - offset) / scale."
            )

    def _doubt_unless_whole(self, question: str) -> None:
        """Doubt an option that cannot be checked, since the file that would answer `question` is unusable."""
        # A whole env.yaml answers all that deploy.yaml could.
        name = "env.yaml" if self._files.env or "env.yaml" in self._unusable else "deploy.yaml"
        if name in self._unusable:
            seen = f"{name} is not whole, or not this policy's, so it does not show {question}."
            self._notes.doubt("config", seen, RESTORE.format(name))


def _scaling_flags(described: Controller) -> Iterator[str]:
    """A note with the scale and the offset to pass, where a record has the action but not the terms."""
    pose, action = described.default_pose, described.action or ()
    if len(action) != 1 or not isinstance(pose, tuple):
        return
    term = action[0]
    if term.type == "position" and term.offset is None and isinstance(term.scale, float) and not term.clip:
        offsets = ",".join(shown(pose[motor]) for motor in term.joints.motors or ())
        flags = f"--action-scale {shown(term.scale)} --action-offset '[{offsets}]'"
        yield f"For joint targets from the export, pass {flags}."
