"""Mistakes in a user's build or program, which must stop the compiler or the linker."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import rebuild
from rebuild.compose import activations, layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import where
from rebuild.writers.c import headers
from tests.support.c_builds import PROGRAMS, STRICT, need, run, weights, written
from tests.support.paths import PENDULUM

pytestmark = pytest.mark.slow

PLAIN = "-DREBUILD_PORTABLE"


def errors_of(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **settings)
    assert done.returncode != 0
    return done.stderr


def network(width=4, seed=0):
    rng, builder = np.random.default_rng(seed), Builder()
    x = builder.observation("float32", (3,), ports.Box(-1, 1))
    x = activations.tanh(layers.linear(x, *weights(rng, width, 3)))
    return builder.finish(layers.linear(x, *weights(rng, 1, width)))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    need("cc", "c++")
    root = tmp_path_factory.mktemp("exports")
    written(network(), root / "first")
    written(network(width=40), root / "wider")
    written(network(seed=1), root / "retrained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(headers, "VERSION", "99.0")
        written(network(), root / "upgraded")
    return root


@pytest.mark.parametrize("other", ["wider", "retrained", "upgraded"])
@pytest.mark.parametrize(("file", "compiler"), [("policy.c", "cc"), ("policy.hpp", "c++")])
def test_a_file_does_not_compile_with_another_exports_header(exports, tmp_path, other, file, compiler):
    for ours, theirs in (("first", other), (other, "first")):
        shutil.copy(exports / ours / file, tmp_path)
        shutil.copy(exports / theirs / "policy.h", tmp_path)
        errors = errors_of(compiler, PLAIN, "-E", tmp_path / file)
        assert f"{file} and policy.h come from different exports" in errors


def test_files_from_before_exports_had_an_id_do_not_mix_with_later_ones(exports, tmp_path):
    shutil.copytree(exports / "first", tmp_path, dirs_exist_ok=True)
    earlier_source = '#include "policy.h"\nfloat *start(policy_t *p) { return p->scratch; }\n'
    assert "scratch" in errors_of("cc", f"-I{tmp_path}", "-fsyntax-only", "-xc", "-", input=earlier_source)
    (tmp_path / "policy.h").write_text("#define REBUILD_POLICY_H\n")
    assert "different exports" in errors_of("cc", PLAIN, "-E", tmp_path / "policy.c")


@pytest.mark.parametrize("header", ["policy.h", "policy.hpp"])
def test_two_exports_of_one_name_cannot_be_included_together(exports, header):
    command = "c++", "-std=c++17", f"-I{exports}", "-E", "-xc++", "-"
    run(*command, input=f'#include "first/{header}"\n' * 2)
    both = f'#include "first/{header}"\n#include "retrained/{header}"\n'
    assert "its own --name" in errors_of(*command, input=both)


@pytest.mark.parametrize("call", ["policy_reset(&p)", "policy_act(&p, x, x)", "policy_self_test(&p)"])
def test_a_caller_does_not_link_with_another_export(exports, tmp_path, call):
    code = f'#include "policy.h"\npolicy_t p;\nfloat x[3];\nint main(void) {{ {call}; }}\n'
    run("cc", "-O2", f"-I{exports / 'first'}", "-c", "-xc", "-", "-o", tmp_path / "main.o", input=code)
    link = "cc", PLAIN, "-o", tmp_path / "main", tmp_path / "main.o"
    run(*link, exports / "first" / "policy.c", "-lm")
    assert "_of_export_" in errors_of(*link, exports / "wider" / "policy.c", "-lm")


def test_a_stale_cpp_object_cannot_borrow_the_methods_of_a_fresh_one(exports, tmp_path):
    for name, function in (("wider", "main"), ("first", "stale")):
        code = f'#include "policy.hpp"\nint {function}() {{ rebuild::policy::Policy policy; return 0; }}\n'
        flags = "-std=c++17", "-O0", "-fno-exceptions", f"-I{exports / name}", "-c", "-xc++", "-"
        run("c++", *flags, "-o", tmp_path / f"{function}.o", input=code)
    link = "cc", PLAIN, "-o", tmp_path / "main", exports / "wider" / "policy.c", tmp_path / "main.o"
    run(*link, "-lm")
    assert "_of_export_" in errors_of(*link, tmp_path / "stale.o", "-lm")


@pytest.fixture(scope="module")
def two_sensors(tmp_path_factory):
    """Every kind of argument, and all but one of the same size."""
    builder = Builder()
    gear = builder.observation("int64", (1,), ports.MultiDiscrete((3,)), key="gear")
    gyro, speed = (builder.observation("float32", (3,), ports.Box(), key=key) for key in ("gyro", "speed"))
    allowed = where(builder.action_mask((3,)), gyro - speed + gear.cast("float32"), 0.0)
    graph = builder.finish(allowed + builder.noise((3,), "normal"), None, {"scores": gyro * 1.0})
    return written(graph, tmp_path_factory.mktemp("two_sensors") / "c")


@pytest.mark.parametrize(("compiler", "standard"), [("g++", 17), ("g++", 20), ("clang++", 17)])
def test_cpp_takes_whole_lists_empty_ones_and_std_arrays(two_sensors, tmp_path, compiler, standard):
    need(compiler)
    sources = two_sensors / "policy.c", PROGRAMS / "arguments.cpp"
    flags = f"-std=c++{standard}", *STRICT, PLAIN, f"-I{two_sensors}"
    run(compiler, *flags, "-xc++", *sources, "-o", tmp_path / "program")
    run(tmp_path / "program")


RIGHT = {"gear": "gear", "gyro": "gyro", "speed": "speed", "mask": "mask", "noise": "noise"}
RIGHT |= {"action": "action", "scores": "&scores"}


def act(**changed):
    return f"(void)policy.act({', '.join((RIGHT | changed).values())})"


MISTAKES = [
    *(
        f"{type} wrong{numbers}"
        for type in ("Gyro", "ActionMask", "Noise", "Action", "Scores")
        for numbers in ("{0}", "{1, 1}", "{{1}}", "{{1, 1}}", " = {1, 1}", "{1, 1, 1, 1}")
    ),
    "gyro = {1, 2}", "gyro = {{1, 2}}", "gyro = speed", "Gyro wrong{speed}", "Gyro wrong(action)",
    "Gear wrong{0.5}", "Gyro wrong = std::array<float, 2>{}",
    *(act(gyro=wrong) for wrong in ("{1, 2}", "{{1, 2}}", "{1}", "{speed}", "std::array<float, 4>{}")),
    act(mask="{true}"), act(noise="{1, 2}"), act(gyro="speed", speed="gyro"),
    act(speed="noise", noise="speed"),
    act(gyro="action"), act(action="scores"), act(scores="&action"), act(action="gyro"), act(action="{}"),
]  # fmt: skip


@pytest.mark.parametrize("compiler", [["g++"], ["clang++", "-ferror-limit=0"]], ids=["g++", "clang++"])
def test_cpp_refuses_a_short_list_and_an_argument_in_anothers_place(two_sensors, compiler):
    """Each statement is a file of its own for the compiler's messages, so that one run judges them all."""
    need(compiler[0])
    code = """#include "policy.hpp"
        using namespace rebuild::policy;
        Policy policy; Gear gear; Gyro gyro; Speed speed; ActionMask mask; Noise noise; Action action;
        Scores scores;
    """
    statements = [act(), "Gyro right{1, 1, 1}", "Gear right{{1}}", "Gyro right{gyro}", *MISTAKES]
    for number, statement in enumerate(statements):
        code += f'#line 1 "statement{number}"\nvoid f{number}() {{ {statement}; }}\n'
    errors = errors_of(*compiler, "-std=c++17", f"-I{two_sensors}", "-fsyntax-only", "-xc++", "-", input=code)
    refused = {statements[int(n)] for n in re.findall(r"^statement(\d+):1:\d+: error", errors, re.MULTILINE)}
    assert refused == set(MISTAKES)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_list_of_a_large_argument_must_be_whole_too(folders, compiler):
    need(compiler)
    command = compiler, "-std=c++17", f"-I{folders['typical']}", "-fsyntax-only", "-xc++", "-"

    def program(count):
        pixels = ", ".join(str(index % 200) for index in range(count))
        camera = f"constexpr rebuild::policy::Camera camera{{{pixels}}};"
        return f'#include "policy.hpp"\n{camera}\nstatic_assert(camera[295] == 95);\n'

    run(*command, *STRICT, input=program(3 * 11 * 9))
    assert "no matching" in errors_of(*command, input=program(3 * 11 * 9 - 1))


