import os

import h5py
import numpy as np
import pytest

from rebuild import limits
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError
from tests.support.paths import ROOT


def tensors(path):
    with limits.metered(), Source(path) as source:
        return {name: tensor.read() for name, tensor in source.hdf5.tensors.items()}


@pytest.fixture
def written(tmp_path):
    def write(fill):
        with h5py.File(tmp_path / "other.h5", "w") as other:
            other["w"] = np.ones(4)
        with h5py.File(tmp_path / "model.h5", "w") as file:
            fill(file, str(tmp_path / "other.h5"))
        return tmp_path / "model.h5"

    return write


def test_numbers_in_any_plain_form(written):
    numbers = np.arange(6.0).reshape(2, 3)

    def fill(file, _):
        file.create_dataset("a/packed", data=numbers, compression="gzip", chunks=(1, 2), shuffle=True)
        file["a/big_endian"], file["half"] = numbers.astype(">f4"), numbers.astype("f2")
        file["text"], file["nothing"], file["a/loop"] = "text", h5py.Empty("f4"), file["a"]

    found = tensors(written(fill))
    assert sorted(found) == ["a/big_endian", "a/packed", "half"]
    assert all((array == numbers).all() for array in found.values())


def virtual(file, other):
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(other, "w", (4,))
    file.create_virtual_dataset("w", layout)


def external(file, other):
    file.create_dataset("w", (4,), "f4", external=[(other, 0, 16)])


def unknown_filter(file, _):
    file.create_dataset("w", (4,), "f4", compression=32001, allow_unknown_filter=True)


def half_written(file, _):
    file.create_dataset("w", (4,), "f4", chunks=(2,))[:2] = 1


def bfloat16(file, _):
    file["w"] = np.zeros(2, "V2")
    file["w"].attrs["dtype"] = "bfloat16"


@pytest.mark.parametrize(
    "fill, message",
    [
        (lambda file, other: file.update(w=h5py.ExternalLink(other, "w")), "w in .* an external link"),
        (lambda file, other: file.update(w=h5py.SoftLink("/elsewhere")), "a soft link"),
        (external, "external storage"),
        (virtual, "virtual dataset"),
        (unknown_filter, "plugin"),
        (lambda file, _: file.create_dataset("w", (2**20, 2**20), "f4"), "past the limit of 268,435,456"),
        (lambda file, _: file.create_dataset("w", (2**27,), "f4"), "expands its data past the limit"),
        (lambda file, _: file.create_dataset("w", (4,), "f4"), "w lacks its data"),
        (half_written, "w lacks its data"),
        (lambda file, _: file.create_group("a/" * 70), "64 levels"),
        (lambda file, _: file.update({"a/w": [1], "a\\w": [2]}), "a/w twice"),
        (bfloat16, "bfloat16"),
    ],
)  # fmt: skip
def test_refusals(fill, message, written):
    with pytest.raises(CheckpointError, match=message):
        tensors(written(fill))


@pytest.mark.parametrize("case", ["2.15-nested-h5/model.h5", "2.15-nested-keras/model.keras"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
def test_a_truncated_file(case, kept, cli, tmp_path):
    data = (ROOT / "tests/readers/keras/recorded" / case).read_bytes()
    (tmp_path / "model").write_bytes(data[: int(len(data) * kept)])
    status, _, error = cli("extract", "model", "--head", "none")
    assert (status, "truncated" in error, os.listdir()) == (1, True, ["model"])
