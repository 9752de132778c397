"""Questions about the steps that compute a value, and a form in which two values' steps can be compared."""

import hashlib
from collections.abc import Callable, Sequence

from rebuild.graph import ops
from rebuild.graph.values import Value, apply, sources_of
from rebuild.passes.simplify import simplify
from rebuild.readers.own_code.following.run import is_layer


def since_last_layer(value: Value) -> set[Value]:
    """The last layers before the value, and all the steps after them."""
    return sources_of([value], set(filter(is_layer, sources_of([value]))))


def last_layers(value: Value) -> list[Value]:
    return list(filter(is_layer, since_last_layer(value)))


def has_softmax(value: Value) -> bool:
    """Whether a softmax, or a part of one that is spelled out, comes after the last layer."""
    return any(isinstance(x.op, ops.Softmax | ops.Exp) for x in since_last_layer(value))


def picks_a_score(value: Value) -> bool:
    """Whether it is like `scores[action]`."""
    steps = (x for x in since_last_layer(value) if isinstance(x.op, ops.Gather | ops.TakeAlong))
    return any(last_layers(x.operands[0]) and x.operands[1].array is None for x in steps)


def along_one(value: Value) -> set[str]:
    """The kinds of the reductions that run along an axis of length one, which may be the batch."""
    steps = ((x.op, x.operands) for x in sources_of([value]) if isinstance(x.op, ops.Softmax | ops.Reduction))
    return {op.kind() for op, operands in steps if op and operands[0].shape[op.settings["axis"]] == 1}


def simplest(results: Sequence[Value]) -> list[Value]:
    """The same values in their simplest form, which lacks the marks of samples."""
    return _rewritten(simplify(_rewritten(results, _without_copy), {}), _without_softmax)


def _rewritten(results: Sequence[Value], rule: Callable[[Value], Value]) -> list[Value]:
    new: dict[Value, Value] = {}
    for value in sorted(sources_of(results), key=lambda value: value.serial):
        operands = tuple(new[operand] for operand in value.operands)
        new[value] = rule(value if operands == value.operands else Value(value.type, value.op, operands))
    return [new[value] for value in results]


def _without_copy(x: Value) -> Value:
    """Drop a step that adds zero, multiplies by one, or only adds axes of length one."""
    computed = [part for part in x.operands if part.array is None]
    if len(computed) != 1 or computed[0].size != x.size:
        return x
    arrays = [part.array for part in x.operands if part.array is not None]
    is_sum = isinstance(x.op, ops.Add) or (isinstance(x.op, ops.Sub) and computed[0] is x.operands[0])
    is_copy = (is_sum and not arrays[0].any()) or (isinstance(x.op, ops.Mul) and (arrays[0] == 1).all())
    return computed[0].reshape(*x.shape) if is_copy or isinstance(x.op, ops.Broadcast) else x


def _without_softmax(x: Value) -> Value:
    inner = x.operands[0].op if x.operands else None
    if isinstance(x.op, ops.Argmax) and isinstance(inner, ops.Softmax) and inner.axis == x.op.axis:
        return apply(ops.Argmax, x.operands[0].operands[0], **x.op.settings)
    return x


def fingerprint(results: Sequence[Value], inputs: Sequence[Value] = ()) -> tuple[int, ...]:
    """Equal for values that take the same steps. On samples, an arg-max could agree by chance."""
    marks = {value: number for number, value in enumerate(inputs)}
    for value in sorted(sources_of(results), key=lambda value: value.serial):
        sizes = tuple(size for size in value.shape if size > 1)
        if isinstance(value.op, ops.Reshape):
            marks[value] = marks[value.operands[0]]
        elif value.array is not None:
            marks[value] = hash((sizes, hashlib.sha256(value.array.tobytes()).digest()))
        else:
            operands = [marks[x] for x in value.operands]
            operands = sorted(operands) if isinstance(value.op, ops.Add | ops.Mul) else operands
            marks[value] = hash((repr(value.op), marks.get(value), sizes, *operands))
    return tuple(marks[value] for value in results)
