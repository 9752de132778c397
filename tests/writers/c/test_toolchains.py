"""Compilers, languages, sanitizers and chips. Each build must be free of warnings and pass its self-test."""

import re
from pathlib import Path

import numpy as np
import pytest

import rebuild
from rebuild.policy import Policy
from tests.support.batch_program import batch_program
from tests.support.c_builds import PROGRAMS, STRICT, every_op, need, run, typical, width_flags, written
from tests.support.graphs import bundle_of
from tests.support.kernel_policies import POLICIES
from tests.support.paths import EXAMPLES, PENDULUM_ACTIONS

pytestmark = pytest.mark.slow

C, CPP = "-std=c99", "-x c++ -std=c++17"
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
CORTEX_M4 = ("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16")


def build(folder, program, compiler, *flags, main="self_test.c"):
    run(compiler, *STRICT, *flags, f"-I{folder}", folder / "policy.c", PROGRAMS / main, "-o", program, "-lm")
    return program


def build_with_batch(folders, policy, folder, compiler, *flags):
    """A program that runs the self-test, and then the batched call with NaN in one row."""
    main = batch_program(POLICIES[policy](), folder / "main.c")
    return build(folders[policy], folder / "program", compiler, "-DREBUILD_BATCH", *flags, main=main)


def test_the_self_test_of_every_op_checks_every_output(folders):
    """The builds below rest on it."""
    source = (folders["every_op"] / "policy.c").read_text()
    checked = set(re.findall(r"(?:floats_differ|memcmp_stored)\((?:out_)?(\w+), example_1_", source))
    assert checked == {port.name for port in every_op().outputs}


@pytest.mark.ci_only
@pytest.mark.parametrize(
    ("policy", "compiler", "width", "flags"),
    [
        ("every_op", "gcc", "dispatch", f"{C} -O2"),
        ("every_op", "g++", "avx512", f"{CPP} -O1"),
        ("every_op", "clang", "avx512", f"{C} -O1"),
        ("every_op", "clang++", "baseline", f"{CPP} -O0"),
        ("every_op", "gcc", "baseline", f"{C} -O0 {SANITIZE}"),
        ("every_op", "clang", "avx512", f"{C} -O0 {SANITIZE}"),
        ("every_op", "clang", "portable", f"{C} -O0 {SANITIZE}"),
        ("tuned", "gcc", "dispatch", f"{C} -O2"),
        ("tuned", "g++", "avx2", f"{CPP} -O1"),
        ("tuned", "clang", "avx2", f"{C} -O2 -U__GNUC__ -Wno-literal-range"),
        ("tuned", "clang", "avx2", f"{C} -O0 {SANITIZE}"),
        ("tuned", "gcc", "baseline", f"{C} -O0 {SANITIZE}"),
        ("row_kernels", "g++", "dispatch", f"{CPP} -O2"),
        ("row_kernels", "clang", "avx2", f"{C} -O0 {SANITIZE}"),
        ("row_kernels", "gcc", "baseline", f"{C} -O0 {SANITIZE}"),
        ("convolutions", "g++", "avx2", f"{CPP} -O2"),
        ("convolutions", "clang", "avx2", f"{C} -O0 {SANITIZE}"),
        ("convolutions", "gcc", "baseline", f"{C} -O0 {SANITIZE}"),
        ("typical", "gcc", "avx512", "-O3"),
        ("typical", "gcc", "portable", f"{C} -O2"),
        ("typical", "gcc", "avx2", "-Ofast -fno-fast-math"),
        ("typical", "g++", "dispatch", f"{CPP} -O2"),
        ("typical", "clang", "dispatch", f"{C} -O2"),
        ("typical", "clang++", "avx512", f"{CPP} -O2"),
        ("typical", "clang", "avx2", f"{C} -O1 {SANITIZE}"),
    ],
)
def test_builds_on_this_machine(folders, tmp_path, policy, compiler, width, flags):
    need(compiler)
    run(build_with_batch(folders, policy, tmp_path, compiler, *flags.split(), *width_flags(width)))


@pytest.mark.parametrize("policy", [name for name in POLICIES if name != "typical"])
@pytest.mark.parametrize(("macro", "lanes"), [("_M_AMD64", 4), ("__AVX2__", 8), ("__AVX512F__", 16)])
@pytest.mark.ci_only
def test_a_compiler_without_gnu_extensions_gets_vectors(folders, tmp_path, policy, macro, lanes):
    """It has the macros and the opaque types of MSVC. This is also where AVX-512 runs on any processor."""
    need("clang")
    flags = [C, "-U__GNUC__", "-U__clang__", "-Wno-literal-range", "-Wno-unused-function"]
    flags += [f"-isystem{PROGRAMS / 'opaque'}", "-D_M_X64", f"-D{macro}"]
    source = run("clang", *flags, "-E", folders[policy] / "policy.c").partition('policy.h"')[2]
    assert f"forward_x{lanes}(" in source
    assert not re.search("__attribute__|__builtin|__asm__", source[source.index(f" vec_x{lanes};") :])
    run(build_with_batch(folders, policy, tmp_path, "clang", *flags, *SANITIZE.split() * (lanes == 16)))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.ci_only
