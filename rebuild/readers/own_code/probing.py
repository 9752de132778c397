"""Finds how one method is called: the observation's size and kind, the switches, and the recurrent state.

No file says any of it. So every likely call is followed, and all that work must agree.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from rebuild.errors import OptionError
from rebuild.graph.ports import Type
from rebuild.graph.values import Value
from rebuild.readers.own_code import refusals
from rebuild.readers.own_code.agreeing import Follower
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.trace import FirstLayer
from rebuild.readers.own_code.following.values import MISSING
from rebuild.readers.own_code.outcomes import Acted, Blocked, Call, Failed, Failure, Outcome, State
from rebuild.readers.own_code.subjects import EXPLORATION_SWITCH, Subject

_MOST_WIDTHS = 12


def probe(follower: Follower, subject: Subject, shape: Sequence[int] | None) -> Outcome:
    """What the subject does with an observation of this shape, or of the only one that works."""
    if (built := follower.build(subject)) is not None:
        return built
    follower.is_hasty = True
    outcome = _any_shape(follower, subject, shape)
    follower.is_hasty = False
    # If every way works with this call, none of them is meant for a call that was given up early.
    is_sure = isinstance(outcome, Blocked | Misfit) or (
        isinstance(outcome, Acted) and not outcome.fails_some_way
    )
    return outcome if is_sure else _any_shape(follower, subject, shape)


def _any_shape(follower: Follower, subject: Subject, shape: Sequence[int] | None) -> Outcome:
    saved = follower.saved
    widths = dict.fromkeys(sizes[1] for name in saved.names if len(sizes := saved.shape(name)) == 2)
    shapes = [tuple(shape)] if shape is not None else [(width,) for width in widths if width] or [(1,)]
    outcomes = _each_shape(follower, subject, "float32", shapes)
    if any(_first_layer(outcome).kind == "Embedding" for outcome in outcomes):
        if shape is None or not isinstance(outcomes[0], Acted):
            outcomes = _each_shape(follower, subject, "int64", [tuple(shape or ())])
    elif shape is None and all(isinstance(outcome, Failed) for outcome in outcomes):
        others = [(size,) for size in sorted(follower.sizes - widths.keys()) if size]
        outcomes += _each_shape(follower, subject, "float32", others)
    if not (acted := [outcome for outcome in outcomes if isinstance(outcome, Acted)]):
        return _without_an_action(follower, outcomes, shape)
    # Code that reshapes to rows also takes any multiple of its width.
    acted = _without(acted, _sees_rows)
    call = acted[0].call
    if shape is None and call.observation.shape and len(acted) == 1:
        wider = follower.follow(
            call._replace(observation=Value(Type("float32", (call.observation.size + 1,))))
        )
        acted += [wider] if isinstance(wider, Acted) and not _sees_rows(wider) else []
    if "argmax" in acted[0].along_one:
        problem = "the method takes the arg-max of one score, so its action would always be 0."
        return Blocked(call, acted[0].run, OptionError(problem, refusals.FOR_ONE_SCORE))
    if shape is None and acted[0].size_depends_on:
        return Blocked(call, acted[0].run, acted[0].size_depends_on)
    if len(acted) > 1:
        return Blocked(call, acted[0].run, refusals.several_sizes([x.call.observation.size for x in acted]))
    return acted[0]


def _without_an_action(
    follower: Follower, outcomes: Sequence[Outcome], shape: Sequence[int] | None
) -> Outcome:
    if not isinstance(best := _furthest(outcomes), Failed):
        return best
    if misfit := best.run.check_fit(best.call.subject, None, settles=False):
        return misfit
    # An observation that is used as an index, as for a one-hot vector, is a whole number.
    if best.call.dtype == "float32" and not shape and not best.run.trace.layers_passed:
        (as_index,) = _each_shape(follower, best.call.subject, "int64", [()])
        return as_index if isinstance(as_index, Acted) else best
    return best


def _each_shape(
    follower: Follower,
    subject: Subject,
    dtype: Literal["float32", "int64"],
    shapes: Sequence[tuple[int, ...]],
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for shape in shapes[:_MOST_WIDTHS]:
        outcomes.append(_any_form(follower, Call(subject, Value(Type("float32", shape)), True, True, dtype)))
        if isinstance(outcomes[-1], Misfit):
            break
    return outcomes


def _furthest(outcomes: Sequence[Outcome]) -> Outcome:
    """Of outcomes with no action, the one that says most."""
    if blocked := [outcome for outcome in outcomes if isinstance(outcome, Blocked)]:
        return max(blocked, key=lambda outcome: outcome.run.trace.first_layer is not None)
    failed = [outcome for outcome in outcomes if isinstance(outcome, Failed)]
    return max(failed, key=lambda outcome: outcome.progress) if failed else outcomes[0]


def _any_form(follower: Follower, call: Call) -> Outcome:
    """The outcome for an array or a tensor, with a batch axis or without."""
    outcomes = []
    for is_batched, is_tensor in itertools.product((True, False), repeat=2):
        outcome = follower.follow(call._replace(is_tensor=is_tensor, is_batched=is_batched))
        outcomes.append(_with_state(follower, _with_switch(follower, outcome)))
    if not (acted := [outcome for outcome in outcomes if isinstance(outcome, Acted)]):
        return _furthest(outcomes)
    for outcome in outcomes:
        # A step that is not followed for one kind of observation may be the very one that training took.
        if isinstance(outcome, Blocked) and all(x.call.is_tensor != outcome.call.is_tensor for x in acted):
            return outcome
    acted = _without(acted, lambda each: _rows(each)[:2] == (1, 1))  # The code adds a batch axis of its own.
    acted = _without(acted, lambda each: bool(each.along_one))
    if any(each.action.size > 1 for each in acted):
        # Code that ends in `[0]`, to drop the batch, gives one number of the action if there was no batch.
        acted = _without(acted, lambda each: not each.call.is_batched and each.action.size == 1)
    first = acted[0]
    if rival := next((each for each in acted if each.mark != first.mark), None):
        is_by_kind = rival.call.is_batched == first.call.is_batched
        ways = "as an array and as a tensor" if is_by_kind else "with a batch axis and without"
        problem = (
            f"the method acts differently on an observation {ways}, and nothing shows which it is given."
        )
        return Blocked(first.call, first.run, OptionError(problem, f"To show it, {refusals.SUBCLASS}."))
    return first


def _with_switch(follower: Follower, outcome: Outcome) -> Outcome:
    """If an argument can switch off the sampling, the outcome with it off, which is the author's own."""
    if isinstance(outcome, Misfit) or (isinstance(outcome, Failed) and outcome.kind != Failure.EXPLORES):
        return outcome
    run = outcome.run
    if not run.method or (isinstance(outcome, Acted) and outcome.is_final and not run.trace.draws):
        return outcome
    for switch in _switches(outcome):
        other = follower.follow(outcome.call._replace(flags=(switch,)))
        if isinstance(other, Acted) and isinstance(outcome, Acted):
            if other.mark == outcome.mark:
                other.is_final = outcome.is_final = other.is_final or outcome.is_final
            if (outcome.is_sampled and not other.is_sampled) or (
                run.trace.draws and not other.run.trace.draws
            ):
                return other
        elif not isinstance(outcome, Acted) and isinstance(other, Acted | Blocked):
            # A way that is blocked may have stopped before it came to its draws.
            explores = run.trace.draws or (not switch[1] and re.search("nois|explor", switch[0]))
            if explores and not (other.is_sampled if isinstance(other, Acted) else other.run.trace.draws):
                return other
    return outcome


