"""Observations that must not be acted on, awkward text, and policies past the limits."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest

from rebuild.bundle import Provenance
from rebuild.checking.exports import check_export
from rebuild.compose import activations, layers
from rebuild.errors import ExportError, InputError, OptionError, UnsupportedError
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, constant, gather, one_hot
from rebuild.writers import c
from rebuild.writers.c.runner import CompiledPolicy, exports_in
from tests.support.c_builds import STRICT, compiled, need, run, width_flags, written
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM

pytestmark = pytest.mark.slow

NAN, INDEX = 1, 2


@pytest.fixture(scope="module", params=["portable", "avx512"])
def guarded(request, tmp_path_factory):
    builder = Builder()
    a, b = (builder.observation("int64", (), ports.Discrete(3), key=key) for key in "ab")
    x, y, z, _ = (
        builder.observation("float32", (19,), ports.Box(0, 1), key=key) for key in ("x", "y", "z", "zz")
    )
    count = builder.state(1)
    builder.update(count, count + 1.0)
    parts = [one_hot(a, 3), gather(np.eye(3), b), activations.relu(apply(ops.Sqrt, x)).clip(0.0, 1.0)]
    graph = builder.finish(
        concat(parts), None, {"best": apply(ops.Sqrt, y).argmax(), "whole": z.cast("int64")}
    )
    return compiled(graph, tmp_path_factory.mktemp("guarded") / "c", "-O1", *width_flags(request.param))


@pytest.mark.parametrize(
    ("which", "value", "status"),
    [
        *((which, index, INDEX) for which in (0, 1) for index in (-1, 3, -(2**31), 2**31 - 1)),
        *((which, nan, NAN) for which in (2, 3, 4, 5) for nan in (np.nan, -np.nan)),
        (2, -1.0, NAN),
        (3, -1.0, NAN),
        (4, 3e9, INDEX),
        (4, -np.inf, INDEX),
    ],
)
def test_a_refusal_leaves_the_outputs_and_the_state_untouched(guarded, which, value, status):
    for position in (0, -1):
        inputs = [*np.ones((2, 1), np.int32), *np.ones((4, 19), np.float32)]
        outputs = [np.zeros(25, np.float32), np.zeros(1, np.int32), np.zeros(19, np.int32)]
        guarded.reset()
        assert guarded.act(*inputs, *outputs) == 0
        inputs[which][position] = value
        for output in outputs:
            output[:] = 7
        assert guarded.act(*inputs, *outputs) == status
        assert all((output == 7).all() for output in outputs)
        assert guarded.memory[0] == 1


def test_a_discrete_observation_that_is_no_index_is_computed_with(tmp_path):
    """As SBX does, which gives its network the number itself."""
    builder = Builder()
    graph = builder.finish(builder.observation("int64", (), ports.Discrete(3)).cast("float32") * 2.0)
    assert compiled(graph, tmp_path / "c")([np.array([7])])[0].tolist() == [14]


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("call", ["act({}, action)", "self_test()"])
def test_cpp_cannot_drop_a_result_or_take_it_for_a_truth_value(tmp_path, compiler, call):
    need(compiler)
    folder = written(_doubling(), tmp_path / "c")

    def compiles(use):
        code = (
            '#include "policy.hpp"\nusing namespace rebuild::policy;\n'
            f"void f(Policy &p, [[maybe_unused]] Action &action) {{ {use % f'p.{call}'}; }}\n"
        )
        command = [compiler, "-std=c++17", *STRICT, f"-I{folder}", "-fsyntax-only", "-xc++", "-"]
        return subprocess.run(command, input=code, text=True, capture_output=True).returncode == 0

    assert compiles("if (%s != Result::ok) return") and compiles("(void)%s")
    assert not any(map(compiles, ["%s", "if (%s) return", "if (!%s) return", "if (%s != 0) return"]))


KEYS = [
    'say "hi"', "it's", "a b", "a_b", "A.B", "*/ int injected; /*", "/*", "line\n#error injected\n", "\r",
    "é", "角度", "", "_", "7up", "int", "class", "linux", "errno", "NULL", "EOF", "p", "i", "x0", "std",
    "obs", "load", "forward", "action", "action_mask", "state", "next_state", "scores", "obs_scores",
    "policy_t", "policy_act", "int32_t", "Policy", "back\\", "??/", "$name", "${x}", "@0@", "%s",
    "w_linear_1", "x" * 300, "x" * 301, "\u202e", "memory_", "result",
]  # fmt: skip


def test_any_key_and_any_note_stay_text(tmp_path):
    need("cc", "c++")
    builder = Builder()
    x = concat([builder.observation("float32", (1,), ports.Box(), key=key) for key in KEYS])
    builder.action_mask((2,))
    builder.update(state := builder.state(1), state)
    scores = layers.linear(x, np.random.default_rng(0).normal(size=(3, len(KEYS))))
    graph = builder.finish(scores, None, dict.fromkeys(["scores", "double", "p", "policy", "obs_int"], x))
    text = "\n".join(KEYS) + '\n#define FAKE_FINGERPRINT "' + "0" * 64 + '"'
    bundle = dataclasses.replace(bundle_of(graph), provenance=Provenance(text, text), notes=(*KEYS, text))
    c.write(bundle, tmp_path / "c", False)

    check_export(graph, compiled(graph, tmp_path / "c"), "C")
    assert [export.fingerprint for export in exports_in(tmp_path / "c")] == [bundle.fingerprint()]
    (tmp_path / "user.cpp").write_text('#include <cerrno>\n#include <cstdio>\n#include "c/policy.hpp"\n')
    run("c++", "-std=gnu++17", *STRICT, "-fsyntax-only", tmp_path / "user.cpp")
    code = run("cc", "-E", "-P", tmp_path / "c" / "policy.h")
    assert "injected;" not in code
    for name in (
        "obs_action",
        "obs_action_mask",
        "obs_state",
        "obs_next_state",
        "obs_scores",
        "a_b",
        "action_mask",
    ):
        assert f"*{name}," in code


@pytest.mark.parametrize(
    "name",
    [
        "", "a b", "a*/", "a\n", "é", "7up", "_a", "a__b", "a_", "a-b", "../a", "a" * 49, "int", "class",
        "math", "Math", "string", "stdint", "pid", "size", "uint8", "float32x4", "linux", "std",
        "wasm_simd128",
    ],
)  # fmt: skip
def test_a_name_that_cannot_work_is_refused(cli, name):
    status, _, message = cli("c", PENDULUM, "--name", name)
    assert status == 1
    assert "--name" in message
    assert len(message.splitlines()) == 2
    assert not Path("policy_c").exists()


def test_a_name_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(OptionError, match="cannot start C identifiers"):
        written(_doubling(), tmp_path / "c", None)


def _doubling(key=None):
    builder = Builder()
    return builder.finish(
        builder.observation("float32", (2,), ports.Box(), key=key) * constant([2, 3], "act")
    )


def test_names_that_the_generated_code_uses_itself_work(tmp_path):
    need("cc", "c++")
    names = [
        "w",
        "obs",
        "op",
        "forward",
        "load",
        "Policy",
        "rebuild",
        "exp",
        "main",
        "example_1",
        "Arm2",
        "NULL",
    ]
    folders = [written(_doubling("act"), tmp_path / name, name) for name in names]
    (tmp_path / "user.cpp").write_text("".join(f'#include "{name}/{name}.hpp"\n' for name in names))
    run("c++", "-std=c++17", *STRICT, "-fsyntax-only", tmp_path / "user.cpp")
    run("cc", *STRICT, "-DREBUILD_PORTABLE", "-fsyntax-only", *(next(it.glob("*.c")) for it in folders))


def test_an_integer_beyond_32_bits_is_refused(tmp_path):
    builder = Builder()
    builder.observation("float32", (1,))
    with pytest.raises(UnsupportedError, match="beyond 32 bits"):
        written(builder.finish(constant([2**31], dtype="int64")), tmp_path / "c")


def test_a_small_bundle_that_needs_vast_scratch_is_refused(tmp_path):
    builder = Builder()
    image = builder.observation("float32", (1, 2, 2))
    vast = layers.conv2d(image, np.ones((1, 1, 1, 1)), stride=(4096, 4096), padding=(4095,) * 4)
    with pytest.raises(UnsupportedError, match="scratch space"):
        written(builder.finish(vast), tmp_path / "c")
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CC", "no-such-compiler", "Could not run the C compiler no-such-compiler"),
        ("CFLAGS", "-fno-such-flag", "does not compile.*no-such-flag"),
        ("CFLAGS", "'", "Could not read CC and CFLAGS"),
        ("CFLAGS", "-DREBUILD_PORTABLE -fvisibility=hidden", "Could not load"),
        ("CFLAGS", "-O2 -ffast-math", "does not compile.*-fno-fast-math"),
    ],
)
def test_the_runner_names_what_stops_it(tmp_path, monkeypatch, variable, value, words):
    need("cc")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ExportError, match=words):
        CompiledPolicy(_doubling(), written(_doubling(), tmp_path / "c") / "policy.h")


def test_the_runner_reports_a_row_that_was_refused(tmp_path):
    with pytest.raises(InputError, match=r"row 1\..*NaN"):
        compiled(_doubling(), tmp_path / "c")([np.array([[1, 2], [3, np.nan]], np.float32)])
