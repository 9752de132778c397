"""The C built for Windows and run under Wine, and how `verify` calls a compiler there."""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rebuild
from rebuild.errors import ExportError
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.writers.c import runner, toolchain
from tests.support.batch_program import batch_program
from tests.support.c_builds import PROGRAMS, STRICT, need, run, width_flags, written
from tests.support.kernel_policies import POLICIES
from tests.support.paths import EXAMPLES

GCC, GXX, OBJDUMP = (f"x86_64-w64-mingw32-{tool}" for tool in ("gcc", "g++", "objdump"))


def summing(*keys):
    builder = Builder()
    first, *others = (builder.observation("float32", (2,), ports.Box(-1, 1), key=key) for key in sorted(keys))
    return builder.finish(sum(others, first))


def build(folder, program, compiler, *flags, main=PROGRAMS / "self_test.c"):
    need(compiler)
    sources = folder / "policy.c", main
    run(compiler, *STRICT, *flags, f"-I{folder}", *sources, "-o", program)
    return program


@pytest.mark.slow
def test_every_op_builds_without_a_warning(folders, tmp_path):
    build(folders["every_op"], tmp_path / "program.exe", GCC, "-std=c99")


@pytest.mark.slow
def test_the_headers_can_follow_windows_h(tmp_path):
    need(GCC, GXX)
    keys = [
        "near",
        "far",
        "small",
        "min",
        "max",
        "interface",
        "pascal",
        "ERROR",
        "IN",
        "DELETE",
        "load_image",
    ]
    folder = written(summing(*keys), tmp_path / "c")
    for compiler, language, header in ((GCC, "-xc", "policy.h"), (GXX, "-xc++", "policy.hpp")):
        text = f'#include <windows.h>\n#include "{header}"\n'
        run(compiler, *STRICT, f"-I{folder}", "-fsyntax-only", language, "-", input=text)


@pytest.fixture(scope="module")
def wine():
    """Runs a program in a Windows of its own, which takes ten seconds and 700 MB to set up."""
    need("wine", "wineserver")
    with tempfile.TemporaryDirectory() as prefix:
        # Without these, Wine would fetch Mono and Gecko, add to the user's menus, and wait after a crash.
        disabled = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
        env = os.environ | {"WINEPREFIX": prefix, "WINEDLLOVERRIDES": disabled, "WINEDEBUG": "-all"}
        try:
            # Wine's services outlive the first program, and would hold its pipes open.
            subprocess.run(["wineserver", "--persistent=60"], env=env, check=True)
            subprocess.run(["wine", "wineboot"], env=env, check=True, timeout=300)
            yield lambda program: run("wine", program, env=env)
        finally:
            for request in ("--kill", "--wait"):
                subprocess.run(["wineserver", request], env=env)


@pytest.mark.ci_only
@pytest.mark.parametrize(
    ("policy", "compiler", "width", "flags"),
    [
        ("every_op", GCC, "dispatch", "-std=c99 -O2"),
        ("every_op", GCC, "avx2", "-std=c99 -O0"),
        ("tuned", GCC, "dispatch", "-std=c99 -O2"),
        ("tuned", GCC, "avx2", "-std=c99 -O2"),
        ("convolutions", GCC, "avx2", "-std=c99 -O2"),
        ("typical", GCC, "portable", "-std=c99 -O2"),
        ("typical", GXX, "avx2", "-x c++ -std=c++17 -O2 -static"),
    ],
)
def test_the_self_test_and_a_batch_pass_under_wine(folders, tmp_path, wine, policy, compiler, width, flags):
    flags = "-DREBUILD_BATCH", *flags.split(), *width_flags(width)
    main = batch_program(POLICIES[policy](), tmp_path / "main.c")
    program = build(folders[policy], tmp_path / "program.exe", compiler, *flags, main=main)
    wine(program)
    # gcc aligns Windows' stack to 16 bytes only, so with one of these a pass would be luck.
    moves = re.findall(r"vmov(?:aps|apd|dqa) .*", run(OBJDUMP, "-d", program))
    assert [move for move in moves if "%ymm" in move and re.search(r"\(%r[sb]p", move)] == []