def test_aarch64_with_neon(folders, tmp_path, policy):
    need("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objdump", "qemu-aarch64")
    program = build_with_batch(folders, policy, tmp_path, "aarch64-linux-gnu-gcc", C, "-O2", "-static")
    run("qemu-aarch64", program)
    assert re.search(r"fmla\s+v\d+\.4s", run("aarch64-linux-gnu-objdump", "-d", program))


def test_a_processor_without_avx2_takes_the_other_path(folders, tmp_path):
    need("x86_64-linux-gnu-gcc", "qemu-x86_64")
    program = build_with_batch(folders, "typical", tmp_path, "x86_64-linux-gnu-gcc", C, "-O1", "-static")
    run("qemu-x86_64", "-cpu", "Nehalem", program)


@pytest.mark.parametrize(("policy", "level"), [("every_op", "-Os"), ("typical", "-O2"), ("tuned", "-Os")])
@pytest.mark.ci_only
def test_bare_metal_cortex_m4(folders, tmp_path, policy, level):
    need("arm-none-eabi-gcc", "qemu-system-arm")
    flags = (C, level, *CORTEX_M4, "-Wdouble-promotion", "-nostartfiles", "-T", PROGRAMS / "cortex_m4.ld")
    image = build(folders[policy], tmp_path / "image.elf", "arm-none-eabi-gcc", *flags, main="cortex_m4.c")
    quiet = ("-display", "none", "-serial", "none", "-monitor", "none")
    run("qemu-system-arm", "-M", "mps2-an386", *quiet, "-semihosting", "-kernel", image)


def test_a_microcontroller_needs_no_heap_no_globals_little_stack_and_the_printed_memory(cli, tmp_path):
    need("arm-none-eabi-gcc", "arm-none-eabi-nm")
    Policy(bundle_of(typical())).save("bundle")
    sizes = cli("c", "bundle")[1].partition("Flash")[2]
    weights, examples, memory = (int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", sizes))
    Path("size.c").write_text(
        f'#include "policy_c/policy.h"\n_Static_assert(sizeof(policy_t) == {memory}, "");'
    )
    run("arm-none-eabi-gcc", "-Os", *CORTEX_M4, "-fstack-usage", "-c", "policy_c/policy.c", "size.c")

    symbols = [line.split() for line in run("arm-none-eabi-nm", "-S", "policy.o").splitlines()]
    assert {name for *_, kind, name in symbols if kind == "U"} <= {"memcpy", "memset", "memcmp"}
    functions = sorted(name.partition("_of_export_")[0] for *_, kind, name in symbols if kind == "T")
    assert functions == sorted(["policy_act", "policy_reset", "policy_self_test"] * 2)
    assert {kind for *_, kind, _ in symbols} == set("UTtr")
    assert sum(int(row[1], 16) for row in symbols if row[-2] == "r") == pytest.approx(
        weights + examples, abs=64
    )
    frames = [line.split("\t") for line in Path("policy.su").read_text().splitlines()]
    assert {kind for *_, kind in frames} == {"static"}
    assert sum(int(size) for _, size, _ in frames) < 2048


def test_cmake_links_two_policies_into_one_cpp_program(tmp_path, monkeypatch):
    need("cmake", "c++")
    monkeypatch.delenv("CFLAGS")
    pendulum, robot = rebuild.extract(EXAMPLES / "sbx_td3.zip"), Policy(bundle_of(typical()))
    pendulum.export(tmp_path / "pendulum", "c", name="pendulum")
    written(typical(), tmp_path / "robot", "robot")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(two CXX)
        set(CMAKE_CXX_STANDARD 17)
        add_compile_options({" ".join(STRICT)} -DREBUILD_NO_DISPATCH)
        add_subdirectory(pendulum)
        add_subdirectory(robot)
        add_executable(two "{PROGRAMS / "two_policies.cpp"}")
        target_link_libraries(two PRIVATE rebuild::pendulum rebuild::robot)
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    assert re.search(r" -O2 .*robot\.c", run("cmake", "--build", tmp_path / "build", "--verbose"))

    obs = {"camera": np.full((3, 11, 9), 100), "joints": np.full(19, 0.5)}
    mask = [False, True, False, True, False]
    second = robot.run(obs, robot.predict(obs, action_masks=mask)[1], action_masks=mask)
    expected = [*pendulum.predict([0.96, 0.28, -1.5])[0], *[second["action"], second["scores"][0]] * 2]
    np.testing.assert_allclose(np.array(run(tmp_path / "build" / "two").split(), float), expected, atol=5e-5)


def test_the_pendulum_example_matches_sbx_and_balances_the_pendulum(tmp_path):
    need("cmake", "c++")
    rebuild.extract(EXAMPLES / "sbx_td3.zip").export(tmp_path / "policy_c", "c")
    run("cmake", "-S", EXAMPLES / "pendulum", "-B", tmp_path / "build", f"-DPOLICY_C={tmp_path / 'policy_c'}")
    run("cmake", "--build", tmp_path / "build", "--target", "pendulum_c")
    program = tmp_path / "build" / "pendulum_c"

    recorded = np.load(PENDULUM_ACTIONS)
    actions = run(program, "--act", input="\n".join(" ".join(map(str, row)) for row in recorded["obs"]))
    np.testing.assert_allclose(np.array(actions.split(), float), recorded["action"][:, 0], rtol=0, atol=5e-5)
    assert -200 < float(run(program).split()[-1]) < -100
