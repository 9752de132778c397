"""Every op through every writer. A new op, or a new writer, joins by itself."""

import runpy

import numpy as np
import pytest
from msgspec.structs import replace

from rebuild import targets
from rebuild.checking.samples import sample_inputs
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.writers.c.runner import CompiledPolicy
from rebuild.writers.onnx import runtime
from rebuild.writers.pytorch import module, pt2
from tests.support import jit
from tests.support.graphs import bundle_of, op_graph

pytestmark = pytest.mark.slow

LOADERS = {
    "torchscript": lambda graph, path: module.runner(graph, jit.load(path)),
    "pytorch": lambda graph, path: module.runner(graph, runpy.run_path(str(path / "policy.py"))["load"]()),
    "pt2": lambda graph, path: module.runner(graph, pt2.load(path)),
    "onnx": lambda graph, path: runtime.runner(graph, runtime.session(str(path))),
    "c": lambda graph, path: CompiledPolicy(graph, path / "policy.h"),
}


def side_by_side(graphs):
    """One graph with the outputs of all, named after their keys. They share inputs of the same name."""
    inputs = {port.name: port for graph in graphs.values() for port in graph.inputs}
    outputs, nodes, tensors = [], [], {}
    for key, graph in graphs.items():
        names = {name: f"{key}_{name}" for name in graph.types} | {it.value: it.value for it in graph.inputs}
        outputs += [replace(it, name=f"{key}_{it.name}", value=names[it.value]) for it in graph.outputs]
        nodes += [
            replace(it, name=names[it.name], inputs=tuple(map(names.get, it.inputs))) for it in graph.nodes
        ]
        tensors |= {names[name]: tensor for name, tensor in graph.tensors.items()}
    ordered = sorted(inputs.values(), key=lambda port: (port.role == "action_mask", port.name))
    return Graph(tuple(ordered), (replace(outputs[0], name="action"), *outputs[1:]), tuple(nodes), tensors)


@pytest.mark.parametrize("target", targets.TARGETS)
def test_every_writer_has_every_op(target, tmp_path):
    graph = side_by_side({kind: op_graph(kind) for kind in ops.OPS})
    assert {node.kind() for node in graph.nodes} == set(ops.OPS)
    targets.export(bundle_of(graph), tmp_path / "export", target, force=False)

    feeds = sample_inputs(graph, 9, np.random.default_rng(1))
    results = LOADERS[target](graph, tmp_path / "export")(feeds)
    for port, got, expected in zip(graph.outputs, results, reference.run(graph, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, err_msg=port.name, strict=True)
