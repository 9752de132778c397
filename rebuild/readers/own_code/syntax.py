"""Small questions about Python's syntax trees, which need no values."""

import ast
import functools
import re

ENVIRONMENT = re.compile(r"([A-Z]\w*)?(Env|Environment|Game|Simulator|World)(AI|_?[vV]?\d+)?")
"""The names of the classes that are taken for environments, and so are unknown."""
_MUTATORS = """append appendleft extend insert pop popleft popitem remove clear update sort reverse fill add
    put setdefault add_module resize __setitem__ __iadd__ __isub__ __imul__ __itruediv__"""
_NOT_MUTATORS = ("requires_grad_", "share_memory_", "detach_")
_MOVES = ("to", "cuda", "cpu", "float")


def last_name(node: ast.AST) -> str:
    """`b` for `a.b` or for `b`. Empty for any other expression."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def shorten(code: str) -> str:
    """A piece of source, for a message."""
    return code if len(code) <= 60 else f"{code[:40]} ... {code[-15:]}"


def is_mutator(method: str) -> bool:
    """Whether a method of this name changes its object, as in torch and in Python's containers."""
    is_in_place = method.endswith("_") and not method.endswith("__") and method not in _NOT_MUTATORS
    return is_in_place or method in _MUTATORS.split()


def writes(code: ast.AST) -> bool:
    """Whether this code plainly changes anything but its own variables."""
    for node in ast.walk(code):
        is_store = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_call = isinstance(node, ast.Call) and is_mutator(last_name(node.func))
        if is_store or is_call or isinstance(node, ast.AugAssign | ast.Nonlocal | ast.Global):
            return True
    return False


@functools.lru_cache(4096)
def has_yield(code: ast.AST) -> bool:
    """Whether this function or statement yields, apart from the functions that it defines."""
    pending = list(ast.iter_child_nodes(code))
    while pending:
        if isinstance(part := pending.pop(), ast.Yield | ast.YieldFrom):
            return True
        pending += () if isinstance(part, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(part)
    return False


def unmoved(value: ast.expr) -> ast.expr:
    """The expression without the calls at its end that move it to a device."""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in _MOVES:
        value = value.func.value
    return value


def only_moves(node: ast.stmt) -> bool:
    """Whether the statement is like `x = x.to(device)`."""
    if not isinstance(node, ast.Assign) or (value := unmoved(node.value)) is node.value:
        return False
    return last_name(value) != "" and list(map(ast.unparse, node.targets)) == [ast.unparse(value)]
