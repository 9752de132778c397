"""Any torch module or function, or JAX function, with an example of its input."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebuild import limits
from rebuild.bundle import Bundle, Provenance
from rebuild.errors import OptionError
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.ports import ACTION, NEXT_STATE, Array
from rebuild.graph.values import Value
from rebuild.live import comparison, dangers
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation
from rebuild.tracing.belongings import Belongings
from rebuild.tracing.refusals import running_our_code, running_their_code

_ROWS = 32
_TORCH_ADVICE = "It must take `example` as it is: a batch of one, in torch tensors for torch code."
_JAX_ADVICE = f"{_TORCH_ADVICE} JAX code must work under `jax.jit`."
_NOTE = (
    "Only the code that was given is built in. Whatever the environment does to observations and actions, "
    "such as normalising or clipping, must be done around the export too."
)

TreePath = tuple[Any, ...]


def extract(function: Any, example: Any, state: Any, options: Options) -> Bundle:
    options.allow_only("a function or module that is traced with `example`", "channels_last")
    observations = {path: _array(leaf, "example") for path, leaf in _leaves(example)}
    memories = [] if state is None else [_array(leaf, "state") for _, leaf in _leaves(state)]
    if state is not None and (not memories or any(x.any() or x.dtype.kind != "f" for x in memories)):
        raise OptionError(
            "`state` must be floating-point zeros, with which every export starts an episode.",
            "If the policy starts from another state, add that inside the function and subtract it again.",
        )
    builder, notes = Builder(), Notes(general=[_NOTE])
    entries = _declare(builder, observations, options, notes)
    pieces = [builder.state(memory.size) for memory in memories]
    examples = [*observations.values(), *memories]

    def flat(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        arguments = [_refilled(tree, given) for tree in (example, state) if tree is not None]
        return _results(function(*arguments), state)

    notes.built_in.append("the policy's own code, traced")
    belongings = Belongings(function)
    with running_our_code(), _framework(function, example, belongings) as framework:
        with running_their_code(framework.advice):
            action, *updates = framework.trace(flat, [*(entry.value for entry in entries), *pieces], examples)
        for piece, update in zip(pieces, updates, strict=True):
            builder.update(piece, update.reshape(*piece.shape))
        graph = builder.finish(action.select(0) if action.shape[:1] == (1,) else action)
        notes.specific += dangers.missing_normaliser(graph, _torch_modules(belongings))
        if belongings.has_drawn():
            notes.specific.append(dangers.OWN_GENERATOR)
        bundle = notes.bundle(graph, Provenance(framework.name, "traced code", framework.versions))
        oracle = functools.partial(_live_outputs, framework.runner(flat), entries, examples)
        given = [entry.example for entry in _as_ports(entries)]
        bundle = comparison.checked(bundle, lambda graph: comparison.check(graph, oracle, _ROWS, given))
    for note in notes.specific:
        warnings.warn(note, stacklevel=4)
    return bundle


def _live_outputs(
    run: Callable[..., list[Array]],
    entries: Sequence["_Entry"],
    examples: Sequence[Array],
    feeds: Sequence[Array],
) -> dict[str, Array]:
    """One row after another, since the function may take no other batch than one."""
    fed = {entry.key: entry.to_theirs(feed) for entry, feed in zip(_as_ports(entries), feeds, strict=False)}
    columns = [fed[entry.key] for entry in entries]
    if memories := examples[len(entries) :]:
        columns += np.split(feeds[-1], np.cumsum([memory.size for memory in memories])[:-1], 1)
    rows = [
        run(*(x.reshape(like.shape).astype(like.dtype) for x, like in zip(row, examples, strict=True)))
        for row in zip(*columns, strict=True)
    ]
    actions, *states = (np.stack(results).reshape(len(rows), -1) for results in zip(*rows, strict=True))
    return {ACTION: actions} | ({NEXT_STATE: np.concatenate(states, 1)} if states else {})


def _as_ports(entries: Sequence["_Entry"]) -> list["_Entry"]:
    return sorted(entries, key=lambda entry: entry.key or "")


@dataclass(frozen=True)
class _Framework:
    name: str
    versions: dict[str, str]
    advice: str
    trace: Callable[..., list[Value]]
    runner: Callable[..., Callable[..., list[Array]]]


@contextlib.contextmanager
def _framework(function: Any, example: Any, belongings: Belongings) -> Iterator[_Framework]:
    if not _is_torch(function, example):
        from rebuild.tracing.jax import tracer as jax_trace

        versions = {"jax": sys.modules["jax"].__version__}
        with belongings.kept():
            yield _Framework("JAX", versions, _JAX_ADVICE, jax_trace.trace, jax_trace.runner)
        return
    from rebuild.tracing.torch.modules import device_of, evaluating
    from rebuild.tracing.torch.tracer import Tracer

    devices = (leaf.device for _, leaf in _leaves(example) if hasattr(leaf, "is_cuda"))
    tracer = Tracer(device_of(function) or next(devices, "cpu"))
    with evaluating(function):
        versions = {"torch": str(sys.modules["torch"].__version__)}
        yield _Framework("PyTorch", versions, _TORCH_ADVICE, tracer.trace, tracer.runner)


def _is_torch(function: Any, example: Any) -> bool:
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax is None or torch is None:
        return jax is None
    leaves = [leaf for _, leaf in _leaves(example)]
    if any(isinstance(leaf, torch.Tensor | jax.Array) for leaf in leaves):
        return any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    from rebuild.tracing.torch.modules import modules_in

    return bool(modules_in(function))


def _torch_modules(belongings: Belongings) -> list[Any]:
    return belongings.of_type(sys.modules["torch"].nn.Module) if "torch" in sys.modules else []


@dataclass(frozen=True)
class _Entry:
    """One input of the graph, and what the function gets for it."""

    key: str | None
    value: Value
    example: Array
    """In the input's own layout."""
    is_transposed: bool

    def to_theirs(self, feed: Array) -> Array:
        return np.ascontiguousarray(feed.transpose(0, 3, 1, 2)) if self.is_transposed else feed


