"""Plays the same episodes through every subject, and keeps the score."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from rebuild.checking.actors import Actor, Episode, Outputs, joined, play
from rebuild.checking.agreement import Agreement, compare, saturated, varying
from rebuild.checking.drift import drifted_rows
from rebuild.checking.halves import actor_of
from rebuild.errors import ExportError, RebuildError, blaming
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array, Output
from rebuild.verify import rounded as rounding
from rebuild.verify.report import BUNDLE, LIBRARY, RECORDING, OutputScore, Problem, Report, Sample


class Comparer:
    def __init__(
        self, graph: Graph, library: Actor | None, report: Report, rounded: Sequence[str] = ()
    ) -> None:
        """`rounded` names the tensors that --weights changed."""
        self.graph, self.library, self.report = graph, library, report
        self.rounded = [name for name in rounded if name in graph.tensors]
        self._is_independent = report.reference != BUNDLE
        self.bundle = actor_of(graph)
        self.exports: dict[str, Actor] = {}
        self._actions: list[tuple[str, Array]] = []
        self._scores_vary = False
        self._comparisons: dict[tuple[str, str], OutputScore] = {}

    def judge(self, sample: str, episodes: Sequence[Episode], actions: Array | None = None) -> None:
        """Add episodes to a sample. `actions` are the reference's, if it has played them already."""
        feeds, ours = self._play_bundle(episodes)
        if actions is None:
            actions = play(self.library, episodes)[ACTION] if self.library else ours[ACTION]
        self._actions.append((sample, actions))
        if not self._is_independent:
            # These show the network at work, whatever is then made of them. A library does not give them.
            shown = [port for port in self.graph.outputs if port.name in ("scores", "mean")]
            self._scores_vary |= any(varying(port, ours[port.name]).any() for port in shown)
        drifted = cache(partial(drifted_rows, self.graph, episodes))

        def agreement(port: Output, got: Array, expected: Array) -> Agreement:
            whole = compare(self.graph, feeds, port, got, expected)
            if not (whole.wrong and self.graph.state and got.shape == expected.shape):
                return whole
            steady = ~drifted()
            part = compare(self.graph, [feed[steady] for feed in feeds], port, got[steady], expected[steady])
            near_ties = max(whole.wrong + whole.near_ties - part.wrong, 0)
            first = part.first_wrong and (
                int(np.flatnonzero(steady)[part.first_wrong[0]]),
                *part.first_wrong[1:],
            )
            return replace(part, rows=whole.rows, near_ties=near_ties, first_wrong=first)

        def score(subject: str, port: Output, got: Array) -> None:
            # A library gives only the action. Only the bundle is allowed the error of its rounded weights.
            to_library = (
                self._is_independent and port.name == ACTION and (subject == BUNDLE or not self.rounded)
            )
            fresh = OutputScore(subject, port.name, self.report.reference if to_library else BUNDLE)
            result = agreement(port, got, actions if to_library else ours[port.name])
            if to_library and self.rounded and result.wrong:
                result = rounding.within_rounding(self.graph, self.rounded, episodes, feeds, got, actions)
            self._comparisons.setdefault((subject, port.name), fresh).add(sample, result)
            if fresh.reference == RECORDING and (at := result.first_wrong):
                element = f", element {', '.join(map(str, at[1:]))}" * (len(at) > 1)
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

    def with_each_export(self, use: Callable[[str, Actor], None]) -> None:
        """An export that fails is reported and dropped. The others carry on."""
        for name, actor in list(self.exports.items()):
            try:
                with blaming(
                    ExportError, f"{name} cannot be run with this bundle's inputs", "Export it again."
                ):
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
        seen = None if all(it.dtype == "int64" for it in self.graph.observations) else everything
        samples = {name: Sample(name) for name, _ in self._actions}
        for name, actions in self._actions:
            samples[name].rows += len(actions)
            samples[name].saturated += int(saturated(port, actions, seen).sum())
        report.samples = list(samples.values())
        if report.comparisons:
            report.notes += [
                f'Every action in the sample "{sample.name}" is saturated, so that sample proves nothing.'
                for sample in report.samples
                if sample.saturated == sample.rows
            ]
        report.notes += [
            f"{it.subject} differs in {it.near_ties} near-ties of {it.output}: rows that "
            + ("the rounding of the weights" if it.moved else "float32 rounding alone")
            + " can decide, which do not count as wrong."
            for it in report.comparisons
            if it.near_ties
        ]
        is_constant = not (self._scores_vary or varying(port, everything).any())
        report.conclude(is_constant, bool(self.rounded), bool(self.rounded) and self._note_rounding())

    def _note_rounding(self) -> bool:
        """Tells whether the rounded weights clearly earn less than the library."""
        returns = self.report.returns
        played = LIBRARY in returns
        said, loses = (
            rounding.paired_returns(returns[BUNDLE], returns[LIBRARY])
            if played
            else (rounding.NO_RETURNS, False)
        )
        self.report.notes[:0] = [rounding.NOTE, said, *[rounding.LIMIT] * self._is_independent]
        return loses

    def _play_bundle(self, episodes: Sequence[Episode]) -> tuple[list[Array], Outputs]:
        """Also gives the feeds, state included, by which a near-tie can be told from a fault."""
        feeds, outputs = [], []
        for episode in episodes:
            self.bundle.reset(len(episode[0][0]))
            for step in episode:
                feeds.append([*step, *self.bundle.state])
                outputs.append(self.bundle.step(step))
        return [np.concatenate(parts) for parts in zip(*feeds, strict=True)], joined(outputs)
