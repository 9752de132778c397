"""`rebuild onnx`: one file of plain float32 operators, written straight from the graph."""

import json
from pathlib import Path

import onnx
import onnxruntime

from rebuild.bundle import Bundle
from rebuild.checking.actors import Export, Stateless
from rebuild.checking.exports import PLEASE_REPORT, check_export
from rebuild.errors import ExportError, OptionError
from rebuild.graph import ops
from rebuild.output import staged_file
from rebuild.writers.onnx import runtime
from rebuild.writers.onnx.model import DESCRIPTION_KEY, build_model
from rebuild.writers.onnx.tape import BARRACUDA_OPSET, LAYER_NORM_OPSET


def write(bundle: Bundle, path: Path, force: bool, opset: int) -> str:
    _check_opset(opset)
    if sum(tensor.nbytes for tensor in bundle.graph.tensors.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ExportError("The weights are past the 2 GB that one ONNX file can hold.", "Use `rebuild pt2`.")
    with staged_file(path, force) as scratch:
        content = build_model(bundle, opset).SerializeToString(deterministic=True)
        try:
            onnx.checker.check_model(content, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ExportError(f"The ONNX checker rejects the model: {error}", PLEASE_REPORT) from None
        try:
            check_export(bundle.graph, runtime.runner(bundle.graph, runtime.session(content)), "ONNX file")
        except runtime.ERRORS as error:
            raise ExportError(f"ONNX Runtime cannot run the model: {error}", PLEASE_REPORT) from None
        scratch.write_bytes(content)
    remark = f"Opset {opset}. In ONNX Runtime {onnxruntime.__version__} it matches the NumPy reference."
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
    text = session.get_modelmeta().custom_metadata_map.get(DESCRIPTION_KEY, "null")
    return Export(json.loads(text), lambda: Stateless(bundle.graph, runtime.runner(bundle.graph, session)))
