"""Builds and runs what `rebuild c` writes."""

import functools
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from rebuild.checking.domain import with_finite_results
from rebuild.checking.exports import check_export
from rebuild.checking.samples import sample_inputs
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.values import apply, gather, matmul, where
from rebuild.writers import c
from rebuild.writers.c.runner import CompiledPolicy
from tests.support.graphs import bundle_of, op_graph

PROGRAMS = Path(__file__).parents[1] / "writers" / "c" / "programs"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror")

# The flags that select each vector width, and what the processor must have for it.
_WIDTHS = {
    "portable": ("-DREBUILD_PORTABLE", ""),
    "baseline": ("-DREBUILD_NO_DISPATCH", ""),
    "dispatch": ("", ""),
    "avx2": ("-mavx2 -mfma", "avx2"),
    "avx512": ("-mavx512f -mfma", "avx512f"),
}
EACH_WIDTH = [width for width in _WIDTHS if width != "dispatch"]


def need(*tools):
    """Each is the name of a program, or the Path of a file or folder."""
    if missing := [
        str(it) for it in tools if not (it.exists() if isinstance(it, Path) else shutil.which(it))
    ]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def width_flags(width):
    """For a width that this processor lacks, the flags of its widest."""
    flags, feature = _WIDTHS[width]
    has_it = platform.system() == "Linux" and feature in Path("/proc/cpuinfo").read_text().split()
    return flags.split() if not feature or has_it else ["-march=native"] * (platform.machine() == "x86_64")


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **settings)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr[:4000]}"
    return done.stdout


def written(graph, folder, name="policy"):
    c.write(bundle_of(graph), folder, False, name)
    return folder


def compiled(graph, folder, *flags):
    """The policy in `folder`, which is written first if it does not exist."""
    need("cc")
    if not folder.exists():
        written(graph, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "cc")
        patch.setenv("CFLAGS", " ".join([*STRICT, *(flags or ["-O0", "-DREBUILD_NO_DISPATCH"])]))
        return CompiledPolicy(graph, folder / "policy.h")


def check(graph, folder, width, level="-O1"):
    policy = compiled(graph, folder, level, "-DREBUILD_BATCH", *width_flags(width))
    # Nothing may depend on what scratch held before.
    policy.memory[:] = np.nan
    check_export(graph, policy, "C")
    assert policy.self_test() == 0
    assert_batch_is_single(
        policy, with_finite_results(graph, sample_inputs(graph, 7, np.random.default_rng(0)))[0]
    )


def assert_batch_is_single(policy, feeds):
    assert policy.batch_memory.size
    policy.batch_memory[:] = np.nan
    for together, alone in zip(policy.in_one_call(feeds), policy(feeds), strict=True):
        np.testing.assert_array_equal(together, alone)


def forward_pass(folder, has_vectors=True):
    """The steps of `forward`, for processors with vectors or for the others."""
    passes = re.findall(r"int forward\(.*?\n}\n", (folder / "policy.c").read_text(), re.DOTALL)
    return passes[0 if has_vectors else -1]


@functools.cache
def every_op(kinds=tuple(ops.OPS)):
    """One graph with the awkward cases of all ops, or of some."""
    inputs, outputs, nodes, tensors = {}, [], [], {}
    for kind in kinds:
        graph = op_graph(kind)
        inputs |= {port.name: port for port in graph.inputs}
        names = {name: f"{kind}_{name}" for name in graph.types} | {p.value: p.value for p in graph.inputs}
        tensors |= {names[name]: tensor for name, tensor in graph.tensors.items()}
        nodes += [replace(n, name=names[n.name], inputs=tuple(map(names.get, n.inputs))) for n in graph.nodes]
        outputs += [replace(p, name=f"{kind}_{p.name}", value=names[p.value]) for p in graph.outputs]
    outputs[0] = replace(outputs[0], name="action")
    ordered = sorted(inputs.values(), key=lambda port: (port.role != "entry", port.name))
    return Graph(tuple(ordered), tuple(outputs), tuple(nodes), tensors)


def weights(rng, *shape):
    return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), rng.standard_normal(shape[0]) / 2


@functools.cache
def typical():
    """Small enough to be inlined: an image and a vector, an LSTM, zero-skipping, a mask and an arg-max."""
    rng, builder = np.random.default_rng(0), Builder()
    image = builder.observation("uint8", (3, 11, 9), ports.Box(0, 255), key="camera", layout="chw")
    joints = builder.observation("float32", (19,), ports.Box(-3, 3), key="joints")
    h, cell = builder.state(21), builder.state(21)
    x = layers.conv2d(image.cast("float32") / 255.0, *weights(rng, 37, 3, 3, 3), stride=(2, 2))
    x = layers.linear(activations.relu(x).flatten(), *weights(rng, 150, 740))
    x = activations.elu(x + layers.linear(joints, *weights(rng, 150, 19)))
    x, next_cell = layers.lstm_cell(x, h, cell, weights(rng, 84, 150)[0], *weights(rng, 84, 21))
    builder.update(h, x)
    builder.update(cell, next_cell)
    scores = layers.linear(x, *weights(rng, 5, 21))
    action = where(builder.action_mask((5,)), scores, -1e8).argmax()
    return builder.finish(action, ports.Discrete(5), {"scores": scores})


def float16(rng, *shape):
    """Weights as `--weights float16` leaves them, and their bias."""
    weight, bias = weights(rng, *shape)
    return weight.astype(np.float16).astype(np.float32), bias


@functools.cache
def tuned():
    """What only large values reach: bands of pixels, fused steps, group norm, and each use of float16."""
    rng, builder = np.random.default_rng(0), Builder()
    image = builder.observation("uint8", (75, 74, 3), ports.Box(0, 255), key="camera", layout="hwc")
    index = builder.observation("int64", (2,), ports.MultiDiscrete((50, 50)), key="index")
    x = (image.cast("float32") / 255.0).transpose(2, 0, 1) - 0.5
    x = activations.hardswish(
        layers.conv2d(x, *float16(rng, 43, 3, 3, 3), stride=(7, 7), padding=(1, 1, 1, 1))
    )
    x = activations.relu(layers.conv2d(x, *float16(rng, 43, 1, 5, 5), padding=(2, 2, 2, 2), groups=43))
    x = apply(ops.MaxPool2d, x, kernel=(3, 3), stride=(2, 2), padding=(1, 1, 1, 1))
    x = layers.group_norm(
        layers.conv2d(x, *weights(rng, 18, 43, 1, 1)), 0, 3, *rng.normal(size=(2, 18)), 1e-3
    )
    tokens = x.flatten(-2).transpose(1, 0)
    mixed = matmul(float16(rng, 31, 36)[0], activations.relu(layers.linear(tokens, *float16(rng, 59, 18))))
    flat = layers.linear(activations.relu(x.flatten()), *float16(rng, 70, 648))
    flat = layers.linear(layers.linear(flat, *float16(rng, 210, 70)), *float16(rng, 5, 210))
    further = {
        "planes": x,
        "mean": tokens.mean(0),
        "most": mixed.max(0),
        "rows": gather(float16(rng, 50, 21)[0], index),
    }
    return builder.finish(flat, None, further)
