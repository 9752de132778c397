"""The state of one pass through the code, and the making of unknowns."""

import abc
import ast
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import GeneratorType
from typing import Any, NoReturn

from rebuild import limits
from rebuild.errors import CheckpointError, OptionError
from rebuild.graph import ops
from rebuild.graph.values import Value, sources_of
from rebuild.readers.own_code.changes import Changes
from rebuild.readers.own_code.following.trace import Trace
from rebuild.readers.own_code.following.values import (
    MISSING,
    NOISE,
    PLAIN,
    Cause,
    Class,
    External,
    Function,
    Instance,
    NdArray,
    Raised,
    Scope,
    Slot,
    Stopped,
    Unknown,
    is_plain,
    leaves,
    tensor_in,
)
from rebuild.readers.own_code.following.ways import Way
from rebuild.readers.own_code.project import Project, SourceFile
from rebuild.readers.own_code.syntax import writes
from rebuild.symbolic_torch.tensors import Tensor

_LAYER_OPS = (ops.Linear, ops.Conv2d, ops.Matmul)
NOT_FOLLOWED = "rebuild does not follow"
RANDOM = "random"
"""The first part of the key of a branch on a random number."""
MEMORIES = ("memories",)
"""The key of the fact that lists what the acting method changes."""
_MOST_CAUSES = 4


