"""The arithmetic of a controller, seen through a network that passes its observation on."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from tests.support.controllers import mirror, steps
from tests.support.robots import assert_close, dump


def test_gravity_is_that_of_mujoco_for_a_quaternion_of_any_length(tmp_path):
    mujoco = pytest.importorskip("mujoco")
    quaternions = np.concatenate([np.eye(4), [[0.5] * 4], np.random.default_rng(0).normal(size=(50, 4)) * 3])
    wanted = np.zeros((len(quaternions), 3))
    for gravity, quaternion in zip(wanted, quaternions, strict=True):
        inverse = quaternion * [1, -1, -1, -1] / np.linalg.norm(quaternion)
        mujoco.mju_rotVecQuat(gravity, np.array([0, 0, -1.0]), inverse)
    policy = mirror(tmp_path, 3, observation=[{"term": "projected_gravity"}])
    assert_close(policy.predict({"base_quat_wxyz": quaternions})[0], wanted)


@pytest.mark.parametrize("period", [0.8, 0.7, 2 / 3, np.pi / 5, 0.02, 0.015])
def test_the_phase_starts_at_zero_and_does_not_drift(tmp_path, period):
    terms = [{"term": "phase", "period": float(period)}, {"input": "x"}]
    phases = steps(mirror(tmp_path, 3, observation=terms), {"x": np.zeros((700, 1))})[:, :2]
    angles = 2 * np.pi * np.arange(700) * 0.02 / period
    np.testing.assert_allclose(phases, np.transpose([np.sin(angles), np.cos(angles)]), atol=2e-6)


@settings(max_examples=15)
@given(st.permutations(["j0", "j1", "j2", "j3", "gap"]), st.booleans())
def test_each_motor_gets_the_target_of_its_own_joint(motors, is_relative):
    term = {"term": "joint_pos_rel" if is_relative else "joint_pos"}
    pose = {f"j{index}": 10.0 * index for index in range(4)}
    with tempfile.TemporaryDirectory() as folder:
        policy = mirror(
            Path(folder), 4, motors=motors, observation=[term], default_pose=pose, action={"scale": 1}
        )
    wanted = [
        index + (0 if is_relative else pose[name]) for index, name in enumerate(motors) if name != "gap"
    ]
    assert policy.predict({"joint_pos": np.arange(5)})[0].tolist() == wanted


@settings(max_examples=15)
@given(st.integers(1, 4), st.sampled_from(["term", "time"]), st.integers(0, 99))
def test_a_history_is_oldest_first_and_starts_full_of_the_first_frame(count, order, seed):
    terms = [{"input": "a", "size": 2, "clip": [-1, 1], "scale": 2}, {"input": "b"}]
    with tempfile.TemporaryDirectory() as folder:
        policy = mirror(Path(folder), 3 * count, observation=terms, history=count, history_order=order)
    a, b = np.split(np.random.default_rng(seed).normal(size=(6, 3)), [2], 1)
    for step, got in enumerate(steps(policy, {"a": a, "b": b})):
        rows = np.arange(step - count + 1, step + 1).clip(0)
        parts = [2 * a[rows].clip(-1, 1), b[rows]]
        assert_close(got, np.hstack(parts).ravel() if order == "time" else np.concatenate(parts, axis=None))


def test_a_resting_phase_needs_the_command(tmp_path):
    with pytest.raises(rebuild.OptionError, match="no term is the input `command`"):
        mirror(
            tmp_path, 3, observation=[{"term": "phase", "period": 1}, {"input": "x"}], phase_still_below=0.1
        )


def test_a_controller_that_senses_nothing(tmp_path):
    with pytest.raises(rebuild.OptionError, match="reads a sensor or an input"):
        mirror(tmp_path, 2, observation=[{"term": "last_action"}])


@pytest.fixture
def controller(tmp_path):
    keys = {"period": 1, "joints": ["a", "b"], "observation": [{"input": "x"}], "action": {"offset": 1}}

    def write(**more):
        (tmp_path / "controller.yaml").write_text(yaml.safe_dump(keys | more))
        return tmp_path / "controller.yaml"

    return write


def test_a_camera_stays_an_input_beside_the_terms(controller):
    example = {"state": torch.zeros(1, 2), "camera": torch.zeros(1, 1, 2, 2)}
    policy = rebuild.extract(
        lambda obs: obs["state"] * obs["camera"].sum(), example=example, controller=controller()
    )
    assert policy.predict({"x": [1, 2], "camera": np.ones((1, 2, 2))})[0].tolist() == [5, 9]


def test_a_network_with_an_axis_for_its_frames(controller):
    network, example = lambda obs: obs[:, 0] - obs[:, 2], torch.zeros(1, 3, 2)
    with pytest.raises(rebuild.OptionError, match="which axis is which"):
        rebuild.extract(network, example=example, controller=controller(history=3))
    policy = rebuild.extract(network, example=example, controller=controller(history=3, history_order="time"))
    assert steps(policy, {"x": np.array([[1.0, 2], [4, 4]])}).tolist() == [[1, 1], [-2, -1]]


def test_a_network_that_no_controller_fits(controller):
    example = {"a": torch.zeros(1, 2), "b": torch.zeros(1, 2)}
    with pytest.raises(rebuild.OptionError, match=r"this one takes a float32\[2\], b float32\[2\]"):
        rebuild.extract(lambda obs: obs["a"] + obs["b"], example=example, controller=controller())
    with pytest.raises(rebuild.OptionError, match="needs a continuous action"):
        rebuild.extract(lambda obs: obs.argmax(1), example=example["a"], controller=controller())


def test_an_input_cannot_have_the_name_of_a_camera(controller):
    example, path = {"state": torch.zeros(1, 2), "x": torch.zeros(1, 1, 2, 2)}, controller()
    with pytest.raises(rebuild.OptionError, match="The controller cannot be built"):
        rebuild.extract(lambda obs: obs["state"] * obs["x"].sum(), example=example, controller=path)


def test_each_group_of_a_deploy_yaml_feeds_the_input_of_its_name(tmp_path):
    groups = {
        "now": {"joint_pos": {"scale": None}},
        "before": {"joint_pos": {"scale": None, "history_length": 2}},
    }
    deploy = {"joint_ids_map": [0], "step_dt": 1, "observations": groups}
    deploy["actions"] = {"JointVelocityAction": {"scale": 1, "offset": 0}}
    example, path = (
        {"now": torch.zeros(1, 1), "before": torch.zeros(1, 2)},
        dump(tmp_path / "deploy.yaml", deploy),
    )
    policy = rebuild.extract(lambda obs: obs["now"] - obs["before"][:, :1], example=example, controller=path)
    assert steps(policy, {"joint_pos": np.array([[1.0], [5], [7]])}).tolist() == [[0], [4], [2]]
