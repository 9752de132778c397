"""Finds the action in what a method returns, and tells whether the code shows it to be final."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from rebuild.errors import OptionError, listed
from rebuild.graph import ops
from rebuild.graph.values import Value, sources_of
from rebuild.readers.own_code.following import sampling, tensors
from rebuild.readers.own_code.following.run import Run, is_learned
from rebuild.readers.own_code.following.values import NOISE, Instance, Unknown, tensor_in
from rebuild.readers.own_code.structure import (
    fingerprint,
    has_softmax,
    last_layers,
    picks_a_score,
    simplest,
    since_last_layer,
)
from rebuild.readers.own_code.syntax import shorten
from rebuild.symbolic_torch.tensors import Fields

# What the source calls a result. These only ever decide among several results of one method.
_STATISTIC = re.compile(r"log_?p|entropy|std|sigma|^scale$|\bvar\b|variance|\bcov", re.IGNORECASE)
_VALUE = re.compile(r"val|critic|baseline|(?<![a-z])vf?\d?(?![a-z])", re.IGNORECASE)
_MEAN = re.compile(r"^(mean|mu|loc)(?!_?(log|std))", re.IGNORECASE)
_ACTION = re.compile(r"(?<![a-z])(act|actions?|a)(?![a-z])(?!_?(log|prob|mean|dist|val))", re.IGNORECASE)


class Part(NamedTuple):
    """One of the things that a method returns."""

    key: str
    """What --action-output calls it."""
    text: str
    value: Any


def _parts_of(run: Run, result: Any) -> list[Part]:
    result = run.current(result)
    if isinstance(result, Instance) and not sampling.is_distribution(result):
        result = result.attributes
    if isinstance(result, Fields):
        result = dict(zip(result._fields, result, strict=True))
    if isinstance(result, dict):
        return [Part(str(key), str(key), run.current(value)) for key, value in result.items()]
    if isinstance(result, tuple) or (isinstance(result, list) and not _is_row(run, result)):
        texts = run.trace.result_names.get(id(result), (None, []))[1]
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


def _as_one(run: Run, value: Any) -> Any:
    """A part as one tensor or one unknown, if it can be."""
    if value is NOISE:
        return run.derived("noise", [value])
    if sampling.is_distribution(value):
        samples = set(run.trace.samples)
        value = run.call(run.attribute(value, "sample"))
        # The code that draws from it may go on to clip or to squash.
        run.trace.hidden_samples |= run.trace.samples - samples
    if isinstance(value, list) and _is_row(run, value):
        return (
            run.derived("a list", value)
            if run.has_unknown(value)
            else tensors.from_data(run, value, None, "float32")
        )
    return tensor_in(value) or value


def choose_action(run: Run, result: Any, named: str | None, state: Collection[Value]) -> tuple[Part, int]:
    """The part that is the action, and the number of parts."""
    parts = [part._replace(value=_as_one(run, part.value)) for part in _parts_of(run, result)]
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
    marks = {fingerprint(simplest([x.value.read()])) if tensor_in(x.value) else x.key for x in live[:8]}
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
    final = [part for part in final if not picks_a_score(values[part.key])] or final
    sources = sources_of([values[part.key] for part in final])

    def is_by_product(part: Part) -> bool:
        """Whether it is a mean, a probability or the like, which no layer of its own computes."""
        is_other = bool(final) and all(part is not x for x in final)
        return is_other and sources.issuperset(last_layers(values[part.key]))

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


def shows_head(run: Run, value: Value, dtype: str, with_hidden: bool = False) -> bool:
    """Whether it is a whole number, or a sample or a choice with no layer after it."""
    samples = run.trace.samples if with_hidden else run.trace.samples - run.trace.hidden_samples
    return "float" not in dtype or any(
        x in samples or isinstance(x.op, ops.Argmax) for x in since_last_layer(value)
    )
