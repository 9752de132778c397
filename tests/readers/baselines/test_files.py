"""Checkpoints as they really arrive, and files that are something else."""

import io
import json
import pickle
import shutil
import zipfile

import pytest
import stable_baselines3 as sb3
import torch

import rebuild
from tests.support.baselines import make_env, make_model
from tests.support.paths import PENDULUM

pytestmark = pytest.mark.filterwarnings("ignore")


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        return {name: file.read(name) for name in file.namelist()}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return buffer.getvalue()


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def unpacked(folder, files):
    for name, content in files.items():
        written(folder / name, content)
    return folder


def inside(prefix, files):
    return {prefix + name: content for name, content in files.items()}


@pytest.fixture(scope="module")
def sac():
    return make_model(sb3.SAC, "MlpPolicy", make_env(), policy_kwargs={"net_arch": [8]}).learn(8)


@pytest.fixture(scope="module")
def sb3_zip(sac):
    sac.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(params=["sb3", "sbx"])
def clean(request, sb3_zip):
    return sb3_zip if request.param == "sb3" else PENDULUM.read_bytes()


def bundle_bytes(checkpoint, folder):
    rebuild.extract(checkpoint).save(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


MACOS = {"__MACOSX/agent/._data": b"\0\5\26\7", "agent/.DS_Store": b"\0"}
ARRIVALS = {
    "no suffix": lambda to, data: written(to / "agent", data),
    "another suffix": lambda to, data: written(to / "agent.pt", data),
    "suffix left out": lambda to, data: written(to / "agent.v1.zip", data).with_suffix(""),
    "spaces and accents": lambda to, data: written(to / "mes modèles" / "ägent (1).zip", data),
    "unpacked": lambda to, data: unpacked(to / "agent", members(data)),
    "unpacked twice over": lambda to, data: unpacked(to / "agent", inside("agent/", members(data))),
    "compressed": lambda to, data: written(to / "a.zip", zipped(members(data))),
    "in a sub-folder": lambda to, data: written(to / "a.zip", zipped(inside("runs/agent/", members(data)))),
    "from macOS": lambda to, data: written(to / "a.zip", zipped(inside("agent/", members(data)) | MACOS)),
    "with backslashes": lambda to, data: written(to / "a.zip", zipped(inside("agent\\", members(data)))),
    "beside a readme": lambda to, data: written(
        to / "a.zip", zipped(inside("x/", members(data)) | {"README": ""})
    ),
    "zip in a zip": lambda to, data: written(to / "a.zip", zipped({"agent/model.zip": data} | MACOS)),
    "stored in a zip": lambda to, data: written(
        to / "a.zip", zipped({"model.zip": data}, zipfile.ZIP_STORED)
    ),
    "alone in a folder": lambda to, data: written(to / "run" / "model.zip", data).parent,
    "RL Zoo run": lambda to, data: unpacked(
        to, {"E-v1.zip": data, "best_model.zip": b"", "E-v1/args.yml": b""}
    ),
    "CRLF": lambda to, data: unpacked(
        to, members(data) | {"data": members(data)["data"].replace(b"\n", b"\r\n")}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("arrival", ARRIVALS)
def test_the_same_bundle_however_the_file_arrives(arrival, clean, tmp_path):
    expected = bundle_bytes(written(tmp_path / "clean" / "model.zip", clean), tmp_path / "expected")
    assert bundle_bytes(ARRIVALS[arrival](tmp_path / "arrived", clean), tmp_path / "got") == expected


def test_the_old_torch_format_and_a_gpu_make_no_difference(sac, sb3_zip, tmp_path, monkeypatch):
    expected = bundle_bytes(written(tmp_path / "clean.zip", sb3_zip), tmp_path / "expected")
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    for as_zip in (True, False):
        torch.save(sac.policy.state_dict(), weights := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
        assert b"cuda:1" in weights.getvalue()
        changed = written(tmp_path / "gpu.zip", zipped(members(sb3_zip) | {"policy.pth": weights.getvalue()}))
        assert bundle_bytes(changed, tmp_path / "got") == expected


def test_entries_that_another_python_could_not_load_are_never_decoded(sb3_zip, tmp_path):
    expected = bundle_bytes(written(tmp_path / "clean.zip", sb3_zip), tmp_path / "expected")
    data = json.loads(members(sb3_zip)["data"]) | {"lr_schedule": {":serialized:": "bm90IGEgcGlja2xl"}}
    changed = written(tmp_path / "other.zip", zipped(members(sb3_zip) | {"data": json.dumps(data)}))
    assert bundle_bytes(changed, tmp_path / "got") == expected


def test_optimisers_and_critics_are_never_read(tmp_path, monkeypatch):
    kwargs = {"net_arch": {"pi": [8], "qf": [512, 512]}}
    make_model(sb3.SAC, "MlpPolicy", make_env(), learning_starts=2, policy_kwargs=kwargs).learn(4).save(
        tmp_path / "m"
    )
    read = []

    class Counting(io.FileIO):
        def readinto(self, buffer):
            read.append(super().readinto(buffer))
            return read[-1]

    with io.BufferedReader(Counting(tmp_path / "m.zip"), buffer_size=8192) as file:
        monkeypatch.setattr("rebuild.containers.source.Source.file", file)
        rebuild.extract(tmp_path / "m.zip")
    assert 0 < sum(read) < (tmp_path / "m.zip").stat().st_size / 10


def test_several_models_are_listed(sb3_zip, tmp_path):
    unpacked(tmp_path, {"first.zip": sb3_zip, "second.zip": sb3_zip})
    with pytest.raises(rebuild.CheckpointError, match=r"Give one of them: first\.zip, second\.zip"):
        rebuild.extract(tmp_path)


def saved_by(write):
    def content(sac, folder):
        write(sac, folder / "saved.pkl")
        return (folder / "saved.pkl").read_bytes()

    return content


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


REFUSALS = {
    "replay buffer": saved_by(lambda sac, path: sac.save_replay_buffer(path)),
    "a VecNormalize file": saved_by(lambda sac, path: make_env(clip_obs=1).save(path)),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": b"\n<!DOCTYPE html>\n<html><head><title>404</title></head></html>",
    "Stable-Baselines 2": zipped({"data": "{}", "parameters": "", "parameter_list": "[]"}),
    "is empty": b"",
    "a pickle, but not": pickle.dumps({"weights": [1.0]}),
    "not a checkpoint": b"reward,step\n1,2\n",
    "no checkpoint": zipped({"notes.txt": "hello"}),
    "truncated": PENDULUM.read_bytes()[:50_000],
    "damaged": flipped(PENDULUM.read_bytes(), 50_000),
    "damaged JSON file": zipped({"data": "{", "policy.pth": ""}),
    "lacks its `data`": zipped({"policy.pth": ""}),
    "compression": zipped({"data": bytes(40 << 20), "policy.pth": ""}),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_another_file_is_refused_as_what_it_is(words, sac, cli, tmp_path):
    content = REFUSALS[words]
    (tmp_path / "scratch").mkdir()
    written(tmp_path / "model.zip", content(sac, tmp_path / "scratch") if callable(content) else content)
    shutil.rmtree(tmp_path / "scratch")
    status, printed, error = cli("extract", "model.zip")
    assert (status, printed, len(error.splitlines())) == (1, "", 2)
    assert words in error
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]


def test_a_member_that_is_there_twice_is_refused(sb3_zip, tmp_path):
    with zipfile.ZipFile(written(tmp_path / "model.zip", sb3_zip), "a") as file:
        file.writestr("data", "{}")
    with pytest.raises(rebuild.CheckpointError, match="data twice"):
        rebuild.extract(tmp_path / "model.zip")


def test_a_flipped_bit_in_a_weight_is_found(sac, sb3_zip, tmp_path):
    position = sb3_zip.index(sac.policy.actor.mu.weight.detach().numpy().tobytes())
    with pytest.raises(rebuild.CheckpointError, match="damaged"):
        rebuild.extract(written(tmp_path / "model.zip", flipped(sb3_zip, position)))


def test_an_unpacked_copy_does_not_make_a_model_outrank_another(clean, tmp_path):
    unpacked(tmp_path, {"early.zip": clean, "final.zip": clean} | inside("early/", members(clean)))
    with pytest.raises(rebuild.CheckpointError, match=r"early\.zip, final\.zip"):
        rebuild.extract(tmp_path)


def test_a_users_descriptor_does_not_make_a_checkpoint_a_bundle(clean, cli, tmp_path):
    folder = unpacked(tmp_path / "agent", members(clean) | {"architecture.json": b"{}"})
    assert cli("extract", folder)[::2] == (0, "")
