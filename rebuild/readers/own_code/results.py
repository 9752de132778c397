"""Finds the action in what a method returns, and tells whether the code shows it to be final."""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from rebuild.errors import OptionError, listed
from rebuild.graph import ops
from rebuild.graph.values import Value, apply, sources_of
from rebuild.passes.simplify import simplify
from rebuild.readers.own_code.following import sampling, tensors
from rebuild.readers.own_code.following.run import Run, is_layer, is_learned
from rebuild.readers.own_code.following.values import NOISE, Fields, Instance, Unknown, tensor_in
from rebuild.readers.own_code.syntax import shorten

_STATISTIC = re.compile(
    r"log_?p|log_?pi|logprob|entropy|std|sigma|^scale$|\bvar\b|variance|\bcov", re.IGNORECASE
)
_VALUE = re.compile(r"val|critic|baseline|(?<![a-z])vf?\d?(?![a-z])", re.IGNORECASE)
_MEAN = re.compile(r"^(mean|mu|loc)(?!_?(log|std))", re.IGNORECASE)
_ACTION = re.compile(r"(?<![a-z])(act|actions?|a)(?![a-z])(?!_?(log|prob|mean|dist|val))", re.IGNORECASE)


class Part(NamedTuple):
    """One of the things that a method returns."""

    key: str
    """What --action-output calls it."""
    text: str
    value: Any


def parts_of(run: Run, result: Any) -> list[Part]:
    result = run.current(result)
    if isinstance(result, Instance) and not sampling.is_distribution(result):
        result = result.attributes
    if isinstance(result, Fields):
        result = dict(zip(result._fields, result, strict=True))
    if isinstance(result, dict):
        return [Part(str(key), str(key), run.current(value)) for key, value in result.items()]
    if isinstance(result, tuple) or (isinstance(result, list) and not _is_row(run, result)):
        texts = run.result_names.get(id(result), (None, []))[1]
        texts = texts if len(texts) == len(result) else [""] * len(result)
        return [
            Part(str(index), text, run.current(x))
            for index, (text, x) in enumerate(zip(texts, result, strict=True))
        ]
    return [Part("0", "", result)]


def _is_row(run: Run, items: list[Any]) -> bool:
    numbers = (part for part in run.leaves(items) if not isinstance(part, list))
    return bool(items) and all(
        isinstance(x, int | float | Unknown) or getattr(x, "is_number", False) for x in numbers
    )


def as_one(run: Run, value: Any) -> Any:
    """A part as one tensor or one unknown, if it can be."""
    if value is NOISE:
        return run.derived("noise", [value])
    if sampling.is_distribution(value):
        samples = set(run.samples)
        value = run.call(run.attribute(value, "sample"))
        # The code that draws from it may go on to clip or to squash.
        run.hidden_samples |= run.samples - samples
    if isinstance(value, list) and _is_row(run, value):
        return (
            run.derived("a list", value)
            if run.has_unknown(value)
            else tensors.from_data(run, value, None, "float32")
        )
    return tensor_in(value) or value


def choose_action(run: Run, result: Any, named: str | None, state: Collection[Value]) -> tuple[Part, int]:
    """The part that is the action, and the number of parts."""
    parts = [part._replace(value=as_one(run, part.value)) for part in parts_of(run, result)]
    first = parts[0] if parts else Part("0", "", None)
    if len(parts) == 1 and (named is None or isinstance(first.value, Unknown)):
        return first, 1
    if named is not None:
        if chosen := [part for part in parts if named in (part.key, part.text)]:
            return chosen[0], len(parts)
        raise _unclear(f"There is no result {named!r}", parts)
    live = [part for part in parts if _may_be_action(part, state)]
    if not live or (
        isinstance(first.value, Unknown) and first.value.is_random and not first.value.is_learned
    ):
        return next((part for part in parts if isinstance(part.value, Unknown)), first), len(parts)
    live = _likeliest(run, live)
    marks = {fingerprint(finished([x.value.read()]), ()) if tensor_in(x.value) else x.key for x in live[:8]}
    if len(marks) > 1 and not all(isinstance(part.value, Unknown) for part in live):
        raise _unclear("It is not clear which result is the action", live)
    return live[0], len(parts)


def _likeliest(run: Run, parts: list[Part]) -> list[Part]:
    """The parts that are left when those that only go with another one's action are dropped."""
    values = {part.key: tensor.read() for part in parts if (tensor := tensor_in(part.value))}
    numbers = [part for part in parts if part.key in values and part.value.dtype != "bool"]
    final = [
        part for part in numbers if shows_head(run, values[part.key], part.value.dtype, with_hidden=True)
    ]
    final = [part for part in final if not _picks_a_score(values[part.key])] or final
    sources = sources_of([values[part.key] for part in final])

    def is_by_product(part: Part) -> bool:
        """Whether it is a mean, a probability or the like, which no layer of its own computes."""
        last_layers = filter(is_layer, since_last_layer(values[part.key]))
        return all(part is not x for x in final) and sources.issuperset(last_layers)

    parts = [part for part in parts if part.key not in values or not is_by_product(part)]
    named_so = [part for part in parts if _ACTION.search(re.sub(r"\[.*\]", "", part.text))]
    if len(named_so) != 1 or named_so[0].key not in values:
        return named_so if len(named_so) == 1 else parts
    # Beside a sample, the name decides only for what is computed from all the others, as a squashed one is.
    own = sources_of([values[named_so[0].key]])
    others = (
        values[part.key].before_reshape for part in parts if part.key in values and part is not named_so[0]
    )
    return named_so if not final or all(value in own for value in others) else parts


