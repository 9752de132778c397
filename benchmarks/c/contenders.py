"""Builds each contender as a shared library with the signature of policy_act."""

import ctypes
import hashlib
import itertools
import os
import platform
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from networks import OBS_BOUND

from rebuild import bundle
from rebuild.graph import ops

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "benchmark-c"
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")

NATIVE, PLAIN, WORST = "rebuild", "rebuild, plain -O2", "rebuild, no zeros"
ONNX_RUNTIME, LIBTORCH, EIGEN = "ONNX Runtime", "libtorch", "Eigen"


@dataclass
class Contender:
    """One way to run one network. Of several with one name, the fastest counts."""

    name: str
    act: object
    instance: object
    observations: np.ndarray
    expected: np.ndarray
    warm: list = field(default_factory=list)
    cold: list = field(default_factory=list)

    def __post_init__(self):
        self.observations = np.ascontiguousarray(self.observations)
        self.result = np.zeros(self.expected.shape[1:], np.int32 if self.expected.dtype == np.int64 else "f")

    def check(self):
        tolerance = 5e-5 * max(1, np.abs(self.expected).max())
        for obs, expected in zip(self.observations, self.expected, strict=True):
            status = self.act(self.instance, pointer(obs), pointer(self.result))
            if status or not np.abs(self.result - expected).max() <= tolerance:
                sys.exit(f"{self.name} gave {self.result} in place of {expected}.")


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


def library(source, *flags):
    """Compiled once for each text and set of flags."""
    key = hashlib.sha256(repr((CXX, source.read_bytes(), flags)).encode()).hexdigest()[:16]
    path = BUILD / f"{source.stem}-{key}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        subprocess.run([CXX, "-std=c++20", "-shared", "-fPIC", source, "-o", path, *flags], check=True)
    return ctypes.CDLL(str(path))


def _measured(*command):
    """The seconds and the peak megabytes of a command."""
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL)"
    script += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    start = time.perf_counter()
    kilobytes = subprocess.run([sys.executable, "-c", script, *command], check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start, int(kilobytes.stdout) / 1000


def ours(network, name):
    """The contender, and the seconds and megabytes that generating and compiling it took."""
    folder = BUILD / f"{network.letter}-{[NATIVE, PLAIN, WORST].index(name)}"
    bundle.save(network.bundle, folder / "bundle")
    flags = ["-std=c99", "-O2", *["-march=native"] * (name != PLAIN), "-shared", "-fPIC"]
    (folder / "size.c").write_text('#include "c/policy.h"\nint size(void) { return sizeof(policy_t); }\n')
    costs = (
        _measured(sys.executable, "-m", "rebuild", "c", folder / "bundle", "-o", folder / "c"),
        _measured(
            CC, *flags, folder / "c" / "policy.c", folder / "size.c", "-o", folder / "policy.so", "-lm"
        ),
    )
    policy = ctypes.CDLL(str(folder / "policy.so"))
    instance = pointer(np.zeros(policy.size(), np.uint8))
    expected = network.values[network.graph.action.value]
    contender = Contender(name, policy.policy_act, instance, network.observations, expected)
    return contender, (sum(seconds for seconds, _ in costs), max(megabytes for _, megabytes in costs))


def _bare_peers(name, peer, network, path):
    inputs, expected = network.values[network.layers[0].inputs[0]], network.values[network.layers[-1].name]
    shape = np.array([1, *inputs.shape[1:]], np.int64)
    peer.open_peer.restype = ctypes.c_void_p
    for variant in (0, 1):
        numbers = map(ctypes.c_long, (len(shape), expected.shape[1], variant))
        instance = ctypes.c_void_p(peer.open_peer(bytes(path), pointer(shape), *numbers))
        yield Contender(name, peer.act, instance, inputs, expected)


def onnx_runtime(network, headers):
    nodes, tensors, x = [], [], "x"
    for node in network.bare_nodes:
        y = "y" if node is network.layers[-1] else node.name
        kind = {"linear": "Gemm", "conv2d": "Conv", "reshape": "Flatten"}.get(
            node.kind(), node.kind().title()
        )
        settings = {"strides": node.stride} if kind == "Conv" else {"transB": 1} if kind == "Gemm" else {}
        nodes.append(onnx.helper.make_node(kind, [x, *node.inputs[1:]], [y], **settings))
        tensors += map(onnx.numpy_helper.from_array, network.weights(node), node.inputs[1:])
        x = y
    ends = ("x", network.layers[0].inputs[0]), ("y", network.layers[-1].name)
    ports = [
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.TensorProto.FLOAT, [1, *network.graph.types[value].shape]
            )
        ]
        for name, value in ends
    ]
    graph, path = onnx.helper.make_graph(nodes, "bare", *ports, tensors), BUILD / f"{network.letter}.onnx"
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path
    )
    runtime = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so*"))
    ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    peer = library(HERE / "onnxruntime_peer.cpp", "-O2", f"-I{headers}")
    return _bare_peers(ONNX_RUNTIME, peer, network, path)


