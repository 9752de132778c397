"""Follows one call of the file's code. Only the statements and expressions that are listed here are known."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rebuild import limits
from rebuild.errors import TRUST_CODE, CheckpointError
from rebuild.readers.torchscript import builtins, calls
from rebuild.readers.torchscript.saved import Definition, Instance, Objects
from rebuild.symbolic_torch.refusals import refuse, refuse_reading
from rebuild.symbolic_torch.tensors import Fields, Tensor, Unknown

_LITERALS = {"inf": float("inf"), "nan": float("nan")}
_TORCH_ITSELF = "__torch__.torch."

Scope = dict[str, Any]


@dataclass(frozen=True)
class Name:
    """A dotted name that is no variable, such as `torch.add`, until it is called."""

    text: str


class Interpreter:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._script = objects, objects.script
        self._running: list[str] = []
        self._steps = self._depth = 0

    def method(self, owner: Instance, name: str, args: Sequence[Any], kwargs: Scope) -> Any:
        if not isinstance(node := owner.cls.members.get(name), ast.FunctionDef):
            refuse(f"has no method {name} in {owner.cls.name}", "Give the file of the whole policy.")
        return self._run(f"{owner.cls.name}.{name}", node, [owner, *args], kwargs)

    def _run(self, name: str, function: ast.FunctionDef, args: Sequence[Any], kwargs: Scope) -> Any:
        if name in self._running:
            refuse(f"is recursive: {name} calls itself")
        self._running.append(name)
        names, defaults = [argument.arg for argument in function.args.args], function.args.defaults
        self._spend(len(names))
        scope = dict(zip(names, args, strict=False)) | kwargs
        is_once_each = len(scope) == len(args) + len(kwargs)
        for argument, default in zip(reversed(names), reversed(defaults), strict=False):
            if argument not in scope:
                scope[argument] = self._value(default, {})
        if not is_once_each or scope.keys() != set(names):
            refuse(f"calls {name} with other arguments than it takes")
        # torch rewrites every early return, so that only the last statement is one.
        *body, last = function.body
        self._block(body if isinstance(last, ast.Return) else function.body, scope)
        result = self._value(last.value, scope) if isinstance(last, ast.Return) and last.value else None
        self._running.pop()
        return result

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > limits.SCRIPT_STEPS or self._depth > 2 * limits.NESTING:
            limit = f"{limits.SCRIPT_STEPS:,} steps, or of {2 * limits.NESTING} levels"
            raise CheckpointError(f"The module's code is past the limit of {limit}.", TRUST_CODE)

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        self._depth += 1
        self._spend(1)
        yield
        self._depth -= 1

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            with self._step():
                self._statement(statement, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value, scope), scope)
            case ast.Expr(value):
                self._value(value, scope)
            case ast.If(test, body, otherwise):
                self._block(body if builtins.truth(self._value(test, scope)) else otherwise, scope)
            case ast.With([ast.withitem(manager, None)], body):
                # Such as no_grad. Any that could change a result needs a call that is not known.
                owner = self._value(manager, scope)
                self.method(owner, "__enter__", [], {})
                self._block(body, scope)
                self.method(owner, "__exit__", [None] * 3, {})
            case ast.For(target, ast.Call(ast.Name("range"), [count], []), body, []) if self._is_in_torch():
                # torch's own layers loop over sizes, to check their arguments.
                for index in range(self._value(count, scope)):
                    self._assign(target, index, scope)
                    self._block(body, scope)
            case ast.For() | ast.While():
                refuse(f"has a loop in {self._running[-1]}")
            case ast.Pass():
                pass
            case _:
                refuse(f"has a statement of the kind {type(node).__name__} in {self._running[-1]}")

    def _is_in_torch(self) -> bool:
        return self._running[-1].startswith(_TORCH_ITSELF)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        self._spend(1)
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets) if isinstance(value, tuple | list):
                if len(targets) != len(value):
                    calls.fail(f"{len(value)} values are unpacked into {len(targets)}")
                for part, item in zip(targets, list(value), strict=True):
                    self._assign(part, item, scope)
            case ast.Attribute(owner, name) if isinstance(instance := self._value(owner, scope), Instance):
                instance.attributes[name] = value
            case _:
                refuse(f"assigns to a target of the kind {type(target).__name__} in {self._running[-1]}")

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        with self._step():
            match node:
                case ast.Constant(None | bool() | int() | float() | str() as value):
                    return value
                case ast.UnaryOp(ast.USub(), operand):
                    return self._builtin("torch.neg", [self._value(operand, scope)], {})
                case ast.Name(name):
                    return scope[name] if name in scope else _LITERALS.get(name, Name(name))
                case ast.Tuple(items) | ast.List(items):
                    values = [self._value(item, scope) for item in items]
                    return tuple(values) if isinstance(node, ast.Tuple) else values
                case ast.Dict(keys, items) if all(keys):
                    pairs = zip(filter(None, keys), items, strict=True)
                    return {
                        builtins.key(self._value(k, scope)): self._value(item, scope) for k, item in pairs
                    }
                case ast.Subscript(owner, index):
                    return self._builtin(
                        "getitem", [self._value(owner, scope), self._value(index, scope)], {}
                    )
                case ast.Attribute(owner, name):
                    return self._attribute(self._value(owner, scope), name)
                case ast.Call():
                    return self._call(node, scope)
        refuse(f"has an expression of the kind {type(node).__name__} in {self._running[-1]}")

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Name):
            return self._objects.constant(name) if owner.text == "CONSTANTS" else Name(f"{owner.text}.{name}")
        if isinstance(owner, Fields) and name in owner._fields:
            return owner[owner._fields.index(name)]
        if not isinstance(owner, Instance):
            refuse(f"uses the attribute {name} of a {type(owner).__name__}")
        return self._objects.attribute(owner, name)

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        match node:
            # The first argument of these is a type, which is not evaluated.
            case ast.Call(ast.Name("uninitialized"), [_], []):
                return Unknown("")
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [kind, inner], []):
                value, name = self._value(inner, scope), getattr(kind, "id", "")
                if isinstance(value, Tensor) and name in ("int", "float", "bool", "number"):
                    return self._builtin("torch.item" if name == "number" else name, [value], {})
                return value
            # We may hold one tensor where torch has two views, so only one variable is surely itself.
            case ast.Call(ast.Attribute(_, "__is__" | "__isnot__" as name), [ast.Name(a), ast.Name(b)]) if (
                a == b
            ):
                return name == "__is__"
            case ast.Call(ast.Attribute(owner, name)):
                callee = self._value(owner, scope)
            case _:
                callee, name = self._value(node.func, scope), ""
        args = [self._value(argument, scope) for argument in node.args]
        kwargs = {str(keyword.arg): self._value(keyword.value, scope) for keyword in node.keywords}
        if isinstance(callee, Instance):
            return self.method(callee, name, args, kwargs)
        if not isinstance(callee, Name):
            if name == "tolist":
                refuse_reading("tolist")
            refuse(f"calls {name or 'a value'} of a {type(callee).__name__}")
        if name == "__new__":
            return Instance(self._script.definition(callee.text))
        name = f"{callee.text}.{name}" if name else callee.text
        if name == "getattr" and len(args) == 2 and not kwargs:
            return self._attribute(*args)
        if name.startswith("__torch__."):
            return self._defined(self._script.definition(name), args, kwargs)
        return self._builtin(name, args, kwargs)

    def _defined(self, definition: Definition, args: list[Any], kwargs: Scope) -> Any:
        if isinstance(definition.node, ast.FunctionDef):
            return self._run(definition.name, definition.node, args, kwargs)
        if not definition.derives_from("NamedTuple") or kwargs or len(args) != len(definition.members):
            refuse(f"makes an object of {definition.name}")
        return Fields.of(definition.members, args)

    def _builtin(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        # A call's work grows with its lists, which a few lines can double again and again.
        self._spend(sum(len(x) for x in args if isinstance(x, list | tuple | dict)))
        if self._is_in_torch():
            match name, args:
                # torch's own layers ask these only to choose between a fast path and a slow one.
                case "torch.__is__" | "torch.__isnot__", [Tensor() as a, Tensor() as b]:
                    return (a is b) == (name == "torch.__is__")
                case "torch.len", [Unknown(reason)]:
                    return len(reason)
        return calls.call(name, args, kwargs, self._script)
