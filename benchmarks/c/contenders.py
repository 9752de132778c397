"""Builds each contender as a shared library with the signature of policy_act."""

import ctypes
import hashlib
import itertools
import os
import platform
import subprocess
import sys
import time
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

OURS, WORST, HALVES = "rebuild", "no zeros", "float16"
ONNX_RUNTIME, LIBTORCH, EIGEN = "ONNX Runtime", "libtorch", "Eigen"
CFLAGS = os.environ.get("CFLAGS", "-O2")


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
        self.expected = np.array(list(self.expected))
        self.observations = np.ascontiguousarray(self.observations)
        self.result = np.zeros(self.expected.shape[1:], np.int32 if self.expected.dtype == np.int64 else "f")

    def check(self):
        tolerance = 5e-5 * max(1, np.abs(self.expected).max())
        for obs, expected in zip(self.observations[:, None], self.expected, strict=True):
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


def folder_of(network, name):
    return BUILD / f"{network.name}-{[OURS, WORST, HALVES].index(name)}"


def ours(network, name):
    """The contender, and the seconds and megabytes that generating and compiling it took."""
    folder = folder_of(network, name)
    bundle.save(network.bundle, folder / "bundle")
    flags = ["-std=c99", *CFLAGS.split(), "-shared", "-fPIC"]
    (folder / "size.c").write_text('#include "c/policy.h"\nint size(void) { return sizeof(policy_t); }\n')
    costs = (
        _measured(sys.executable, "-m", "rebuild", "c", folder / "bundle", "-o", folder / "c"),
        _measured(
            CC, *flags, folder / "c" / "policy.c", folder / "size.c", "-o", folder / "policy.so", "-lm"
        ),
    )
    policy = ctypes.CDLL(str(folder / "policy.so"))
    instance = pointer(np.zeros(policy.size(), np.uint8))
    obs = (
        network.observations.astype(np.int32)
        if network.observations.dtype == np.int64
        else network.observations
    )
    contender = Contender(name, policy.policy_act, instance, obs, network.actions())
    return contender, (sum(seconds for seconds, _ in costs), max(megabytes for _, megabytes in costs))


def _peers(name, peer, network, path, *more):
    expected = np.array(list(network.module_results()))
    shapes = [np.array([1, *it.shape[1:]], np.int64) for it in (network.inputs, expected)]
    peer.open_peer.restype = ctypes.c_void_p
    for variant in (0, 1):
        described = (it for shape in shapes for it in (pointer(shape), ctypes.c_long(len(shape))))
        instance = peer.open_peer(bytes(path), *described, *map(ctypes.c_long, (variant, *more)))
        yield Contender(name, peer.act, ctypes.c_void_p(instance), network.inputs, expected)


def onnx_runtime(network):
    path, count = BUILD / f"{network.name}.onnx", len(network.example)
    names = {"input_names": ["x", "state"][:count], "output_names": ["y", "next_state"][:count]}
    torch.onnx.export(network.module, network.example, path, opset_version=17, dynamo=False, **names)
    runtime = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so*"))
    ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    dtype = network.inputs.dtype
    more = onnx.helper.np_dtype_to_tensor_dtype(dtype), dtype.itemsize, network.state
    return _peers(ONNX_RUNTIME, library(HERE / "onnxruntime_peer.cpp", "-O2"), network, path, *more)


def libtorch(network):
    path, home = BUILD / f"{network.name}.pt", Path(torch.__file__).parent
    torch.jit.trace(network.module, network.example).save(path)
    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-I{home}/include"]
    flags += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
    return _peers(LIBTORCH, library(HERE / "libtorch_peer.cpp", "-O2", *flags), network, path)


def eigen(network, headers):
    """Both storage orders, and on x86-64 both with and without AVX-512."""
    graph, sizes = network.graph, [network.graph.inputs[0].shape[0]]
    sizes += [graph.types[node.name].size for node in network.layers]
    normalises = "obs_mean" in graph.tensors
    statistics = [
        graph.tensors[name] if normalises else np.zeros(sizes[0]) for name in ("obs_mean", "obs_std")
    ]
    weights = [graph.tensors[name].ravel() for node in network.layers for name in node.inputs[1:]]
    bound = graph.action.bounds()[1].max()
    numbers = np.concatenate([*weights, *statistics, [OBS_BOUND, bound]]).astype(np.float32)
    after_last = graph.users[network.layers[-1].name][0]
    flags = [
        *("-O3", "-march=native", "-DNDEBUG", "-w", "-fvisibility-inlines-hidden", f"-I{headers}"),
        f"-DSIZES={','.join(map(str, sizes))}",
        f"-DACTIVATION={type(graph.users[network.layers[0].name][0]).__name__}",
        f"-DNORMALISES={int(normalises)}",
        f"-DSQUASHES={int(isinstance(after_last, ops.Tanh))}",
    ]
    widths = [[], ["-mno-avx512f"]] if platform.machine() == "x86_64" else [[]]
    for order, width in itertools.product(("ColMajor", "RowMajor"), widths):
        peer = library(HERE / "eigen_peer.cpp", *flags, f"-DORDER={order}", *width)
        peer.open_peer.restype = ctypes.c_void_p
        instance = ctypes.c_void_p(peer.open_peer(pointer(numbers)))
        yield Contender(EIGEN, peer.act, instance, network.observations, network.actions())
