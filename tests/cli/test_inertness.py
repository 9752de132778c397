"""Reading a checkpoint imports no framework and runs nothing."""

import base64
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import stable_baselines3 as sb3

from tests.support.baselines import make_env, make_model, save
from tests.support.paths import PENDULUM

FRAMEWORKS = {
    *("torch", "jax", "jaxlib", "flax", "gym", "gymnasium", "cloudpickle", "rich", "onnx"),
    *("sbx", "stable_baselines3", "sb3_contrib", "torchrl", "tensordict", "benchmarl", "ray"),
}


class CreatesAFile:
    def __reduce__(self):
        return open, ("created", "w")


@pytest.fixture(params=["sbx", "sb3"])
def checkpoint(request, tmp_path):
    if request.param == "sbx":
        return PENDULUM, None
    (tmp_path / "run").mkdir()
    path, options = save(make_model(sb3.PPO, "MlpPolicy", make_env(clip_obs=3)), tmp_path / "run")
    return path, options["vecnormalize"]


@pytest.mark.slow
def test_extract_imports_no_framework(checkpoint, tmp_path):
    path, statistics = checkpoint
    arguments = ["extract", str(path), *(["--vecnormalize", str(statistics)] if statistics else [])]
    script = f"import sys; from rebuild.cli import main; assert main({arguments}) == 0; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {name.split(".")[0] for name in done.stdout.splitlines()[-1].split()}
    assert "numpy" in imported
    assert not imported & FRAMEWORKS


def test_the_pickle_of_these_tests_does_create_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pickle.loads(pickle.dumps(CreatesAFile())).close()
    assert (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "place", ["policy", "policy_class", "observation_space", "policy.pth", "statistics", "file"]
)
def test_a_pickle_that_would_create_a_file_creates_none(checkpoint, place, cli, tmp_path):
    payload = pickle.dumps(CreatesAFile())
    with zipfile.ZipFile(checkpoint[0]) as file:
        members = {name: file.read(name) for name in file.namelist()}
    entry = {":serialized:": base64.b64encode(payload).decode()}
    members["data"] = json.dumps(json.loads(members["data"]) | {place: entry})
    with zipfile.ZipFile("model.zip", "w") as file:
        for name, content in (members | ({place: payload} if place == "policy.pth" else {})).items():
            file.writestr(name, content)
    Path("payload.pkl").write_bytes(payload)

    arguments = {"statistics": ["model.zip", "--vecnormalize", "payload.pkl"], "file": ["payload.pkl"]}
    status, _, error = cli("extract", *arguments.get(place, ["model.zip"]))
    assert not (tmp_path / "created").exists()
    never_decoded = place == "policy_class" and checkpoint[0] == PENDULUM
    assert status == (0 if never_decoded else 1), error
