"""Plays the same episodes through every subject, and keeps the score."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking import jumps
from rebuild.checking.actors import Actor, Episode, Outputs, actor_of, joined, play
from rebuild.checking.agreement import TOLERANCE, Agreement, compare, saturated, scaled_errors, varying
from rebuild.checking.drift import drifted_rows
from rebuild.checking.samples import as_written, telling_rows
from rebuild.compose.ordering import open_ties
from rebuild.errors import CheckpointError, ExportError, RebuildError, blaming
from rebuild.graph.ports import ACTION, Array, Output
from rebuild.passes.record import Wrapping
from rebuild.verify import rounded as rounding
from rebuild.verify.library import LibraryActor
from rebuild.verify.report import BUNDLE, FILE, RECORDING, OutputScore, Problem, Report, Sample
from rebuild.verify.samples import ROUND, draw_round


class Comparer:
    def __init__(self, bundle: Bundle, library: LibraryActor | None, report: Report) -> None:
        self.graph, self.library, self.report = bundle.graph, library, report
        self.rounded = [name for name in Wrapping.of(bundle).rounded if name in bundle.graph.tensors]
        """The tensors that --weights changed."""
        self._is_independent = report.reference != BUNDLE
        self._acts_otherwise = bundle.acts_as == "training" and report.reference == FILE
        """Whether the bundle was asked to differ from inference, which is what other tools export."""
        self.bundle = actor_of(bundle.graph)
        self.exports: dict[str, Actor] = {}
        self._actions: list[tuple[str, Array]] = []
        self._telling: dict[str, Array] = {}
        """For a recording, the rows that are evidence each by itself."""
        self._scores_vary = False
        self._comparisons: dict[tuple[str, str], OutputScore] = {}

    def judge(self, sample: str, episodes: Sequence[Episode], actions: Array | None = None) -> None:
        """Add episodes to a sample. `actions` are the reference's, if it has played them already."""
        feeds, ours = self._play_bundle(episodes)
        if actions is None:
            actions = play(self.library, episodes)[ACTION] if self.library else ours[ACTION]
        self._actions.append((sample, actions))
        if self.report.reference == RECORDING:
            self._telling[sample] = telling_rows(self.graph, feeds, ours[ACTION])
        if not self._is_independent:
            # These show the network at work, whatever is then made of them. A library does not give them.
            shown = [port for port in self.graph.outputs if port.name in ("scores", "mean")]
            self._scores_vary |= any(varying(port, ours[port.name]).any() for port in shown)
        drifted = cache(partial(drifted_rows, self.graph, episodes))

        def agreement(port: Output, got: Array, expected: Array, to_library: bool) -> Agreement:
            whole = compare(self.graph, feeds, port, got, expected)
            if got.shape != expected.shape or got.dtype != expected.dtype:
                return whole
            if whole.wrong and sample == ROUND:
                wrong = jumps.unexplained(self.graph, feeds, port, got, expected)
                # A library may break a tie in any way, but an export must follow the bundle.
                wrong &= ~open_ties(self.graph, feeds) if to_library else True
                errors = scaled_errors(port, got, expected).reshape(len(got), -1)
                counted = wrong | (errors <= TOLERANCE).all(1)
            elif whole.wrong and self.graph.state:
                counted = ~drifted()
            else:
                return whole
            part = compare(self.graph, [x[counted] for x in feeds], port, got[counted], expected[counted])
            return _with_the_rest_as_near_ties(part, counted, whole)

        def score(subject: str, port: Output, got: Array) -> None:
            # A library gives only the action. Where the bundle may differ from it, exports follow the bundle.
            may_differ = bool(self.rounded) or self._acts_otherwise
            library_has_it = self._is_independent and port.name == ACTION
            to_library = library_has_it and (subject == BUNDLE or not may_differ)
            fresh = OutputScore(subject, port.name, self.report.reference if to_library else BUNDLE)
            result = agreement(port, got, actions if to_library else ours[port.name], to_library)
            if to_library and self.rounded and result.wrong:
                result = rounding.within_rounding(self.graph, self.rounded, episodes, feeds, got, actions)
            self._comparisons.setdefault((subject, port.name), fresh).add(sample, result)
            if fresh.reference == RECORDING and (at := result.first_wrong):
                element = f", element {', '.join(map(str, at[1:]))}" if len(at) > 1 else ""
                self.report.notes.append(
                    f"{subject} first differs in row {at[0]}{element}, counted from 0: it gives "
                    f"{got[at]:.7g}, and the recording has {actions[at]:.7g}."
                )

        def score_export(name: str, actor: Actor) -> None:
            outputs = play(actor, episodes)
            for port in self.graph.outputs:
                if port.name in outputs:
                    score(name, port, outputs[port.name])

        if self._is_independent:
            score(BUNDLE, self.graph.action, ours[ACTION])
        self.with_each_export(score_export)

    def judge_round(self) -> None:
        """Add the sample of round numbers."""
        library = self.library
        if not (episodes := draw_round(self.graph, with_noise=library is None)):
            return
        if library is None:
            self.judge(ROUND, episodes)
            return
        given = [[list(map(as_written, step)) for step in episode] for episode in episodes]
        try:
            actions = play(library, given if library.takes_float64 else episodes)[ACTION]
        except CheckpointError as error:
            # It has answered other inputs, and is free to reject these.
            self.report.notes.append(f"Round numbers were not compared. {error.problem}")
            return
        self.judge(ROUND, episodes, actions)

    def with_each_export(self, use: Callable[[str, Actor], None]) -> None:
        """An export that fails is reported and dropped. The others carry on."""
        for name, actor in list(self.exports.items()):
            problem = f"{name} cannot be run with this bundle's inputs"
            try:
                with blaming(ExportError, problem, "Export it again."):
                    use(name, actor)
            except RebuildError as error:
                other = ExportError(f"{name} fails where the reference did not: {error.problem}")
                self.fail(name, error if isinstance(error, ExportError) else other)
                del self.exports[name]

    def fail(self, name: str, error: RebuildError) -> None:
        self.report.problems.append(Problem(name, error.problem, error.advice))

    def finish(self) -> None:
        report, port = self.report, self.graph.action
        report.comparisons = list(self._comparisons.values())
        everything = np.concatenate([actions for _, actions in self._actions])
        # A few indices give a few actions, and those being the extremes says nothing.
        seen = None if all(given.dtype == "int64" for given in self.graph.observations) else everything
        samples = {name: Sample(name) for name, _ in self._actions}
        for name, actions in self._actions:
            samples[name].rows += len(actions)
            is_telling = self._telling.get(name, np.False_)
            samples[name].saturated += int((saturated(port, actions, seen) & ~is_telling).sum())
        report.samples = list(samples.values())
        if report.comparisons:
            report.notes += [
                f'Every action in the sample "{sample.name}" is saturated, so that sample proves nothing.'
                for sample in report.samples
                if sample.saturated == sample.rows
            ]
        report.notes += [
            f"{score.subject} differs in {score.near_ties} near-ties of {score.output}: rows that "
            + ("the rounding of the weights" if score.moved else "float32 rounding alone")
            + " can decide, which do not count as wrong."
            for score in report.comparisons
            if score.near_ties
        ]
        has_telling_row = any(rows.any() for rows in self._telling.values())
        is_constant = not (self._scores_vary or has_telling_row or varying(port, everything).any())
        loses = bool(self.rounded) and self._note_rounding()
        report.conclude(is_constant, bool(self.rounded), loses, self._acts_otherwise)

    def _note_rounding(self) -> bool:
        """Add the notes on rounded weights, and tell whether those clearly earn less than the library."""
        returns, said, loses = self.report.returns, rounding.NO_RETURNS, False
        if self._is_independent and self.report.reference in returns:
            said, loses = rounding.paired_returns(returns[BUNDLE], returns[self.report.reference])
        self.report.notes[:0] = [rounding.NOTE, said, *([rounding.LIMIT] if self._is_independent else [])]
        return loses

    def _play_bundle(self, episodes: Sequence[Episode]) -> tuple[list[Array], Outputs]:
        """The bundle's feeds and outputs. The feeds include the state, to tell a near-tie from a fault."""
        feeds, outputs = [], []
        for episode in episodes:
            self.bundle.reset(len(episode[0][0]))
            for step in episode:
                feeds.append([*step, *self.bundle.state])
                outputs.append(self.bundle.step(step))
        return [np.concatenate(parts) for parts in zip(*feeds, strict=True)], joined(outputs)


def _with_the_rest_as_near_ties(part: Agreement, counted: Array, whole: Agreement) -> Agreement:
    """`part` is about the rows `counted`. In the others, rounding alone can explain any difference."""
    near_ties = max(whole.wrong + whole.near_ties - part.wrong, 0)
    first = part.first_wrong and (int(np.flatnonzero(counted)[part.first_wrong[0]]), *part.first_wrong[1:])
    return replace(part, rows=whole.rows, near_ties=near_ties, first_wrong=first)