@pytest.mark.ci_only
def test_the_cmake_example_balances_the_pendulum_under_wine(tmp_path, wine):
    need("cmake", GCC, GXX)
    rebuild.extract(EXAMPLES / "sbx_td3.zip").export(tmp_path / "policy_c", "c")
    settings = [f"-DPOLICY_C={tmp_path / 'policy_c'}", "-DCMAKE_SYSTEM_NAME=Windows"]
    flags = " ".join(STRICT)
    env = os.environ | {"CC": GCC, "CXX": GXX, "CFLAGS": flags, "CXXFLAGS": flags, "LDFLAGS": "-static"}
    run("cmake", "-S", EXAMPLES / "pendulum", "-B", tmp_path / "build", *settings, env=env)
    run("cmake", "--build", tmp_path / "build", "--target", "pendulum_c")
    assert -200 < float(wine(tmp_path / "build" / "pendulum_c.exe").split()[-1]) < -100


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Compiles and loads a small policy as the runner does on Windows."""
    monkeypatch.setattr(toolchain, "IS_WINDOWS", True)
    monkeypatch.setattr(toolchain, "weakref", mock.Mock())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CFLAGS", "-O0 -DREBUILD_PORTABLE")
    graph = summing("a", "b")
    header = written(graph, tmp_path / "my policy") / "policy.h"
    return lambda: runner.CompiledPolicy(graph, header)


@pytest.mark.parametrize(
    ("program", "cc", "first"),
    [
        (r"C:\mingw\gcc.exe", r"C:\mingw\gcc.exe -m64", ["-m64"]),
        (r"C:\Program Files\gcc.exe", r"C:\Program Files\gcc.exe", []),
        (r"C:\Program Files\gcc.exe", r'"C:\Program Files\gcc.exe" -m64', ["-m64"]),
        ("gcc", "gcc -I include/CL", ["-I", "include/CL"]),
        ("gcc", "", []),
        ("clang", " ", []),
    ],
)
def test_the_compiler_gets_its_paths_whole(start, tmp_path, monkeypatch, program, cc, first):
    """Here a backslash is a letter like any other, so such a path can be the name of a file on PATH."""
    Path(program).write_text('#!/bin/sh\nprintf "%s\\n" "$@" > arguments\nexit 1\n')
    Path(program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", cc)
    monkeypatch.setenv("CFLAGS", r'-I\\server\share -I"C:\My Files\"')
    with pytest.raises(ExportError, match="does not compile"):
        start()
    expected = [*first, "-std=c99", r"-I\\server\share", "-IC:\\My Files\\"]
    assert Path("arguments").read_text().splitlines()[: len(expected)] == expected


@pytest.mark.parametrize("cc", ["cl", "CL.EXE /nologo", "sccache clang-cl", r'"C:\Visual Studio\cl.exe"'])
def test_msvc_is_refused_by_name(start, monkeypatch, cc):
    monkeypatch.setenv("CC", cc)
    with pytest.raises(ExportError, match="takes MSVC's options"):
        start()


# In place of Microsoft's headers there are empty ones, and the functions of its libraries stay unresolved.
MICROSOFT = "--target=x86_64-pc-windows-msvc -fuse-ld=lld -nostdlib -Wl,/noentry,/force:unresolved -I."


@pytest.mark.parametrize("cc", [GCC, f"clang {MICROSOFT} -Wno-implicit-function-declaration"])
def test_the_dll_exports_what_the_runner_calls(start, monkeypatch, cc):
    need(cc.split()[0], "lld-link", OBJDUMP)
    Path("math.h").touch()
    Path("string.h").touch()

    def exports(library):
        names = re.findall(r"\[ *\d+\] (\w+)$", run(OBJDUMP, "-p", library), re.M)
        return mock.MagicMock(
            _handle=0, **{"__getitem__.side_effect": dict.fromkeys(names, lambda: 1).__getitem__}
        )

    monkeypatch.setenv("CC", cc)
    monkeypatch.setattr(ctypes, "CDLL", exports)
    start()


def test_the_dll_is_unloaded_and_deleted_at_exit(start, tmp_path, monkeypatch):
    need("cc")
    monkeypatch.setenv("CC", "cc -fPIC")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loaded, load, unlink = {}, ctypes.CDLL, os.unlink

    def windows_load(path):
        if path == "kernel32":
            return mock.Mock(FreeLibrary=lambda handle: loaded.pop(handle.value))
        library = load(path)
        loaded[library._handle] = Path(path).name
        return library

    def windows_unlink(path, **settings):
        if Path(path).name in loaded.values():
            raise OSError("The library is loaded")
        unlink(path, **settings)

    monkeypatch.setattr(ctypes, "CDLL", windows_load)
    monkeypatch.setattr(os, "unlink", windows_unlink)
    assert start()([np.float32([[1, 2]])] * 2)[0].tolist() == [[2, 4]]
    assert list(tmp_path.glob("*/*.dll"))
    _, at_exit, *arguments = toolchain.weakref.finalize.call_args.args
    assert toolchain.weakref.finalize.return_value.atexit
    at_exit(*arguments)
    assert os.listdir(tmp_path) == ["my policy"]
