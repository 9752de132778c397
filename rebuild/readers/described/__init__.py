"""Any file of weights, with a descriptor of its network that the user wrote: `--architecture`."""

import hashlib
from dataclasses import replace
from pathlib import Path

from msgspec import UNSET

from rebuild.bundle import Bundle, Provenance
from rebuild.containers.archive import read_file
from rebuild.containers.source import Source
from rebuild.errors import listed
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.described.form import DescribedPolicy
from rebuild.readers.described.normaliser import Normaliser, with_infinite_variance
from rebuild.readers.described.omissions import check_normaliser, doubt_biases
from rebuild.readers.described.parsing import Mistake, parse
from rebuild.readers.described.replay import Replay
from rebuild.readers.described.tensors import Tensors
from rebuild.readers.described.weights import read_weights

_MOST_UNUSED = 40
_NOT_SEEN = "whether the descriptor's activations, scaling and bounds are those of training"


def read(source: Source, options: Options) -> Bundle:
    assert options.architecture is not None
    path, notes = Path(options.architecture), Notes()
    try:
        descriptor = parse(path)
        normaliser = Normaliser(source, options, notes)
        options.allow_only(
            "a described network", "architecture", "module", "outputs", "no_normalize", *normaliser.options
        )
        weights = read_weights(source, options.module)
        _check_hash(descriptor, source)
        tensors = Tensors(weights.tensors)
        graph = Replay(tensors, normaliser).graph(descriptor, options)
    except Mistake as mistake:
        raise mistake.in_file(path) from None

    check_normaliser(tensors, graph, descriptor, options, notes)
    doubt_biases(tensors, notes)
    graph = with_infinite_variance(graph, tensors, notes)
    notes.specific += weights.notes
    notes.doubts += weights.doubts
    if not descriptor.built_in:
        notes.built_in.append("what the descriptor lists")
    # A descriptor with the hash of its weights is a bundle's own, and so was not written by the user.
    if descriptor.weights_sha256 is UNSET:
        notes.not_seen, notes.lacks_head = weights.not_seen or _NOT_SEEN, True
    provenance = descriptor.provenance
    if provenance is UNSET:
        provenance = Provenance("described", "network")
    if unused := tensors.unused():
        notes.specific.append(f"The descriptor leaves these tensors unused: {listed(unused, _MOST_UNUSED)}.")
    return descriptor.onto(replace(notes.bundle(graph, provenance), metadata=descriptor.metadata), options)


def _check_hash(descriptor: DescribedPolicy, source: Source) -> None:
    """A bundle's hash is that of a safetensors file, and says nothing of the same weights in another form."""
    if descriptor.weights_sha256 is UNSET or source.kind != "safetensors":
        return
    if hashlib.sha256(read_file(source.path)).hexdigest() != descriptor.weights_sha256:
        advice = "To use the descriptor with other weights, remove this field."
        raise Mistake("weights_sha256", f"it is not the hash of {source.path}", advice)
