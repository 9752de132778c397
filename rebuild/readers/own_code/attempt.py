"""One pass: builds the subject, gives it the weights and an observation, and says what came of it."""

import contextlib
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rebuild import limits
from rebuild.errors import NoRule, OptionError, UnsupportedError
from rebuild.graph.values import Value
from rebuild.readers.own_code import fitting, results
from rebuild.readers.own_code.changes import HOOKS
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following import modules, names
from rebuild.readers.own_code.following.interpreter import Interpreter
from rebuild.readers.own_code.following.run import MEMORIES, NOT_FOLLOWED, Context, is_learned
from rebuild.readers.own_code.following.values import (
    MISSING,
    REST,
    Bound,
    Cause,
    Class,
    Function,
    Instance,
    NdArray,
    Raised,
    Slot,
    Stopped,
    Unknown,
    tensor_in,
)
from rebuild.readers.own_code.following.ways import Restart, Way
from rebuild.readers.own_code.restoring import Restorer
from rebuild.readers.own_code.saved import Saved
from rebuild.readers.own_code.subjects import NETWORK, Rank, Subject
from rebuild.symbolic_torch.tensors import Tensor

_OBSERVATION = re.compile(r"(^|_)(obs|observations?|states?|s|x|inputs?|frames?)($|_)", re.IGNORECASE)
_Q_LEARNING = re.compile(r"DQN|Dqn|Q_?[Nn]et|Q_?[Ff]unc|DeepQ|Dueling")


class State(NamedTuple):
    """A recurrent layer's state, as arguments of the method."""

    parameters: tuple[str, ...]
    """One takes an LSTM's pair, or two take a part each."""
    values: tuple[Value, ...]


class Call(NamedTuple):
    subject: Subject
    observation: Value
    is_tensor: bool
    is_batched: bool
    flags: tuple[tuple[str, bool], ...] = ()
    """The arguments that are given the opposite of their defaults."""
    state: State | None = None


@dataclass(eq=False)
class Acted:
    call: Call
    run: "Pass"
    action: Value
    is_integer: bool
    next_state: list[Value]
    mark: Hashable
    is_final: bool
    """Whether the code shows that no head is missing."""
    is_degenerate: bool
    part: results.Part | None
    """Which of several results the action is."""


class Blocked(NamedTuple):
    """The action needs something that is not known."""

    cause: Unknown | OptionError
    run: "Pass"


class Failed(NamedTuple):
    """The code raises, or its result does not come from the network."""

    cause: str
    run: "Pass"


Outcome = Acted | Blocked | Failed | Misfit