def _declare(
    builder: Builder, examples: Mapping[TreePath, Array], options: Options, notes: Notes
) -> list[_Entry]:
    if not examples or not all(isinstance(part, str) for path in examples for part in path):
        raise OptionError(
            "`example` must be an array, or a dict of arrays with strings for keys.",
            "Wrap a policy of several arguments: lambda obs: policy(obs['a'], obs['b']).",
        )
    entries = []
    for path, example in examples.items():
        key = ".".join(path) if path else None
        if example.shape[:1] != (1,):
            what = "`example`" if key is None else f"The entry {key!r} of `example`"
            problem = f"{what} has shape {list(example.shape)}, and must start with a batch axis of one."
            raise OptionError(problem, "Use obs[None] for one observation, or obs[:1] for a batch.")
        dtype: ports.DType = (
            "uint8" if example.dtype == np.uint8 else "int64" if example.dtype.kind in "iu" else "float32"
        )
        space = ports.MultiBinary() if example.dtype == bool else None
        is_transposed = options.channels_last and example.ndim == 4
        known = Observation(example.shape[1:], dtype, space, "chw" if is_transposed else None)
        x = known.declare(builder, key, notes, is_transposed)
        entries.append(
            _Entry(key, x, example.transpose(0, 2, 3, 1) if is_transposed else example, is_transposed)
        )
    options.check_channels_last(any(entry.is_transposed for entry in entries))
    return entries


def _results(returned: Any, state: Any) -> list[Any]:
    """The action and the pieces of the next state."""
    if state is None:
        action, pieces = returned, []
    elif isinstance(returned, tuple | list) and len(returned) == 2:
        action, by_path = returned[0], dict(_leaves(returned[1]))
        pieces = [by_path.get(path) for path, _ in _leaves(state)]
        shapes = [tuple(getattr(piece, "shape", [None])) for piece in pieces]
        if len(by_path) != len(pieces) or shapes != [tuple(leaf.shape) for _, leaf in _leaves(state)]:
            problem = "The state that the policy returns is not laid out like `state`."
            raise OptionError(problem, "It must have the same parts, of the same shapes.")
    else:
        raise OptionError(
            "With `state`, the policy must return (action, state).", "Wrap it in a function that does."
        )
    if not hasattr(action, "dtype") or isinstance(action, Mapping):
        raise OptionError(
            f"The policy returns a {type(action).__name__}, and must return the action as one tensor.",
            "Wrap it in a function that picks the action, such as lambda obs: policy(obs)[0].",
        )
    return [action, *pieces]


def _leaves(tree: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    if len(path) > limits.NESTING:
        raise OptionError(f"`example` or `state` is nested more than {limits.NESTING} deep.")
    if isinstance(tree, Mapping | tuple | list):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(branch, (*path, key))
    else:
        yield path, tree


def _refilled(tree: Any, leaves: Iterator[Any]) -> Any:
    """The same containers around other leaves."""
    if isinstance(tree, Mapping):
        items = {key: _refilled(branch, leaves) for key, branch in tree.items()}
        # A TensorDict must keep its batch size.
        return tree.empty().update(items) if hasattr(tree, "batch_size") else items  # type: ignore[attr-defined]
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([_refilled(branch, leaves) for branch in tree])
    return next(leaves)


def _array(leaf: Any, what: str) -> Array:
    if hasattr(leaf, "detach"):
        leaf = leaf.detach().cpu()
    elif isinstance(leaf, np.ndarray) and leaf.dtype == np.float64:
        # As Gymnasium's observations often are, although the network is float32.
        leaf = leaf.astype(np.float32)
    if not hasattr(leaf, "dtype") or not any(
        kind in str(leaf.dtype) for kind in ("float32", "float64", "int", "bool")
    ):
        found = getattr(leaf, "dtype", type(leaf).__name__)
        raise OptionError(f"`{what}` holds {found}.", "Give arrays or tensors of float32, integers or bools.")
    return np.array(leaf.numpy() if hasattr(leaf, "detach") else leaf)
