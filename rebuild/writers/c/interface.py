"""The names and arguments by which a program calls the policy."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rebuild.errors import OptionError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, NEXT_STATE, Input, Port
from rebuild.writers.c.literals import C_TYPES
from rebuild.writers.names import Namer

_SUFFIXES = ("t", "act", "reset", "self_test", "batch_t", "act_batch")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_LONGEST_NAME = 48

STATE = "p->state"
"""How a step names the state."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The keywords of C and C++, and words that compilers and common headers define as macros.
_RESERVED = _words("""
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit continue contract_assert decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if
    inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
    typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
    assert complex emit errno far i386 imaginary interface linux math_errhandling mips near noreturn pascal
    signals slots small sparc std stderr stdin stdout sun unix vector
""")

# NAME.h would hide one of the system's headers, or NAME_t is one of its types.
_SYSTEM_NAMES = _words("""
    alloca arm_neon ctype dirent dlfcn emmintrin endian fcntl features fenv immintrin inttypes iso646
    libintl limits locale malloc math memory mm_malloc mmintrin newlib poll pthread sched semaphore setjmp
    signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings syscall tgmath threads
    time uchar unistd wasm_simd128 wchar wctype windows xmmintrin
    blkcnt blksize caddr clock clockid daddr dev div error fpos fsblkcnt fsfilcnt fsid gid id ino intmax
    intptr key ldiv lldiv loff max_align mbstate mode nlink off pid ptrdiff quad sig sig_atomic sigset size
    socklen ssize stack suseconds timer uid uintmax uintptr useconds wctrans wint
""")
_SYSTEM_PATTERN = re.compile(r"(u_?)?(int|float|bfloat|poly|char)(_fast|_least)?\d+(x\d+)*|pthread_.*")
_CMAKE_TARGETS = _words("all clean edit_cache help install package preinstall rebuild_cache test")


@dataclass(frozen=True)
class Argument:
    port: Port
    name: str
    """The argument's name in the header."""
    private_name: str
    """Its name in the source, where a prefix keeps it apart from kernels and constants."""

    @property
    def c_type(self) -> str:
        return C_TYPES[self.port.dtype]

    @property
    def qualifier(self) -> str:
        # The batched call updates the state in place.
        return "const " if isinstance(self.port, Input) and self.port.role != "state" else ""

    def declaration(self, name: str) -> str:
        return f"{self.qualifier}{self.c_type} *{name}"


class Function(NamedTuple):
    """One of the functions that a program may call."""

    result: str
    name: str
    parameters: str
    arguments: str
    """The parameters' names, as a call that hands them on."""


