"""Compiles a folder that `rebuild c` wrote, and calls it through ctypes."""

import atexit
import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from rebuild.checking.actors import MissingRuntimeError
from rebuild.errors import ExportError, InputError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.output import IS_WINDOWS

_FINGERPRINT = re.compile(rb'^#define \w+_FINGERPRINT "([0-9a-f]{64})"', re.MULTILINE)
_PROBLEMS = {1: "An input or a result holds NaN.", 2: "An index is out of range."}


class PolicyHeader(NamedTuple):
    """One policy in a folder."""

    header: Path
    fingerprint: str
    """The fingerprint of the bundle that the policy came from."""


def exports_in(folder: Path) -> list[PolicyHeader]:
    """The policies in a folder. There are several if they were written with different names."""
    headers = filter(Path.is_file, sorted(folder.glob("*.h")))
    found = ((path, _FINGERPRINT.search(path.read_bytes())) for path in headers)
    return [PolicyHeader(header, match[1].decode()) for header, match in found if match]


class CompiledPolicy:
    """A `checking.actors.Runner`, built with $CC and $CFLAGS.

    `graph` gives the sizes of the arguments, so compare fingerprints first. A row on which the policy does
    not act raises InputError.
    """

    def __init__(self, graph: Graph, header: Path) -> None:
        self.graph = graph
        self._act, self._reset, self._self_test, words = _compile(header)
        self.memory = np.zeros(words(), np.float32)
        """The NAME_t. It starts with the state."""

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        graph = self.graph
        inputs = [_as_c(feed) for feed in feeds]
        states = inputs.pop() if graph.state else None
        results = [_as_c(np.zeros((len(feeds[0]), *port.shape), port.dtype)) for port in graph.outputs]
        outputs = [
            result for port, result in zip(graph.outputs, results, strict=True) if port.name != NEXT_STATE
        ]
        for row in range(len(feeds[0])):
            if states is not None:
                self.memory[: states.shape[1]] = states[row]
            if status := self.act(*(array[row : row + 1] for array in inputs + outputs)):
                raise InputError(f"The C policy did not act on row {row}. {_PROBLEMS.get(status, '')}")
            if states is not None:
                results[-1][row] = self.memory[: states.shape[1]]
        return [result.astype(port.dtype) for port, result in zip(graph.outputs, results, strict=True)]

    def act(self, *arrays: Array) -> int:
        """One call of NAME_act, with contiguous arrays of its C types."""
        return int(self._act(*(ctypes.c_void_p(array.ctypes.data) for array in (self.memory, *arrays))))

    def reset(self) -> None:
        self._reset(ctypes.c_void_p(self.memory.ctypes.data))

    def self_test(self) -> int:
        """The result of NAME_self_test, which is 0 if it passes."""
        return int(self._self_test(ctypes.c_void_p(self.memory.ctypes.data)))


def _as_c(array: Array) -> Array:
    if array.dtype != np.int64:
        return np.ascontiguousarray(array)
    narrow = array.astype(np.int32, order="C")
    if not np.array_equal(narrow, array):
        raise InputError("An integer does not fit the 32 bits that the C policy takes.")
    return narrow


def _compile(header: Path) -> list[Callable[..., int]]:
    """The three public functions, and one that gives the size of NAME_t in floats."""
    source, name = header.absolute().with_suffix(".c"), header.stem
    functions = (f"{name}_act", f"{name}_reset", f"{name}_self_test", "rebuild_words")
    # clang with Microsoft's libraries exports only what it is told to. MinGW exports everything.
    exports = "".join(f'#pragma comment(linker, "/export:{function}")\n' for function in functions)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        probe, library = Path(scratch, "probe.c"), Path(scratch, "policy.dll" if IS_WINDOWS else "policy.so")
        probe.write_text(
            f'#include "{header.name}"\n#ifdef _MSC_VER\n{exports}#endif\nint rebuild_words(void);\n'
            f"int rebuild_words(void) {{ return (int)(sizeof({name}_t) / sizeof(float)); }}\n"
        )
        _build(source, probe, library)
        try:
            # A library linked with -Ofast makes the thread that loads it flush small numbers to zero.
            with ThreadPoolExecutor(1) as other_thread:
                loaded = other_thread.submit(ctypes.CDLL, str(library)).result()
            if IS_WINDOWS:
                atexit.register(_unload_and_delete, loaded, scratch)
            return [loaded[function] for function in functions]
        except (OSError, AttributeError) as error:
            advice = "Check that CC and CFLAGS build for this machine, or run `rebuild c` again."
            raise ExportError(f"Could not load the compiled {source.name}: {error}.", advice) from None


def _build(source: Path, probe: Path, library: Path) -> None:
    compiler, flags = _compiler(), _words(os.environ.get("CFLAGS", "-O2"))
    options = ["-std=c99", *flags, "-shared", "-iquote", str(source.parent), "-o", str(library)]
    # Windows needs neither of these flags, and clang with Microsoft's libraries refuses both.
    posix_only = [] if IS_WINDOWS else ["-fPIC", "-lm"]
    try:
        command = [*compiler, *options, str(source), str(probe), *posix_only]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        problem = f"Could not run the C compiler {' '.join(compiler)}: {error.strerror}."
        raise MissingRuntimeError(problem, "Install gcc or clang, or name a compiler in CC.") from None
    if built.returncode:
        lines = built.stderr.splitlines() or [f"status {built.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        advice = "Check CC and CFLAGS, or run `rebuild c` again."
        raise ExportError(f"{source} does not compile: {cause}", advice)


def _compiler() -> list[str]:
    given = os.environ.get("CC", "").strip() or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    # A program's path needs no quotes, even with spaces in it.
    words = [given] if shutil.which(given) else _words(given)
    programs = takewhile(lambda word: not word.startswith("-"), words)
    if any(PureWindowsPath(word).stem.lower() in ("cl", "clang-cl") for word in programs):
        raise ExportError(
            f"CC is {given}, which takes MSVC's options. rebuild can only run gcc or clang.",
            "Set CC to one of those. To check a build by MSVC, call the self-test from your own program.",
        )
    return words


def _words(text: str) -> list[str]:
    """Split as a shell does, except that on Windows a backslash is part of a path."""
    try:
        return shlex.split(text.replace("\\", "\\\\") if IS_WINDOWS else text)
    except ValueError as error:
        raise ExportError(f"Could not read CC and CFLAGS: {error}.", "Mend their quotes.") from None


def _unload_and_delete(library: ctypes.CDLL, folder: str) -> None:
    """Windows cannot delete a library while it is loaded."""
    ctypes.CDLL("kernel32").FreeLibrary(ctypes.c_void_p(library._handle))
    shutil.rmtree(folder, ignore_errors=True)
