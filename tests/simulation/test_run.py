"""The start, the sensors, the clock, and how a run ends."""

import math

import numpy as np
import pytest
from pytest import approx

from rebuild.errors import SimulationError
from rebuild.simulation.run import Moment, Trial
from tests.support.scenes import FLOOR, SERVOS, constant, lifts, stool

STIFF = {"stiffness": (400.0, 100.0), "damping": (20.0, 10.0)}
BALL = '<body pos="3 0 0.1"><freejoint/><geom size="0.1"/></body>'
PLATFORM = '<geom type="box" size="1 1 0.5" pos="0 0 -4.5"/>'


@pytest.mark.parametrize(
    ("before", "height", "ground"), [(FLOOR, 2, 0), (FLOOR, -1, 0), (FLOOR + BALL, 0, 0), (PLATFORM, 0, -4)]
)
def test_it_starts_in_the_pose_on_the_ground_from_three_headings(simulation, before, height, ground):
    policy = constant([0.1, 0], default_pose=(0.1, 0.0), **STIFF)
    trials = simulation(policy, stool(before, height)).run(policy.predict, seconds=0.2)
    starts = [trial.moments[0] for trial in trials]
    assert [start.qpos[-7] for start in starts] == approx([ground + 0.4] * 3, abs=1e-3)
    assert [math.degrees(start.place[2]) for start in starts] == approx([0, 120, -120])
    assert [(trial.fall, len(trial.moments)) for trial in trials] == [(None, 11)] * 3


def test_the_sensors_are_in_the_bases_own_frame(simulation):
    """The principal axes of inertia are turned, and another free body comes first."""
    inertial = '<inertial pos="0.1 0 0" quat="1 2 3 4" mass="1" diaginertia="0.2 0.3 0.4"/>'
    robot = simulation(
        constant(), stool(BALL).replace('<geom type="box"', inertial + '<geom type="box"', 1)
    ).robot
    robot.data.qpos[10:] = [math.sqrt(0.5), 0, 0, math.sqrt(0.5), 0.1, 0.2]
    robot.data.qvel[6:] = [1, 2, 3, 4, 5, 6, 7, 8]  # A free joint's angular velocity is in the body's frame.
    robot.refresh()
    assert {name: approx(value.tolist()) for name, value in robot.sense().items()} == {
        "base_lin_vel": [2, -1, 3],
        "base_ang_vel": [4, 5, 6],
        "base_quat_wxyz": [math.sqrt(0.5), 0, 0, math.sqrt(0.5)],
        "joint_pos": [0.1, 0.2],
        "joint_vel": [7, 8],
    }


def test_the_actor_gets_current_inputs_and_its_own_state(simulation):
    run = simulation(constant(inputs={"command": 2, "base_ang_vel": 3}, **STIFF), stool(), (-1, 2))
    states = []

    def actor(inputs, state):
        assert inputs.keys() == {"joint_pos", "command", "base_ang_vel"}
        assert inputs["command"].tolist() == [-1, 2]
        assert inputs["base_ang_vel"] == approx(run.robot.data.qvel[3:6], abs=1e-6)
        states.append(state)
        return np.array([0, 0.5]), (state or 0) + 1

    run.run(actor, seconds=0.06)
    assert states == [None, 1, 2] * 3


@pytest.mark.parametrize(("timestep", "used"), [(0.003, "0.002857"), (0.05, "0.02"), (0.004, None)])
def test_a_period_is_exact(settled, timestep, used):
    run = settled(constant(), lifts(timestep=timestep))
    assert run.robot.data.time == approx(1.2)
    said = [note.split()[3] for note in run.notes if "timestep" in note]
    assert said == ([used] if used else [])


