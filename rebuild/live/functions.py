"""Any torch module or function, or JAX function, with an example of its input."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rebuild import limits
from rebuild.bundle import Bundle, Provenance
from rebuild.checking import comparison
from rebuild.errors import OptionError, listed
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, NEXT_STATE, Array
from rebuild.graph.values import Value, sources_of
from rebuild.live import omissions, verdicts
from rebuild.options import Options
from rebuild.packages import needing_packages
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.memory import doubt_memory
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation
from rebuild.tracing.reachable import ReachableObjects
from rebuild.tracing.refusals import running_our_code, running_their_code

if TYPE_CHECKING:  # A torch policy must not need JAX.
    from rebuild.live.jax_forms import Flat

_ROWS = 32
_TORCH_ADVICE = "It must take `example` as it is: a batch of one, in torch tensors for torch code."
_NOT_SEEN = "what the environment does around the traced code, such as normalising or clipping"
_PASS_THE_STATE = (
    "Write a function fn(obs, state) that hands the state to the layer and returns (action, new state), laid "
    "out like the old one. Pass the zero state as `state=`."
)
_OWN_GENERATOR = (
    "The policy draws from a Python or NumPy generator of its own, which no trace sees. The export always "
    "does what the policy did with the numbers that it drew during the trace."
)

TreePath = tuple[Any, ...]


def extract(
    function: Any, example: Any, state: Any, options: Options, memory_advice: str = _PASS_THE_STATE
) -> Bundle:
    """The function, traced and compared. `memory_advice` is given if a recurrent layer loses its memory."""
    options.allow_only(
        "a function or module that is traced with `example`", "channels_last", "obs_key", "no_normalize"
    )
    observations = {path: _array(leaf, "example") for path, leaf in _leaves(example)}
    memories = [] if state is None else [_array(leaf, "state") for _, leaf in _leaves(state)]
    if state is not None and (not memories or any(x.any() or x.dtype.kind != "f" for x in memories)):
        raise OptionError(
            "`state` must be floating-point zeros, with which every export starts an episode.",
            "If the policy starts from another state, add that inside the function and subtract it again.",
        )
    builder, notes = Builder(), Notes(not_seen=_NOT_SEEN, lacks_head=True)
    examples = [*observations.values(), *memories]

    def flattened(call: Callable[..., Any]) -> Flat:
        def flat(*arrays: Any) -> list[Any]:
            given = iter(arrays)
            arguments = [_refilled(tree, given) for tree in (example, state) if tree is not None]
            shapes = [tuple(array.shape) for array in arrays[len(observations) :]]
            return _results(call(*arguments), state, shapes)

        return flat

    def check(graph: Graph, flat: Flat) -> bool:
        oracle = functools.partial(_live_outputs, framework.runner(flat), entries, examples)
        return comparison.check(graph, oracle, _ROWS, [entry.example for entry in _as_ports(entries)])

    reachable = ReachableObjects(function)
    calling = (
        _in_torch(function, example, flattened)
        if _is_torch(function, example)
        else _in_jax(function, example, state, reachable, flattened, examples)
    )
    with running_our_code(), calling as framework:
        entries = _declare(builder, observations, options, notes)
        pieces = [builder.state(memory.size) for memory in memories]
        inputs = [*(entry.value for entry in entries), *pieces]
        with running_their_code(framework.advice):
            action, *updates = framework.trace(framework.flat, inputs, examples)
        _check_unread(entries, [action, *updates], options)
        notes.built_in += ["the policy's own code, traced", *framework.built_in]
        for piece, update in zip(pieces, updates, strict=True):
            builder.update(piece, update.reshape(*piece.shape))
        graph = builder.finish(action.select(0) if action.shape[:1] == (1,) else action)
        modules = _torch_modules(reachable)
        omissions.check_normaliser(graph, modules, options, notes)
        doubt_memory(graph, notes, memory_advice, recurrent_weights(modules))
        if reachable.has_drawn():
            advice = "Give a function that returns the deterministic action."
            notes.doubt("randomness", _OWN_GENERATOR, advice)
        graph = zero_infinite_variance(graph, notes)
        bundle = notes.bundle(graph, Provenance(framework.name, "traced code", framework.versions))
        bundle = verdicts.checked(bundle, lambda graph: check(graph, framework.flat))
        framework.confirm(functools.partial(check, graph))
    return bundle


def _live_outputs(
    run: Callable[..., list[Array]],
    entries: Sequence[_Entry],
    examples: Sequence[Array],
    feeds: Sequence[Array],
) -> dict[str, Array]:
    """The function's outputs, row by row, since it may take no other batch than one."""
    fed = {entry.key: entry.to_theirs(feed) for entry, feed in zip(_as_ports(entries), feeds, strict=False)}
    columns = [fed.get(entry.key, entry.example.repeat(len(feeds[0]), 0)) for entry in entries]
    if memories := examples[len(entries) :]:
        columns += np.split(feeds[-1], np.cumsum([memory.size for memory in memories])[:-1], 1)
    rows = [
        run(*(x.reshape(like.shape).astype(like.dtype) for x, like in zip(row, examples, strict=True)))
        for row in zip(*columns, strict=True)
    ]
    actions, *states = (np.stack(results).reshape(len(rows), -1) for results in zip(*rows, strict=True))
    return {ACTION: actions} | ({NEXT_STATE: np.concatenate(states, 1)} if states else {})


