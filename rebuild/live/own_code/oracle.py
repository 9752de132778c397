"""The user's own method as an actor, for `verify --against WEIGHTS --source FILE`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rebuild.checking.actors import Outputs, Step
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array
from rebuild.live.own_code.draws import EXPLORATION
from rebuild.live.own_code.plan import make_plan
from rebuild.live.own_code.subject import NoAction, State, Subject, Way
from rebuild.options import Options
from rebuild.readers import refusing_surprises

_MOST_WAYS = 64
_SAME_POLICY = "Give the weights, the source and the options that the bundle was extracted with."


class Oracle:
    def __init__(self, path: Path, graph: Graph, options: Options, method: str, has_state: bool) -> None:
        """`method` names the one that the bundle was extracted from, and `has_state` says if it remembers."""
        self._action, self._has_state = graph.action, has_state
        (port, *others), shape = graph.inputs, options.obs_shape
        if others or graph.takes_dict or (shape is not None and tuple(shape) != port.shape):
            taken = ", ".join(f"{each.name} as {each.type}" for each in graph.inputs)
            wanted = "one array" if shape is None else f"one array of shape {list(shape)}"
            raise OptionError(f"The bundle takes {taken}, and the source {wanted}.", _SAME_POLICY)
        with refusing_surprises(path), Source(path) as source:
            self._plan = plan = make_plan(source, replace(options, obs_shape=port.shape or None))
            kind = source.kind
        with torch.random.fork_rng([]):
            self._subject = self._first_that_acts(path, kind, np.ones(port.shape, port.dtype))
        # A head that was put after this very method belongs there, whatever the method shows.
        self.lacks_head = not plan.is_final or plan.label == method or options.head is not None
        mode = "the mode in place of a sample and no exploration"
        self.description = f"{plan.label} of {plan.file}, run by torch {torch.__version__} with {mode}."
        self.notes = [
            f"Only {plan.label} was run. A match does not show what your script does outside it, nor that "
            "the source and --set are as they were in training. Only --against with a recording shows that."
        ]
        self.doubts = [
            "The bundle may come from other weights, another --set, or the source before an edit. If it does "
            "not, rebuild has misread the source: do not use the bundle."
        ]

    def _first_that_acts(self, path: Path, kind: str, observation: Array) -> Subject:
        """Tries the defaults first, and both sides of each branch on a stand-in, the latest branch first."""
        failures, is_tensor = [], self._plan.is_tensor
        # Real torch is stricter than the reader about tensors where arrays are meant.
        starts = (Way(uses_defaults, each) for each in (is_tensor, False) for uses_defaults in (True, False))
        for start in dict.fromkeys(starts):
            pending, seen = [start], {start}
            for _ in range(_MOST_WAYS):
                if not pending:
                    break
                subject, verb = Subject(self._plan, way := pending.pop()), "built"
                try:
                    subject.build(path, kind)
                    verb = "called"
                    subject.act(observation, None)
                    return subject
                except (Exception, SystemExit) as error:
                    failures.append((verb, _in_words(subject, error)))
                    others = [way._replace(flipped=way.flipped | {each}) for each in subject.stage.branches]
                    if subject.takes_keywords and (name := _missing_name(error)):
                        others.append(way._replace(keywords=way.keywords | {name}))
                    pending += [other for other in others if other not in seen]
                    seen.update(others)
        verb, why = max(failures, key=lambda each: (each[0] == "called", EXPLORATION not in each[1]))
        advice = self._recording_advice()
        if EXPLORATION in why:
            advice += " If it explores until a counter has moved far enough, --set NAME=VALUE can end that."
        raise UnsupportedError(f"{self._plan.label} cannot be {verb} without its script: {why}.", advice)

    def _recording_advice(self) -> str:
        starts = ", episode_start=starts" if self._has_state else ""
        return (
            "This says nothing against the bundle. In your own script, with no exploration, collect each "
            f"observation that {self._plan.label} is given, without a batch axis, and the final action. Save "
            f'them with numpy.savez("recording.npz", obs=observations, action=actions{starts}), and run '
            "`rebuild verify BUNDLE --against recording.npz` with no other option."
        )

    def reset(self, rows: int) -> None:
        self._states: list[State] = [None] * rows

    def step(self, step: Step) -> Outputs:
        actions = []
        for row, observation in enumerate(step[0]):
            try:
                action, self._states[row] = self._subject.act(observation, self._states[row])
            except (Exception, SystemExit) as error:
                problem = f"{self._plan.label} fails on an observation: {_in_words(self._subject, error)}."
                raise CheckpointError(problem, self._recording_advice()) from error
            # A batch axis of one is no part of the action.
            is_action = np.squeeze(action).shape == tuple(size for size in self._action.shape if size != 1)
            actions.append(action.reshape(self._action.shape) if is_action else np.squeeze(action))
        return {ACTION: np.stack(actions)}


def _in_words(subject: Subject, error: BaseException) -> str:
    return str(error) if isinstance(error, NoAction) else subject.project.failure(error)


def _missing_name(error: BaseException) -> str | None:
    name = error.args[0] if isinstance(error, KeyError) and error.args else getattr(error, "name", None)
    return name if isinstance(name, str) and name.isidentifier() else None