def test_the_speed_is_in_the_frame_that_turns_with_the_robot():
    times = np.arange(501) * 0.02
    heading = 2 - 0.9 * times
    path = (0.5 + 0.2j) * np.exp(1j * heading) / -0.9j
    path[:100] = 0  # The start is left out.
    places = np.transpose([path.real, path.imag, np.angle(np.exp(1j * heading))])
    moments = [Moment(time, None, place) for time, place in zip(times, places, strict=True)]
    assert Trial(0, moments, None).speed == approx([0.5, 0.2, -0.9], abs=1e-3)


@pytest.mark.parametrize(
    ("action", "seat", "fall"),
    [
        ([0.15, 0], 0.02, None),
        ([0.4, 0], 0.02, "sank"),
        ([0.4, 0], 0.35, "sank"),
        ([0, 3], 0.02, "tipped over"),
    ],
    ids=["crouching", "sinking", "onto a deep belly", "tipping"],
)
def test_a_fall(simulation, action, seat, fall):
    policy = constant(action, stiffness=(200.0, 8.0), damping=(40.0, 4.0))
    trials = simulation(policy, stool(seat=seat)).run(policy.predict, seconds=1.5)
    assert [trial.fall for trial in trials] == [fall] * 3
    assert all((trial.moments[-1].time < 1.5) == bool(fall) for trial in trials)


@pytest.mark.parametrize(("degrees", "fall"), [(55, None), (65, "tipped over")])
def test_a_tilt_alone_is_a_fall(simulation, degrees, fall):
    robot = simulation(constant(), stool()).robot
    robot.start(robot.model.qpos0, heading=1)
    half = math.radians(degrees) / 2
    robot.data.qpos[2:7] = [1, math.cos(half), math.sin(half), 0, 0]
    robot.refresh()
    assert robot.fall() == fall


def test_a_fixed_base_runs_once(simulation):
    policy = constant([-5, -5])
    run = simulation(policy, lifts())
    assert [trial.fall for trial in run.run(policy.predict, seconds=0.5)] == [None]
    assert "no free joint" in run.notes[-1]


@pytest.mark.parametrize(
    ("stiffness", "sign"), [(1e6, "A joint's speed is"), (1e30, "Nan, Inf or huge value")]
)
def test_a_blow_up_is_not_a_fall(simulation, stiffness, sign):
    policy = constant([0.1, 0.1], stiffness=(stiffness,) * 2)
    with pytest.raises(
        SimulationError, match=f"broke down after 0.00 s from the heading of 0 degrees.*{sign}"
    ):
        simulation(policy, stool()).run(policy.predict)


def test_a_shorter_timestep_mends_a_blow_up(simulation):
    policy = constant([0.01, 0], stiffness=(1e6, 1e6))
    (trial,) = simulation(policy, lifts(timestep=0.0005)).run(policy.predict, seconds=0.5)
    assert trial.moments[-1].qpos == approx([0.01, 0], abs=1e-3)


def test_too_little_memory_is_not_passed_over(simulation):
    policy = constant()
    with pytest.raises(SimulationError, match="MuJoCo gave up"):
        simulation(policy, stool().replace("<option", '<size memory="5K"/><option')).run(policy.predict)


def test_nan_names_its_motor_and_time(simulation):
    def actor(inputs, state):
        return np.array([0, np.nan if state == 3 else 0]), (state or 0) + 1

    with pytest.raises(SimulationError, match=r"NaN or infinity for b, after 0\.06 s"):
        simulation(constant(), lifts(SERVOS)).run(actor)


@pytest.mark.parametrize(
    ("changes", "text", "words"),
    [
        ({}, stool(before=""), "finds no ground within 10 m"),
        ({"period": 20.0}, lifts(), "A period of 20 s is outside"),
        ({}, lifts(timestep=1e-9), "timestep of 1e-09 s does not suit the controller's period of 0.02 s"),
    ],
    ids=["no floor", "milliseconds", "timestep"],
)
def test_what_cannot_start(simulation, changes, text, words):
    policy = constant(**changes)
    with pytest.raises(SimulationError, match=words):
        simulation(policy, text).run(policy.predict)
