"""What `inspect` shows for a file that is no policy by itself: the names that a descriptor can use."""

import json
import math
from pathlib import Path
from typing import Any

import click

from rebuild.errors import RebuildError, Remedy, UnsupportedError

_DESCRIBE_THEM = "name them in a descriptor, and pass it with --architecture FILE"


def list_instead(path: Path, options: dict[str, Any], as_json: bool, refusal: RebuildError) -> None:
    """List the file's tensors. Unless a descriptor is the refusal's way forward, raise it all the same."""
    from rebuild.cli.summary import labelled, print_table
    from rebuild.containers.source import Source
    from rebuild.readers import refusing_surprises, with_implied_suffix
    from rebuild.readers.described.weights import read_weights

    needs_descriptor = refusal.remedy is Remedy.DESCRIPTOR
    if "architecture" in options or not (needs_descriptor or isinstance(refusal, UnsupportedError)):
        raise refusal
    try:
        with refusing_surprises(path), Source(with_implied_suffix(path)) as source:
            weights = read_weights(source, options.get("module"))
    except RebuildError as error:
        raise (error if needs_descriptor and error.remedy is Remedy.DOWNLOAD else refusal) from None

    if not (tensors := weights.tensors):
        raise refusal
    notes = [*(doubt.seen for doubt in weights.doubts), *weights.notes]
    elements = sum(math.prod(tensor.shape) for tensor in tensors.values())
    if as_json:
        listing = {name: {"dtype": tensor.dtype, "shape": tensor.shape} for name, tensor in tensors.items()}
        click.echo(json.dumps({"tensors": listing, "notes": [refusal.problem, *notes]}, indent=2))
    else:
        rows = ([name, tensor.dtype, str(list(tensor.shape))] for name, tensor in tensors.items())
        print_table(["tensor", "dtype", "shape"], rows)
        notes = [refusal.problem, *notes] if needs_descriptor else notes
        click.echo(
            labelled(
                ("Tensors", [f"{len(tensors):,}, with {elements:,} elements"]),
                ("Notes", (f"- {note}" for note in notes)),
                ("Next", [refusal.advice if "--source" in refusal.advice else _DESCRIBE_THEM]),
            )
        )
    if not needs_descriptor:
        raise refusal
