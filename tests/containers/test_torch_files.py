import dataclasses
import io
import pickle
import zipfile

import numpy as np
import pytest
import torch

from rebuild import CheckpointError, UnsupportedError
from rebuild.containers import pickles, torch_files

BASE = torch.arange(60.0).reshape(3, 4, 5) / 4


def reread(value, as_zip=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
    return torch_files.load(file, "test")


@pytest.mark.parametrize("as_zip", [True, False])
def test_views_parameters_and_types(as_zip):
    tensors = [BASE, BASE[1:, ::2, 3], BASE.permute(2, 0, 1), BASE[0, 0].expand(3, 5), BASE[1, 2, 3]]
    tensors += [
        torch.nn.Parameter(BASE),
        torch.complex(BASE, BASE + 1).conj().imag,
        torch.nn.Parameter(torch._neg_view(BASE)),
        torch._neg_view(BASE.bfloat16())[1, 2, 3],
        torch.nn.Buffer(torch._neg_view(BASE)),
        *(BASE.to(to) for to in (torch.uint16, torch.uint32, torch.uint64)),
        *(BASE.to(to) for to in (torch.half, torch.bfloat16, torch.long, bool)),
    ]
    for saved, tensor in zip(reread(tensors, as_zip), tensors, strict=True):
        read, expected = torch_files.as_tensor(saved), tensor.detach().double().resolve_neg().numpy()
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


def test_tensors_in_a_plain_pickle():
    tensors = [BASE[1:, ::2], torch.nn.Parameter(torch._neg_view(BASE)), BASE.bfloat16()]
    for saved, tensor in zip(pickles.loads(pickle.dumps(tensors), "test"), tensors, strict=True):
        np.testing.assert_array_equal(torch_files.as_tensor(saved).read(), tensor.tolist())


def test_a_file_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        saved = reread(BASE)
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_array_equal(torch_files.as_tensor(saved).read(), BASE)


def test_a_changed_byte_fails_its_checksum():
    torch.save(BASE, file := io.BytesIO())
    data = file.getvalue().replace(BASE[2].numpy().tobytes(), BASE[1].numpy().tobytes())
    with pytest.raises(CheckpointError, match="damaged zip"):
        torch_files.as_tensor(torch_files.load(io.BytesIO(data), "test")).read()


class Doubled(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [lambda it: it, torch.nn.Parameter])
def test_a_subclass_is_custom_code(wrap):
    with pytest.raises(UnsupportedError, match=r"\.Doubled is custom code"):
        torch_files.as_tensor(reread(wrap(BASE.as_subclass(Doubled)))).read()


@pytest.mark.parametrize("later", [({"shift": True},), (None, "shift")])
def test_an_argument_of_a_later_torch(later):
    saved = reread(BASE)
    saved.args += later
    with pytest.raises(CheckpointError, match="unknown setting 'shift'"):
        torch_files.as_tensor(saved)


def test_what_cannot_be_read_is_not_called_damaged():
    with pytest.raises(CheckpointError, match="is ComplexFloatStorage, which rebuild does not read"):
        reread(BASE.cfloat(), as_zip=False)
    with pytest.raises(CheckpointError, match=r"is torch\.float8_e5m2, which rebuild does not read"):
        torch_files.as_tensor(reread(BASE.to(torch.float8_e5m2))).read()
    with pytest.raises(CheckpointError, match="not in a format that"):
        torch_files.load(io.BytesIO(pickle.dumps({})), "test")
    with pytest.raises(CheckpointError, match="Git LFS pointer"):
        torch_files.load(io.BytesIO(b"version https://git-lfs.github.com/spec/v1"), "test")
    member = zipfile.ZipInfo("data.pkl")
    member.extract_version = 99
    with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        packed.writestr(member, b"N.")
    with pytest.raises(CheckpointError, match="a kind of zip that rebuild does not read"):
        torch_files.load(file, "test")