def _as_ports(entries: Sequence[_Entry]) -> list[_Entry]:
    return sorted((entry for entry in entries if entry.is_kept), key=lambda entry: entry.key or "")


def _check_unread(entries: Sequence[_Entry], results: Sequence[Value], options: Options) -> None:
    needed = sources_of(results)
    dropped = [entry for entry in entries if not entry.is_kept]
    if read := [repr(entry.key) for entry in dropped if needed & sources_of([entry.value])]:
        raise OptionError(
            f"obs_key={options.obs_key!r} keeps only that entry, but the policy reads {listed(read)}.",
            "Name the one entry that it reads, or leave obs_key out, and the export takes them all.",
        )


@dataclass(frozen=True)
class _Framework:
    name: str
    versions: dict[str, str]
    advice: str
    trace: Callable[..., list[Value]]
    runner: Callable[..., Callable[..., list[Array]]]
    flat: Flat
    built_in: Sequence[str] = ()
    """The steps that `flat` has added to the policy's code, once it is traced."""
    confirm: Callable[[Callable[[Flat], bool]], None] = lambda check: None
    """Refuses the graph if `flat` may have been the wrong way to call the policy."""


@contextlib.contextmanager
def _in_jax(
    function: Any, example: Any, state: Any, reachable: ReachableObjects,
    flattened: Callable[..., Flat], examples: Sequence[Array],
) -> Iterator[_Framework]:  # fmt: skip
    from rebuild.live.batch_axis import BatchProbe
    from rebuild.live.jax_forms import JaxCall
    from rebuild.tracing.jax.tracer import runner, trace

    versions = {"jax": sys.modules["jax"].__version__}
    with reachable.restoring():
        with running_their_code("Give a function that calls it.", "The policy could not be prepared"):
            call = JaxCall(function, example, state, reachable)
        probe = BatchProbe(call, flattened(call), examples, len(list(_leaves(example))))

        def trace_call(flat: Flat, inputs: Sequence[Value], examples: Sequence[Array]) -> list[Value]:
            results = trace(flat, inputs, examples)
            call.check_value(flat, examples)
            return results

        with call.advising_on_sampling():
            yield _Framework(
                "JAX", versions, call.advice, trace_call, runner, probe.chosen, call.built_in, probe.confirm
            )


@contextlib.contextmanager
def _in_torch(function: Any, example: Any, flattened: Callable[..., Flat]) -> Iterator[_Framework]:
    with needing_packages(OptionError, "Tracing a function that is not written in JAX"):
        from rebuild.tracing.torch.modules import device_of, evaluating
        from rebuild.tracing.torch.tracer import Tracer

    devices = (leaf.device for _, leaf in _leaves(example) if hasattr(leaf, "is_cuda"))
    tracer = Tracer(device_of(function) or next(devices, "cpu"))
    with evaluating(function):
        versions = {"torch": str(sys.modules["torch"].__version__)}
        yield _Framework("PyTorch", versions, _TORCH_ADVICE, tracer.trace, tracer.runner, flattened(function))


