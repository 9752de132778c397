"""Watches torch code run, and stops it where a trace would silently differ from it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.fx import traceback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rebuild.errors import UnsupportedError
from rebuild.tracing import refusals
from rebuild.tracing.torch import checks, masks, scripts

SHAPE_ONLY = {
    "empty_like", "full_like", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
    "ones_like", "zeros_like",
}  # fmt: skip
"""Ops that take nothing from a tensor but its shape and type."""

_EXITS = {"numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_", "__reduce_ex__"}
_SCALAR_READ = "bool, float or item of a tensor"
_TRACER = f"{__package__}.tracer"


def is_random(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and _by_name(op, args, kwargs).get("training", True)


class Watch:
    """Follows which tensors depend on the inputs, by their storage, over one call after another."""

    def __init__(self) -> None:
        # The storages are held so that their addresses cannot be used again.
        self._data: dict[int, Any] = {}
        self._earlier_data: dict[int, Any] = {}
        self._made: dict[int, Any] = {}
        self._drawn: dict[int, UnsupportedError] = {}
        self._batched: dict[int, UnsupportedError] = {}
        self._refusal: UnsupportedError | None = None
        self._checking_range = False
        self._function = self._last_op = ""

    @contextlib.contextmanager
    def call(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        self._earlier_data |= self._data
        self._data, self._made = storages(inputs), storages(inputs)
        try:
            with scripts.showing_every_read(), _Functions(self), _Ops(self):
                yield
        finally:
            # The code in between may have caught the refusal, or wrapped it in an error of its own.
            if self._refusal is not None:
                raise self._refusal from None

    def run_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _EXITS and not _only_checks():
            self._check_read(refusals.detour, f"Tensor.{name}", args)
        elif name in ("__float__", "__int__") and not _only_checks():
            # The old constructors, such as FloatTensor, ask for these where no op is seen.
            self._check_read(refusals.branch, _SCALAR_READ, args)
        elif name in ("tensor", "as_tensor", "asarray") and args and isinstance(args[0], list | tuple):
            self._check_read(refusals.detour, f"torch.{name} of a list of tensors", args)
        if name == "__getitem__":
            selection = masks.select(args[0], args[1], self._is_data, self._refuse_shape)
            if selection is not None:
                return selection
        elif name == "tensor_split":
            self._check_read(refusals.branch, "the indices of tensor_split", (args[1:], kwargs))
        classes = (*args[1:2], kwargs.get("num_classes", -1))[0] if name == "one_hot" else -1
        self._checking_range = classes != -1 and checks.lets_errors_out(_frames())
        self._function = name
        try:
            return function(*args, **kwargs)
        except ValueError:
            # torch's own objection to a batch norm over one value.
            if name == "batch_norm" and kwargs.get("training"):
                self._refuse(refusals.batch_statistics(_line()))
            raise
        finally:
            self._checking_range, self._function = False, ""

    def run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            kind = refusals.branch if op.name() in ("cond", "while_loop") else refusals.unknown_op
            self._refuse(kind(f"torch's {op.name()}", _line()))
        name, line = op.overloadpacket.__name__, _line()
        read = {} if name in SHAPE_ONLY else storages((args, kwargs))
        written = storages(written_by(op, args, kwargs))
        is_batched = self._is_batch_norm_in_training(name, op, args, kwargs)
        self._last_op = self._last_op if name == "empty" else name
        if is_batched and written:
            self._refuse(refusals.batch_statistics(line))
        if read.keys() & self._earlier_data.keys() or written.keys() - self._made.keys():
            self._refuse(refusals.hidden_state(f"aten.{name}", line))
        if torch.Tag.data_dependent_output in op.tags and not (self._checking_range or _only_checks()):
            what = _SCALAR_READ if name == "_local_scalar_dense" else f"aten.{name}"
            self._check_read(refusals.branch, what, args)
        if name == scripts.TOLIST and not self._function:
            self._check_read(refusals.detour, "Tensor.tolist in TorchScript", args)
        if name.startswith("_nested_tensor_from_mask"):
            self._refuse(refusals.unknown_op(f"aten.{name}", line, "which enable_nested_tensor=False avoids"))
        if torch.Tag.dynamic_output_shape in op.tags:
            bools = [x for x in tree_leaves(args[1:]) if torch.is_tensor(x) and x.dtype == torch.bool]
            self._check_read(refusals.dynamic_shape, f"aten.{name}", bools if name == "index" else args)

        traceback.set_stack_trace([line])
        result = op(*args, **kwargs)
        results = storages(result)
        self._made |= {key: item for key, item in results.items() if key not in read or name == "lift_fresh"}
        if read.keys() & self._data.keys():
            # A view of a weight is no data, even if the op that gave it also read data.
            self._data |= {key: item for key, item in (results | written).items() if key in self._made}
        drawn = [refusals.sampling(f"aten.{name}", line)] if is_random(op, args, kwargs) else []
        batched = [refusals.batch_statistics(line)] if is_batched else []
        for tainted, own in ((self._drawn, drawn), (self._batched, batched)):
            for refusal in own or [tainted[key] for key in read if key in tainted][:1]:
                tainted |= dict.fromkeys(results | written, refusal)
                self._data |= results | written
        return result

    def check_results(self, tensors: Sequence[torch.Tensor]) -> None:
        """Refuse a result of a batch norm in training mode. Elsewhere, as in a critic, one does no harm."""
        for key in storages(tensors).keys() & self._batched.keys():
            raise self._batched[key]

    def check_constants(self, tensors: Sequence[torch.Tensor]) -> None:
        """What the tracer took for constants must hold no data, by whatever way it lost sight of them."""
        if storages(tensors).keys() & self._data.keys():
            raise refusals.detour("a tensor that shares its memory with another", "")

    def _is_batch_norm_in_training(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        # Instance norm is a view and then the same op. In a script, only that order shows it.
        is_instance_norm = self._function == "instance_norm" if self._function else self._last_op == "view"
        is_batch_norm = "batch_norm" in name and not is_instance_norm
        return is_batch_norm and bool(_by_name(op, args, kwargs).get("training"))

    def _check_read(self, refusal: Callable[[str, str], UnsupportedError], op: str, tensors: Any) -> None:
        for key in storages(tensors):
            if key in self._drawn:
                self._refuse(self._drawn[key])
            if key in self._data or key in self._earlier_data:
                self._refuse(refusal(op, _line()))

    def _is_data(self, tensor: torch.Tensor) -> bool:
        return bool(storages(tensor).keys() & self._data.keys())

    def _refuse_shape(self) -> NoReturn:
        self._refuse(refusals.dynamic_shape("aten.index", _line()))

    def _refuse(self, refusal: UnsupportedError) -> NoReturn:
        self._refusal = self._refusal or refusal
        raise refusal


class _Functions(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watch.run_function(func, args, kwargs or {})


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watch: Watch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watch.run_op(func, args, kwargs or {})


def storages(tree: Any) -> dict[int, Any]:
    tensors = (x for x in tree_leaves(tree) if torch.is_tensor(x) and torch._C._has_storage(x))
    return {storage._cdata: storage for storage in (x.untyped_storage() for x in tensors)}


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    arguments, given = op._schema.arguments, _by_name(op, args, kwargs)
    # Batch norm updates its statistics without saying so in its signature.
    names = ["running_mean", "running_var"] if given.get("training") else []
    names += [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return [given.get(name) for name in names]


def _frames() -> Iterator[FrameType]:
    """The frames of the watched call, without ours, from the inside out."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != _TRACER:
        if not refusals.calls_policies(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _line() -> str:
    return refusals.users_line([(frame.f_code.co_filename, frame.f_lineno) for frame in _frames()])


def _only_checks() -> bool:
    return checks.only_raises(list(_frames()))