# The two infinities make NaN inside the pendulum's network.
INFINITE_OBSERVATION = """#include <string.h>
#include "policy.h"
int main(void) {
    static policy_t policy;
    const uint32_t bits[3] = {0x7f800000, 0, 0x7f800000};
    float obs[3], action[1];
    memcpy(obs, bits, sizeof obs);
    return policy_self_test(&policy) != 0 || policy_act(&policy, obs, action) != POLICY_ERROR_NAN;
}
"""


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum") / "c"
    rebuild.extract(PENDULUM).export(folder, "c")
    (folder / "main.c").write_text(INFINITE_OBSERVATION)
    return folder


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        *(
            (compiler, flags)
            for compiler in ("gcc", "clang")
            for flags in ("-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations")
        ),
        ("clang", "-ffp-model=fast"),
        ("clang", "-fno-honor-nans"),
        ("clang", "-fno-honor-infinities"),
        ("clang", "-freciprocal-math"),
        ("clang", "-fassociative-math -fno-signed-zeros -fno-trapping-math"),
    ],
)
def test_fast_math_stops_the_build_and_the_advice_keeps_the_error(pendulum, tmp_path, compiler, flags):
    need(compiler)
    command = compiler, "-O2", "-DREBUILD_NO_DISPATCH", *flags.split()
    source = "-c", pendulum / "policy.c", "-o", tmp_path / "policy.o"
    assert "Build policy.c with -fno-fast-math" in errors_of(*command, *source)
    run(*command, "-fno-fast-math", *source)
    run(*command, pendulum / "main.c", tmp_path / "policy.o", "-lm", "-o", tmp_path / "main")
    run(tmp_path / "main")