def _is_torch(function: Any, example: Any) -> bool:
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax is None or torch is None:
        return jax is None
    leaves = [leaf for _, leaf in _leaves(example)]
    if any(isinstance(leaf, torch.Tensor | jax.Array) for leaf in leaves):
        return any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    from rebuild.tracing.torch.modules import modules_in

    return bool(modules_in(function))


def _torch_modules(reachable: ReachableObjects) -> list[Any]:
    return reachable.of_type(sys.modules["torch"].nn.Module) if "torch" in sys.modules else []


def recurrent_weights(modules: Sequence[Any]) -> Iterator[tuple[Array, Array]]:
    """The input's and the state's weights of each recurrent layer, without a reverse direction's."""
    weights = {(id(root), name): x for root in modules for name, x in root.named_parameters()}
    pairs = {
        id(of_input): (of_input, weights[other])
        for (root, name), of_input in weights.items()
        if re.search(r"weight_ih(_l\d+)?$", name)
        and (other := (root, name.replace("weight_ih", "weight_hh"))) in weights
    }
    for of_input, of_state in pairs.values():
        if of_state.ndim == 2 and not of_state.is_meta:
            yield omissions.as_array(of_input), omissions.as_array(of_state)


@dataclass(frozen=True)
class _Entry:
    """One array of the observation, and what the function gets for it."""

    key: str | None
    value: Value
    example: Array
    """The example in the layout of the graph's input."""
    is_transposed: bool
    is_kept: bool
    """Whether it is an input of the graph, which `obs_key` may rule out."""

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
    keys = [".".join(path) for path in examples if path]
    if options.obs_key is not None and options.obs_key not in keys:
        raise OptionError(
            f"`example` has no entry {options.obs_key!r}{'' if keys else ', as it is no dict'}.",
            f"obs_key can be: {listed(map(repr, keys))}." if keys else "Leave obs_key out.",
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
        is_kept = options.obs_key in (None, key)
        key = None if key == options.obs_key else key
        is_transposed = is_kept and options.channels_last and example.ndim == 4
        known = Observation(example.shape[1:], dtype, space, "chw" if is_transposed else None)
        x = known.declare(builder if is_kept else Builder(), key, notes, is_transposed)
        ours = example.transpose(0, 2, 3, 1) if is_transposed else example
        entries.append(_Entry(key, x, ours, is_transposed, is_kept))
    options.check_channels_last(any(entry.is_transposed for entry in entries))
    return entries


def _results(returned: Any, state: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
    """The action and the pieces of the next state."""
    if state is None:
        action, pieces = returned, []
    elif isinstance(returned, tuple | list) and len(returned) == 2:
        action, by_path = returned[0], dict(_leaves(returned[1]))
        pieces = [by_path.get(path) for path, _ in _leaves(state)]
        if len(by_path) != len(pieces) or shapes != [tuple(getattr(x, "shape", [None])) for x in pieces]:
            problem = "The state that the policy returns is not laid out like `state`."
            raise OptionError(problem, "It must have the same parts, of the same shapes.")
    else:
        problem = "With `state`, the policy must return (action, state)."
        raise OptionError(problem, "Wrap it in a function that does.")
    if not hasattr(action, "dtype") or isinstance(action, Mapping):
        raise OptionError(
            f"The policy returns a {type(action).__name__}, and must return the action as one array.",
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
    dtype = str(getattr(leaf, "dtype", ""))
    if not any(kind in dtype for kind in ("float32", "float64", "int", "bool")):
        found = getattr(leaf, "dtype", type(leaf).__name__)
        raise OptionError(f"`{what}` holds {found}.", "Give arrays or tensors of float32, integers or bools.")
    return np.array(leaf.numpy() if hasattr(leaf, "detach") else leaf)
