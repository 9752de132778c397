"""Shows from its source that a wrapper's method passes observations and actions on as they are.

Such a wrapper logs, shapes rewards or ends episodes. It is read and not run, since no trial shows what it
does on other steps. Whatever is not plainly harmless counts as a change.
"""

import ast
import inspect
import re
import textwrap
from typing import Any

STEPS = frozenset({"reset", "step", "step_async", "step_wait"})

_INNER = re.compile(r"self\.v?env|super\((\w+, self)?\)")
_READING_FUNCTIONS = re.compile(
    r"abs|bool|float|int|len|print|round|str|math\.\w+|(np|numpy)\.(abs|absolute|all|any|argmax|clip|copy|cos"
    r"|exp|isfinite|isnan|linalg\.norm|max|mean|min|sin|sqrt|square|sum|tanh)"
)
"""The functions that neither write into their first argument nor return it."""
_READING_METHODS = {"all", "any", "copy", "item", "max", "mean", "min", "sum", "tolist"}
_MOST_DEPTH = 8

_Variable = ast.Name | ast.Attribute | ast.Subscript


def passes_on(cls: type, method: Any) -> bool:
    """Whether `method` of `cls` steps or resets once, with the action given, and returns that observation."""
    if (function := _parse(method)) is None:
        return False
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.attr in STEPS]
    if len(uses) != 1 or uses[0].attr != function.name or not _INNER.fullmatch(ast.unparse(uses[0].value)):
        return False
    for statement in function.body:
        call = getattr(statement, "value", None)
        if isinstance(call, ast.Call) and call.func is uses[0]:
            analysis = _MethodAnalysis(cls, function)
            return analysis.keeps_action(call) and analysis.keeps_observation(statement)
    return False


def _parse(method: Any) -> ast.FunctionDef | None:
    if not inspect.isfunction(method):
        return None
    try:
        # Given a decorator's function and not its code, `getsource` would show the function inside.
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(method.__code__))).body
    except (OSError, SyntaxError, ValueError):
        return None
    return function if isinstance(function, ast.FunctionDef) and not function.decorator_list else None


class _MethodAnalysis:
    """What one method does with the values that must stay as they are."""

    def __init__(self, cls: type, function: ast.FunctionDef) -> None:
        self._cls, self._function, self._nodes = cls, function, list(ast.walk(function))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}

    def keeps_action(self, call: ast.Call) -> bool:
        if self._function.name not in ("step", "step_async"):
            return True
        names = [argument.arg for argument in self._function.args.args[1:]]
        is_given = len(names) == 1 and names == list(map(ast.unparse, call.args))
        return is_given and self.only_reads(names[0], [*call.args])

    def keeps_observation(self, statement: ast.stmt) -> bool:
        """Whether the observation is returned as `statement` got it from the environment inside."""
        returned = [node.value for node in self._nodes if isinstance(node, ast.Return)]
        if isinstance(statement, ast.Return):
            return returned == [statement.value]
        if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
            return self._function.name == "step_async"
        result = statement.targets[0]
        is_unpacked = isinstance(result, ast.Tuple)
        places = [_first(node) if is_unpacked else node for node in (result, *returned)]
        names = {place.id if isinstance(place, ast.Name) else "" for place in places}
        return len(names) == 1 and "" not in names and self.only_reads(names.pop(), places)

    def only_reads(self, name: str, exempt: list[Any], depth: int = 0) -> bool:
        """Whether the variable is only read, apart from its uses in `exempt`."""
        uses = (node for node in self._nodes if isinstance(node, _Variable) and ast.unparse(node) == name)
        return depth < _MOST_DEPTH and all(node in exempt or self._is_read(node, depth) for node in uses)

    def _is_read(self, node: _Variable, depth: int) -> bool:
        if not isinstance(node.ctx, ast.Load):
            return False
        match self._parents[node]:
            case ast.Subscript() as part:
                return part.slice is node or self._is_read(part, depth)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.FormattedValue() | ast.AugAssign():
                return True
            case ast.Attribute(attr=name):
                return name in _READING_METHODS
            case ast.Assign(targets=[target]):
                # A part of an array may be a view of it.
                aliases = target.elts if isinstance(target, ast.Tuple) else [target]
                return all(self._is_harmless_alias(alias, depth) for alias in aliases)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name), args=arguments):
                helper = _parse(inspect.getattr_static(self._cls, name, None))
                if helper is None or len(helper.args.args) <= len(arguments):
                    return False
                parameter = helper.args.args[1 + arguments.index(node)].arg
                return _MethodAnalysis(self._cls, helper).only_reads(parameter, [], depth + 1)
            case ast.Call(func=called, args=[first, *_]):
                return first is node and bool(_READING_FUNCTIONS.fullmatch(ast.unparse(called)))
        return False

    def _is_harmless_alias(self, alias: ast.expr, depth: int) -> bool:
        name = ast.unparse(alias)
        called = (ast.unparse(node.func) for node in self._nodes if isinstance(node, ast.Call))
        # Another method can write into what is kept on the wrapper.
        if name.startswith("self.") and any(re.fullmatch(r"self\.\w+", function) for function in called):
            return False
        return isinstance(alias, _Variable) and self.only_reads(name, [alias], depth + 1)


def _first(node: ast.expr | None) -> ast.expr | None:
    return node.elts[0] if isinstance(node, ast.Tuple) and node.elts else None