def test_the_macro_of_msvcs_fast_math_stops_the_build(pendulum):
    need("cc")
    assert "/fp:precise" in errors_of("cc", PLAIN, "-D_M_FP_FAST", "-E", pendulum / "policy.c")


@pytest.mark.parametrize("width", [PLAIN, "-DREBUILD_NO_DISPATCH"])
def test_without_optimisation_clang_keeps_the_error_for_nan(pendulum, tmp_path, width):
    need("clang")
    sources = pendulum / "main.c", pendulum / "policy.c"
    run("clang", "-O0", "-fno-honor-nans", width, *sources, "-lm", "-o", tmp_path / "main")
    run(tmp_path / "main")


def test_the_self_test_fails_where_an_unknown_compiler_ignores_nan(pendulum, tmp_path):
    need("clang")
    sources = PROGRAMS / "self_test.c", pendulum / "policy.c"
    unknown = "clang", "-O2", PLAIN, "-U__clang__", "-U__GNUC__", f"-I{pendulum}", *sources, "-lm"
    for flag, passes in (("-fhonor-nans", True), ("-fno-honor-nans", False)):
        run(*unknown, flag, "-o", tmp_path / "main")
        assert (subprocess.run([tmp_path / "main"]).returncode == 0) == passes


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_cmake_keeps_a_projects_fast_math_from_the_policy(pendulum, tmp_path, monkeypatch, compiler):
    need("cmake", compiler)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("CFLAGS", "-O2 -ffast-math -Werror -DREBUILD_NO_DISPATCH")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(fast C)
        add_compile_options(-Ofast -Wno-deprecated)
        add_subdirectory("{pendulum}" policy)
        add_executable(main "{pendulum / "main.c"}")
        target_link_libraries(main PRIVATE rebuild::policy)
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build" / "main")
