"""From weights and their source to a bundle."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rebuild import limits
from rebuild.bundle import Bundle, Provenance
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, OptionError, RebuildError, UnsupportedError, listed
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Discrete
from rebuild.options import Options, source_parts
from rebuild.passes.simplify import simplify
from rebuild.readers.common import memory
from rebuild.readers.common.notes import Notes
from rebuild.readers.own_code import choosing, refusals, search, signs
from rebuild.readers.own_code.following.values import Class
from rebuild.readers.own_code.outcomes import Acted
from rebuild.readers.own_code.project import typed
from rebuild.readers.own_code.saved import find_saved
from rebuild.readers.own_code.subjects import Rank
from rebuild.readers.own_code.syntax import shorten


def read_policy(source: Source, options: Options) -> Bundle:
    acted = find(source, options)
    label, graph, notes = acted.call.subject.label, _graph(acted), Notes()
    is_named = bool(source_parts(options.source or "")[1])
    agent_file = None if is_named else signs.file_with_an_agent(acted)
    if not acted.is_final and options.head is None:
        agent = f" Or give the file that acts with it: --source {typed(agent_file)}." if agent_file else ""
        raise OptionError(
            f"{label} gives {graph.action.type}, and nothing in it shows that this is the action.",
            "Say what your script does with it: --head argmax for scores or probabilities, --head tanh, "
            f"--head clip with --action-low and --action-high, or --head none if it uses it as it is.{agent}",
        )
    _describe(acted, options, notes)
    if agent_file:
        _compare_with_agent(acted, agent_file, options, notes)
    signs.check(acted, options, notes)
    weights = [pair for recurrence in acted.run.trace.recurrences for pair in recurrence.weights]
    memory.doubt_memory(graph, notes, refusals.PASS_THE_STATE, weights)
    return notes.bundle(graph, Provenance("PyTorch", label))


def _compare_with_agent(acted: Acted, file: Path, options: Options, notes: Notes) -> None:
    """Doubt the network alone, if an agent in another file changes the observation before it."""
    advice = f"To build in its steps, pass --source {typed(file)}."
    options = replace(options, source=file, action_output=None, obs_shape=None)
    try:
        with within_depth():
            context = choosing.open_source(acted.run.saved, options, with_neighbours=False)
            agent = choosing.find_action(context, acted.run.saved, options)
    except RebuildError:
        notes.specific.append(f"{file.name} has an acting method, which may add steps. {advice}")
        return
    if agent.call.subject.rank == Rank.AGENT and not agent.trunk <= acted.trunk:
        seen = (
            f"{agent.call.subject.label} in {file.name} changes the observation before this network takes it."
        )
        notes.doubt("custom", seen, advice)


def find(source: Source, options: Options) -> Acted:
    """The method that acts, with how it is called and what it computes."""
    saved = find_saved(source, options.module)
    with within_depth():
        context = choosing.open_source(saved, options)
        try:
            acted = choosing.find_action(context, saved, options)
        except refusals.NothingFits as refusal:
            found = search.find_source(saved, besides=context.project.main.path)
            advice = f"{found.text}. {found.advice}" if found else refusal.advice
            raise UnsupportedError(refusal.problem, advice) from None
    for end, names in context.shortened.items():
        if len(names) > 1:
            raise OptionError(
                f"--set {end} may mean {listed(sorted(names))}.", "Give each by its whole name."
            )
    if unread := [name for name in context.settings if name not in context.settings_read]:
        raise OptionError(
            f"Nothing that {acted.call.subject.label} needs is called {listed(unread)}.",
            "Leave out that --set. It takes an argument of the first constructor or of the method, an "
            "attribute or a global.",
        )
    return acted


@contextlib.contextmanager
def within_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise CheckpointError(
            f"The source nests its expressions or its modules past the limit of about {limits.NESTING} "
            "levels.",
            "Split the longest expression into several statements.",
        ) from None


def _graph(acted: Acted) -> Graph:
    builder, call = Builder(), acted.call
    layer = acted.run.trace.first_layer
    space = Discrete(layer.rows) if layer and layer.kind == "Embedding" and call.dtype == "int64" else None
    inputs = {call.observation: builder.observation(call.dtype, call.observation.shape, space)}
    before = call.state.values if call.state else ()
    inputs |= {value: builder.state(value.size).reshape(*value.shape) for value in before}
    shape = acted.action.shape
    while shape[:1] == (1,):
        shape = shape[1:]
    action = acted.action.reshape(*(shape if shape or acted.is_integer else (1,)))
    action, *updates = simplify(
        [action.cast("int64") if acted.is_integer else action, *acted.next_state], inputs
    )
    for value, update in zip(before, updates, strict=True):
        builder.update(inputs[value].before_reshape, update.flatten())
    choice = action.before_reshape
    choices = choice.operands[0].shape[choice.op.axis] if isinstance(choice.op, ops.Argmax) else 0
    return builder.finish(action, Discrete(choices) if choices else None)


def _describe(acted: Acted, options: Options, notes: Notes) -> None:
    run, call = acted.run, acted.call
    label, method = call.subject.label, run.method
    where = f" in {method.scope.file.path.name}" if method else ""
    flags = "".join(f", with {name}={value}" for name, value in call.flags)
    network = run.network.name if run.network and isinstance(run.network.mro[0], Class) else ""
    notes.built_in.append(
        f"{label}{where}{flags}" + (f", which uses {network}" if network not in label else "")
    )
    notes.built_in += [f"{name}={shorten(ast.unparse(x))}" for name, x in run.context.settings.items()]
    notes.built_in += run.trace.replaced
    if call.state:
        notes.built_in.append(f"{' and '.join(call.state.parameters)} as the state, from zeros")
    if run.saved.key:
        notes.specific.append(f"The weights are those of {run.saved.label}.")
    if acted.passed_over:
        notes.specific.append(
            f"The steps of {listed(acted.passed_over)} are not built in, since the source does not show "
            "that it uses this network."
        )
    if acted.part and acted.part.text not in ("action", "actions") and options.action_output is None:
        named = f" ({shorten(acted.part.text)})" if acted.part.text not in ("", acted.part.key) else ""
        notes.specific.append(f"Of the results of {label}, {acted.part.key}{named} is taken as the action.")
    given = {
        *dict(call.flags),
        *(call.state.parameters if call.state else ()),
        *run.context.settings,
        "action",
    }
    defaults = method.defaults.items() if method else ()
    if left := [f"{name}={x}" for name, x in defaults if name not in given and isinstance(x, bool | None)]:
        notes.specific.append(f"{label} is called with its defaults for {listed(left)}.")
    notes.not_seen = f"whatever your script does outside {label}, and any edit to the source since training"
