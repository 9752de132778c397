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
from rebuild.readers.described.normaliser import Normaliser
from rebuild.readers.described.omissions import omissions
from rebuild.readers.described.parsing import Mistake, parse
from rebuild.readers.described.replay import Replay
from rebuild.readers.described.tensors import Tensors
from rebuild.readers.described.weights import read_weights

_MOST_UNUSED = 40


def read(source: Source, options: Options) -> Bundle:
    assert options.architecture is not None
    path, notes = Path(options.architecture), Notes()
    try:
        descriptor = parse(path)
        normaliser = Normaliser(source, options, notes)
        options.allow_only("a described network", "architecture", "module", "outputs", *normaliser.options)
        weights = read_weights(source, options.module)
        _check_hash(descriptor, source)
        tensors = Tensors(weights.tensors)
        graph = Replay(tensors, normaliser).graph(descriptor, options)
    except Mistake as mistake:
        raise mistake.in_file(path) from None

    notes.built_in += descriptor.built_in
    standardizes = any(node.op == "standardize" for node in descriptor.nodes)
    notes.specific[:0] = omissions(weights.tensors, tensors.used, standardizes)
    notes.specific += [*descriptor.notes, *weights.notes]
    notes.general += weights.general_notes
    provenance = descriptor.provenance
    if provenance is UNSET:
        provenance = Provenance("described", "network")
        notes.built_in += [] if descriptor.built_in else ["what the descriptor lists"]
        notes.general.append(
            "The weights cannot confirm the descriptor's activations, scaling or bounds: compare some "
            "actions with those of the original."
        )
    if unused := tensors.unused():
        notes.specific.append(f"The descriptor leaves these tensors unused: {listed(unused, _MOST_UNUSED)}.")
    return replace(notes.bundle(graph, provenance), metadata=descriptor.metadata)


def _check_hash(descriptor: DescribedPolicy, source: Source) -> None:
    """A bundle's hash is that of a safetensors file, and says nothing of the same weights in another form."""
    if descriptor.weights_sha256 is UNSET or source.kind != "safetensors":
        return
    if hashlib.sha256(read_file(source.path)).hexdigest() != descriptor.weights_sha256:
        advice = "To use the descriptor with other weights, remove this field."
        raise Mistake("weights_sha256", f"it is not the hash of {source.path}", advice)