class Pass(Interpreter):
    def __init__(self, context: Context, way: Way, saved: Saved, networks: Sequence[Subject] = ()) -> None:
        """`networks` may stand in for an argument that takes the network."""
        super().__init__(context, way)
        self.saved, self._networks = saved, networks
        self.network: Instance | None = None
        """The module that has been given the weights."""
        self.method: Function | None = None
        self.observation_parameter = ""
        self.is_tensor = False
        self.is_exploring = self.is_idle = False
        """Whether the result is random, or is something else that does not come from the network."""
        self._restorer, self._is_making_network = Restorer(self, saved), False
        self._whole: Any = None

    def restored(self, cls: Any = None) -> Instance | None:
        if self.saved.whole is not None and self._whole is None:
            self._whole = MISSING
            with self.building():
                self._whole = self._restorer.restore(self.saved.whole, "")
            if isinstance(self._whole, Unknown):
                raise Stopped(self._whole)
            self.network = self._whole
        is_wanted = isinstance(self._whole, Instance) and (cls is None or cls is self._whole.mro[0])
        return self._whole if is_wanted else None

    def argument(self, key: str, cause: Cause) -> Any:
        self.arguments.add(cause.name)
        may_be_network = NETWORK.fullmatch(cause.name) and cause.name not in self.context.settings
        if may_be_network and self._networks and not self._is_making_network:
            self.context.asked["network", key] = Unknown(key, (cause._replace(can_be_set=True),))
            if index := self.way.choose(("network", key), len(self._networks) + 1):
                self._is_making_network = True
                network = self.build(self._networks[index - 1])
                self._is_making_network = False
                return network
        return self.named(key, cause)

    def build(self, subject: Subject) -> Any:
        """The subject's object, made with every argument unknown, since training may have passed anything."""
        if not subject.owner:
            return self.restored()
        with self.building():
            owner = self.global_value(self.context.project.main, subject.owner)
            if isinstance(owner, Class | Function) and subject.method:
                return self.call(
                    owner,
                    [],
                    {REST: Unknown("**", (Cause("the arguments", self.place, "no file records"),), "kwargs")},
                )
            return owner

    def load(self, slot: Slot) -> Any:
        """A network gets the weights when it is first used, which passes over a target network."""
        if slot in self._restorer.slots:
            slot.content = self.saved.tensor(*self._restorer.slots[slot])
            return slot.content
        owners = [x for x in self.instances if x.is_module and slot in modules.named_slots(x).values()]
        for module in (
            sorted(owners, key=lambda x: -len(list(modules.named_modules(x)))) if self.network is None else ()
        ):
            if not isinstance(self.give_weights(module), Misfit):
                return slot.content
        name = max(owners, key=lambda x: len(modules.named_slots(x))).name if owners else "a parameter"
        return self.unknown(name, f"has weights that are not those in {self.saved.label}")

    def give_weights(self, module: Instance) -> Misfit | None:
        if isinstance(sizes := fitting.fit(self, module, self.saved), Misfit):
            return sizes
        if sizes:
            self.way.facts |= sizes
            raise Restart
        self.network = module
        for name, slot in fitting.slots_of(module).items():
            if name in self.saved.names:
                self._restorer.slots[slot] = name, self.saved.tensors[self.saved.names[name]]
            slot.content = self.saved.tensor(name) if name in self.saved.names else None
        return None

    def nearest_misfit(self) -> Misfit | None:
        """None if a module that was built fits the weights."""
        if self.network is not None:
            return None
        fits = [
            fitting.fit(self, x, self.saved)
            for x in self.instances
            if x.is_module and (x.registered or x.attributes)
        ]
        if not all(isinstance(each, Misfit) for each in fits):
            return None
        return min(fits, key=_nearness, default=Misfit(1, "", ""))  # type: ignore[type-var, return-value]

    def used_names(self) -> set[str]:
        """The names, in the file, of the tensors that were read or that one of torch's layers holds."""
        held = self._restorer.slots.items()
        return {self.saved.names.get(name, name) for slot, (name, _) in held if slot.is_read or slot.is_stock}

    def unfollowed_hooks(self) -> list[str]:
        classes = [base.name for x in self.instances for base in x.mro if isinstance(base, Class)]
        return [change.place for change in self.context.changes.of_attribute(HOOKS, classes, self.executed)]


def _nearness(misfit: Misfit) -> tuple[bool, float]:
    return misfit.unknown is None, misfit.distance


def nearest(misfits: Sequence[Misfit]) -> Misfit:
    return min(misfits, key=_nearness)


def attempt(run: Pass, call: Call, named_result: str | None) -> Outcome:
    with limits.metered():
        try:
            return _attempt(run, call, named_result)
        except Raised as error:
            outcome: Outcome = Failed(str(error), run)
        except Stopped as stop:
            outcome = Blocked(stop.unknown, run)
        except (NoRule, UnsupportedError) as error:
            outcome = Blocked(
                run.unknown("a tensor", f"{NOT_FOLLOWED} ({getattr(error, 'problem', error)})"), run
            )
        misfit = run.nearest_misfit()
        # What stops a constructor may also be why its tensors differ.
        return misfit if misfit and (run.is_acting or isinstance(outcome, Failed) and misfit.cls) else outcome


def _attempt(run: Pass, call: Call, named_result: str | None) -> Outcome:
    subject = call.subject
    owner = run.build(subject)
    if isinstance(owner, Unknown):
        return run.nearest_misfit() or Blocked(owner, run)
    if subject.rank != Rank.AGENT and not isinstance(owner, Instance):
        return Misfit(1, "", "")
    # A module with an acting method may be an agent, of which only a part is saved.
    if subject.rank == Rank.FORWARD and run.network is None and (misfit := run.give_weights(owner)):
        return misfit
    run.observation = call.observation
    run.start_acting(owner)
    method = run.attribute(owner, subject.method) if subject.method else owner
    args, keywords = _arguments(run, method, call)
    result = run.call(owner if subject.method == "forward" else method, args, keywords)
    if misfit := run.nearest_misfit():
        return misfit
    if changed := run.watch.changed():
        run.way.facts[MEMORIES] = run.memories | changed
        raise Restart
    return _judged(run, call, result, named_result)


