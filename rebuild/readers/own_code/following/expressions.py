"""Python's expressions."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rebuild.readers.own_code.following import calls, names, operators
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    MISSING,
    NOISE,
    REST,
    External,
    Function,
    Instance,
    Scope,
    Stopped,
    Super,
    Unknown,
    is_plain,
    tensor_in,
)
from rebuild.readers.own_code.syntax import last_name

OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Is: "is",
    ast.IsNot: "is", ast.In: "in", ast.NotIn: "in",
}  # fmt: skip
_Comprehension = ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp
_NOISE_SOURCE = re.compile(r"(?<!de)noise|ornstein|\bou\b|\bou_|^OU|random_?process", re.IGNORECASE)


def evaluate(run: Run, node: ast.expr, scope: Scope) -> Any:
    run.step()
    if (rule := _RULES.get(type(node))) is None:
        raise Stopped(run.unknown(f"an expression of the kind {type(node).__name__}"))
    value = run.current(rule(run, node, scope))
    run.unknowns_seen += type(value) is Unknown
    return value


def holder(scope: Scope, name: str) -> Scope | None:
    """The scope of a variable, or None for a global."""
    within = scope
    # The outermost scope holds only the one statement of the top level that is being followed.
    while within.parent and not isinstance(within.declared.get(name), ast.Global):
        function = within.function
        is_local = function and within.parent is function.scope and name in calls.locals_of(function.node)
        if (within.cls is None or within is scope) and (name in within.variables or is_local):
            return within
        within = within.parent
    return None


def _name(run: Run, node: ast.Name, scope: Scope) -> Any:
    if node.id in scope.variables:
        return scope.variables[node.id]
    if (within := holder(scope, node.id)) is None:
        value = run.global_value(scope.file, node.id)
        return names.builtin(run, node.id) if value is MISSING else value
    if node.id not in within.variables:
        run.fail("UnboundLocalError", node.id)
    return within.variables[node.id]


def _items(run: Run, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += operators.iterate(run, evaluate(run, node.value, scope))
        else:
            items.append(evaluate(run, node, scope))
    return items


def _dict(run: Run, node: ast.Dict, scope: Scope) -> Any:
    made: dict[Any, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            run.call(run.attribute(made, "update"), [evaluate(run, value, scope)])
        else:
            operators.set_item(run, made, evaluate(run, key, scope), evaluate(run, value, scope))
    return made


def _boolean(run: Run, node: ast.BoolOp, scope: Scope) -> Any:
    for part in node.values[:-1]:
        if operators.truth(run, value := evaluate(run, part, scope)) == isinstance(node.op, ast.Or):
            return value
    return evaluate(run, node.values[-1], scope)


def without_choosing(run: Run, node: ast.expr, scope: Scope) -> bool | Unknown:
    """The truth of a test that no result depends on, so that its unknowns add no ways."""
    if not isinstance(node, ast.BoolOp):
        return operators.condition(run, evaluate(run, node, scope))
    for part in node.values:
        if (known := without_choosing(run, part, scope)) is not isinstance(node.op, ast.And):
            break
    return known


def _unary(run: Run, node: ast.UnaryOp, scope: Scope) -> Any:
    value = evaluate(run, node.operand, scope)
    if isinstance(node.op, ast.Not):
        return operators.negated(run, value)
    return operators.unary(run, OPERATORS[type(node.op)], value)


def _compare(run: Run, node: ast.Compare, scope: Scope) -> Any:
    left, result = evaluate(run, node.left, scope), True
    for operator, other in zip(node.ops, node.comparators, strict=True):
        if not operators.truth(run, result):
            break
        result = operators.compare(run, OPERATORS[type(operator)], left, left := evaluate(run, other, scope))
        if isinstance(operator, ast.IsNot | ast.NotIn):
            result = operators.negated(run, result)
    return result


def _conditional(run: Run, node: ast.IfExp, scope: Scope) -> Any:
    test, sides = evaluate(run, node.test, scope), (node.body, node.orelse)
    is_simple = all(isinstance(getattr(side, "operand", side), ast.Constant) for side in sides)
    if is_simple and (tensor := tensor_in(test)) and tensor.read().size == 1:
        choices = [evaluate(run, side, scope) for side in sides]
        if all(isinstance(choice, int | float) for choice in choices):
            return run.call(External("numpy.where"), [run.call(External("builtins.bool"), [test]), *choices])
    if isinstance(test, Unknown) and all(
        getattr(side, "value", None) in ("cpu", "cuda", "cuda:0") for side in sides
    ):
        return "cpu"
    return evaluate(run, sides[not operators.truth(run, test)], scope)


def function(run: Run, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Function:
    signature = node.args
    positional = [*signature.posonlyargs, *signature.args]
    pairs = [
        *zip(positional[len(positional) - len(signature.defaults) :], signature.defaults, strict=True),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    defaults = {parameter.arg: evaluate(run, default, scope) for parameter, default in pairs if default}
    return Function(node, scope, defaults, scope.cls or (scope.function.cls if scope.function else None))


def _turns(run: Run, loops: Sequence[ast.comprehension], items: Any, scope: Scope) -> Iterator[Scope]:
    loop, *inner = loops
    for item in operators.iterate(run, items):
        run.assign(loop.target, item, scope)
        if all(operators.truth(run, evaluate(run, test, scope)) for test in loop.ifs):
            yield from _turns(run, inner, evaluate(run, inner[0].iter, scope), scope) if inner else [scope]


def _comprehension(run: Run, node: _Comprehension, scope: Scope) -> Any:
    items = evaluate(run, node.generators[0].iter, scope)
    # Its length would add ways, and with no call in it, it cannot change anything.
    has_calls = any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))
    if isinstance(items, Unknown) and not items.name and not has_calls:
        return run.derived("a comprehension", [items], aliases=tuple(scope.variables.values()))
    turns = _turns(run, node.generators, items, Scope(scope.file, {}, scope, scope.function))
    if isinstance(node, ast.DictComp):
        pairs = [(evaluate(run, node.key, inner), evaluate(run, node.value, inner)) for inner in turns]
        return run.call(External("builtins.dict"), [pairs])
    values = (evaluate(run, node.elt, inner) for inner in turns)
    if isinstance(node, ast.SetComp):
        return run.call(External("builtins.set"), [values])
    return list(values) if isinstance(node, ast.ListComp) else values


def _text(run: Run, node: ast.JoinedStr, scope: Scope) -> Any:
    parts = _items(run, node.values, scope)
    return (
        run.call(run.attribute("", "join"), [parts])
        if is_plain(parts)
        else run.derived("a text", parts, is_pure=True)
    )


def _formatted(run: Run, node: ast.FormattedValue, scope: Scope) -> Any:
    value, spec = (
        evaluate(run, node.value, scope),
        node.format_spec and evaluate(run, node.format_spec, scope),
    )
    if node.conversion not in (-1, ord("s")):
        value = (
            (repr if node.conversion == ord("r") else ascii)(value)
            if is_plain(value)
            else run.derived("a text", [value])
        )
    return run.call(External("builtins.format"), [value, spec or ""])


def _named(run: Run, node: ast.NamedExpr, scope: Scope) -> Any:
    value = evaluate(run, node.value, scope)
    run.assign(node.target, value, holder(scope, node.target.id) or scope)
    return value


def _super(run: Run, args: Sequence[Any], scope: Scope) -> Any:
    if not args and scope.function and scope.function.cls and scope.function.parameters:
        args = [scope.function.cls, _name(run, ast.Name(scope.function.parameters[0]), scope)]
    if len(args) != 2 or not hasattr(args[1], "mro"):
        return run.derived("super", args)
    # Looking a class up again gives another object only where the file defines it twice.
    found = [
        index
        for index, base in enumerate(args[1].mro)
        if getattr(base, "name", "") == getattr(args[0], "name", None)
    ]
    return (
        Super(args[1], args[1].mro[found[0] + 1 :])
        if found
        else run.fail("TypeError", "super() is given another class")
    )


def _call(run: Run, node: ast.Call, scope: Scope) -> Any:
    if isinstance(node.func, ast.Attribute):
        owner = evaluate(run, node.func.value, scope)
        callee = run.attribute(owner, node.func.attr)
    else:
        owner = callee = evaluate(run, node.func, scope)
    args, keywords = _arguments(run, node, scope, callee)
    if callee == External("builtins.super"):
        return _super(run, args, scope)
    run.line, draws = node.lineno, run.trace.draws
    cls = owner.name if isinstance(owner, Instance) and not owner.is_module else ""
    may_be_noise = run.is_acting and not any(map(tensor_in, args))
    # A process such as Ornstein-Uhlenbeck's keeps a state, which hides that its values lie around zero.
    if not (may_be_noise and last_name(node.func) == "sample" and _NOISE_SOURCE.search(cls)):
        result = run.call(callee, args, keywords)
        is_open = may_be_noise and isinstance(result, Unknown) and not result.is_learned
        has_drawn = run.trace.draws > draws or isinstance(callee, Unknown)
        if not (is_open and has_drawn and any(map(_NOISE_SOURCE.search, (ast.unparse(node.func), cls)))):
            return result
    run.trace.draws += 1
    return NOISE


def _arguments(run: Run, node: ast.Call, scope: Scope, callee: Any) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    keywords: dict[str, Any] = {}
    for part in node.args:
        value = evaluate(run, part.value if isinstance(part, ast.Starred) else part, scope)
        if not isinstance(part, ast.Starred):
            args.append(value)
        elif isinstance(value, Unknown) and value.key.startswith("*") and not isinstance(callee, External):
            keywords[REST] = value  # A first constructor passes its `*args` on.
        else:
            args += operators.iterate(run, value)
    for keyword in node.keywords:
        value = evaluate(run, keyword.value, scope)
        if keyword.arg is not None:
            keywords[keyword.arg] = value
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            keywords |= value
        else:
            keywords[REST] = value if isinstance(value, Unknown) else run.derived("**", [value])
    return args, keywords


_RULES: dict[type, Callable[[Run, Any, Scope], Any]] = {
    ast.Name: _name,
    ast.Call: _call,
    ast.Constant: lambda run, node, scope: (
        node.value if is_plain(node.value) else run.unknown("a complex number")
    ),
    ast.Attribute: lambda run, node, scope: run.attribute(evaluate(run, node.value, scope), node.attr),
    ast.Subscript: lambda run, node, scope: operators.get_item(
        run, *_items(run, [node.value, node.slice], scope)
    ),
    ast.Slice: lambda run, node, scope: slice(
        *(x and evaluate(run, x, scope) for x in (node.lower, node.upper, node.step))
    ),
    ast.BinOp: lambda run, node, scope: operators.binary(
        run, OPERATORS[type(node.op)], *_items(run, [node.left, node.right], scope)
    ),
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Tuple: lambda run, node, scope: tuple(_items(run, node.elts, scope)),
    ast.List: lambda run, node, scope: _items(run, node.elts, scope),
    ast.Set: lambda run, node, scope: run.call(External("builtins.set"), [_items(run, node.elts, scope)]),
    ast.Dict: _dict,
    ast.Lambda: function,
    ast.JoinedStr: _text,
    ast.FormattedValue: _formatted,
    ast.NamedExpr: _named,
    **dict.fromkeys((ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp), _comprehension),
}