class Interface:
    """`inputs` and `outputs` are the pointers that NAME_act takes. The state is not among them."""

    def __init__(self, graph: Graph, name: str) -> None:
        _check_name(name)
        self.name, self.noise = name, graph.noise
        self._functions = [f"{name}_{suffix}" for suffix in _SUFFIXES]
        if graph.noise:
            self._functions.append(f"{name}_draw_noise")
        self._public = Namer(["p", "state", NEXT_STATE, *self._functions])
        self._private = Namer(self._functions)
        taken = {"action_mask", "state", NEXT_STATE, *(port.name for port in graph.outputs)}
        # Outputs choose their names first, so that in a clash the observation's key gives way.
        self.outputs = [self._argument(p, "out", set()) for p in graph.outputs if p.name != NEXT_STATE]
        others = [self._argument(port, "obs", set()) for port in (graph.mask, graph.noise) if port]
        taken |= {argument.name for argument in others}
        self.inputs = [*(self._argument(port, "obs", taken) for port in graph.observations), *others]
        state = [Argument(graph.state, "state", "state")] if graph.state else []
        self.batch_arguments = [*self.inputs, *state, *self.outputs]
        """The arrays that NAME_act_batch takes."""
        # These choose last, so that they take no name from a key of the observation.
        self._batch_names = tuple(map(self._public.fresh, ("b", "count", "errors")))

    @property
    def arguments(self) -> list[Argument]:
        return [*self.inputs, *self.outputs]

    def macro(self, suffix: str) -> str:
        return f"{self.name}_{suffix}".upper()

    def size_macro(self, argument: Argument) -> str:
        return self.macro(f"{argument.name}_size")

    def private_names(self) -> Namer:
        """Hands out further names for the source, which clash with no function or argument."""
        return Namer([*self._functions, *(argument.private_name for argument in self.arguments)])

    def parameters(self, private: bool) -> str:
        declarations = (a.declaration(a.private_name if private else a.name) for a in self.arguments)
        return ", ".join([f"{self.name}_t *p", *declarations])

    def functions(self) -> list[Function]:
        """The public functions, with their parameters named as in the source."""
        name, memory = self.name, f"{self.name}_t *p"
        draw_noise = Function("void", f"{name}_draw_noise", "uint64_t *seed, float *noise", "seed, noise")
        return [
            Function("void", f"{name}_reset", memory, "p"),
            Function("int", f"{name}_act", self.parameters(private=True), self.private_arguments()),
            *([draw_noise] if self.noise else []),
            Function("int", f"{name}_self_test", memory, "p"),
        ]

    def private_arguments(self) -> str:
        return ", ".join(["p", *(argument.private_name for argument in self.arguments)])

    def batch_function(self, private: bool) -> Function:
        memory, count, errors = ("b", "count", "errors") if private else self._batch_names
        parameters = (
            f"{self.name}_batch_t *{memory}, size_t {count}, {self.batch_arrays(private)}, int *{errors}"
        )
        arguments = ", ".join(["b", "count", *self.batch_array_names(), "errors"])
        return Function("int", f"{self.name}_act_batch", parameters, arguments)

    def batch_arrays(self, private: bool) -> str:
        return ", ".join(a.declaration(a.private_name if private else a.name) for a in self.batch_arguments)

    def batch_array_names(self) -> list[str]:
        return [argument.private_name for argument in self.batch_arguments]

    def in_row(self, argument: Argument, row: str) -> str:
        """The pointer to one row of an array of a batch. An output that is not wanted stays NULL."""
        pointer = f"{argument.private_name} + {row} * {argument.port.type.size}"
        return f"{argument.private_name} ? {pointer} : NULL" if self.is_optional(argument) else pointer

    def row_arguments(self, row: str) -> str:
        return ", ".join(self.in_row(argument, row) for argument in self.batch_arguments)

    def is_optional(self, argument: Argument) -> bool:
        return any(argument is further for further in self.outputs[1:])

    def _argument(self, port: Port, prefix: str, taken: set[str]) -> Argument:
        word = "_".join(re.findall(r"[a-z0-9]+", port.name.lower()))[:_LONGEST_NAME].rstrip("_")
        prefixed = f"{prefix}_{word}".rstrip("_")
        is_taken = word in _RESERVED or word in taken or word == "p" or word.endswith("_t")
        unusable = is_taken or not word[:1].isalpha()
        is_fixed = port.role != "entry" if isinstance(port, Input) else port.name == ACTION
        public = self._public.fresh(prefixed if unusable else word)
        return Argument(port, public, self._private.fresh(word if is_fixed else prefixed))


def _check_name(name: str) -> None:
    advice = "Choose a --name such as walker or arm_left."
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        problem = (
            f"The name {name!r} cannot start C identifiers: it must be up to {_LONGEST_NAME} ASCII "
            "letters and digits, a letter first, with single underscores between them."
        )
        raise OptionError(problem, advice)
    # In any case of letters, since some file systems ignore it.
    word = name.lower()
    if word in _RESERVED | _SYSTEM_NAMES | _CMAKE_TARGETS or _SYSTEM_PATTERN.fullmatch(word):
        raise OptionError(f"The name {name!r} clashes with one that C, C++ or CMake reserves.", advice)
