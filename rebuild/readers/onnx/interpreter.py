"""Walks the nodes at a batch of one. Shapes are then numbers, and what is computed from them is folded."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from rebuild import limits
from rebuild.compose import arithmetic
from rebuild.errors import CheckpointError, GraphError, NoRule, UnsupportedError, listed
from rebuild.graph.values import Value
from rebuild.readers.common.notes import Notes
from rebuild.readers.onnx import elementwise, layers, layouts, recurrent, resizing  # noqa: F401  For RULES.
from rebuild.readers.onnx.float64 import Float64
from rebuild.readers.onnx.model import EXPORT_THE_ACTOR, NEWEST_OPSET, Part
from rebuild.readers.onnx.rules import RULES, SIZES, Data, Node, TypedData, admit, as_float, stored
from rebuild.readers.onnx.tensors import as_array, type_name

_SPELLINGS = {"float32": "float", "float64": "double"}
_EXACT = 2.0**24
_GROWING = ("Add", "CumSum", "Div", "MatMul", "Mod", "Mul", "ReduceProd", "ReduceSum", "Sub")
_COMPARING = ("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "TopK")
_ON_INTEGERS = (*_GROWING, "Abs", "Clip", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Sign")
"""The rules that are right for integers too, when these are whole floats."""


def interpret(part: Part, inputs: Mapping[str, TypedData], notes: Notes) -> dict[str, TypedData]:
    """Every tensor of the part, by name."""
    if unknown := {node.op_type: None for node in part.nodes if not _is_known(node.op_type, part.opset)}:
        raise UnsupportedError(
            f"The policy has operators that rebuild does not read in opset {part.opset}: {listed(unknown)}.",
            EXPORT_THE_ACTOR,
        )
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": part.opset}
    known = {**{tensor.name: _typed(as_array(tensor), "") for tensor in part.stored}, **inputs}
    used, elements = {name for node in part.nodes for name in node.input} | {*part.outputs}, 0
    float64 = Float64([name for name, x in inputs.items() if x.dtype == "float64"], notes)
    for node in part.nodes:
        what = f"The {node.op_type} node {node.name or node.output[0]!r}"
        try:
            onnx.checker.check_node(node, context)
            if late := [name for name in node.input if name and name not in known]:
                raise GraphError(f"it comes before its input {late[0]!r}")
            operands = [known[name] if name else None for name in node.input]
            with np.errstate(all="ignore"):
                results = _run(node, operands, part, notes)
                results[0] = float64.refined(node, operands, results[0])
            if further := used.intersection(filter(None, node.output[len(results) :])):
                raise NoRule(f"for its further output {min(further)!r}")
        except NoRule as error:
            raise UnsupportedError(f"{what} cannot be read {error}.", EXPORT_THE_ACTOR) from None
        except (GraphError, onnx.checker.ValidationError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"{what} does not fit, at a batch of one: {str(error).splitlines()[0].rstrip('.')}.",
                "If an input has a dynamic axis that is no batch, give its size with --obs-shape.",
            ) from None
        known |= zip(node.output, results, strict=False)
        elements += sum(result.data.size for result in results if isinstance(result.data, Value))
        if elements > 2 * limits.GRAPH_ELEMENTS:
            raise CheckpointError(
                f"The policy is past the limit of {limits.GRAPH_ELEMENTS:,} elements in all."
            )
    float64.report()
    return known


def _is_known(operator: str, opset: int) -> bool:
    if operator not in RULES or not onnx.defs.has(operator, opset):
        return False
    return onnx.defs.get_schema(operator, opset).since_version <= NEWEST_OPSET


def _run(node: onnx.NodeProto, inputs: list[TypedData | None], part: Part, notes: Notes) -> list[TypedData]:
    schema, (function, takes_data) = onnx.defs.get_schema(node.op_type, part.opset), RULES[node.op_type]
    types = _Types(schema)
    arguments: list[Any] = []
    limits.spend(nodes=(len(inputs) + len(node.output)) // limits.RANK)
    for index, x in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        if x is None:
            arguments.append(None)
            continue
        types.bind(formal, x.dtype)
        if formal.name in SIZES:
            limits.spend(nodes=x.data.size // limits.RANK)
            arguments.append(stored(x.data, formal.name).ravel().tolist())
        else:
            if not takes_data or isinstance(x.data, Value):
                _check_type(x.dtype)
            arguments.append(x.data if takes_data else as_float(x.data))

    keywords = _attributes(node, schema, _parameters(function))
    if "node" in _parameters(function):
        dtypes = [x.dtype if x else "" for x in inputs]
        keywords["node"] = Node(node.op_type, part.opset, dtypes, len(node.output), notes)
    dtype = type_name(keywords["to"]) if "to" in keywords else types.of(schema.outputs[0])
    is_arithmetic = not takes_data and "int" in dtype and node.op_type not in _COMPARING
    if is_arithmetic and node.op_type not in _ON_INTEGERS:
        raise NoRule(f"on {dtype}")
    may_round = is_arithmetic and node.op_type in _GROWING
    if may_round or (node.op_type in _COMPARING and inputs[0] and "int" in inputs[0].dtype):
        arguments = [_while_exact(x) if isinstance(x, Value) else x for x in arguments]
    results = function(*arguments, **keywords)
    results = results if isinstance(results, list) else [results]
    if is_arithmetic:
        results = [arithmetic.in_type(_while_exact(y) if may_round else y, dtype) for y in results]
    # Only TopK's results differ in their types.
    further = types.of(schema.outputs[-1])
    return [_typed(y, further if index else dtype) for index, y in enumerate(results)]


@functools.cache
def _parameters(function: Any) -> Mapping[str, Any]:
    return inspect.signature(function).parameters


def _attributes(node: onnx.NodeProto, schema: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The node's attributes that the rule takes. Any other must have its default value."""
    declared = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    defaults = {name: _plain(default) for name, default in declared.items() if default.type}
    values = defaults | {attribute.name: _plain(attribute) for attribute in node.attribute}
    for name, value in values.items():
        if name not in parameters and (name not in defaults or value != defaults[name]):
            raise NoRule(f"with {name}={value!r:.80}")
    return {name: value for name, value in values.items() if name in parameters}


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return as_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Types:
    """An operator's type variables, as one node binds them."""

    def __init__(self, schema: Any) -> None:
        self._allowed = {limit.type_param_str: limit.allowed_type_strs for limit in schema.type_constraints}
        self._bound: dict[str, str] = {}

    def bind(self, formal: Any, dtype: str) -> None:
        allowed = self._allowed.get(formal.type_str, [formal.type_str])
        is_allowed = f"tensor({_SPELLINGS.get(dtype, dtype)})" in allowed
        if not is_allowed or self._bound.setdefault(formal.type_str, dtype) != dtype:
            raise GraphError(f"its input {formal.name} cannot be {dtype}")

    def of(self, formal: Any) -> str:
        """The type of an output, or an empty string if only the rule can tell."""
        only, *others = self._allowed.get(formal.type_str, [formal.type_str])
        return self._bound.get(formal.type_str, "" if others else only.removeprefix("tensor(")[:-1])


def _check_type(dtype: str) -> None:
    arithmetic.check_type(dtype)
    if dtype in ("uint32", "uint64"):
        raise NoRule(f"in {dtype}, which wraps around beyond what float32 holds")


def _while_exact(x: Value) -> Value:
    """An integer that float32 may have rounded becomes NaN, and every target refuses to cast that."""
    x = arithmetic.choose(arithmetic.less(arithmetic.absolute(x), _EXACT), x, np.nan)
    if x.array is not None and np.isnan(x.array).any():
        raise NoRule(f"with an integer that is above {_EXACT:,.0f}")
    return x.cast("int64").cast("float32")


def _typed(y: Data, dtype: str) -> TypedData:
    if isinstance(y, Value) and y.array is None:
        _check_type(dtype or "float32")
        return TypedData(y.cast("float32"), dtype or "float32")
    array = np.asarray(y.array if isinstance(y, Value) else y)
    limits.spend(elements=array.size)
    if not array.size or array.ndim > limits.RANK:
        admit(array.shape)
    return TypedData(array.astype(dtype or array.dtype, copy=False), dtype or array.dtype.name)
