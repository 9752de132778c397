"""Python's statements."""

import ast
import builtins as python_builtins
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rebuild.readers.own_code.following import builtins, expressions, names, objects, operators
from rebuild.readers.own_code.following.calls import Returned
from rebuild.readers.own_code.following.expressions import evaluate
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    MISSING,
    Class,
    External,
    Instance,
    Jump,
    Raised,
    Scope,
    Stopped,
    Unknown,
    tensor_in,
)
from rebuild.readers.own_code.syntax import has_yield, last_name
from rebuild.symbolic_torch.tensors import Tensor

_REPORTS = re.compile(r"print|pprint|log|info|debug|warn|warning|error|makedirs|mkdir|\w*seed\w*|add_scalar")
_ONLY_LOOK = re.compile(r"format|str|repr|len|list|type|keys|item|size|join|round|min|max|mean|sum|int|float")
_MOST_TURNS = 3
"""How often a loop on an unknown goes round."""
_ANY_ERROR = "an error"


class _Break(Jump):
    pass


class _Continue(Jump):
    pass


def execute(run: Run, body: Sequence[ast.stmt], scope: Scope) -> None:
    for node in body:
        run.file, run.line = scope.file, node.lineno
        run.step()
        if node in run.skipped:
            _skip(run, node, scope)
            continue
        run.trace.executed.add(node)
        if (rule := _RULES.get(type(node))) is None:
            raise Stopped(run.unknown(f"a statement of the kind {type(node).__name__}"))
        rule(run, node, scope)


def _skip(run: Run, node: ast.stmt, scope: Scope) -> None:
    for target in _targets(node):
        if isinstance(target, ast.Name) or isinstance(scope.variables.get(last_name(target.value)), Instance):
            assign(
                run,
                target,
                run.unknown(
                    last_name(target), "is not followed, being an environment or of no use in acting"
                ),
                scope,
            )


@functools.lru_cache(4096)
def _targets(node: ast.stmt) -> list[ast.Name | ast.Attribute]:
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    return [part for part in parts if isinstance(part.ctx, ast.Store)]


def _bind(run: Run, name: str, value: Any, scope: Scope) -> None:
    if isinstance(scope.declared.get(name), ast.Global):
        run.assigned_globals[scope.file, name] = value
    else:
        ((name in scope.declared and expressions.holder(scope, name)) or scope).variables[name] = value


def assign(run: Run, target: ast.expr, value: Any, scope: Scope) -> None:
    match target:
        case ast.Name(name):
            _bind(run, name, value, scope)
        case ast.Attribute(owner, name):
            run.set_attribute(evaluate(run, owner, scope), name, value)
        case ast.Subscript(owner, key):
            operators.set_item(run, evaluate(run, owner, scope), evaluate(run, key, scope), value)
        case ast.Tuple(targets) | ast.List(targets):
            for part, item in zip(targets, _unpacked(run, targets, run.current(value)), strict=True):
                assign(run, part.value if isinstance(part, ast.Starred) else part, item, scope)


def _unpacked(run: Run, targets: Sequence[ast.expr], value: Any) -> list[Any]:
    star = next((index for index, part in enumerate(targets) if isinstance(part, ast.Starred)), None)
    if isinstance(value, Unknown) and star is None:
        return [operators.get_item(run, value, index) for index in range(len(targets))]
    items = list(operators.iterate(run, value))
    if star is not None and (end := len(items) - len(targets) + star + 1) >= star:
        items[star:end] = [items[star:end]]
    if len(items) != len(targets):
        run.fail("ValueError", f"{len(items)} values are unpacked into {len(targets)}")
    return items


def _assignment(run: Run, node: ast.Assign | ast.AnnAssign, scope: Scope) -> None:
    value = MISSING if node.value is None else evaluate(run, node.value, scope)
    if isinstance(node, ast.AnnAssign) and scope.cls and isinstance(node.target, ast.Name):
        scope.cls.fields[node.target.id] = value
    for target in () if value is MISSING else node.targets if isinstance(node, ast.Assign) else [node.target]:
        assign(run, target, value, scope)


