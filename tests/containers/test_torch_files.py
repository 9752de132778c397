import dataclasses
import io

import numpy as np
import pytest
import torch

from rebuild import CheckpointError
from rebuild.containers import torch_files

BASE = torch.arange(60.0).reshape(3, 4, 5) / 4


def reread(value, as_zip=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
    return torch_files.load(file, "test")


@pytest.mark.parametrize("as_zip", [True, False])
def test_views_parameters_and_types(as_zip):
    tensors = [BASE, BASE[1:, ::2, 3], BASE.permute(2, 0, 1), BASE[0, 0].expand(3, 5), BASE[1, 2, 3]]
    tensors += [
        torch.nn.Parameter(BASE),
        *(BASE.to(to) for to in (torch.half, torch.bfloat16, torch.long, bool)),
    ]
    for saved, tensor in zip(reread(tensors, as_zip), tensors, strict=True):
        read, expected = torch_files.as_tensor(saved), tensor.detach().double().numpy()
        np.testing.assert_array_equal(read.read().astype(float), expected, strict=True)
        if tensor.ndim:
            np.testing.assert_array_equal(read.rows(1, 99), expected[1:])


@pytest.mark.parametrize(
    "change, problem",
    [
        ({"_offset": 1}, "past the end"),
        ({"_strides": (21, 5, 1)}, "past the end"),
        ({"shape": (2**12, 2**12, 4), "_strides": (0, 0, 0)}, "past the limit"),
    ],
)
def test_a_tensor_must_lie_within_its_storage(change, problem):
    with pytest.raises(CheckpointError, match=problem):
        dataclasses.replace(torch_files.as_tensor(reread(BASE)), **change).read()


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_truncated_file(as_zip):
    torch.save(BASE, file := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
    with pytest.raises(CheckpointError, match="truncated"):
        torch_files.load(io.BytesIO(file.getvalue()[:-30]), "test")