def _picks_a_score(value: Value) -> bool:
    """Whether it is like `scores[action]`."""
    steps = (x for x in since_last_layer(value) if isinstance(x.op, ops.Gather | ops.TakeAlong))
    return any(any(map(is_layer, sources_of(x.operands[:1]))) and x.operands[1].array is None for x in steps)


def _may_be_action(part: Part, state: Collection[Value]) -> bool:
    tensor = tensor_in(part.value)
    if not is_learned(part.value) or getattr(part.value, "is_statistic", False):
        return False
    if tensor and tensor.read().before_reshape in state:
        return False
    is_single = tensor is None or tensor.read().size == 1
    # A row of log-probabilities is a network's scores.
    is_row_of_scores = not is_single and tensor and has_softmax(tensor.read()) and "log" in part.text.lower()
    if _ACTION.search(re.sub(r"[\[(].*[\])]", "", part.text)) or _MEAN.search(part.text):
        return True
    is_statistic = _STATISTIC.search(part.text) and len(part.text) < 40 and not is_row_of_scores
    return not is_statistic and not (is_single and _VALUE.search(part.text))


def _unclear(problem: str, parts: Sequence[Part]) -> OptionError:
    shown = (
        f"{part.key} ({shorten(part.text)})" if part.text not in ("", part.key) else part.key
        for part in parts
    )
    return OptionError(f"{problem}: the method returns {listed(shown)}.", "Name it with --action-output.")


def since_last_layer(value: Value) -> set[Value]:
    return sources_of([value], {source for source in sources_of([value]) if is_layer(source)})


def shows_head(run: Run, value: Value, dtype: str, with_hidden: bool = False) -> bool:
    """Whether it is a whole number, or a sample or a choice with no layer after it."""
    samples = run.samples if with_hidden else run.samples - run.hidden_samples
    return "float" not in dtype or any(
        x in samples or isinstance(x.op, ops.Argmax) for x in since_last_layer(value)
    )


def has_softmax(value: Value) -> bool:
    return any(isinstance(x.op, ops.Softmax | ops.ReduceMax | ops.Exp) for x in since_last_layer(value))


def along_one(value: Value) -> set[str]:
    """The kinds of the reductions that run along an axis of length one, which may be the batch."""
    steps = ((x.op, x.operands) for x in sources_of([value]) if isinstance(x.op, ops.Softmax | ops.Reduction))
    return {op.kind() for op, operands in steps if op and operands[0].shape[op.settings["axis"]] == 1}


def _rewritten(results: Sequence[Value], rule: Callable[[Value], Value]) -> list[Value]:
    new: dict[Value, Value] = {}
    for value in sorted(sources_of(results), key=lambda value: value.serial):
        operands = tuple(new[operand] for operand in value.operands)
        new[value] = (
            rule(value) if operands == value.operands else rule(Value(value.type, value.op, operands))
        )
    return [new[value] for value in results]


def finished(results: Sequence[Value]) -> list[Value]:
    """The same values without the marks of samples, in their simplest form."""

    def unmarked(x: Value) -> Value:
        is_copy = isinstance(x.op, ops.Broadcast) and not x.operands[0].type.constant
        if isinstance(x.op, ops.Add | ops.Sub) and (added := x.operands[1].array) is not None:
            is_copy = not added.any()
        if isinstance(x.op, ops.Mul) and any(
            part.array is not None and (part.array == 1).all() for part in x.operands
        ):
            (factor,) = (part for part in x.operands if part.array is None)
            return factor.reshape(*x.shape) if factor.size == x.size else x
        return x.operands[0].reshape(*x.shape) if is_copy and x.operands[0].size == x.size else x

    def without_softmax(x: Value) -> Value:
        if (
            isinstance(x.op, ops.Argmax)
            and isinstance(inner := x.operands[0].op, ops.Softmax)
            and inner.axis == x.op.axis
        ):
            return apply(ops.Argmax, x.operands[0].operands[0], **x.op.settings)
        return x

    return _rewritten(simplify(_rewritten(results, unmarked), {}), without_softmax)


def fingerprint(results: Sequence[Value], inputs: Sequence[Value]) -> tuple[int, ...]:
    """Equal for values that take the same steps. On samples, an arg-max could agree by chance."""
    marks: dict[Value, int] = {}
    for value in sorted(sources_of(results), key=lambda value: value.serial):
        sizes = tuple(size for size in value.shape if size > 1)
        if isinstance(value.op, ops.Reshape):
            marks[value] = marks[value.operands[0]]
        elif value.array is not None:
            marks[value] = hash((sizes, hashlib.sha256(value.array.tobytes()).digest()))
        else:
            operands = [marks[x] for x in value.operands]
            operands = sorted(operands) if isinstance(value.op, ops.Add | ops.Mul) else operands
            marks[value] = hash(
                (repr(value.op), value in inputs and inputs.index(value) + 1, sizes, *operands)
            )
    return tuple(marks[value] for value in results)
