"""Notes on what a traced policy shows in particular."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE

OWN_GENERATOR = (
    "The policy draws from a Python or NumPy generator of its own, which no trace sees. The export always "
    "does what the policy did with the numbers that it drew during the trace."
)
_RSL_RL = (
    "rsl_rl keeps the observation normaliser apart from this network, and it is not built in. If the policy "
    "was trained with one, the actions are wrong: give runner.get_inference_policy() instead."
)


def unread_inputs(graph: Graph) -> list[str]:
    """A note on the observations that the action never reads, at this step or by way of the state."""
    read = _sources(graph, graph.action.value)
    if graph.state and graph.state.value in read:
        read |= _sources(graph, next(port.value for port in graph.outputs if port.name == NEXT_STATE))
    if not (unread := [repr(port.name) for port in graph.observations if port.value not in read]):
        return []
    what = f"input {unread[0]}" if len(unread) == 1 else f"inputs {', '.join(unread)}"
    return [
        f"The action never reads the {what}, which the export takes all the same. Check that this is meant."
    ]


def _sources(graph: Graph, name: str) -> set[str]:
    names = {name}
    for node in reversed(graph.nodes):
        if node.name in names:
            names.update(node.inputs)
    return names


def missing_normaliser(graph: Graph, modules: Sequence[Any]) -> list[str]:
    """A note if one of `modules` is the network inside an rsl_rl model, and its normaliser was left out."""
    alive = _rsl_rl_objects()
    stored = {tensor.tobytes() for tensor in graph.tensors.values()}
    for model in alive:
        parts = vars(model).get("_modules", {})
        if not any(parts.get(name) in modules for name in ("actor", "student", "mlp")):
            continue
        # From 3.0 the model holds its normaliser. In 2.x the runner does, and 1.0 has none.
        names = ("actor_obs_normalizer", "student_obs_normalizer", "obs_normalizer")
        normalisers = [parts[name] for name in names if name in parts]
        if not normalisers and hasattr(sys.modules.get("rsl_rl.modules"), "EmpiricalNormalization"):
            runners = [item for item in alive if model in vars(getattr(item, "alg", item)).values()]
            normalisers = [item.obs_normalizer for item in runners if hasattr(item, "obs_normalizer")]
            if not normalisers and not any(_is_built_in(item, stored) for item in alive):
                return [_RSL_RL]
        if any(
            hasattr(item, "_mean") and item._mean.any() and not _is_built_in(item, stored)
            for item in normalisers
        ):
            return [_RSL_RL]
    return []


def _is_built_in(normaliser: Any, stored: set[bytes]) -> bool:
    mean = getattr(normaliser, "_mean", None)
    return mean is not None and np.float32(mean.cpu()).tobytes() in stored


def _rsl_rl_objects() -> list[Any]:
    """Its models, normalisers and runners. A network does not know what holds it."""
    packages = [sys.modules.get(f"rsl_rl.{name}") for name in ("models", "modules", "runners")]
    classes: list[Any] = [
        item for package in packages if package for item in vars(package).values() if isinstance(item, type)
    ]
    classes = [kind for kind in classes if kind.__module__.startswith("rsl_rl")]
    for kind in classes:
        classes += [subclass for subclass in kind.__subclasses__() if subclass not in classes]
    return [item for item in gc.get_referrers(*classes) if type(item) in classes] if classes else []
