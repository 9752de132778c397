"""Runs an ONNX file in ONNX Runtime, with the optimisations that its users get by default."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import onnx

from rebuild.checking.actors import Runner
from rebuild.checking.onnx_runtime import ERRORS as ERRORS
from rebuild.checking.onnx_runtime import session as session
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.writers.onnx.model import input_names, with_opset


def runner(graph: Graph, session: Any, names: Sequence[str] = ()) -> Runner:
    """`names` are those of the inputs, where a file's own description gives them."""
    inputs, outputs = names or input_names(graph), [port.name for port in graph.outputs]

    def run(feeds: Sequence[Array]) -> list[Array]:
        return list(session.run(outputs, dict(zip(inputs, feeds, strict=True))))

    return run


@functools.cache
def newest_opset() -> int:
    """The newest opset of both packages. ONNX Runtime trails `onnx`, and tells only by refusing a model."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    probe = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), 15, -1):
        with contextlib.suppress(*ERRORS):
            session(with_opset(probe, opset).SerializeToString())
            return opset
    return 15
