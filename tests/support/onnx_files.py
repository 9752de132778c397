"""Small ONNX files, written by hand, and ONNX Runtime as their oracle."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

import rebuild


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.7, shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


class File:
    """Calling it adds a node, and gives the name of its result. An array among the inputs is stored."""

    def __init__(self, opset=17):
        self.opset, self.graph = opset, helper.make_graph([], "policy", [], [])

    def input(self, name, dims, dtype="float32"):
        number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.graph.input.append(helper.make_tensor_value_info(name, number, dims))
        return name

    def __call__(self, operator, *inputs, results=1, **attributes):
        names = [f"t{len(self.graph.node)}_{index}" for index in range(results)]
        given = {name: value for name, value in attributes.items() if value is not None}
        self.graph.node.append(helper.make_node(operator, list(map(self._name, inputs)), names, **given))
        return names[0] if results == 1 else names

    def _name(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        array = np.asarray(x, np.float32 if isinstance(x, float) else None)
        self.graph.initializer.append(numpy_helper.from_array(array, f"w{len(self.graph.initializer)}"))
        return self.graph.initializer[-1].name

    def moved(self, since, operator, x, results=1, fixed=None, **attributes):
        """For attributes that are inputs from the opset `since` on."""
        if self.opset < since:
            return self(operator, x, results=results, **attributes, **fixed or {})
        inputs = (it if it is None or isinstance(it, float) else ints(*it) for it in attributes.values())
        return self(operator, x, *inputs, results=results, **fixed or {})

    def dense(self, x, size, width, seed=0):
        return self("Gemm", x, weights(width, size, seed=seed), weights(width, seed=seed), transB=1)

    def save(self, path, metadata=None, **outputs):
        model = helper.make_model(
            self.graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9
        )
        for name, result in outputs.items():
            model.graph.node.append(helper.make_node("Identity", [result], [name]))
            model.graph.output.append(onnx.ValueInfoProto(name=name))
        helper.set_model_props(model, metadata or {})
        path.write_bytes(model.SerializeToString())
        return path


def binning(path, precision):
    """Sorts two sensors into bins of a tenth. In float64, float32's 0.7 falls into the bin below."""
    f = File()
    ten = np.array(10, helper.tensor_dtype_to_np_dtype(precision))
    scaled = f("Mul", f("Cast", f.input("x", [1, 2]), to=precision), ten)
    return f.save(path, y=f("Cast", f("Floor", scaled), to=onnx.TensorProto.INT64))


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())
    return path


def run(path, **feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((it.name for it in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_same(got, wanted):
    assert got.shape == wanted.shape
    assert got.dtype == (np.float32 if wanted.dtype.kind == "f" else np.int64)
    scale = max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * scale * (wanted.dtype.kind == "f"))


def check(path, *samples, **options):
    """For a file from `x` to `y`. Each sample has the file's own shape."""
    policy = rebuild.extract(path, **options)
    assert not [note for note in policy.notes if "not compared" in note]
    shape = tuple(policy.describe()["inputs"][0]["shape"])
    for x in samples:
        wanted = run(path, x=x)["y"]
        is_batched = shape != x.shape and wanted.shape[:1] == (1,)
        assert_same(policy.predict(x.reshape(shape))[0], wanted[0, ...] if is_batched else wanted)
    return policy


def export(module, path, inputs, outputs, opset=11, **settings):
    """With torch's older exporter, which wrote most files in public. `inputs` are examples by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), path, input_names=list(inputs), output_names=outputs,
            opset_version=opset, dynamo=False, **settings,
        )  # fmt: skip
    return path
