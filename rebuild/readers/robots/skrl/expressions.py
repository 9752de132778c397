"""The `input` and `output` of skrl's networks. They are Python, which is parsed here and never run."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild.compose import activations as act
from rebuild.compose.activations import Activation
from rebuild.compose.indexing import moved
from rebuild.containers.records import describe
from rebuild.errors import UnsupportedError
from rebuild.graph.ports import Array, Discrete, MultiDiscrete
from rebuild.graph.values import Value, concat, one_hot
from rebuild.readers.common.observations import Observation
from rebuild.readers.robots.config import DESCRIBE

_LONGEST = 1000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
}  # fmt: skip


def _softmax(x: Value) -> Value:
    if x.rank != 1:
        raise UnsupportedError("rebuild reads skrl's softmax only of a vector.", DESCRIBE)
    return x.softmax()


ACTIVATIONS: dict[str, Activation] = {
    "elu": act.elu, "leaky_relu": act.leaky_relu, "relu": act.relu, "selu": act.selu, "sigmoid": act.sigmoid,
    "softmax": _softmax, "softplus": act.softplus, "softsign": act.softsign, "tanh": act.tanh,
}  # fmt: skip


@dataclass(frozen=True)
class Expression:
    text: str
    place: str
    is_jax: bool

    def value(self, names: Mapping[str, Any]) -> Value:
        """The expression's result. Its text counts the batch among the axes, and a value does not."""
        text = self.text.replace("Shape.", "").strip() if len(self.text) <= _LONGEST else ""
        try:
            tree = ast.parse(text, mode="eval")
        except (SyntaxError, MemoryError):
            raise self._refusal("it is not one short expression") from None
        if not isinstance(result := self._evaluate(tree.body, names), Value):
            raise self._refusal("it gives no tensor")
        return result

    def _evaluate(self, node: ast.expr, names: Mapping[str, Any]) -> Any:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Name("STATES"):
                raise self._refusal("in skrl 2, STATES is the critic's privileged state")
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand, names)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._evaluate(left, names), self._evaluate(right, names))
            case ast.Subscript(whole, index):
                return self._part(self._evaluate(whole, names), index)
            case ast.Call(ast.Name(name), [x], []) if name.lower() in ACTIVATIONS:
                return ACTIVATIONS[name.lower()](self._evaluate(x, names))
            case ast.Call(ast.Name("concatenate"), [ast.List(parts) | ast.Tuple(parts)], []):
                return concat([self._evaluate(part, names) for part in parts], -1 if self.is_jax else 0)
            case ast.Call(ast.Name("permute"), [x, order], []) if (axes := ast.literal_eval(order))[0] == 0:
                return self._evaluate(x, names).transpose(
                    *(axis - 1 if axis > 0 else axis for axis in axes[1:])
                )
            case ast.Call(ast.Name("one_hot_encoding"), [space, x], []):
                return self._one_hot(self._evaluate(space, names), self._evaluate(x, names))
        raise self._refusal(f"it has {describe(ast.unparse(node))}")

    def _part(self, whole: Any, index: ast.expr) -> Any:
        match whole, index:
            case dict(), ast.Constant(key) if str(key) in whole:
                return whole[str(key)]
            case Value(), ast.Tuple([ast.Slice(None, None, None), *rest]) if len(rest) == 1 or not any(
                isinstance(cut, ast.List) for cut in rest
            ):
                cuts = tuple(map(_cut, rest))
                return moved([whole], lambda numbers: numbers[0][cuts])
        raise self._refusal(f"env.yaml shows no observation with the part {describe(ast.unparse(index))}")

    def _one_hot(self, observation: Observation, x: Value) -> Value:
        match observation.space:
            case Discrete(n):
                return one_hot(x.cast("int64"), n).flatten()
            case MultiDiscrete(sizes):
                return concat([one_hot(x.cast("int64").select(i), n) for i, n in enumerate(sizes)])
        raise self._refusal("env.yaml shows no discrete observation to encode")

    def _refusal(self, why: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.place} is {describe(self.text)}, which rebuild cannot read: {why}.", DESCRIBE
        )


def _cut(index: ast.expr) -> slice | Array:
    if isinstance(index, ast.Slice):
        return slice(*(end and ast.literal_eval(end) for end in (index.lower, index.upper, index.step)))
    return np.array(ast.literal_eval(index), np.int64)
