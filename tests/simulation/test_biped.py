"""The example robot from its files to a walk, the slips that stop it, and the advice that mends a refusal."""

import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from pytest import approx

import rebuild
from rebuild.errors import SimulationError
from rebuild.verify.exports import open_export
from tests.support.c_builds import need, run
from tests.support.paths import EXAMPLES

BIPED = EXAMPLES / "biped"
SCENE = (BIPED / "scene.xml").read_text()
TORQUE_SCENE = re.sub(r'<position name="\w+"', '<motor ctrlrange="-10 10"', SCENE).replace(
    '<position kp="1" forcerange="-10 10"/>', ""
)
FILE = yaml.safe_load((BIPED / "controller.yaml").read_text())
FORWARD = (0.5, 0, 0)


def extract(keys=FILE, **changes):
    kept = {key: value for key, value in (keys | changes).items() if value is not None}
    Path("controller.yaml").write_text(yaml.safe_dump(kept))
    return rebuild.extract(BIPED / "policy.pt", controller="controller.yaml")


def with_term(place, **term):
    return [term if other == place else old for other, old in enumerate(FILE["observation"])]


@pytest.fixture
def walks(simulation):
    def check(policy, text=SCENE, command=FORWARD, seconds=2.5, actor=None):
        trials = simulation(policy, text, command).run(actor or policy.predict, seconds)
        return all(not trial.fall and trial.speed == approx(command, abs=0.12) for trial in trials)

    return check


def test_it_walks(walks):
    assert walks(extract())


@pytest.mark.ci_only
@pytest.mark.parametrize("text", [SCENE, TORQUE_SCENE], ids=["servos", "torque motors"])
@pytest.mark.parametrize("command", [(0.3, 0, 0.5), (0.6, 0, 0)])
def test_it_follows_the_command(walks, text, command):
    assert walks(extract(), text, command, seconds=10)


SLIPS = {
    "the joints' order": {"joints": FILE["joints"][::5] + [x for i, x in enumerate(FILE["joints"]) if i % 5]},
    "the legs' order": {"joints": FILE["motors"]},
    "the gyro's sign": {"observation": with_term(0, term="base_ang_vel", scale=-0.5)},
    "no gravity": {"observation": with_term(1, term="projected_gravity", scale=0)},
    "the pose left in": {"observation": with_term(3, term="joint_pos", scale=3)},
    "the action's scale": {"action": {"scale": 1}},
    "the stiffness": {"stiffness": 2},
}


@pytest.mark.ci_only
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_makes_it_fall(simulation, slip):
    policy = extract(**SLIPS[slip])
    assert all(trial.fall for trial in simulation(policy, SCENE, FORWARD).run(policy.predict))


@pytest.mark.ci_only
def test_the_controller_does_what_training_did(simulation):
    import torch

    training = runpy.run_path(BIPED / "train.py")
    robots, network, policy, state = (
        training["Robots"](),
        torch.jit.load(BIPED / "policy.pt"),
        extract(),
        None,
    )
    motors = [FILE["joints"].index(name) for name in FILE["motors"]]
    for _ in range(30):
        sensors = {
            "base_ang_vel": robots.qvel[:, 3:6],
            "base_quat_wxyz": robots.qpos[:, 3:7],
            "joint_pos": robots.qpos[:, 7:][:, motors],
            "joint_vel": robots.qvel[:, 6:][:, motors],
            "command": robots.command,
        }
        targets, state = policy.predict(sensors, state)
        action = network(robots.observe()[:, :41]).detach().numpy()
        np.testing.assert_allclose(targets, (training["POSE"] + 0.25 * action)[:, motors], atol=1e-4)
        robots.step(action)


@pytest.mark.ci_only
def test_it_walks_with_the_c_export_in_the_loop(walks, tmp_path):
    need("cc")
    (policy := extract()).export("policy_c", format="c")
    compiled = open_export(tmp_path / "policy_c", policy._bundle).start()

    def actor(inputs, state):
        if state is None:
            compiled.reset(1)
        return compiled.step([value[None] for value in inputs.values()])["action"][0], "started"

    assert walks(policy, seconds=10, actor=actor)


@pytest.mark.ci_only
def test_the_manuals_commands(cli, monkeypatch):
    need("cmake", "c++")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert cli("extract", BIPED / "policy.pt", "--controller", BIPED / "controller.yaml")[0] == 0
    status, printed, _ = cli("simulate", "bundle", BIPED / "scene.xml", "--command", "0.5,0,0")
    speeds = re.findall(r"degrees +(\S+) .* stayed up for 10 s", printed)
    assert status == 0 and list(map(float, speeds)) == approx([0.5] * 3, abs=0.05)
    assert cli("c", "bundle")[0] == 0
    strict = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run("cmake", "-S", BIPED, "-B", "build", f"-DPOLICY_C={Path.cwd() / 'policy_c'}", strict)
    run("cmake", "--build", "build")
    (metres,) = re.findall(r"Walked (\S+) m in 10.0 s", run("build/walk", BIPED / "scene.xml"))
    assert float(metres) == approx(5, abs=0.6)


@pytest.mark.ci_only
def test_the_advice_on_gains(walks):
    with pytest.raises(SimulationError, match=r"`stiffness` and `damping`"):
        walks(extract(stiffness=None, damping=None), TORQUE_SCENE)
    assert walks(extract(), TORQUE_SCENE)


@pytest.mark.ci_only
def test_the_advice_on_an_input(walks):
    with pytest.raises(SimulationError, match=r"takes gyro \(3 numbers\)"):
        walks(extract(observation=with_term(0, input="gyro", size=3, scale=0.5)))
    assert walks(extract(observation=with_term(0, term="base_ang_vel", scale=0.5)))


@pytest.mark.ci_only
def test_a_record_with_no_names_and_the_advice_to_give_them(walks):
    pose = [0, 0, -0.4, 0.8, -0.4] * 2
    scales = {
        "base_ang_vel": [0.5] * 3,
        "projected_gravity": [3] * 3,
        "velocity_commands": [3, 3, 1.5],
        "joint_pos_rel": [3] * 10,
        "joint_vel_rel": [0.1] * 10,
        "last_action": [1] * 10,
        "gait_phase": [1] * 2,
    }
    terms = {key: {"params": {}, "clip": None, "scale": x, "history_length": 1} for key, x in scales.items()}
    terms["gait_phase"]["params"] = {"period": 0.5}
    action = {"clip": None, "joint_names": [".*"], "scale": [0.25] * 10, "offset": pose, "joint_ids": None}
    record = {
        "joint_ids_map": [FILE["motors"].index(name) for name in FILE["joints"]],
        "step_dt": 0.02,
        "stiffness": [20] * 10,
        "damping": [0.6] * 10,
        "default_joint_pos": pose,
        "actions": {"JointPositionAction": action},
        "observations": terms,
    }
    Path("deploy.yaml").write_text(yaml.safe_dump(record, sort_keys=False))
    unnamed = rebuild.extract(BIPED / "policy.pt", controller="deploy.yaml")
    assert walks(unnamed)

    head = '<body name="head"><joint name="neck"/><geom size="0.01" contype="0"/></body>'
    text = SCENE.replace("<freejoint/>", f"<freejoint/>{head}")
    text = text.replace("<actuator>", '<actuator><position joint="neck"/>')
    with pytest.raises(SimulationError, match="has 11 actuators, and the controller has 10 motors"):
        walks(unnamed, text)
    assert walks(extract({"from": "deploy.yaml"}, joints=FILE["joints"], motors=FILE["motors"]), text)
