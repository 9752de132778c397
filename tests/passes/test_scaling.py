import pickle

import numpy as np
import pytest

import rebuild
from tests.support.controllers import ISAAC_LAB_3, Robot
from tests.support.paths import PENDULUM, ROOT
from tests.support.robots import RECORDED, Case

ROBOT = RECORDED / "rsl_rl-2.3.3-student-crelu"
OBS = np.random.default_rng(0).normal(size=(8, 3))


@pytest.mark.parametrize(
    "scale, offset, bounds",
    [(0.25, None, (-0.5, 0.5)), (None, [3], (1, 5)), (-2, 1, (-3, 5)), (1, 0, (-2, 2))],
)
def test_the_action_and_its_bounds_follow(scale, offset, bounds):
    policy = rebuild.extract(PENDULUM, action_scale=scale, action_offset=offset)
    wanted = rebuild.extract(PENDULUM).predict(OBS)[0] * (scale or 1) + np.float32(offset or 0)
    np.testing.assert_allclose(policy.predict(OBS)[0], wanted, atol=1e-6)
    space = policy.describe()["outputs"][0]["space"]
    assert (space["low"], space["high"]) == bounds


def test_it_comes_after_the_wrappers_clip_and_leaves_other_outputs_alone(cli, tmp_path):
    run = Case("rsl_rl-2.3.3-lstm", tmp_path)
    flags = ["--action-scale", "[1, 2, 3, -4]", "--action-offset", "-0.5", "--outputs", "mean"]
    assert cli("extract", run.folder, *flags)[0] == 0
    mean = run.extract(outputs="mean").run(run.recorded["obs"])["mean"]
    np.testing.assert_array_equal(rebuild.load("bundle").run(run.recorded["obs"])["mean"], mean)
    run.recorded["action"] = run.recorded["action"] * [1, 2, 3, -4] - 0.5
    run.check(rebuild.load("bundle"))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"action_scale": [1, 2]}, r"shape \[2\], and the action \[4\]"),
        ({"action_offset": [1]}, r"--action-offset has the shape \[1\]"),
        ({"action_scale": [[1] * 4]}, r"shape \[1, 4\]"),
        ({"action_scale": 0}, "zero for element 0"),
        ({"action_scale": [1, 1, 1e-60, 1]}, "zero for element 2"),
        ({"action_scale": float("nan")}, "finite numbers, not nan"),
        ({"action_offset": 1e39}, "finite numbers"),
        ({"action_scale": "2"}, "finite numbers"),
        ({"action_scale": [1, [2]]}, "finite numbers"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(rebuild.OptionError, match=words):
        rebuild.extract(ROBOT, **options)


def test_a_discrete_action():
    with pytest.raises(rebuild.OptionError, match="do not apply to a discrete action"):
        rebuild.extract(ROOT / "tests/readers/rllib/fixtures/dqn-dueling.zip", action_scale=2)


def test_a_genesis_run_gives_the_flags(tmp_path):
    run = Case("rsl_rl-2.2.4", tmp_path)
    configs = pickle.loads((path := run.folder / "cfgs.pkl").read_bytes())
    configs[0]["default_joint_angles"] = {"j3": -1.0, "j2": 0.0, "j1": 0.1, "j0": 0.0}
    path.write_bytes(pickle.dumps(configs))
    assert run.extract().notes[-1].endswith("--action-scale 0.25 --action-offset '[0,0.1,0,-1]'.")
    built = run.extract(action_scale=0.25, action_offset=[0, 0.1, 0, -1])
    assert not any("--" in note for note in built.notes)


def test_a_scaled_action_is_not_what_the_observation_holds(tmp_path):
    notes = rebuild.extract(Robot(ISAAC_LAB_3, tmp_path).folder, action_scale=0.5).notes
    assert "Feed back (action - offset) / scale" in notes[-1]
