"""A pickle machine that builds plain data and records, and calls nothing."""

import io
import pickletools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rebuild import limits
from rebuild.containers.arrays import unboxed
from rebuild.containers.damage import damaged
from rebuild.containers.records import Global, Record, cloudpickle_helper, is_call
from rebuild.containers.repeats import limit_text
from rebuild.errors import CheckpointError

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE "  # noqa: SIM905
    "BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8".split()
)
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LARGEST_KEY = 64


class _Ordered(dict[Any, Any]):
    """An OrderedDict, on which a state dict also sets an attribute."""


def loads(data: bytes, what: str, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The first pickle in `data`. `what` names it in messages.

    Sets are read as lists, OrderedDicts as dicts and NumPy scalars as numbers. All other classes and objects
    are Globals and Records.
    """
    return load(io.BytesIO(data), what, persistent)


def load_all(data: bytes, what: str) -> Iterator[Any]:
    """Each of several pickles that follow one another."""
    stream, machine = io.BytesIO(data), _Machine(what, None)
    while stream.tell() < len(data):
        yield machine.run(stream)


def load(stream: io.BytesIO, what: str, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle. The stream is in memory, so that a false length prefix cannot allocate anything."""
    return _Machine(what, persistent).run(stream)


def leading_names(head: bytes) -> list[str]:
    """The first texts in the first bytes of a pickle, where its class is named. Empty for other data."""
    names: list[str] = []
    if head[:1] == b"\x80":
        try:
            for opcode, argument, _ in pickletools.genops(head):
                if opcode.name == "GLOBAL" or opcode.name.endswith("BINUNICODE"):
                    names += str(argument).split()
        except (ValueError, OverflowError):
            pass  # The head ends in the middle of the pickle.
    return names


class _Machine:
    def __init__(self, what: str, persistent: Callable[[Any], Any] | None) -> None:
        self.what, self.persistent = what, persistent
        self.budget = limits.PICKLE_OPCODES
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self, stream: io.BytesIO) -> Any:
        self.stack, self.marks, self.memo, before = [], [], {}, self.budget
        start = stream.tell()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Old text opcodes warn of bad escapes.
                for opcode, argument, _ in pickletools.genops(stream):
                    self._spend(1)
                    self._step(opcode.name, argument)
            limits.spend(opcodes=before - self.budget)
            limit_text(self.stack[-1], stream.tell() - start, self.what)
            return self.stack.pop()
        except (ValueError, IndexError, KeyError, TypeError, OverflowError) as error:
            stream.seek(0)
            raise damaged(self.what, f"pickle ({error})", stream.read(64)) from None

    def _unsupported(self, feature: str) -> CheckpointError:
        return CheckpointError(
            f"{self.what} is a pickle with {feature}, which rebuild does not read.",
            "Load it with the program that wrote it, and save it with `torch.save` or plain `pickle.dump`.",
        )

    def _spend(self, work: int) -> None:
        self.budget -= work
        if self.budget < 0:
            problem = f"{self.what} is past the limit of {limits.PICKLE_OPCODES:,} pickle opcodes."
            raise CheckpointError(problem)

    def _step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name == "MEMOIZE":
            self.memo[len(self.memo)] = stack[-1]
        elif name in _LITERALS:
            stack.append(argument)
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self.memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
            self.memo[self._key(argument)] = stack[-1]
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _TUPLES:
            stack.append(tuple(self._pop(_TUPLES[name])))
        elif name == "MARK":
            self.marks.append(stack)
            self.stack = []
        elif name not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            self._compose(name, argument)

    def _compose(self, name: str, argument: Any) -> None:
        made: Any
        match name:
            case "EMPTY_LIST" | "EMPTY_SET":
                made = []
            case "EMPTY_DICT":
                made = {}
            case "TUPLE":
                made = tuple(self._pop_marked())
            case "LIST" | "FROZENSET":
                made = self._pop_marked()
            case "DICT":
                made = self._set_items({}, self._pop_marked())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                elements = self._pop(1) if name == "APPEND" else self._pop_marked()
                made = self.stack.pop()
                _typed(made.elements if isinstance(made, Record) else made, list).extend(elements)
            case "SETITEM" | "SETITEMS":
                pairs = self._pop(2) if name == "SETITEM" else self._pop_marked()
                made = self._set_items(self.stack.pop(), pairs)
            case "GLOBAL":
                made = Global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                made = Global(*(_typed(part, str) for part in self._pop(2)))
            case "REDUCE" | "NEWOBJ":
                made = self._call(*self._pop(2))
            case "NEWOBJ_EX":
                callee, args, kwargs = self._pop(3)
                made = Record(callee, _typed(args, tuple), _typed(kwargs, dict))
            case "BUILD":
                made, state = self._pop(2)
                if is_call(made, "joblib.numpy_pickle", "NumpyArrayWrapper"):
                    raise self._unsupported("joblib's arrays")  # Their bytes follow, amid the opcodes.
                if not isinstance(made, _Ordered):
                    _typed(made, Record).state = state
            case "BINPERSID" if self.persistent:
                made = self.persistent(self.stack.pop())
            case "DUP":
                made = self.stack[-1]
            case "POP" | "POP_MARK":
                self._pop(1) if name == "POP" and self.stack else self._pop_marked()
                return
            case _:
                raise self._unsupported(f"the opcode {name}")
        self.stack.append(made)

    def _call(self, callee: Any, args: Any) -> Any:
        if isinstance(callee, Global) and callee.module.startswith("__torch__") and type(args) is not tuple:
            args = (args,)  # How TorchScript spells a member of an enum.
        record = Record(callee, _typed(args, tuple))
        if is_call(record, "collections", "OrderedDict"):
            pairs = _typed(args[0], list) if args else []
            self._spend(len(pairs))
            return self._set_items(_Ordered(), [part for key, value in pairs for part in (key, value)])
        if is_call(record, "_codecs", "encode") and args[1:] == ("latin1",):
            self._spend(len(args[0]) // 256)
            return _typed(args[0], str).encode("latin1")  # How protocol 2 spells bytes.
        if not args and (is_call(record, "__builtin__", "bytes") or is_call(record, "builtins", "bytes")):
            return b""
        if is_call(record, "copyreg", "_reconstructor") or is_call(record, "copy_reg", "_reconstructor"):
            return Record(args[0])
        if cloudpickle_helper(record) in ("_function_setstate", "_class_setstate"):
            # Code stored by value gets its name from this call, whose result the pickle throws away.
            _typed(args[0], Record).state = args[1]
        return unboxed(record)

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        marked, self.stack = self.stack, self.marks.pop()
        return marked

    def _set_items(self, target: Any, pairs: list[Any]) -> Any:
        items = target.items if isinstance(target, Record) else _typed(target, dict)
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            items[key if type(key) is str else self._key(key)] = value
        return target

    def _key(self, key: Any) -> Any:
        """`key`, or a stand-in for one whose hash could overflow the stack, take years or collide at will."""
        pending, seen = [key], 0
        while pending:
            part = pending.pop()
            if isinstance(part, tuple):
                seen += len(part)
                if seen > _LARGEST_KEY:
                    break
                pending += part
            elif isinstance(part, list | dict | bytearray) or (
                isinstance(part, int) and part.bit_length() > 60
            ):
                break
        else:
            self._spend(seen)
            return key
        self._spend(min(seen, _LARGEST_KEY))
        return Record(None)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}")
    return value
