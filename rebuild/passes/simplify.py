"""Turns the literal record of a trace into the graph that a reader would have written.

It drops the axes that were the batch, cancels layout changes, merges repeated work and recovers layers.
"""

import hashlib
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from msgspec.structs import asdict

from rebuild.graph import ops
from rebuild.graph.values import Value, apply, constant, elementwise, gather, sources_of, take_along, where
from rebuild.passes.patterns import recognise

_BROADCASTING = ops.Binary | ops.Where | ops.Clip


def simplify(results: Sequence[Value], inputs: Mapping[Value, Value]) -> list[Value]:
    """The same results, with each key of `inputs` replaced by its value, which has the same shape."""
    # What one round recovers lets the next one find more, such as the bias after a moved transpose.
    for _ in range(2):
        simplifier = _Simplifier()
        new = {old: value if old is value else value.cast("float32") for old, value in inputs.items()}
        for value in sorted(sources_of(results, inputs) - set(inputs), key=lambda value: value.serial):
            new[value] = simplifier.rebuilt(value, [new[operand] for operand in value.operands])
        results, inputs = [new[value] for value in results], {value: value for value in inputs.values()}
    return list(results)


def are_alike(a: Value, b: Value) -> bool:
    """Whether they are computed in the same way from the same inputs."""
    first, second = (x.before_reshape for x in simplify([a, b], {}))
    return first is second and a.shape == b.shape


class _Simplifier:
    def __init__(self) -> None:
        self._known: dict[Hashable, Value] = {}
        self._keys: dict[Value, Hashable] = {}

    def rebuilt(self, old: Value, operands: list[Value]) -> Value:
        if old.op is None:
            return old
        if isinstance(old.op, ops.Reshape):
            return operands[0].reshape(*old.shape)
        return self._once(self._simplest(*_without_batch(old.op, operands, old.shape))).reshape(*old.shape)

    def _simplest(self, op: ops.Op, operands: list[Value]) -> Value:
        operands = [self._once(operand) for operand in operands]
        value = _applied(op, operands)
        if isinstance(op, ops.Transpose):
            moved = [axis for axis in op.axes if operands[0].shape[axis] > 1]
            (x,) = operands
            return x.reshape(*value.shape) if moved == sorted(moved) else x.transpose(*op.axes)
        if op.traits.own_axes != 0 or value.op is None:
            return recognise(_finite(value))
        if isinstance(op, _BROADCASTING):
            operands = [_compact(operand) for operand in operands]
        computed = [x for x in operands if not x.type.constant]
        first = computed[0].op if computed else None
        if isinstance(first, ops.Transpose) and all(x.op == first for x in computed):
            # Moving it down brings it next to the one that undoes it, between two channels-last layers.
            back = [int(axis) for axis in np.argsort(first.axes)]
            inner = [_compact(x.with_rank(len(back)).transpose(*back)) for x in operands]
            result = self._once(self._simplest(op, inner)).transpose(*first.axes)
        else:
            result = recognise(_finite(_applied(op, operands)))
        return result.reshape(*value.shape) if result.size == value.size else result.broadcast(*value.shape)

    def _once(self, value: Value) -> Value:
        """An earlier value that is the same, if there is one. Small constants stay with their own nodes."""
        if value.op is None and (value.array is None or value.rank < 2):
            return value
        return self._known.setdefault(self._key(value), value)

    def _key(self, value: Value) -> Hashable:
        if value not in self._keys:
            if value.array is not None:
                self._keys[value] = value.type, value.label, hashlib.sha256(value.array.tobytes()).digest()
            else:
                operands = (self._key(x) if x.type.constant else x for x in value.operands)
                self._keys[value] = value.op, *operands
        return self._keys[value]


def _applied(op: ops.Op, operands: list[Value]) -> Value:
    if isinstance(op, ops.Binary | ops.Where | ops.Matmul):
        return elementwise(type(op), *operands)
    if isinstance(op, ops.Broadcast) and operands[0].type.constant:
        # Not folded: this is how a constant takes part in a concat.
        return Value(op.result_type(operands[0].type), op, (operands[0],))
    if isinstance(op, ops.TakeAlong):
        return take_along(operands[0], operands[1], op.axis)
    return apply(type(op), *operands, **op.settings)


def _without_batch(op: ops.Op, operands: list[Value], shape: tuple[int, ...]) -> tuple[ops.Op, list[Value]]:
    """The same op on operands that lack the leading axes of size one which it only carries along."""
    spare = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
    first, settings = operands[0], asdict(op)
    if isinstance(op, ops.Transpose):
        kept = [axis for axis in op.axes if first.shape[axis] > 1]
        order = sorted(kept)
        squeezed = first.reshape(*(first.shape[axis] for axis in order))
        return ops.Transpose(name="", inputs=(), axes=tuple(map(order.index, kept))), [squeezed]
    if isinstance(op, ops.Gather) and first.type.constant:
        return op, [first, _dropping(operands[1], min(spare, operands[1].rank))]
    if isinstance(op, ops.Broadcast):
        return ops.Broadcast(name="", inputs=(), shape=shape[spare:]), [_at_most(first, len(shape) - spare)]
    if op.traits.own_axes == "axis":
        spare = min(spare, settings["axis"])
        settings["axis"] -= spare
    else:
        spare = 0 if op.traits.own_axes == "all" else min(spare, len(shape) - op.traits.own_axes)
    if isinstance(op, _BROADCASTING | ops.Matmul):
        return op, [_at_most(x, len(shape) - spare) for x in operands]
    return type(op)(**settings), [x if x.type.constant else _dropping(x, spare) for x in operands]


def _dropping(x: Value, count: int) -> Value:
    return x.reshape(*x.shape[count:])


def _at_most(x: Value, rank: int) -> Value:
    return _dropping(x, max(x.rank - rank, 0))


def _compact(x: Value) -> Value:
    """An operand without the repetition that broadcasting supplies anyway."""
    if x.array is None:
        return x.operands[0] if isinstance(x.op, ops.Broadcast) and not x.operands[0].type.constant else x
    array = x.array
    for axis in range(array.ndim):
        if (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    while array.shape[:1] == (1,):
        array = array[0]
    return x if array.shape == x.shape else constant(array, x.label, x.dtype)


def _finite(value: Value) -> Value:
    """Infinities in a table or in an added mask move into a `where`, in which a bundle may hold them.

    A bundle may hold no NaN at all, so one that a stored condition never picks becomes zero.
    """
    if isinstance(value.op, ops.Where) and (picks := value.operands[0].array) is not None:
        a, b = (
            np.where(picked, x.array, 0) if x.array is not None and np.isnan(x.array).any() else x
            for picked, x in zip((picks, ~picks), value.operands[1:], strict=True)
        )
        return where(value.operands[0], a, b)
    if isinstance(value.op, ops.Gather) and (table := value.operands[0].array) is not None:
        for infinity in (np.inf, -np.inf):
            if (marked := table == infinity).any():
                indices = value.operands[1]
                rest = _finite(apply(ops.Gather, np.where(marked, 0, table), indices, axis=0))
                return where(gather(marked.astype(np.float32), indices).cast("bool"), infinity, rest)
    if isinstance(value.op, ops.Add):
        for x, mask in (value.operands, value.operands[::-1]):
            if mask.array is not None and (barred := np.isneginf(mask.array)).any():
                return where(barred, -np.inf, recognise(x + np.where(barred, 0, mask.array)))
    return value
