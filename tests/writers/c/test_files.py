"""What `rebuild c` writes."""

import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from rebuild import bundle
from rebuild.compose import activations, layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import constant
from rebuild.output import STAMP
from tests.support.c_builds import compiled, every_op, forward_pass, run, typical, weights, written
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM


def contents(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


def test_it_writes_the_same_four_files_each_time_without_torch_or_a_compiler(cli):
    assert cli("c", PENDULUM)[0] == 0
    first = contents("policy_c")
    assert set(first) == {"policy.h", "policy.c", "policy.hpp", "CMakeLists.txt"}
    assert all(STAMP in text.splitlines()[0] for text in first.values())
    script = (
        "import sys, rebuild.cli; assert not rebuild.cli.main(sys.argv[1:]) and 'torch' not in sys.modules"
    )
    run(sys.executable, "-c", script, "c", PENDULUM, env={"PATH": ""})
    assert contents("policy_c") == first


@pytest.mark.slow
def test_the_files_do_not_follow_the_processor_or_the_blas(tmp_path):
    old = {"OPENBLAS_CORETYPE": "Nehalem" if platform.machine() == "x86_64" else "ARMV8"}
    old["NPY_DISABLE_CPU_FEATURES"] = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    for graph in (typical(), every_op()):
        bundle.save(bundle_of(graph), tmp_path / "bundle")
        run(sys.executable, "-m", "rebuild", "c", tmp_path / "bundle", "-o", tmp_path / "old", env=old)
        assert contents(tmp_path / "old") == contents(written(graph, tmp_path / "here"))


def test_nan_and_infinity_need_not_be_constants(tmp_path):
    (tmp_path / "math.h").write_text(
        "#pragma GCC system_header\n#include_next <math.h>\n#undef NAN\n#undef INFINITY\n"
        "static inline float same(float x) { return x; }\n"
        '#define NAN same(__builtin_nanf(""))\n#define INFINITY same(__builtin_inff())\n'
    )
    builder = Builder()
    x = builder.observation("float32", (2,), ports.Box())
    graph = builder.finish(x.clip(np.array([-np.inf, 0]), np.array([0, np.inf])))
    policy = compiled(graph, tmp_path / "c", "-DREBUILD_PORTABLE", f"-isystem{tmp_path}")
    assert policy.self_test() == 0
    assert (
        policy([np.float32([[-1e30, 1e30], [1, -1]])])[0].tolist()
        == np.float32([[-1e30, 1e30], [0, 0]]).tolist()
    )


def test_the_forward_pass_reads_like_the_network_and_brings_only_its_kernels(cli):
    cli("c", PENDULUM)
    source = contents("policy_c")["policy.c"]
    steps = re.findall(r"^    (op_\w+)\(", forward_pass(Path("policy_c"), has_vectors=False), re.MULTILINE)
    assert steps == [
        "op_linear",
        "op_relu",
        "op_linear_sparse",
        "op_relu",
        "op_linear_narrow",
        "op_tanh",
        "op_mul",
    ]
    assert set(re.findall(r" (op_\w+?)(?:_rows)?\(float", source)) == set(steps)


def test_the_header_gives_each_arguments_shape_and_bounds(cli, folders):
    cli("c", PENDULUM)
    header = contents("policy_c")["policy.h"]
    assert "obs (in): float[3]\n *     from {-1, -1, -8} to {1, 1, 8}" in header
    assert "action (out): float[1]\n *     from -2 to 2" in header
    assert "int policy_act(policy_t *p, const float *obs, float *action);" in header

    header = contents(folders["typical"])["policy.h"]
    assert "camera (in): uint8_t[3][11][9], the key 'camera', as channels, height, width" in header
    assert "action (out): int32_t[1]\n *     whole numbers from 0 to 4" in header
    assert "const float *joints, const bool *action_mask, int32_t *action, float *scores);" in header


def test_scratch_does_not_grow_with_depth_and_shared_weights_are_stored_once(tmp_path):
    def tower(depth):
        builder, layer = Builder(), [constant(it) for it in weights(np.random.default_rng(0), 64, 64)]
        x = builder.observation("float32", (64,), ports.Box())
        for _ in range(depth):
            x = activations.tanh(layers.linear(x, *layer))
        return builder.finish(x)

    assert compiled(tower(12), tmp_path / "deep").memory.size == 2 * 64 + 15
    source = (written(tower(12), tmp_path / "again") / "policy.c").read_text()
    assert re.findall(r"static const float w_\w+\[(\d+)", source) == ["4096", "64"]