def _augmented(run: Run, node: ast.AugAssign, scope: Scope) -> None:
    def changed(old: Any) -> Any:
        name = expressions.OPERATORS[type(node.op)]
        return operators.binary(run, name, run.current(old), evaluate(run, node.value, scope), in_place=True)

    match node.target:
        case ast.Attribute(owner, name):
            held = evaluate(run, owner, scope)
            old = run.attribute(held, name)
            if (new := changed(old)) is not old or isinstance(held, Instance):
                run.set_attribute(held, name, new)
        case ast.Subscript(owner, index):
            held, key = evaluate(run, owner, scope), evaluate(run, index, scope)
            if (
                (mask := tensor_in(key))
                and mask.dtype == "bool"
                and mask.read().array is None
                and mask.shape == getattr(tensor_in(held), "shape", ())
            ):
                _change_where(run, held, key, node, scope)
            else:
                old = operators.get_item(run, held, key)
                # An element that a computed index picks cannot be written to, and is assigned just below.
                is_fixed = isinstance(old, Tensor) and old.memory.storage.is_fixed
                operators.set_item(
                    run, held, key, changed(run.call(run.attribute(old, "clone")) if is_fixed else old)
                )
        case _:
            assign(run, node.target, changed(evaluate(run, node.target, scope)), scope)


def _change_where(run: Run, held: Any, mask: Any, node: ast.AugAssign, scope: Scope) -> None:
    """`x[mask] *= number`, without the elements that the mask picks, whose count depends on the data."""
    number = evaluate(run, node.value, scope)
    if isinstance(number, int | float):
        whole = operators.binary(run, expressions.OPERATORS[type(node.op)], held, number)
        library = "torch" if isinstance(held, Tensor) else "numpy"
        new = run.call(External(f"{library}.where"), [mask, whole, held])
    else:
        new = run.unknown("a change under a mask", operands=[held, mask, number])
    operators.set_item(run, held, ..., new)


def _is_inert(body: Sequence[ast.stmt]) -> bool:
    """Whether these statements at most report something, or raise."""
    for node in body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            outer, *inner = (last_name(part.func) for part in ast.walk(node) if isinstance(part, ast.Call))
            if not (_REPORTS.fullmatch(outer) and all(map(_ONLY_LOOK.fullmatch, inner))):
                return False
        elif isinstance(node, ast.If) and not any(
            isinstance(part, ast.NamedExpr) for part in ast.walk(node.test)
        ):
            if not _is_inert(
                [ast.Expr(ast.Call(ast.Name("print"), [node.test], [])), *node.body, *node.orelse]
            ):
                return False
        elif not isinstance(node, ast.Pass | ast.Raise | ast.Assert):
            return False
    return True


def _if(run: Run, node: ast.If, scope: Scope) -> None:
    if not _is_inert([*node.body, *node.orelse]):
        is_true = operators.truth(run, evaluate(run, node.test, scope))
    elif isinstance(known := expressions.without_choosing(run, node.test, scope), Unknown):
        return
    else:
        is_true = known
    execute(run, node.body if is_true else node.orelse, scope)


def _assert(run: Run, node: ast.Assert, scope: Scope) -> None:
    if expressions.without_choosing(run, node.test, scope) is False:
        run.fail("AssertionError", ast.unparse(node.test))


def _turn(run: Run, body: Sequence[ast.stmt], scope: Scope) -> bool:
    """One turn of a loop. False after a `break`."""
    try:
        execute(run, body, scope)
    except _Continue:
        pass
    except _Break:
        return False
    return True


def _for(run: Run, node: ast.For, scope: Scope) -> None:
    if isinstance(items := evaluate(run, node.iter, scope), Unknown) and _is_inert(
        [*node.body, *node.orelse]
    ):
        return
    for item in operators.iterate(run, items):
        assign(run, node.target, item, scope)
        if not _turn(run, node.body, scope):
            return
    execute(run, node.orelse, scope)


def _while(run: Run, node: ast.While, scope: Scope) -> None:
    open_turns, draws = 0, run.trace.draws
    while True:
        known, choices = operators.condition(run, evaluate(run, node.test, scope)), run.choices
        if open_turns > _MOST_TURNS and run.trace.draws > draws:
            run.fail("Redrawn")  # It draws until a number will do, so more turns show nothing new.
        if open_turns >= _MOST_TURNS and isinstance(known, Unknown) and run.trace.draws == draws:
            raise Stopped(known)
        if not operators.truth(run, known):
            return execute(run, node.orelse, scope)
        if not _turn(run, node.body, scope):
            return None
        open_turns += run.choices > choices


