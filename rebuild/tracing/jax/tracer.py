"""Traces JAX code on one sample with `make_jaxpr`, and lowers the record to values."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np

from rebuild import limits
from rebuild.compose import activations, arithmetic
from rebuild.errors import GraphError, NoRule, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, stack
from rebuild.passes.simplify import simplify
from rebuild.tracing import refusals, threads
from rebuild.tracing.jax import rules
from rebuild.tracing.jax.nnx_clones import Clones
from rebuild.tracing.jax.rules import as_operand

JaxFunction = Callable[..., Sequence[Any]]

_CALLS = {
    "jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2", "custom_jvp_call",
    "custom_vjp_call", "custom_vjp_call_jaxpr",
}  # fmt: skip
_RANDOM = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform", "threefry2x32"}
_BATCH_NORMS = {
    "equinox.nn": "BatchNorm", "flax.linen": "BatchNorm", "flax.nnx": "BatchNorm",
    "sbx.common.jax_layers": "BatchRenorm",
}  # fmt: skip
_ACTIVATIONS_FILE = inspect.getfile(jax.nn.gelu)
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    name: getattr(activations, name)
    for name in ("celu", "elu", "leaky_relu", "log_sigmoid", "mish", "relu6", "selu", "softplus")
} | {"hard_tanh": activations.hardtanh}


def trace(function: JaxFunction, inputs: Sequence[Value], examples: Sequence[Array]) -> list[Value]:
    """What `function` computes from `inputs`, which hold as many elements as the examples that it takes.

    Floating-point results are float32, and the others int64.
    """
    clones = Clones()
    changes: list[tuple[str, Any, Any]] = []

    def watched(*arrays: Any) -> list[Any]:
        with clones.standing_in():
            results = list(function(*arrays))
        changes.extend(clones.changes())
        return [*(new for *_, new in changes), *results]

    with _refusing(), threads.sparing_global_generators(refuse=True):
        record = jax.make_jaxpr(watched)(*examples)
    with refusals.running_our_code():
        sources = [x.cast("float32").reshape(*like.shape) for x, like in zip(inputs, examples, strict=True)]
        lowered = _Lowering().run(record, sources)
        if refused := [result for result in lowered[::-1] if isinstance(result, UnsupportedError)]:
            raise refused[0]
        for (name, old, _), new in zip(changes, lowered, strict=False):
            # `nnx.jit` replaces every array, mostly by an equal one.
            if isinstance(new, Value) or not (old is None or np.array_equal(old, new)):
                raise refusals.hidden_state(name, "")
        results = [
            as_operand(result) if "float" in kind.dtype.name else as_operand(result).cast("int64")
            for result, kind in list(zip(lowered, record.out_avals, strict=True))[len(changes) :]
        ]
        return simplify(results, {x: x for x in inputs})


def runner(function: JaxFunction) -> Callable[..., list[Array]]:
    """`function` as JAX runs it, on NumPy arrays."""
    clones = Clones()

    # A new function object, or JAX would reuse the very trace that is to be checked.
    @jax.jit  # type: ignore[untyped-decorator]
    def compiled(*arrays: Any) -> Sequence[Any]:
        with clones.standing_in():
            results = function(*arrays)
            # These clones are fresh too, so only a second call shows a change from call to call.
            return function(*arrays) if clones.are_in_use() else results

    def run(*arrays: Array) -> list[Array]:
        with _refusing(), jax.default_matmul_precision("float32"):
            return [np.asarray(result) for result in compiled(*arrays)]

    return run


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Turns the errors by which JAX and Flax stop a trace into refusals."""
    errors, flax = jax.errors, sys.modules.get("flax.errors")
    mutations = (flax.ModifyScopeVariableError, flax.TraceContextError) if flax else ()
    try:
        yield
    except errors.UnexpectedTracerError as error:
        raise refusals.hidden_state("an array of an earlier call", _line_of(error)) from error
    except mutations as error:
        if _in_batch_norm(frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise refusals.batch_statistics(_line_of(error)) from error
        raise refusals.hidden_state("a Flax variable", _line_of(error)) from error
    except errors.TracerArrayConversionError as error:
        raise refusals.detour("numpy.asarray", _line_of(error)) from error
    except errors.NonConcreteBooleanIndexError as error:
        raise refusals.dynamic_shape("indexing by a mask", _line_of(error)) from error
    except (errors.ConcretizationTypeError, errors.TracerIntegerConversionError) as error:
        op = "bool" if isinstance(error, errors.TracerBoolConversionError) else "a Python number"
        raise refusals.branch(op, _line_of(error)) from error


def _line_of(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    return refusals.users_line((frame.filename, frame.lineno or 0) for frame in frames)


def _line(equation: Any) -> str:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return refusals.users_line((frame.file_name, frame.line_num) for frame in frames)


def _in_batch_norm(codes: Iterable[CodeType]) -> bool:
    """Whether a stack passes through a batch norm."""
    classes = [getattr(sys.modules.get(module), name, None) for module, name in _BATCH_NORMS.items()]
    calls = [inspect.unwrap(kind.__call__).__code__ for kind in classes if kind is not None]
    return any(code is call for code in codes for call in calls)


def _takes_batch_statistics(equation: Any) -> bool:
    if equation.primitive.name != "reduce_sum" or equation.source_info.traceback is None:
        return False
    return _in_batch_norm(equation.source_info.traceback.raw_frames()[0])


class _Lowering:
    """Each variable is an array if it is a constant, a value, or the refusal to raise if it is needed."""

    def __init__(self) -> None:
        self._steps = 0

    def run(self, program: Any, arguments: Sequence[Any], line: str = "") -> list[Any]:
        jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        known |= dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Any:
            is_literal = hasattr(variable, "val")
            return np.asarray(variable.val, variable.aval.dtype) if is_literal else known[variable]

        for equation in jaxpr.eqns:
            self._count()
            # JAX keeps the trace of a jitted function, with the stack of whoever called it first.
            here = line if _is_jax_own(jaxpr) else _line(equation) or line
            try:
                results = self._equation(equation, [read(variable) for variable in equation.invars], here)
            except (NoRule, GraphError) as error:
                refusal = refusals.unknown_op(equation.primitive.name, here, str(error))
                results = [refusal] * len(equation.outvars)
            known |= dict(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _count(self) -> None:
        self._steps += 1
        if self._steps > limits.NODES:
            problem = f"The policy takes more than {limits.NODES:,} operations, which is the limit."
            raise UnsupportedError(problem)

    def _equation(self, equation: Any, args: list[Any], line: str) -> list[Any]:
        name, settings, count = equation.primitive.name, equation.params, len(equation.outvars)
        if name in ("swap", "addupdate"):
            # Folding it would write to the user's array.
            raise refusals.hidden_state("a write to a jax.Ref", line)
        if name in _CALLS:
            inner = next(settings[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in settings)
            return _activation(inner, args) or self.run(inner, args, line)
        if name in ("scan", "while", "cond"):
            results: list[Any] = getattr(self, f"_{name}")(args, line, **settings)
            return results
        if refused := [arg for arg in args if isinstance(arg, UnsupportedError)]:
            return refused[:1] * count
        if _takes_batch_statistics(equation):
            return [refusals.batch_statistics(line)] * count
        if name in _RANDOM:
            return [refusals.sampling(name, line)] * count
        if name.endswith(("callback", "debug_print")):
            return [refusals.detour(name, line)] * count
        kinds = [variable.aval for variable in equation.outvars]
        if all(0 in kind.shape for kind in kinds):
            return [np.zeros(kind.shape, kind.dtype) for kind in kinds]
        if not any(isinstance(arg, Value) for arg in args):
            folded = equation.primitive.bind(*args, **settings)
            return list(folded) if equation.primitive.multiple_results else [folded]
        for kind in kinds:
            arithmetic.check_type(kind.dtype.name)
        return [_fitted(*pair) for pair in zip(rules.lower(equation, args), kinds, strict=True)]

    def _cond(self, args: list[Any], line: str, branches: Sequence[Any], **rest: Any) -> list[Any]:
        index, *operands = args
        if isinstance(index, Value | UnsupportedError):
            return [_decision_refusal(index, "cond", line)] * len(branches[0].out_avals)
        return self.run(branches[int(index)], operands, line)

    def _while(
        self,
        args: list[Any],
        line: str,
        cond_jaxpr: Any,
        cond_nconsts: int,
        body_jaxpr: Any,
        body_nconsts: int,
    ) -> list[Any]:
        fixed = cond_nconsts + body_nconsts
        carried = args[fixed:]
        while True:
            self._count()
            (again,) = self.run(cond_jaxpr, args[:cond_nconsts] + carried, line)
            if isinstance(again, Value | UnsupportedError):
                return [_decision_refusal(again, "while_loop", line)] * len(carried)
            if not again:
                return carried
            carried = self.run(body_jaxpr, args[cond_nconsts:fixed] + carried, line)

    def _scan(
        self, args: list[Any], line: str, jaxpr: Any, length: int, reverse: bool, **settings: Any
    ) -> list[Any]:
        constants, carried, sequences = _scan_arguments(args, settings)
        rows = []
        for step in range(length)[:: -1 if reverse else 1]:
            self._count()
            current = [_row(sequence, step) for sequence in sequences]
            results = self.run(jaxpr, constants + carried + current, line)
            rows.append(results[len(carried) :])
            carried = results[: len(carried)]
        return carried + [_stacked(column) for column in zip(*rows[:: -1 if reverse else 1], strict=True)]


def _scan_arguments(args: list[Any], settings: dict[str, Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry and the sequences. JAX 0.11 holds their counts in a tree."""
    if "ft_in" in settings:
        constants, carried, _ = map(len, settings["ft_in"].unpack())
    else:
        constants, carried = settings["num_consts"], settings["num_carry"]
    return args[:constants], args[constants : constants + carried], args[constants + carried :]


def _decision_refusal(decision: Value | UnsupportedError, op: str, line: str) -> UnsupportedError:
    return refusals.branch(op, line) if isinstance(decision, Value) else decision


def _row(sequence: Any, step: int) -> Any:
    if isinstance(sequence, UnsupportedError):
        return sequence
    return sequence.select(step) if isinstance(sequence, Value) else sequence[step]


def _stacked(rows: Sequence[Any]) -> Any:
    if refused := [row for row in rows if isinstance(row, UnsupportedError)]:
        return refused[0]
    if any(isinstance(row, Value) for row in rows):
        return stack([as_operand(row) for row in rows])
    return jax.numpy.stack(rows)


def _source(jaxpr: Any) -> tuple[str, str]:
    """The name and the `file:line` of the function that was traced."""
    name, _, place = (getattr(jaxpr.debug_info, "func_src_info", None) or "").partition(" at ")
    return name, place


def _is_jax_own(jaxpr: Any) -> bool:
    return _source(jaxpr)[1].startswith(jax.__path__[0])


def _activation(program: Any, args: list[Any]) -> list[Value]:
    """One of JAX's own activations, known by its file: a user's function may have the same name."""
    name, place = _source(getattr(program, "jaxpr", program))
    is_known = name in _ACTIVATIONS and place.startswith(f"{_ACTIVATIONS_FILE}:")
    if not is_known or len(program.out_avals) != 1:
        return []
    x, *settings = args
    are_numbers = not any(isinstance(arg, Value | UnsupportedError) or np.ndim(arg) for arg in settings)
    if not (isinstance(x, Value) and are_numbers):
        return []
    return [_ACTIVATIONS[name](x, *map(float, settings))] if program.out_avals[0].dtype == np.float32 else []


def _fitted(value: Value, kind: Any) -> Any:
    value = value.cast("float32").reshape(*kind.shape)
    return value if value.array is None else value.array.astype(kind.dtype)
