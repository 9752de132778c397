"""Opens a model in ONNX Runtime, quietly and on one thread."""

from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

ERRORS: tuple[type[Exception], ...] = tuple(
    kind for kind in vars(native).values() if isinstance(kind, type) and issubclass(kind, Exception)
)
"""ONNX Runtime's errors have no base class of their own."""

_FATAL_ONLY = 4


def session(model: bytes | str, optimised: bool = True) -> Any:
    """A session for a file's content or its path. Users get the optimisations by default."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # With its fallback on, it prints a failure to stdout before it raises it.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