def _arguments(run: Pass, method: Any, call: Call) -> tuple[list[Any], dict[str, Any]]:
    obs = call.observation.reshape(1, *call.observation.shape) if call.is_batched else call.observation
    tensor = Tensor.of(obs, obs.dtype, is_contiguous=True)
    run.observation = tensor.read()
    given: Any = tensor if call.is_tensor else NdArray(tensor, is_number=not tensor.rank)
    function = method.function if isinstance(method, Bound) else method
    if not isinstance(function, Function) or not (
        parameters := function.parameters[isinstance(method, Bound) :]
    ):
        return [given], {}
    run.method, run.file, run.line = function, function.scope.file, function.node.lineno
    likely = [name for name in parameters if _OBSERVATION.search(name) and name not in function.defaults]
    others = [name for name in parameters if not NETWORK.fullmatch(name)]
    run.observation_parameter = next(iter(likely + others + parameters))
    keywords = {run.observation_parameter: given, **dict(call.flags)}
    if call.state:
        parts = [Tensor.of(value, "float32", is_contiguous=True) for value in call.state.values]
        pieces = parts if len(parts) == len(call.state.parameters) else [tuple(parts)]
        keywords |= zip(call.state.parameters, pieces, strict=True)
    for name in parameters:
        default = function.defaults.get(name, MISSING)
        # A number or a text that the caller may change is as open as a constructor's. A switch or None is not.
        if name not in keywords and (name in run.context.settings or not isinstance(default, bool | None)):
            keywords[name] = run.argument(
                f"{function.name}:{name}", names.argument_cause(run, name, function.name, default)
            )
    # Hooks see only what is given by position.
    is_first = (
        run.observation_parameter == parameters[0] and not function.node.args.kwonlyargs[:1] == parameters[:1]
    )
    return ([keywords.pop(parameters[0])] if is_first else []), keywords


def _judged(run: Pass, call: Call, result: Any, named_result: str | None) -> Outcome:
    after = [value.before_reshape for recurrence in run.recurrences for value in recurrence.after]
    try:
        part, count = results.choose_action(run, result, named_result, after)
    except OptionError as error:
        return Blocked(error, run)
    if not is_learned(part.value):
        explores = run.took_random_branch or getattr(part.value, "is_random", False)
        if explores:
            run.replaced["no exploration"] = None
        if isinstance(part.value, Unknown) and not explores:
            return Blocked(part.value, run)
        run.is_exploring, run.is_idle = explores, not explores
        return Failed("it explores" if explores else "its result does not come from the network", run)
    if isinstance(part.value, Unknown):
        return Blocked(part.value, run)
    tensor = part.value
    if call.state and not _carries_state(run, call.state, result):
        return Failed("it does not take and give its state", run)
    value, is_integer = tensor.read(), "float" not in tensor.dtype
    action, *next_state = results.finished([value, *(run.recurrences[0].after if call.state else ())])
    inputs = {
        x: str(index)
        for index, x in enumerate((call.observation, *(call.state.values if call.state else ())))
    }
    is_scores = results.has_softmax(value) or any(_Q_LEARNING.search(x.name) for x in run.instances)
    is_agents = call.subject.rank == Rank.AGENT and call.subject.is_clear
    is_final = results.shows_head(run, value, tensor.dtype) or (
        is_agents and not is_scores and not run.hidden_samples
    )
    mark = is_integer, results.fingerprint([action, *next_state], inputs)
    return Acted(
        call,
        run,
        action,
        is_integer,
        next_state,
        mark,
        is_final,
        results.chooses_among_one(value),
        part if count > 1 else None,
    )


def _carries_state(run: Pass, state: State, result: Any) -> bool:
    if len(run.recurrences) != 1:
        return False
    returned = [tensor.read().before_reshape for part in run.leaves(result) if (tensor := tensor_in(part))]
    before, after = (
        [x.before_reshape for x in side] for side in (run.recurrences[0].before, run.recurrences[0].after)
    )
    with contextlib.suppress(ValueError):
        # The parts come back in the order in which they are given.
        places = [len(returned) - returned[::-1].index(x) for x in after]
        return before == list(state.values) and places == sorted(places)
    return False