def _switches(outcome: Acted | Blocked | Failed) -> Iterator[tuple[str, bool]]:
    """The arguments that may switch the sampling, each with a value that has not been tried alone."""
    method, settings = outcome.run.method, outcome.run.context.settings
    for name in method.parameters if method else ():
        default = method.defaults.get(name, MISSING) if method else MISSING
        if not EXPLORATION_SWITCH.search(name) or name in settings:
            continue
        if isinstance(default, bool):
            yield name, not default
        elif default is MISSING and name in outcome.run.trace.truths_tested:
            yield from ((name, False), (name, True))


def _with_state(follower: Follower, outcome: Outcome) -> Outcome:
    """Where the method takes and gives a recurrent layer's state, the outcome with that state carried."""
    if not isinstance(outcome, Acted | Blocked) or not outcome.run.trace.recurrences:
        return outcome
    run, before = outcome.run, outcome.run.trace.recurrences[0].before
    if not run.method or any(x.array is None or x.array.any() for x in before):  # Ours starts as zeros.
        return outcome
    names = [name for name in run.method.parameters[1:] if name != run.observation_parameter]
    choices = (*zip(names), *(itertools.pairwise(names) if len(before) == 2 else ()))
    # The method may take the state without the axis of the layers.
    shapes = dict.fromkeys([before[0].shape, before[0].shape[before[0].shape[0] == 1 :]])
    for parameters, shape in itertools.product(choices, shapes):
        if run.setting(parameters[0]) is None:
            continue
        # Only a call that got through shows what a default starts from.
        if parameters[0] not in run.method.defaults or isinstance(outcome, Acted):
            state = State(parameters, tuple(Value(Type("float32", shape)) for _ in before))
            carried = follower.follow(outcome.call._replace(state=state))
            if isinstance(carried, Failed) and "a NumPy array" in carried.error:
                return carried  # The unknown state had hidden that the method takes no array.
            if not isinstance(carried, Acted):
                continue
            if run.trace.recurrences[0].steps > 1 and parameters[0] in run.method.defaults:
                return Blocked(outcome.call, run, refusals.window_or_state(parameters[0]))
            return carried
    return outcome


def _without(acted: list[Acted], is_unlikely: Callable[[Acted], bool]) -> list[Acted]:
    return [each for each in acted if not is_unlikely(each)] or acted


def _first_layer(outcome: Outcome) -> FirstLayer:
    return (None if isinstance(outcome, Misfit) else outcome.run.trace.first_layer) or FirstLayer("", (), 0)


def _rows(acted: Acted) -> tuple[int, ...]:
    """The leading axes of what the first layer takes, if that is a Linear."""
    layer = _first_layer(acted)
    return layer.input_shape[:-1] if layer.kind == "Linear" else ()


def _sees_rows(acted: Acted) -> bool:
    return math.prod(_rows(acted)) > 1
