"""A part of a file, run by ONNX Runtime: the oracle for an import, and for `verify --against`."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from rebuild.checking import onnx_runtime
from rebuild.graph.ports import Array
from rebuild.readers.onnx.model import Part
from rebuild.readers.onnx.tensors import NUMBERS


class Session:
    """It is given only the part, from memory, so it opens no file."""

    def __init__(self, part: Part) -> None:
        self._part = part
        inputs = [helper.make_tensor_value_info(it.name, NUMBERS[it.dtype], it.dims) for it in part.inputs]
        # Declared output shapes are often wrong, and are left out.
        outputs = [onnx.ValueInfoProto(name=name) for name in part.outputs]
        # The oldest opset in which every operator means the same, since the runtime trails the exporters.
        opset = max([9, *(onnx.defs.get_schema(it.op_type, part.opset).since_version for it in part.nodes)])
        imports = [helper.make_opsetid("", opset)]
        model = helper.make_model(
            helper.make_graph(part.nodes, "part", inputs, outputs, part.stored),
            opset_imports=imports,
            ir_version=max(helper.find_min_ir_version_for(imports), 4),
        )
        self._session = onnx_runtime.session(model.SerializeToString(), optimised=False)

    def run(self, feeds: Mapping[str, Array], rows: int = 1) -> dict[str, Array]:
        """An input that `feeds` lacks is zero."""
        whole = {
            it.name: np.array(
                feeds[it.name] if it.name in feeds else np.zeros(it.shape(rows)), it.dtype, order="C"
            )
            for it in self._part.inputs
        }
        return dict(zip(self._part.outputs, self._session.run(self._part.outputs, whole), strict=True))