@dataclass(eq=False)
class Context:
    """What all passes share."""

    project: Project
    changes: Changes
    settings: dict[str, ast.expr]
    """The values of --set, by name."""
    settings_read: set[str] = field(default_factory=set)
    shortened: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The whole names that each name of --set has been taken for the end of."""
    asked: dict[Hashable, Unknown] = field(default_factory=dict)
    """The unknown behind each fact that was chosen, to name it if the ways differ."""
    steps: int = 0


class Run(abc.ABC):
    def __init__(self, context: Context, way: Way) -> None:
        self.context, self.way, self.trace = context, way, Trace()
        self.file, self.line, self.depth = context.project.main, 0, 0
        self.is_acting = False
        """False while objects are being built. Their weights are not loaded until they act."""
        self.observation: Value | None = None
        self.instances: list[Instance] = []
        self.skipped: Collection[ast.stmt] = ()
        """The statements that the acting method does not need."""
        self.arguments: set[str] = set()
        """The names of the arguments that the followed code did not give."""
        self.stand_ins: dict[str, Any] = {}
        """By key, the values that the code has assigned to the parts of unknowns."""
        self.assigned_globals: dict[tuple[SourceFile, str], Any] = {}
        self.memories: frozenset[str] = way.facts.get(MEMORIES, frozenset())
        """The paths of the values that the acting method is known to change."""
        self.complete: list[Instance] | None = None
        """The Sequentials that had been built before the first count was guessed."""
        self.unknowns_seen = self.choices = 0
        self.visits: Counter[Hashable] = Counter()
        """How often each place has been reached, which tells its unknowns apart."""
        self._spoiled: dict[int, tuple[Any, Unknown]] = {}
        self._written: set[int] = set()
        """The ids of the containers that are spoiled with all that they hold."""
        self._settings: dict[str, Any] = {}
        self._last_step = min(context.steps + limits.SOURCE_STEPS, limits.SOURCE_STEPS_IN_ALL)

    @abc.abstractmethod
    def evaluate(self, node: ast.expr, scope: Scope) -> Any: ...

    @abc.abstractmethod
    def execute(self, body: Sequence[ast.stmt], scope: Scope) -> None: ...

    @abc.abstractmethod
    def generate(self, body: Sequence[ast.stmt], scope: Scope) -> Iterator[Any]: ...

    @abc.abstractmethod
    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None: ...

    @abc.abstractmethod
    def call(self, callee: Any, args: Sequence[Any] = (), keywords: dict[str, Any] | None = None) -> Any: ...

    @abc.abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abc.abstractmethod
    def set_attribute(self, owner: Any, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def special_method(self, owner: Instance, name: str) -> Any:
        """A method such as `__len__`, or None if the class has none."""

    @abc.abstractmethod
    def global_value(self, file: SourceFile, name: str) -> Any:
        """The value of a name at the top level of a file, or MISSING."""

    @abc.abstractmethod
    def argument(self, key: str, cause: Cause) -> Any:
        """The value of an argument that the followed code does not give."""

    @abc.abstractmethod
    def load(self, slot: Slot) -> Any:
        """The content of a parameter or a buffer that has none yet."""

    @abc.abstractmethod
    def restored(self, cls: Any = None) -> Instance | None:
        """The whole module that the file holds, if it does, and if `cls` is its class or a subclass."""

    @abc.abstractmethod
    def loaded_file(self, path: Any) -> Any:
        """What `torch.load` gives."""

    @property
    def place(self) -> str:
        return self.file.place(self.line)

    def step(self, count: int = 1) -> None:
        self.context.steps += count
        if self.context.steps > self._last_step:
            self.past_limit(
                f"{limits.SOURCE_STEPS:,} steps in one pass, or {limits.SOURCE_STEPS_IN_ALL:,} in all"
            )

    def past_limit(self, limit: str) -> NoReturn:
        raise CheckpointError(
            f"The source is past the limit of {limit}, at {self.place}.",
            "If that code does not act, name the code that does, with --source FILE:CLASS.METHOD.",
        )

    def fail(self, kind: str, message: str = "") -> NoReturn:
        """Raise what Python would. Only for what is certain, since a way that raises is dropped."""
        raise Raised(kind, message, self.place)

    def native(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """One of Python's own operations on plain values, whose errors are the code's."""
        try:
            return function(*args, **keywords)
        except (ArithmeticError, LookupError, TypeError, ValueError, StopIteration) as error:
            self.fail(type(error).__name__, str(error))

    def setting(self, name: str) -> Any:
        """The value that --set gives to this name, or MISSING."""
        if name not in self.context.settings:
            return MISSING
        self.context.settings_read.add(name)
        if name not in self._settings:
            self._settings[name] = MISSING  # The value may mention the name itself.
            file, line = self.file, self.line
            value = self.setting_value(self.context.settings[name])
            is_bound = name.rpartition(".")[2] in ("low", "high") and "." in name and isinstance(value, list)
            # A space's bounds are arrays, and are easier to type as lists.
            self._settings[name] = self.call(External("numpy.float32"), [value]) if is_bound else value
            self.file, self.line = file, line
        return self._settings[name]

    @abc.abstractmethod
    def setting_value(self, node: ast.expr) -> Any: ...

    def named(self, key: str, cause: Cause, **facts: Any) -> Any:
        """The value of something that --set can name. The end of a name is enough, as in `config.hidden`."""
        name, given = cause.name, self.context.settings
        ends = [end for end in given if name.endswith(f".{end}") and end not in self.arguments]
        if ends and name not in given:
            self.context.shortened[name := max(ends, key=len)].add(cause.name)
        if (value := self.setting(name)) is not MISSING:
            return value
        return self.current(Unknown(key, (cause._replace(can_be_set=True),), cause.name, **facts))

    def check_spelling(self, value: Any, compared: str | bool | None) -> None:
        """Refuse a value of --set that is nearly what the code compares it with."""
        for name, given in self._settings.items():
            if given is value and isinstance(value, str | External | Class):
                word = str(getattr(value, "name", value)).rpartition(".")[2].lower()
                spellings = (compared.lower(),) if isinstance(compared, str) else ("none", "no", "off")
                if word in spellings and value != compared:
                    raise OptionError(
                        f"The source compares {name} with {compared!r} ({self.place}), and --set differs.",
                        f"If that is meant, pass --set {name}={compared}.",
                    )

    def unknown(
        self, name: str, why: str = NOT_FOLLOWED, operands: Iterable[Any] = (), **facts: Any
    ) -> Unknown:
        """A new unknown with a cause of its own."""
        return replace(self.derived(name, operands), causes=(Cause(name, self.place, why),), **facts)

    def derived(
        self, operation: str, operands: Iterable[Any], is_pure: bool = False, **facts: Any
    ) -> Unknown:
        """The result of an operation that has unknown operands. A pure one always gives the same for them."""
        parts = self.leaves(list(operands))[1:]
        unknowns = [part for part in parts if isinstance(part, Unknown)]
        is_pure = is_pure and all(isinstance(x, (*PLAIN, Unknown, list, tuple, External)) for x in parts)
        key = f"{operation}({', '.join(map(_key_text, parts))})"
        if not is_pure:
            key += f"@{self.file.path.name}:{self.line}"
            self.visits[key] += 1
            key += f"#{self.visits[key]}"
        causes = tuple(dict.fromkeys(cause for part in unknowns for cause in part.causes))[:_MOST_CAUSES]
        is_noise = any(part is NOISE for part in parts)
        why = "uses random numbers otherwise than as added noise" if is_noise else NOT_FOLLOWED
        unknown = Unknown(
            key if len(key) < 200 else hashlib.sha256(key.encode(errors="replace")).hexdigest(),
            causes or (Cause(operation, self.place, why),),
            is_random=is_noise or any(part.is_random for part in unknowns),
            is_learned=self.is_acting and any(map(is_learned, parts)),
            is_statistic=any(part.is_statistic for part in unknowns),
        )
        vars(unknown).update(facts)
        return unknown

    def leaves(self, value: Any) -> list[Any]:
        """All that a container holds, as it is now."""
        found = []
        for part in leaves(value, skipped=self._written):
            self.step()
            found.append(self.current(part))
        return found

    def has_unknown(self, *values: Any) -> bool:
        return any(isinstance(part, Unknown | Slot) or part is NOISE for part in self.leaves(values))

    def current(self, value: Any) -> Any:
        """The value as it is now: an unknown may have been settled, and any other may have been spoiled."""
        kind = type(value)
        if kind is Unknown:
            return self._settled(value)
        if kind is Slot and self.is_acting:
            value.is_read = True
            return value.memory or self.current(
                self.load(value) if value.content is MISSING else value.content
            )
        if not self._spoiled:
            return value
        held = (
            value.memory.storage
            if kind is Tensor
            else value.tensor.memory.storage
            if kind is NdArray
            else value
        )
        return self._spoiled[id(held)][1] if id(held) in self._spoiled else value

    def _settled(self, unknown: Unknown) -> Any:
        facts = self.way.facts
        if unknown.key in self.stand_ins:
            return self.current(self.stand_ins[unknown.key])
        if unknown.key in facts:
            return facts[unknown.key]
        if unknown.terms and all(type(facts.get(key)) is int for key, _ in unknown.terms):
            return unknown.offset + sum(facts[key] * factor for key, factor in unknown.terms)
        return unknown

    def spoil(self, value: Any, unknown: Unknown) -> None:
        """Something that is not followed may have written to this value, or to one inside it."""
        for part in list(leaves(value, skipped=self._written)):
            self.step()
            if isinstance(part, Slot):
                part = part.content if self.is_acting else None
            if isinstance(part, Unknown):
                aliases, part.aliases = part.aliases, ()
                self.spoil(aliases, unknown)
            elif isinstance(part, GeneratorType) and self.is_acting:
                raise Stopped(unknown)  # Its code may run at any time.
            elif isinstance(part, Function) and self.is_acting and writes(part.node):
                raise Stopped(unknown)  # It may be called, and write to anything that it can reach.
            elif isinstance(part, Instance) and not part.is_module:
                part.attributes |= dict.fromkeys(part.attributes, unknown)
            elif (tensor := tensor_in(part)) and not getattr(part, "is_number", False):
                self.lose(tensor.memory.storage, unknown)
            elif isinstance(part, list | dict | set | Instance):
                self.lose(part, unknown)
                self._written.add(id(part))

    def lose(self, held: Any, unknown: Unknown) -> None:
        """Make one container unknown, and leave what it holds as it is."""
        self._spoiled[id(held)] = (
            held,
            replace(unknown, key=f"{unknown.key} in {len(self._spoiled)}", name="", terms=()),
        )

    def decide(self, condition: Unknown) -> bool:
        """The side of a branch on an unknown that this way takes."""
        if condition.negates:
            return not self.decide(condition.negates)
        key = (RANDOM if condition.is_random else "if", condition.key)
        self.context.asked[key] = condition
        self.choices += 1
        self.trace.truths_tested.add(condition.name)
        if condition.is_learned:
            self.trace.branch_on_the_network = condition
        is_true = bool(self.way.choose(key, 2))
        if is_true and condition.equals:
            self.way.facts[condition.equals[0]] = condition.equals[1]
        return is_true

    def count(self, number: Any) -> Any:
        """A number of layers or of turns of a loop, which may be unknown."""
        if not isinstance(number := self.current(number), Unknown):
            return number
        total = number.offset
        for key, factor in number.terms or ((number.key, 1),):
            self.context.asked[key] = number
            if self.complete is None and type(self.way.facts.get(key)) is not int:
                self.complete = [x for x in self.instances if x.stock == "Sequential" and x.registered]
            total += factor * (
                self.way.facts[key]
                if type(self.way.facts.get(key)) is int
                else self.way.guess(key, self.is_acting)
            )
        return total


def is_learned(value: Any) -> bool:
    """Whether the observation has met a saved tensor, which has a label, on its way to this value."""
    if isinstance(value, Unknown):
        return value.is_learned
    if (tensor := tensor_in(value)) is None:
        return False
    steps = (source for source in sources_of([tensor.memory.value]) if source.op)
    return any(is_layer(step) or any(x.label not in ("", "indices") for x in step.operands) for step in steps)


def is_layer(value: Value) -> bool:
    is_embedding = isinstance(value.op, ops.Gather) and value.operands[0].label.endswith("weight")
    return is_embedding or isinstance(value.op, _LAYER_OPS)


def _key_text(part: Any) -> str:
    if isinstance(part, Unknown):
        return part.key
    if isinstance(part, list | tuple):
        return f"{type(part).__name__} of {len(part)}"
    return repr(part) if isinstance(part, External) or (is_plain(part) and isinstance(part, PLAIN)) else "?"
