"""`make refusals`: lists the readers' refusals that the tests did not reach, from coverage's data."""

import ast
import sys
from pathlib import Path

from coverage import CoverageData

PACKAGE = Path(__file__).resolve().parents[1] / "rebuild"
LEAST_SHARE = 0.95


def refusals():
    """Each `raise` of an error in the readers, and each call of a function that never returns."""
    trees = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
    functions = (it for tree in trees.values() for it in ast.walk(tree) if isinstance(it, ast.FunctionDef))
    refusing = {it.name for it in functions if it.returns and ast.unparse(it.returns) == "NoReturn"}

    def refuses(node):
        if isinstance(node, ast.Expr | ast.Return) and isinstance(node.value, ast.Call):
            return ast.unparse(node.value.func).rpartition(".")[2] in refusing
        return isinstance(node, ast.Raise) and node.exc is not None

    readers = (path for path in trees if path.is_relative_to(PACKAGE / "readers"))
    return [(path, node) for path in readers for node in ast.walk(trees[path]) if refuses(node)]


def main():
    data, found = CoverageData(), refusals()
    data.read()
    missed = [(path, node) for path, node in found if node.lineno not in (data.lines(str(path)) or ())]
    for path, node in missed:
        print(f"{path.relative_to(PACKAGE.parent)}:{node.lineno} {ast.unparse(node)[:100]}")
    share = 1 - len(missed) / len(found)
    print(f"{len(found) - len(missed)} of {len(found)} refusals were reached ({share:.1%}).")
    return share < LEAST_SHARE


if __name__ == "__main__":
    sys.exit(main())
