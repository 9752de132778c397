"""Compares an export with what the files record of its task, and says what is left to the control loop."""

from collections.abc import Sequence

from rebuild.errors import listed
from rebuild.options import Options
from rebuild.passes.frames import Stacking
from rebuild.readers.common.notes import Notes
from rebuild.readers.robots import contract, history, terms
from rebuild.readers.robots.files import RESTORE, Files
from rebuild.readers.robots.terms import Section


class Task:
    def __init__(self, files: Files, notes: Notes, width: int, groups: Sequence[str]) -> None:
        """`width` is that of the policy's observation, which joins the environment's `groups`."""
        self._notes, self._groups = notes, groups
        self._env, self._genesis = files.env.values, [part.values for part in files.genesis]
        deploy = files.side_file("deploy.yaml")
        self._unusable = set(files.damaged)
        if files.has_env and "env.yaml" not in self._unusable and terms.ends_early(self._env):
            notes.specific.append("env.yaml lacks the action's terms, and may be cut short.")
            self._unusable.add("env.yaml")
        self._deploy: Section = deploy or {}
        if (recorded := terms.recorded_width(self._deploy)) not in (None, width):
            notes.specific.append(
                f"The terms in deploy.yaml add up to {recorded} numbers, but the policy takes {width}. The "
                "file may be cut short or another run's, so it was not read."
            )
            self._deploy = {}
        lacks_terms = "joint_ids_map" in self._deploy and not terms.listed_under(self._deploy, "observations")
        if deploy is not None and (lacks_terms or not self._deploy):
            self._unusable.add("deploy.yaml")
        self.not_seen = contract.not_seen(self._env, self._deploy)

    def review(self, options: Options) -> None:
        self._notes.specific += contract.facts(self._env, self._deploy, self._genesis, self._groups)
        self._review_frames(options)
        self._review_scaling(options)

    def _review_frames(self, options: Options) -> None:
        recorded = history.recorded(self._env, self._deploy, self._groups)
        if not options.frame_stack:
            if recorded:
                recorded.describe(self._notes)
        elif recorded:
            recorded.check(Stacking.of(options), self._notes)
        else:
            self._doubt_unless_whole("how frames were stacked")

    def _review_scaling(self, options: Options) -> None:
        given = [option is not None for option in (options.action_scale, options.action_offset)]
        if not all(given):
            self._notes.specific += contract.scaling_flags(self._env, self._deploy, self._genesis)
        if not any(given):
            return
        if clipped := [
            name
            for record in (self._deploy, self._env)
            for name, term in terms.listed_under(record, "actions").items()
            if term.get("clip")
        ]:
            self._notes.doubt(
                "wrappers",
                f"The environment clips the action's term {listed(dict.fromkeys(clipped))} after its scale "
                "and offset. The export lacks that clip, so its targets can lie beyond it.",
                "Leave out --action-scale and --action-offset, and scale and then clip in your control loop.",
            )
        elif "deploy.yaml" in self._unusable or not terms.listed_under(self._deploy, "actions"):
            self._doubt_unless_whole("whether the scaled action was clipped")
        if contract.observes_last_action(self._env, self._deploy, self._groups):
            self._notes.specific.append(
                "The observation holds the last action before its scale. Feed back (action - offset) / scale."
            )

    def _doubt_unless_whole(self, question: str) -> None:
        """Doubt an option that cannot be checked, since the file that would answer `question` is unusable."""
        # A whole env.yaml answers all that deploy.yaml could.
        name = "env.yaml" if self._env or "env.yaml" in self._unusable else "deploy.yaml"
        if name in self._unusable:
            seen = f"{name} is not whole, so it does not show {question}. The export may differ in that."
            self._notes.doubt("config", seen, RESTORE.format(name))
