"""What `inspect` shows of a file's own tensors: the names that a descriptor can use."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from rebuild.cli.summary import labelled, print_table
from rebuild.containers import torch_files
from rebuild.containers.arrays import LazyTensor
from rebuild.containers.source import Source
from rebuild.errors import RebuildError, Remedy, UnsupportedError
from rebuild.readers import refusing_surprises, with_implied_suffix
from rebuild.readers.common.named_tensors import named_tensors
from rebuild.readers.described.weights import WeightsFile, read_weights

_DESCRIBE_THEM = "name them in a descriptor, and pass it with --architecture FILE"
_CONSTANTS = "CONSTANTS"


def script_tensors(path: Path) -> dict[str, LazyTensor]:
    """A TorchScript file's tensors, with the constants of its code, which are all that a frozen module has.

    Empty for any other file.
    """
    with contextlib.suppress(RebuildError), refusing_surprises(path), Source(path) as source:
        if source.kind == "torchscript" and source.archive is not None:
            saved = torch_files.load_archive(source.archive, "constants.pkl")
            constants = {_CONSTANTS: {f"c{index}": item for index, item in enumerate(saved)}}
            return named_tensors(source.tree, path) | named_tensors(constants, path)
    return {}


def as_json(tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    return {name: {"dtype": tensor.dtype, "shape": tensor.shape} for name, tensor in tensors.items()}


def print_tensors(tensors: Mapping[str, LazyTensor], heading: str = "tensor") -> None:
    rows = ([name, tensor.dtype, str(list(tensor.shape))] for name, tensor in tensors.items())
    print_table([heading, "dtype", "shape"], rows)


def list_instead(path: Path, options: dict[str, Any], is_json: bool, refusal: RebuildError) -> None:
    """List the file's tensors. Unless they show the refusal's way forward, raise it all the same."""
    if "architecture" in options:
        raise refusal
    weights = _weights(path, options, refusal)
    if not (tensors := weights.tensors):
        raise refusal
    is_answer = refusal.remedy in (Remedy.DESCRIPTOR, Remedy.OBS_SHAPE)
    notes = [*(doubt.seen for doubt in weights.doubts), *weights.notes]
    elements = sum(math.prod(tensor.shape) for tensor in tensors.values())
    if is_json:
        click.echo(json.dumps({"tensors": as_json(tensors), "notes": [refusal.problem, *notes]}, indent=2))
    else:
        print_tensors(tensors)
        notes = [refusal.problem, *notes] if is_answer else notes
        has_own_advice = "--source" in refusal.advice or refusal.remedy is Remedy.OBS_SHAPE
        click.echo(
            labelled(
                ("Tensors", [f"{len(tensors):,}, with {elements:,} elements"]),
                ("Notes", (f"- {note}" for note in notes)),
                ("Next", [refusal.advice if has_own_advice else _DESCRIBE_THEM]),
            )
        )
    if not is_answer:
        raise refusal


def _weights(path: Path, options: dict[str, Any], refusal: RebuildError) -> WeightsFile:
    if tensors := script_tensors(path):
        has_constants = any(name.startswith(f"{_CONSTANTS}.") for name in tensors)
        note = f"Those under {_CONSTANTS} belong to the code, and a descriptor cannot name them."
        return WeightsFile(tensors, (note,) if has_constants else ())
    needs_descriptor = refusal.remedy is Remedy.DESCRIPTOR
    if not (needs_descriptor or isinstance(refusal, UnsupportedError)):
        raise refusal
    try:
        with refusing_surprises(path), Source(with_implied_suffix(path)) as source:
            return read_weights(source, options.get("module"))
    except RebuildError as error:
        raise (error if needs_descriptor and error.remedy is Remedy.DOWNLOAD else refusal) from None
