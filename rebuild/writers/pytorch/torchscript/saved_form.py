"""Rewrites a Python expression in the form that torch saves code in.

That form has no operators, methods or slices: each is a call of `torch.NAME`, which means ATen's `NAME`.
libtorch would take plain Python too, but our reader follows only this form.
"""

import ast

from rebuild.symbolic_torch.tensors import DType

_OPERATORS: dict[type[ast.AST], tuple[str, str]] = {
    ast.Add: ("torch.add({a}, {b})", "torch.add({b}, {a})"),
    ast.Sub: ("torch.sub({a}, {b})", "torch.rsub({b}, {a})"),
    ast.Mult: ("torch.mul({a}, {b})", "torch.mul({b}, {a})"),
    # The spelling divides no number but 1 by a tensor.
    ast.Div: ("torch.div({a}, {b})", "torch.reciprocal({b})"),
    ast.MatMult: ("torch.matmul({a}, {b})", ""),
    ast.Lt: ("torch.lt({a}, {b})", "torch.gt({b}, {a})"),
    ast.Eq: ("torch.eq({a}, {b})", "torch.eq({b}, {a})"),
}
"""The call if `a` is a tensor, and the call if it is a plain number, which ATen takes only second."""

_CONVERSIONS = {"float": "float32", "long": "int64"}
_TAKE_A_LIST = ("expand", "permute", "rand", "randn", "repeat", "reshape")
"""Python lets their sizes or axes be given one by one."""


def saved_form(expression: str) -> str:
    return _rewritten(ast.parse(expression, mode="eval").body)


def _rewritten(node: ast.expr) -> str:
    if (number := _number(node)) is not None:
        return number
    match node:
        case ast.Constant(str(word)):
            return f'"{word}"'
        case ast.Constant(value):
            return repr(value)
        case ast.Name(name):
            return name
        case ast.List(items):
            return f"[{', '.join(map(_rewritten, items))}]"
        case ast.Attribute(ast.Name("torch"), dtype):
            return str(DType[dtype].value)
        case ast.Attribute(ast.Name("self"), name):
            return f"self.{name}"
        case ast.Attribute(tensor, name):
            return f"ops.prim.{name}({_rewritten(tensor)})"
        case ast.UnaryOp(ast.USub(), tensor):
            return f"torch.neg({_rewritten(tensor)})"
        case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]):
            form = _OPERATORS[type(operator)][_number(a) is not None]
            return form.format(a=_rewritten(a), b=_rewritten(b))
        case ast.Subscript(tensor, ast.Tuple([*whole, ast.Slice(ast.Constant(start), ast.Constant(stop))])):
            return f"torch.slice({_rewritten(tensor)}, {len(whole)}, {start!r}, {stop!r})"
        case ast.Subscript(results, index):
            return f"({_rewritten(results)})[{_rewritten(index)}]"
        case ast.Call(ast.Attribute(ast.Name("torch" | "F"), name), arguments, keywords):
            return _call(name, [], arguments, keywords)
        case ast.Call(ast.Attribute(tensor, name), arguments, keywords):
            return _call(name, [_rewritten(tensor)], arguments, keywords)
    raise NotImplementedError(f"{ast.unparse(node)} has no saved form")


def _number(node: ast.expr) -> str | None:
    """The text of a plain number, or None for anything else."""
    match node:
        case ast.Constant(int() | float() as value):
            return repr(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(value)):
            return f"-{value!r}"
        case ast.Call(ast.Name("float"), [ast.Constant(str(infinity))]):
            return infinity
    return None


def _call(name: str, tensor: list[str], arguments: list[ast.expr], keywords: list[ast.keyword]) -> str:
    """`tensor` holds the tensor whose method this is, if it is one."""
    given = list(map(_rewritten, arguments))
    named = {keyword.arg: _rewritten(keyword.value) for keyword in keywords}
    if name in _CONVERSIONS:
        name, given = "to", [str(DType[_CONVERSIONS[name]].value)]
    elif name in _TAKE_A_LIST:
        given = [f"[{', '.join(given)}]"]
    elif name == "clamp" and named:
        bound, limit = named.popitem()
        name, given = f"clamp_{bound}", [limit]
    settings = (f"{keyword}={value}" for keyword, value in named.items())
    return f"torch.{name}({', '.join([*tensor, *given, *settings])})"