def _torch_layer(network, node):
    nn = torch.nn
    if not isinstance(node, ops.Linear | ops.Conv2d):
        return {
            "relu": nn.ReLU(True),
            "elu": nn.ELU(inplace=True),
            "tanh": nn.Tanh(),
            "reshape": nn.Flatten(),
        }[node.kind()]
    weight, bias = map(torch.tensor, network.weights(node))
    outputs, inputs, *kernel = weight.shape
    layer = nn.Conv2d(inputs, outputs, kernel, node.stride) if kernel else nn.Linear(inputs, outputs)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def libtorch(network):
    module = torch.nn.Sequential(*(_torch_layer(network, node) for node in network.bare_nodes)).eval()
    path, home = BUILD / f"{network.letter}.pt", Path(torch.__file__).parent
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(module, torch.tensor(network.values[network.layers[0].inputs[0]][:1])).save(path)
    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-I{home}/include"]
    flags += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
    return _bare_peers(LIBTORCH, library(HERE / "libtorch_peer.cpp", "-O2", *flags), network, path)


def eigen(network, headers):
    """Both storage orders, and on x86-64 both with and without AVX-512."""
    graph, sizes = network.graph, [network.graph.inputs[0].shape[0]]
    sizes += [graph.types[node.name].size for node in network.layers]
    normalises = "obs_mean" in graph.tensors
    statistics = [
        graph.tensors[name] if normalises else np.zeros(sizes[0]) for name in ("obs_mean", "obs_std")
    ]
    weights = [array.ravel() for node in network.layers for array in network.weights(node)]
    numbers = np.concatenate([*weights, *statistics, [OBS_BOUND, network.action_bound]]).astype(np.float32)
    after_last = graph.users[network.layers[-1].name][0]
    flags = [
        *("-O3", "-march=native", "-DNDEBUG", "-w", "-fvisibility-inlines-hidden", f"-I{headers}"),
        f"-DSIZES={','.join(map(str, sizes))}",
        f"-DACTIVATION={type(network.bare_nodes[1]).__name__}",
        f"-DNORMALISES={int(normalises)}",
        f"-DSQUASHES={int(isinstance(after_last, ops.Tanh))}",
    ]
    widths = [[], ["-mno-avx512f"]] if platform.machine() == "x86_64" else [[]]
    for order, width in itertools.product(("ColMajor", "RowMajor"), widths):
        peer = library(HERE / "eigen_peer.cpp", *flags, f"-DORDER={order}", *width)
        peer.open_peer.restype = ctypes.c_void_p
        instance = ctypes.c_void_p(peer.open_peer(pointer(numbers)))
        yield Contender(EIGEN, peer.act, instance, network.observations, network.values[graph.action.value])
