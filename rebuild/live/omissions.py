"""What a trace leaves out: inputs that it never reads, and the normaliser that belongs to its network."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebuild.errors import InputError, OptionError
from rebuild.graph import ops, reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.options import Options
from rebuild.readers.common.memory import graph_holds
from rebuild.readers.common.notes import Notes


class _Library(NamedTuple):
    """A library that keeps the observation's normaliser beside the network, and not inside it."""

    name: str
    packages: tuple[str, ...]
    """The packages whose classes hold a network and its normaliser."""
    normalisers: dict[str, tuple[str, ...]]
    """For each attribute that may be a network, those that may be its normaliser. The first found counts."""
    advice: str


_LIBRARIES = (
    _Library(
        "rsl_rl", ("rsl_rl.models", "rsl_rl.modules", "rsl_rl.runners"),
        {
            "mlp": ("obs_normalizer",),
            **{name: (f"{name}_obs_normalizer",) for name in ("actor", "student", "teacher")},
        },
        "Give runner.get_inference_policy(), or the model that holds the normaliser.",
    ),
    _Library(
        "rl_games", ("rl_games.algos_torch.models",),
        dict.fromkeys(("a2c_network", "sac_network"), ("running_mean_std",)),
        "Give the checkpoint, or a function that passes the observation through model.norm_obs first.",
    ),
    _Library(
        # In skrl 2, the state is the critic's input.
        "skrl", ("skrl.agents.torch",), {"policy": ("_observation_preprocessor", "_state_preprocessor")},
        "Give the checkpoint, or a function that applies the agent's preprocessor first.",
    ),
)  # fmt: skip
_RSL_RL = _LIBRARIES[0]


def unread_inputs(graph: Graph) -> list[str]:
    """A note on the observations that the action never reads, at this step or by way of the state."""
    read = _sources(graph, graph.action.value)
    if graph.state and graph.state.value in read:
        read |= _sources(graph, next(port.value for port in graph.outputs if port.name == NEXT_STATE))
    if not (unread := [repr(port.name) for port in graph.observations if port.value not in read]):
        return []
    what = f"input {unread[0]}" if len(unread) == 1 else f"inputs {', '.join(unread)}"
    note = f"The action never reads the {what}, which the export takes all the same."
    return [f"{note} Check that this is meant."]


def _sources(graph: Graph, name: str) -> set[str]:
    names = {name}
    for node in reversed(graph.nodes):
        if node.name in names:
            names.update(node.inputs)
    return names


class _Held(NamedTuple):
    library: _Library
    network: Any
    means: list[Array] | None
    """The means of the network's normaliser. None if a runner would hold that, and there is no runner."""


def check_normaliser(graph: Graph, modules: Sequence[Any], options: Options, notes: Notes) -> None:
    """Refuse a network that was traced without the trained normaliser which its library holds for it.

    `modules` are those that the traced code can reach.
    """
    traced = [
        held
        for library in _LIBRARIES
        for held in _networks(library)
        if any(graph_holds(graph, matrix) for matrix in _matrices(held.network))
    ]
    # A copy of a network, such as a scripted one, is known only by its weights, which several may have.
    traced = [held for held in traced if held.network in modules] or traced
    seen = [held for held in traced if held.means is not None]
    if not seen or not all(_lacks(graph, held) for held in seen):
        if options.no_normalize:
            raise OptionError(
                "--no-normalize does not apply: no normaliser was found that the traced code leaves out.",
                "Leave it out.",
            )
        if traced and not seen:
            notes.not_seen = (
                "the normaliser in an rsl_rl 2 runner, and what the environment does around the code"
            )
        return
    library = seen[0].library
    problem = (
        f"{library.name} keeps a trained observation normaliser beside this network, and it is not built in."
    )
    if not options.no_normalize:
        raise OptionError(
            f"{problem} The actions would be wrong for raw observations.",
            f"{library.advice} If the export is to take normalised observations, pass --no-normalize, which "
            "is no_normalize=True in Python.",
        )
    notes.specific.append(f"{problem} The export takes normalised observations.")


def _lacks(graph: Graph, held: _Held) -> bool:
    """Whether a mean was trained and is not in the graph: whole or in parts, subtracted, added or folded."""
    means = held.means or []
    largest = max((mean.size for mean in means), default=0)
    stored = [np.abs(tensor).ravel() for tensor in graph.tensors.values() if tensor.size <= largest]
    numbers = np.concatenate([[0.0], *stored])
    return not all(np.isin(np.abs(mean), numbers).all() or _centres(graph, mean, held) for mean in means)


def _centres(graph: Graph, mean: Array, held: _Held) -> bool:
    """Whether, for the mean as its observation, the first layer gives only a bias, as it does for zeros."""
    port, *others = graph.inputs
    first = next((node.name for node in graph.nodes if isinstance(node, ops.Linear)), None)
    if others or first is None or port.is_discrete or port.type.size != mean.size:
        return False
    biases = [as_array(x) for x in held.network.parameters() if not _is_empty(x) and x.ndim == 1]
    with contextlib.suppress(InputError):
        result = reference.evaluate(graph, [mean.reshape(1, *port.shape)])[first].ravel()
        return any(x.shape == result.shape and np.allclose(x, result, atol=1e-4) for x in biases)
    return False


def _networks(library: _Library) -> Iterator[_Held]:
    alive = _instances(library)
    for holder in alive:
        parts = vars(holder) | vars(holder).get("_modules", {})
        for name, normalisers in library.normalisers.items():
            if not hasattr(network := parts.get(name), "parameters"):
                continue
            found = [parts[normaliser] for normaliser in normalisers if normaliser in parts]
            # From rsl_rl 3.0 the model holds its normaliser. In 2.x the runner does, and 1.0 has none.
            modules = sys.modules.get("rsl_rl.modules")
            if not found and library is _RSL_RL and hasattr(modules, "EmpiricalNormalization"):
                algorithms = [(item, vars(item.alg)) for item in alive if "alg" in vars(item)]
                runners = [item for item, held in algorithms if any(x is holder for x in held.values())]
                found = [getattr(runner, "obs_normalizer", None) for runner in runners]
                if not runners:
                    yield _Held(library, network, None)
                    continue
            buffers = found[0].named_buffers() if found and hasattr(found[0], "named_buffers") else ()
            yield _Held(library, network, [as_array(x) for key, x in buffers if key.endswith("_mean")])


def _matrices(network: Any) -> Iterator[Array]:
    """The network's weight matrices, without those that are empty or all zeros."""
    for weight in network.parameters():
        if not _is_empty(weight) and weight.ndim == 2 and weight.any():
            yield as_array(weight)


def _is_empty(parameter: Any) -> bool:
    """Whether a parameter holds no numbers yet, as in a lazy layer."""
    return hasattr(parameter, "materialize") or bool(parameter.is_meta)


def as_array(tensor: Any) -> Array:
    return np.asarray(tensor.detach().cpu().float().numpy())


def _instances(library: _Library) -> list[Any]:
    """The library's models, agents and runners that are alive. A network does not know what holds it."""
    packages = [package for name in library.packages if (package := sys.modules.get(name))]
    members = (item for package in packages for item in vars(package).values() if isinstance(item, type))
    classes: list[Any] = [kind for kind in members if kind.__module__.startswith(library.name)]
    for kind in classes:
        classes += [subclass for subclass in kind.__subclasses__() if subclass not in classes]
    alive = gc.get_referrers(*classes) if classes else []
    return [item for item in alive if type(item) in classes and hasattr(item, "__dict__")]
