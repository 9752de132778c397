"""`rebuild onnx`: one file of plain float32 operators, written straight from the graph."""

import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from rebuild.bundle import Bundle
from rebuild.checking.actors import Export, Stateless
from rebuild.checking.exports import PLEASE_REPORT, check_export
from rebuild.errors import ExportError, OptionError
from rebuild.graph import ops
from rebuild.output import staged_file
from rebuild.writers.onnx import engines, runtime
from rebuild.writers.onnx.model import DESCRIPTION_KEY, build_model
from rebuild.writers.onnx.tape import BARRACUDA_OPSET, LAYER_NORM_OPSET

_USUAL_OPSET = 15
_CALLER = 4
"""How far up the stack the caller of `Policy.export` is."""


def write(bundle: Bundle, path: Path, force: bool, opset: int | None, **for_engine: Any) -> str:
    engine = engines.choose(bundle, **for_engine)
    if engine:
        opset = engine.opset(opset)
    elif opset is None:
        opset = _USUAL_OPSET
    _check_opset(opset)
    graph = engine.served if engine else bundle.graph
    build = engine.model if engine else partial(build_model, bundle)
    runner = engine.runner if engine else partial(runtime.runner, graph)
    if sum(tensor.nbytes for tensor in bundle.graph.tensors.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ExportError("The weights are past the 2 GB that one ONNX file can hold.", "Use `rebuild pt2`.")
    with staged_file(path, force) as scratch:
        content = build(opset).SerializeToString(deterministic=True)
        try:
            onnx.checker.check_model(content, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ExportError(f"The ONNX checker rejects the model: {error}", PLEASE_REPORT) from None
        try:
            caveat = check_export(graph, runner(runtime.session(content)), "ONNX file")
        except runtime.ERRORS as error:
            raise ExportError(f"ONNX Runtime cannot run the model: {error}", PLEASE_REPORT) from None
        scratch.write_bytes(content)
    match = f"ONNX Runtime {onnxruntime.__version__} it matches the NumPy reference.{caveat}"
    if engine:
        for assumption in engine.assumptions(opset):
            warnings.warn(assumption, stacklevel=_CALLER)
        remark = f"Opset {opset}. Called as {engine.title} calls it, in {match}"
        return "\n".join([remark, *engine.remarks(opset)])
    remark = f"Opset {opset}. In {match}"
    if opset < LAYER_NORM_OPSET and any(isinstance(node, ops.LayerNorm) for node in bundle.graph.nodes):
        remark += f"\nIts layer norm is faster with --opset {LAYER_NORM_OPSET}, if your runtime takes that."
    return remark


def _check_opset(opset: object) -> None:
    newest = runtime.newest_opset()
    if not isinstance(opset, int) or not BARRACUDA_OPSET <= opset <= newest:
        versions = f"onnx {onnx.__version__} and ONNX Runtime {onnxruntime.__version__}"
        raise OptionError(
            f"Opset {opset!r} cannot be written and checked with {versions}.",
            f"Choose an --opset from {BARRACUDA_OPSET} to {newest}.",
        )


def open_export(path: Path, bundle: Bundle) -> Export:
    session = runtime.session(str(path))
    description = json.loads(session.get_modelmeta().custom_metadata_map.get(DESCRIPTION_KEY, "null"))

    def start() -> Stateless:
        if engine := engines.recorded(bundle, description or {}, path):
            return Stateless(engine.served, engine.runner(session))
        names = [port["name"] for port in (description or {}).get("inputs", ())]
        return Stateless(bundle.graph, runtime.runner(bundle.graph, session, names))

    return Export(description, start)
