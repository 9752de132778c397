"""One pass: builds the subject, calls it with an observation, and says what came of it."""

import ast
import re
from typing import Any

from rebuild import limits
from rebuild.errors import NoRule, OptionError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.values import Value, constant, sources_of
from rebuild.readers.own_code import results, structure
from rebuild.readers.own_code.building import Pass
from rebuild.readers.own_code.following import names
from rebuild.readers.own_code.following.run import MEMORIES, NOT_FOLLOWED, is_layer, is_learned
from rebuild.readers.own_code.following.values import (
    MISSING,
    Bound,
    Function,
    NdArray,
    Raised,
    Stopped,
    Unknown,
    tensor_in,
)
from rebuild.readers.own_code.following.ways import Restart
from rebuild.readers.own_code.outcomes import Acted, Blocked, Call, Failed, Failure, Outcome, State
from rebuild.readers.own_code.subjects import EXPLORATION_SWITCH, NETWORK, Rank, Subject
from rebuild.symbolic_torch.tensors import Tensor

_OBSERVATION = re.compile(r"(^|_)(obs|observations?|states?|s|x|inputs?|frames?)($|_)", re.IGNORECASE)
_SCORES = re.compile(r"qs?|q_?val\w*|\w*(logits?|scores?)|act(ion)?_?values", re.IGNORECASE)
_WITHIN_AN_EPISODE = {"done": 0.0, "dones": 0.0, "next_done": 0.0, "masks": 1.0}
"""The arguments with which a recurrent policy clears its state. An export does that when it is reset."""
_Q_LEARNING = re.compile(r"DQN|Dqn|Q_?[Nn]et|Q_?[Ff]unc|DeepQ|Dueling")


def attempt(run: Pass, call: Call, named_result: str | None = None, acts: bool = True) -> Outcome | None:
    """The outcome of the call. Unless it `acts`, the subject is only built, and None says that it fits."""
    with limits.metered():
        try:
            owner = run.build(call.subject)
            misfit = run.check_fit(call.subject, owner)
            if isinstance(owner, Unknown):
                # Its constructor was stopped before all its tensors were made.
                is_cut_short = any(instance.is_module for instance in run.instances[:1])
                return (
                    Blocked(call, run, owner) if is_cut_short or not misfit or misfit.distance < 1 else misfit
                )
            # An agent that builds no network may be given one, or use a global.
            if not acts or (misfit and call.subject.rank != Rank.AGENT):
                return misfit
            return _act(run, call, owner, named_result)
        except Raised as error:
            outcome: Outcome = Failed(call, run, Failure.RAISES, str(error))
        except Stopped as stop:
            outcome = Blocked(call, run, stop.unknown)
        except (NoRule, UnsupportedError) as error:
            why = f"{NOT_FOLLOWED} ({getattr(error, 'problem', error)})"
            outcome = Blocked(call, run, run.unknown("a tensor", why))
        # A call that raises may not have come to a network that is a global.
        return (
            isinstance(outcome, Blocked) and run.is_acting and run.check_fit(call.subject, None)
        ) or outcome


def _act(run: Pass, call: Call, owner: Any, named_result: str | None) -> Outcome:
    name = call.subject.method
    run.start_acting(owner)
    method = run.attribute(owner, name) if name else owner
    args, keywords = _arguments(run, method, call)
    is_called_itself = name == "forward" and owner.is_module
    result = run.call(owner if is_called_itself else method, args, keywords)
    if misfit := run.check_fit(call.subject, owner):
        return misfit
    _start_again_without(run, run.watch.changed())
    if isinstance(outcome := _judged(run, call, result, named_result), Blocked):
        # So that the refusal calls a memory one, and does not offer --set for it.
        _start_again_without(run, run.watch.reassigned - run.memories)
    return outcome


def _start_again_without(run: Pass, memories: set[str]) -> None:
    if memories:
        run.way.facts[MEMORIES] = run.memories | memories
        raise Restart


