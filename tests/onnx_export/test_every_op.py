"""Every op through every writer. A new op, or a new writer, joins by itself."""

import runpy

import numpy as np
import pytest

from rebuild import writers
from rebuild.graph import ops, reference
from rebuild.graph.samples import sample_inputs
from rebuild.writers.c.runner import CompiledPolicy
from rebuild.writers.onnx import runtime
from rebuild.writers.pytorch import module, pt2, torchscript
from tests.support.graphs import bundle_of, op_graph

LOADERS = {
    "torchscript": lambda graph, path: module.runner(graph, torchscript.load(path)),
    "pytorch": lambda graph, path: module.runner(graph, runpy.run_path(str(path / "policy.py"))["load"]()),
    "pt2": lambda graph, path: module.runner(graph, pt2.load(path)),
    "onnx": lambda graph, path: runtime.runner(graph, runtime.session(str(path))),
    "c": lambda graph, path: CompiledPolicy(graph, path / "policy.h"),
}


@pytest.mark.parametrize("target", writers.TARGETS)
@pytest.mark.parametrize("kind", ops.OPS)
def test_every_writer_has_every_op(kind, target, tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    graph = op_graph(kind)
    assert any(node.kind() == kind for node in graph.nodes)
    writers.export(bundle_of(graph), tmp_path / "export", target, force=False)

    feeds = sample_inputs(graph, 9, np.random.default_rng(1))
    results = LOADERS[target](graph, tmp_path / "export")(feeds)
    for got, expected in zip(results, reference.run(graph, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)
