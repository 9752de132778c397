"""Recorded steps of the real robot stacks, and a network that shows what a controller gives it."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import yaml

import rebuild
from tests.support.paths import ROOT
from tests.support.robots import Case

RECORDED = ROOT / "tests" / "readers" / "robots" / "controller" / "recorded"
ISAAC_LAB, WHEELS, ISAAC_LAB_3 = "isaaclab-2.3-history", "isaaclab-2.3-wheels", "isaaclab-3.0"
MJLAB, PHASE, GYM_HISTORY, WRITTEN = "mjlab", "unitree-deploy-gaps", "unitree-deploy-gym", "written-legged"


class Robot(Case):
    """A copy of a recorded run with its controller, which a test may change."""

    def __init__(self, name, scratch):
        (source,) = RECORDED.glob(f"{name}*")
        self.folder = Path(shutil.copytree(source, scratch / "run"))
        case = json.loads((self.folder / "case.json").read_text())
        self.checkpoint, self.controller = (
            self.folder / case["checkpoint"],
            self.folder / case["extract_args"][1],
        )
        self.recorded = dict(np.load(self.folder / "expected.npz"))
        self.config, self.env, self.deploy = (
            self.folder / "params" / f"{x}.yaml" for x in ("agent", "env", "deploy")
        )

    def extract(self, **options):
        return rebuild.extract(self.checkpoint, **{"controller": self.controller} | options)

    def replace(self, path, old, new, count=-1):
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, count))
        return self

    def write(self, **keys):
        """Makes a written file with these keys the controller. `source` stands for `from`."""
        self.controller = self.folder / "written.yaml"
        keys = {"from" if key == "source" else key: value for key, value in keys.items()}
        self.controller.write_text(yaml.safe_dump(keys, sort_keys=False))
        return self

    def actions(self, policy):
        sensors = {name[4:]: x for name, x in self.recorded.items() if name.startswith("obs.")}
        return steps(policy, sensors, self.recorded["episode_start"])


def steps(policy, sensors, starts=None):
    """The actions for one row of the sensors after another."""
    actions, state = [], None
    taken = [port["name"] for port in policy.describe()["inputs"] if port["role"] == "entry"]
    for row in range(len(sensors[taken[0]])):
        state = None if starts is not None and starts[row] else state
        action, state = policy.predict({name: sensors[name][row] for name in taken}, state)
        actions.append(action)
    return np.array(actions)


def mirror(folder, width, **keys):
    """A controller with these keys around a network whose action is its observation."""
    keys = {"period": 0.02, "joints": [f"j{index}" for index in range(width)], "action": {"offset": 0}} | keys
    (folder / "controller.yaml").write_text(yaml.safe_dump(keys))
    linear = {"op": "linear", "inputs": ["obs", "weight"]}
    descriptor = {"inputs": [{"shape": [width]}], "nodes": [linear]}
    (folder / "network.json").write_text(json.dumps(descriptor))
    torch.save({"weight": torch.eye(width)}, folder / "network.pt")
    files = {"architecture": folder / "network.json", "controller": folder / "controller.yaml"}
    return rebuild.extract(folder / "network.pt", **files)