def generate(run: Run, body: Sequence[ast.stmt], scope: Scope) -> Iterator[Any]:
    """The values of a generator function, whose code is followed only as far as they are asked for."""
    try:
        yield from _yielded(run, body, scope)
    except Returned:
        return
    except Jump:
        run.fail("SyntaxError", "`break` or `continue` is outside a loop")


def _yielded(run: Run, body: Sequence[ast.stmt], scope: Scope) -> Iterator[Any]:
    for node in body:
        run.file, run.line = scope.file, node.lineno
        match node:
            case ast.Expr(ast.Yield(value)):
                yield value and evaluate(run, value, scope)
            case ast.Expr(ast.YieldFrom(value)):
                yield from operators.iterate(run, evaluate(run, value, scope))
            case ast.If(test, first, second) if has_yield(node):
                yield from _yielded(
                    run, first if operators.truth(run, evaluate(run, test, scope)) else second, scope
                )
            case ast.For(target, items, inner, []) if has_yield(node):
                for item in operators.iterate(run, evaluate(run, items, scope)):
                    assign(run, target, item, scope)
                    try:
                        yield from _yielded(run, inner, scope)
                    except _Continue:
                        continue
                    except _Break:
                        break
            case _:
                execute(run, [node], scope)  # A `yield` in any other place stops the pass.


def _try(run: Run, node: ast.Try, scope: Scope) -> None:
    try:
        try:
            for statement in node.body:
                _try_one(run, statement, scope, is_caught=bool(node.handlers))
        except Raised as error:
            if (handler := next((x for x in node.handlers if _catches(run, x, error)), None)) is None:
                raise
            if handler.name:
                _bind(run, handler.name, run.unknown("an exception"), scope)
            execute(run, handler.body, scope)
        else:
            execute(run, node.orelse, scope)
    except (Raised, Jump):
        execute(run, node.finalbody, scope)
        raise
    execute(run, node.finalbody, scope)


def _try_one(run: Run, node: ast.stmt, scope: Scope, is_caught: bool) -> None:
    """A statement that uses an unknown may raise, which is a way of its own."""
    run.visits[node] += 1
    key, seen = ("raises", node, run.visits[node]), run.unknowns_seen
    if run.way.facts.get(key):
        run.fail(_ANY_ERROR)
    try:
        execute(run, [node], scope)
    finally:
        if is_caught and (run.unknowns_seen > seen or isinstance(node, ast.Import | ast.ImportFrom)):
            run.file, run.line = scope.file, node.lineno
            run.context.asked[key] = run.unknown("a statement under `try`", "may or may not raise")
            run.way.choose(key, 2)


def _catches(run: Run, handler: ast.ExceptHandler, error: Raised) -> bool:
    kinds = map(last_name, getattr(handler.type, "elts", [handler.type])) if handler.type else ["Exception"]
    raised = getattr(python_builtins, error.kind, None)
    for kind in kinds:
        caught = getattr(python_builtins, kind, None)
        if kind in (error.kind, "Exception", "BaseException"):
            return True
        if not (isinstance(raised, type) and isinstance(caught, type)):
            if operators.truth(run, run.unknown("the kind of an exception")):
                return True
        elif issubclass(raised, caught):
            return True
    return False


def _raise(run: Run, node: ast.Raise, scope: Scope) -> None:
    error = getattr(node.exc, "func", node.exc)
    texts = (
        part.value
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    )
    run.fail((error and last_name(error)) or _ANY_ERROR, next(texts, ""))


def _with(run: Run, node: ast.With, scope: Scope) -> None:
    """A manager that is not followed, such as `no_grad` or a lock, is taken to change no result."""
    managers = []
    for item in node.items:
        entered = manager = evaluate(run, item.context_expr, scope)
        if isinstance(manager, Instance):
            entered = run.call(run.attribute(manager, "__enter__"))
            managers.append(manager)
        if item.optional_vars:
            assign(run, item.optional_vars, entered, scope)
    try:
        execute(run, node.body, scope)
    except Jump:
        _leave(run, managers)
        raise
    _leave(run, managers)


def _leave(run: Run, managers: Sequence[Instance]) -> None:
    for manager in reversed(managers):
        run.call(run.attribute(manager, "__exit__"), [None] * 3)


def _return(run: Run, node: ast.Return, scope: Scope) -> None:
    value = node.value and evaluate(run, node.value, scope)
    if isinstance(node.value, ast.Tuple) and run.is_acting:
        run.trace.result_names[id(value)] = value, [ast.unparse(part) for part in node.value.elts]
    raise Returned(value)