def _arguments(run: Pass, method: Any, call: Call) -> tuple[list[Any], dict[str, Any]]:
    obs = call.observation.reshape(1, *call.observation.shape) if call.is_batched else call.observation
    tensor = Tensor.of(obs, call.dtype, is_contiguous=True)
    run.observation = tensor.read()
    given = tensor if call.is_tensor else NdArray(tensor, is_number=not tensor.rank)
    function, taken = (method.function, len(method.args)) if isinstance(method, Bound) else (method, 0)
    if not isinstance(function, Function) or not (parameters := function.parameters[taken:]):
        return [given], {}
    run.method, run.file, run.line = function, function.scope.file, function.node.lineno
    likely = [name for name in parameters if _OBSERVATION.search(name) and name not in function.defaults]
    others = [name for name in parameters if not NETWORK.fullmatch(name)]
    used = {node.id for node in ast.walk(function.node) if isinstance(node, ast.Name)}
    run.observation_parameter = min([*likely, *others, *parameters], key=lambda name: name not in used)
    keywords: dict[str, Any] = {run.observation_parameter: given, **dict(call.flags)}
    if call.state:
        parts = [Tensor.of(value, "float32", is_contiguous=True) for value in call.state.values]
        pieces: list[Any] = parts if len(parts) == len(call.state.parameters) else [tuple(parts)]
        keywords |= zip(call.state.parameters, pieces, strict=True)
        for name in _WITHIN_AN_EPISODE.keys() & parameters - keywords.keys() - run.context.settings.keys():
            keywords[name] = Tensor.of(constant([[_WITHIN_AN_EPISODE[name]]]), "float32")
    for index, name in enumerate(parameters):
        default = function.defaults.get(name, MISSING)
        if name not in keywords and _is_open(run, call.subject, name, index, default):
            cause = names.argument_cause(run, name, function.name, default)
            keywords[name] = run.argument(f"{function.name}:{name}", cause)
    # Hooks see only what is given by position.
    is_positional = run.observation_parameter == parameters[0] and not function.node.args.kwonlyargs
    return ([keywords.pop(parameters[0])] if is_positional else []), keywords


def _is_open(run: Pass, subject: Subject, name: str, index: int, default: Any) -> bool:
    """Whether an argument of the method is as unknown as a constructor's. If not, it keeps its default."""
    if name in run.context.settings or not isinstance(default, bool | None):
        return True
    given = {(subject.method or subject.owner, key) for key in (name, index)} & run.context.changes.given
    return default is not None and bool(given) and not EXPLORATION_SWITCH.search(name)


def _judged(run: Pass, call: Call, result: Any, named_result: str | None) -> Outcome:
    after = [value.before_reshape for recurrence in run.trace.recurrences for value in recurrence.after]
    try:
        part, count = results.choose_action(run, result, named_result, after)
    except OptionError as error:
        return Blocked(call, run, error)
    if isinstance(tensor := part.value, Unknown):
        explores = tensor.is_random and not tensor.is_learned
        return Failed(call, run, Failure.EXPLORES) if explores else Blocked(call, run, tensor)
    if not is_learned(tensor):
        by_data = run.trace.branch_on_the_network
        return Blocked(call, run, by_data) if by_data else Failed(call, run, Failure.IGNORES_THE_NETWORK)
    if call.state and not _carries_state(run, call.state, result):
        return Failed(call, run, Failure.LOSES_THE_STATE)
    value, is_integer = tensor.read(), "float" not in tensor.dtype
    action, *next_state = structure.simplest([value, *(run.trace.recurrences[0].after if call.state else ())])
    inputs = (call.observation, *(call.state.values if call.state else ()))
    return Acted(
        call, run, action, is_integer, next_state,
        mark=(is_integer, structure.fingerprint([action, *next_state], inputs)),
        trunk=frozenset(structure.fingerprint(structure.last_layers(action), inputs)),
        is_final=results.shows_head(run, value, tensor.dtype) or _is_an_agents_action(run, call, action),
        along_one=structure.along_one(value),
        is_sampled=not run.trace.samples.isdisjoint(sources_of([value])),
        part=part if count > 1 else None,
    )  # fmt: skip


def _is_an_agents_action(run: Pass, call: Call, action: Value) -> bool:
    """An agent's acting method gives the action, unless something shows that it gives scores."""
    subject = call.subject
    if (
        subject.rank != Rank.AGENT
        or not subject.is_clear
        or run.trace.hidden_samples
        or structure.has_softmax(action)
    ):
        return False
    if any(_Q_LEARNING.search(instance.name) for instance in run.instances):
        return False
    if action.size == 1 and isinstance(action.before_reshape.op, ops.Sigmoid):  # The chance of one of two.
        return False
    is_named_so = any(map(_SCORES.fullmatch, subject.mentions)) and is_layer(action.before_reshape)
    return not is_named_so and (subject.method or subject.owner) not in run.context.changes.arg_maxed


def _carries_state(run: Pass, state: State, result: Any) -> bool:
    """Whether the one recurrent layer starts from the given state, and the method returns its next one."""
    if len(run.trace.recurrences) != 1:
        return False
    (recurrence,) = run.trace.recurrences
    parts = filter(None, map(tensor_in, run.leaves(result)))
    places = {tensor.read().before_reshape: index for index, tensor in enumerate(parts)}
    order = [places.get(value.before_reshape, -1) for value in recurrence.after]
    is_given = [x.before_reshape for x in structure.simplest(recurrence.before)] == list(state.values)
    return is_given and order == sorted(order) and order[0] >= 0
