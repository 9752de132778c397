"""Signs, in the names of a file's tensors, that a descriptor leaves out a normaliser or a bias."""

import contextlib
import re
from collections.abc import Iterable, Sequence

import numpy as np

from rebuild.errors import OptionError, RebuildError, listed
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.statistics import normaliser_names
from rebuild.readers.described.form import DescribedPolicy
from rebuild.readers.described.tensors import Tensors, bias_beside

_MOST_LISTED = 8
_MOST_COMPARED = 64
_KERAS_COUNT = re.compile(r"\bnormalization(?:_\d+)?/vars/2$")
"""Keras 3 numbers the mean, the variance and the count of a Normalization, so all read as a variance."""
_IF_MEANT = 'pass --no-normalize, or write "no_normalize": true at the top of the descriptor.'


def check_normaliser(
    tensors: Tensors, graph: Graph, descriptor: DescribedPolicy, options: Options, notes: Notes
) -> None:
    """Refuse a descriptor that lacks a normaliser of which the file shows a sign, unless that is meant."""
    is_meant = options.no_normalize or descriptor.no_normalize
    candidates = [name for name in tensors.tensors if not _KERAS_COUNT.search(name)]
    statistics = normaliser_names(candidates, tensors.used)
    applied = [name for forms in statistics for name in forms if name in tensors.used]
    # A normaliser may hold its spread in several forms, of which one is enough.
    lacking = [forms for forms in statistics if not any(name in tensors.used for name in forms)]
    copies = [forms for forms in lacking[:_MOST_COMPARED] if _has_copy(tensors, forms, applied)]
    if unused := [name for forms in lacking if forms not in copies for name in forms]:
        names = listed(unused, _MOST_LISTED)
        seen = f"These tensors look like a normaliser, and the descriptor leaves them unused: {names}."
        if not is_meant:
            raise OptionError(
                f"{seen} If training applied them, the actions would be wrong.",
                "Apply them with a `standardize` node, and your library's epsilon and clip. If they were not "
                f"applied, or the export is to take normalised observations, {_IF_MEANT}",
            )
        notes.specific.append(f"{seen} That was said to be meant.")
    elif not statistics and _is_cleanrl(tensors.tensors) and not _shifts_observation(graph):
        if not is_meant:
            raise OptionError(
                "These weights look like CleanRL's continuous PPO or RPO, which train under "
                "NormalizeObservation and save no statistics. Without them, the actions would be wrong.",
                "Apply that wrapper's `obs_rms` with a `standardize` node, and clip to [-10, 10]. "
                f"If training had no such wrapper, or the export is to take its observations, {_IF_MEANT}",
            )
    elif options.no_normalize:
        raise OptionError(
            "--no-normalize does not apply: the file shows no normaliser that the descriptor leaves out.",
            "Leave it out.",
        )


def doubt_biases(tensors: Tensors, notes: Notes) -> None:
    """Doubt a descriptor that takes a layer's weight, and not the bias beside it."""
    biases = (bias_beside(tensors.tensors, name) for name in tensors.used)
    unused = sorted(name for name in biases if name and name not in tensors.used)
    if unused := [name for name in unused if not _is_zero(tensors, name)]:
        notes.doubt(
            "config",
            "The descriptor takes the weights of these layers and not their biases, without which the "
            f"actions are wrong: {listed(unused, _MOST_LISTED)}.",
            'Name each bias after its weight in `inputs`, or give the node a "layer" in their place.',
        )


def _is_zero(tensors: Tensors, name: str) -> bool:
    with contextlib.suppress(RebuildError):
        return not tensors.tensors[name].read().any()
    return False


def _has_copy(tensors: Tensors, forms: Iterable[str], applied: Sequence[str]) -> bool:
    """Whether the descriptor applies the same numbers under another name, as of a layer that is shared."""
    stored = tensors.tensors
    with contextlib.suppress(RebuildError):
        return any(
            stored[name].shape == stored[other].shape
            and np.array_equal(stored[name].read(), stored[other].read())
            for name in forms
            for other in applied[:_MOST_COMPARED]
        )
    return False


def _is_cleanrl(names: Iterable[str]) -> bool:
    """Whether there is CleanRL's `actor_logstd`. Not `actor.log_std`, which much other code has."""
    return any(re.search(r"\bactor_?log_?std$", name, re.IGNORECASE) for name in names)


def _shifts_observation(graph: Graph) -> bool:
    """Whether numbers are added to an observation, or taken from it, before its first layer."""
    raw = {port.value for port in graph.observations}
    for node in graph.nodes:
        if not raw.isdisjoint(node.inputs) and not isinstance(node, ops.Linear | ops.Conv2d | ops.Matmul):
            if isinstance(node, ops.Add | ops.Sub) and any(name in graph.tensors for name in node.inputs):
                return True
            raw.add(node.name)
    return False