def _decorated(run: Run, node: ast.FunctionDef | ast.ClassDef, value: Any, scope: Scope) -> None:
    for decorator in reversed(node.decorator_list):
        value = run.call(evaluate(run, decorator, scope), [value])
    _bind(run, node.name, value, scope)


def _class(run: Run, node: ast.ClassDef, scope: Scope) -> None:
    bases, cls = [evaluate(run, base, scope) for base in node.bases], Class(node.name, file=scope.file)
    metaclasses = [last_name(keyword.value) for keyword in node.keywords]
    cls.mro = [cls, *objects.resolution_order(run, bases)]
    try:
        execute(run, node.body, Scope(scope.file, cls.members, scope, cls=cls))
    except Jump:
        run.fail("SyntaxError", "a class's body returns or breaks")
    made: Any = cls
    if bases == [External("typing.NamedTuple")]:
        made = builtins.named_tuple(run, node.name, cls.fields)
    elif any(getattr(base, "name", "").endswith("Enum") for base in bases) or set(metaclasses) - {"ABCMeta"}:
        made = run.unknown(node.name, "is an enumeration, or has a metaclass")
    _decorated(run, node, made, scope)


def _import(run: Run, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
    for alias in node.names:
        _bind(
            run,
            alias.asname or alias.name.partition(".")[0],
            names.imported(run, scope.file, node, alias),
            scope,
        )


def _delete(run: Run, node: ast.Delete, scope: Scope) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            scope.variables.pop(target.id, None)
        elif isinstance(target, ast.Subscript) and not tensor_in(held := evaluate(run, target.value, scope)):
            run.call(run.attribute(held, "pop"), [evaluate(run, target.slice, scope)])
        elif isinstance(target, ast.Attribute) and isinstance(
            held := evaluate(run, target.value, scope), Instance
        ):
            held.attributes.pop(target.attr, None)
            held.registered.pop(target.attr, None)
        else:
            raise Stopped(run.unknown("this `del`"))


def _matches(run: Run, pattern: ast.pattern, subject: Any, scope: Scope) -> bool:
    match pattern:
        case ast.MatchValue(value):
            return operators.truth(run, operators.compare(run, "eq", subject, evaluate(run, value, scope)))
        case ast.MatchSingleton(constant):
            return operators.truth(run, operators.compare(run, "is", subject, constant))
        case ast.MatchOr(patterns):
            return any(_matches(run, each, subject, scope) for each in patterns)
        case ast.MatchAs(None, None):
            return True
    raise Stopped(run.unknown(f"a pattern of the kind {type(pattern).__name__}"))


def _match(run: Run, node: ast.Match, scope: Scope) -> None:
    subject = evaluate(run, node.subject, scope)
    for case in node.cases:
        matches = _matches(run, case.pattern, run.current(subject), scope)
        if matches and (not case.guard or operators.truth(run, evaluate(run, case.guard, scope))):
            return execute(run, case.body, scope)
    return None


def _jump(kind: type[Exception]) -> Callable[[Run, Any, Scope], None]:
    def jump(run: Run, node: ast.stmt, scope: Scope) -> None:
        raise kind

    return jump


_RULES: dict[type, Callable[[Run, Any, Scope], object]] = {
    ast.Expr: lambda run, node, scope: evaluate(run, node.value, scope),
    ast.Assign: _assignment,
    ast.AnnAssign: _assignment,
    ast.AugAssign: _augmented,
    ast.Return: _return,
    ast.If: _if,
    ast.For: _for,
    ast.While: _while,
    ast.Break: _jump(_Break),
    ast.Continue: _jump(_Continue),
    ast.With: _with,
    ast.Try: _try,
    ast.Raise: _raise,
    ast.Assert: _assert,
    ast.Match: _match,
    ast.Delete: _delete,
    ast.Pass: lambda run, node, scope: None,
    ast.FunctionDef: lambda run, node, scope: _decorated(
        run, node, expressions.function(run, node, scope), scope
    ),
    ast.ClassDef: _class,
    **dict.fromkeys((ast.Import, ast.ImportFrom), _import),
    **dict.fromkeys(
        (ast.Global, ast.Nonlocal),
        lambda run, node, scope: scope.declared.update(dict.fromkeys(node.names, node)),
    ),
}
