"""The contract in pyproject.toml compares only siblings, and so misses a cycle through an `__init__.py`."""

import graphlib

import pytest


def test_no_modules_import_each_other_in_a_cycle():
    graph = pytest.importorskip("grimp").build_graph("rebuild", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()
