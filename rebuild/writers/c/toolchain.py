"""Builds C with the system's compiler, which $CC and $CFLAGS may choose, and loads it into this process."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from rebuild.checking.actors import MissingRuntimeError
from rebuild.errors import ExportError
from rebuild.output import IS_WINDOWS

_INSTALL = (
    "Install gcc or clang: `apt install gcc` on Debian or Ubuntu, `xcode-select --install` on macOS, "
    "or MinGW-w64 on Windows. Or name a compiler in CC."
)


def given_flags() -> list[str]:
    """The flags of the user's own build."""
    return _words(os.environ.get("CFLAGS", "-O2"))


def fastest_flags() -> list[str]:
    """The flags for code that only this process runs. Those of $CFLAGS come later, and so win."""
    given = given_flags()
    # On Windows gcc can misalign the stack for AVX. Elsewhere one vector width compiles sooner than three.
    is_x86 = platform.machine() == "x86_64" and not IS_WINDOWS
    native = ["-march=native"] if is_x86 and not any(flag.startswith("-m") for flag in given) else []
    return ["-O2", *native, *given, "-fno-fast-math"]


def load(
    source: Path, glue: str, functions: Sequence[str], flags: Sequence[str], advice: str
) -> list[Callable[..., int]]:
    """These functions of a policy's source, and of the C text `glue`, which can include its header.

    The library is unloaded when the last of them is dropped. `advice` follows a failure.
    """
    # clang with Microsoft's libraries exports only what it is told to. MinGW exports everything.
    exports = "".join(f'#pragma comment(linker, "/export:{function}")\n' for function in functions)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        glue_file = Path(scratch, "glue.c")
        library = Path(scratch, "policy.dll" if IS_WINDOWS else "policy.so")
        glue_file.write_text(f"{glue}#ifdef _MSC_VER\n{exports}#endif\n")
        _build(source, glue_file, library, flags, advice)
        try:
            loaded = _opened(library)
        except OSError as error:
            problem = f"Could not load the compiled {source.name}: {error}."
            raise ExportError(problem, f"Programs must be able to run from TMPDIR. {advice}") from None
    # At exit another thread may still be inside it, so then it is unloaded only to be deleted.
    weakref.finalize(loaded, _unload, loaded._handle, scratch).atexit = IS_WINDOWS
    try:
        return [loaded[function] for function in functions]
    except AttributeError as error:
        raise ExportError(f"Could not load the compiled {source.name}: {error}.", advice) from None


def _opened(library: Path) -> ctypes.CDLL:
    """In a thread of its own, which a library linked with -Ofast may make flush small numbers to zero.

    A thread pool would refuse the work once the main thread has returned.
    """
    outcome: Future[ctypes.CDLL] = Future()

    def open_library() -> None:
        try:
            outcome.set_result(ctypes.CDLL(str(library)))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=open_library).start()
    return outcome.result()


def _build(source: Path, glue: Path, library: Path, flags: Sequence[str], advice: str) -> None:
    compiler = _compiler()
    options = ["-std=c99", *flags, "-shared", "-iquote", str(source.parent), "-o", str(library)]
    # Windows needs neither of these flags, and clang with Microsoft's libraries refuses both.
    posix_only = [] if IS_WINDOWS else ["-fPIC", "-lm"]
    try:
        command = [*compiler, *options, str(source), str(glue), *posix_only]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        problem = f"Could not run the C compiler {' '.join(compiler)}: {error.strerror}."
        raise MissingRuntimeError(problem, _INSTALL) from None
    if built.returncode:
        lines = built.stderr.splitlines() or [f"status {built.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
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


def _unload(handle: int, folder: str) -> None:
    if IS_WINDOWS:
        # Windows cannot delete a library while it is loaded.
        ctypes.CDLL("kernel32").FreeLibrary(ctypes.c_void_p(handle))
        shutil.rmtree(folder, ignore_errors=True)
    else:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
