"""Small files that ask for a great deal. Each is refused by name in a process that may not grow large."""

import base64
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rebuild import limits

pytestmark = pytest.mark.slow

PPO = (
    Path(__file__).parents[1]
    / "readers"
    / "baselines"
    / "old_releases"
    / "sb3-v1-6-ppo-shared-net"
    / "model.zip"
)
RUN = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (500_000_000,) * 2)\n"
    "from rebuild.cli import main; sys.exit(main(sys.argv[1:]))"
)


def zipped(members):
    with zipfile.ZipFile(result := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return result.getvalue()


def ppo(weights=None, **entries):
    """A real checkpoint with other weights, or with other pickles in its `data`."""
    with zipfile.ZipFile(PPO) as file:
        members = {name: file.read(name) for name in file.namelist()}
    changed = {key: {":serialized:": base64.b64encode(value).decode()} for key, value in entries.items()}
    members["data"] = json.dumps(json.loads(members["data"]) | changed)
    if weights:
        torch.save(weights, saved := io.BytesIO())
        members["policy.pth"] = saved.getvalue()
    return zipped(members)


def repeated_layers(count, weight):
    space = pickle.dumps(spaces.Box(-1, 1, weight.shape[1:]))
    return ppo(
        {f"mlp_extractor.policy_net.{2 * i}.weight": weight for i in range(count)}, observation_space=space
    )


def repeated_spaces():
    leaf = spaces.MultiBinary(2**24)
    return ppo(observation_space=pickle.dumps(spaces.Dict({str(key): leaf for key in range(5000)})))


def nested_zips():
    data = PPO.read_bytes()
    for _ in range(30):
        data = zipped({"inner.zip": data})
    return data


def doubling_modules():
    module = torch.nn.Linear(2, 2)
    for _ in range(40):
        module = torch.nn.Sequential(module, module)
    torch.save(module, saved := io.BytesIO())
    return saved.getvalue()


def rllib_msgpack(state):
    description = json.dumps({"type": "Algorithm", "checkpoint_version": "1.1", "ray_version": "2.9.3"})
    return zipped(
        {"rllib_checkpoint.json": description, "policies/default_policy/policy_state.msgpck": state}
    )


FILES = {
    "zip bomb": lambda: zipped({"data": bytes(100 << 20), "policy.pth": ""}),
    "many members": lambda: zipped(dict.fromkeys(map(str, range(limits.ZIP_MEMBERS + 1)), "")),
    "zips in zips": nested_zips,
    "many JSON values": lambda: zipped({"data": b'{"a":[' + b"[]," * 10_000_000 + b"[]]}", "policy.pth": ""}),
    "many msgpack values": lambda: rllib_msgpack(
        b"\x81\xa1a\xdd" + (30_000_000).to_bytes(4, "big") + b"\x90" * 30_000_000
    ),
    "many opcodes": lambda: ppo(policy_class=b"\x80\x04" + b"]\x94" * 5_000_000 + b"."),
    "zero strides": lambda: repeated_layers(1, torch.ones(1, 1).expand(2**14, 2**14)),
    "one tensor many times": lambda: repeated_layers(5000, torch.ones(1000, 1000).half()),
    "many layers": lambda: repeated_layers(31_000, torch.ones(2, 2)),
    "one space many times": repeated_spaces,
    "a space of many axes": lambda: ppo(observation_space=pickle.dumps(spaces.MultiBinary(np.ones(30, int)))),
    "modules that double": doubling_modules,
    "one text many times": lambda: ppo(policy_kwargs=pickle.dumps({"net_arch": ["a" * 10**6] * 1000})),
    "a long key above many values": lambda: msgspec.msgpack.encode(
        {
            "0": dict.fromkeys(["mean", "std", "count", "summed_variance"], 1),
            "1": {"params": {"a" * 10**6: dict.fromkeys(map(str, range(1000)), 1)}},
        }
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(name, tmp_path):
    (tmp_path / "model").write_bytes(FILES[name]())
    done = subprocess.run(
        [sys.executable, "-c", RUN, "extract", "model"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert "limit" in done.stderr or "at most" in done.stderr
    assert not (tmp_path / "bundle").exists()
