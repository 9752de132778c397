"""Which actuator each target reaches, and with what force."""

import pytest
from pytest import approx

from rebuild.errors import SimulationError
from tests.support.scenes import MOTORS, SERVOS, constant, lifts

NO_GAINS = {"stiffness": None, "damping": None}
REVERSED = '<motor joint="b"/><motor joint="a"/>'


def positions(simulation):
    return approx(simulation.robot.data.qpos.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    "actuator",
    [
        '<motor joint="a"/>',
        '<motor joint="a" gear="-40" ctrlrange="-1 1"/>',
        '<general joint="a" gainprm="50" ctrlrange="-1 1"/>',
        '<position joint="a" kp="7" kv="1"/>',
        '<position joint="a" kp="0"/>',
        '<position joint="a" gear="-3"/>',
        '<position joint="a" timeconst="0.02"/>',
        '<velocity joint="a" kv="3" ctrlrange="-0.1 0.1"/>',
    ],
)
def test_every_actuator_has_the_controllers_gains(settled, actuator):
    run = settled(constant([0.5, -0.2]), lifts(f'<motor joint="b"/>{actuator}'))
    assert positions(run) == [0.4, -0.3]
    assert run.match.method == "2, found by joint name"


@pytest.mark.parametrize("idles_at_zero, held", [(True, -0.1), (False, 0.2)])
def test_a_joint_with_no_target_is_held_as_in_training(settled, idles_at_zero, held):
    policy = constant([0.5], default_pose=(0.0, 0.3), joint_motors=(0, 1), idles_at_zero=idles_at_zero)
    assert positions(settled(policy, lifts())) == [0.4, held]


def test_a_servo_moves_like_a_torque_motor(simulation):
    policy = constant([0.5, 0.5])
    run = simulation(policy, lifts('<motor joint="a" gear="2"/><position joint="b" gear="3"/>'))
    a, b = run.run(policy.predict, seconds=0.1)[0].moments[-1].qpos
    assert 0.05 < a < 0.2 and a == approx(b)


@pytest.mark.parametrize(
    "actuator",
    [
        '<motor joint="a" gear="2" ctrlrange="-3 3"/>',
        '<motor joint="a" forcerange="-6 6"/>',
        '<position joint="a" gear="2" forcerange="-3 3"/>',
    ],
)
def test_the_scenes_limit_on_the_force_holds(settled, actuator):
    run = settled(constant([0.5]), lifts(actuator))
    assert run.robot.data.qvel[0] == approx((6 - 10) * 1.2)


def test_a_servos_range_does_not_clamp_the_target(settled):
    run = settled(constant([0.5, 0.1]), lifts(SERVOS.replace("kp", 'ctrlrange="-0.2 0.2" kp')))
    assert positions(run) == [0.4, 0]
    assert "were not clamped: a." in run.notes[0]


@pytest.mark.parametrize("actuators", [MOTORS, SERVOS])
def test_velocity_and_effort_targets(settled, actuators):
    policy = constant([2, 13], ["velocity", "effort"], stiffness=None, damping=(20.0, None))
    assert settled(policy, lifts(actuators)).robot.data.qvel == approx(
        [2 - 10 / 20, (13 - 10) * 1.2], abs=1e-3
    )


def test_several_targets_of_one_motor_add_up(settled):
    policy = constant([0.5, 30, 0], ["position", "effort", "position"], driven=[0, 0, 1])
    assert positions(settled(policy, lifts())) == [0.7, -0.1]


def test_a_servo_keeps_the_gains_that_no_file_has(settled):
    run = settled(constant([0.5, 0.5], stiffness=(None, 100.0), damping=(None, 20.0)), lifts(SERVOS))
    assert positions(run) == [0.45, 0.4]
    assert "keep the gains that the controller lacks: a." in run.notes[0]


def test_what_is_not_driven_is_held_or_limp(settled):
    actuators = MOTORS + '<position joint="c" kp="200" kv="30"/><motor joint="d"/>'
    run = settled(constant([0.5], default_pose=(0.0, 0.3)), lifts(actuators, "abcd"))
    *held, limp = run.robot.data.qpos
    assert held == approx([0.4, 0.2, -0.05], abs=2e-3) and limp < -7
    assert "held where they start: b, c." in run.notes[0] and "stiffness: d." in run.notes[1]


def test_a_servo_that_lags_starts_at_the_pose(simulation):
    policy = constant([1], default_pose=(1.0, 0.0))
    run = simulation(policy, lifts('<position joint="a" timeconst="1"/>'))
    assert run.run(policy.predict, seconds=0.3)[0].moments[-1].qpos[0] > 0.9


def test_names_may_differ_in_a_prefix_and_a_suffix(settled):
    names = ["robot/b", "a_joint"]
    run = settled(constant([0.5, -0.2]), lifts("".join(f'<motor joint="{name}"/>' for name in names), names))
    assert positions(run) == [-0.3, 0.4]


@pytest.mark.parametrize(("motors", "reason"), [((None, None), "has no names"), (("x", "y"), "name (x, y)")])
def test_with_no_fitting_name_the_order_is_used_and_shown(settled, motors, reason):
    run = settled(constant([0.5, -0.2], motors=motors), lifts(REVERSED))
    assert positions(run) == [-0.3, 0.4]
    assert "in the actuators' order" in run.match.method and run.match.method.endswith(f"{reason}: b, a")


@pytest.mark.parametrize("actuators", [REVERSED, '<motor joint="b"/><motor joint="c"/><motor joint="a"/>'])
def test_a_gap_reads_zero_whether_or_not_the_scene_has_it(settled, actuators):
    gains = {"stiffness": (100.0, 0.0, 100.0), "damping": (20.0, 0.0, 20.0)}
    policy = constant([0.5, -0.2], driven=[0, 2], motors=(None,) * 3, joint_motors=(2, 0), **gains)
    run = settled(policy, lifts(actuators, "abc"))
    assert run.robot.data.qpos[:2] == approx([-0.3, 0.4], abs=2e-3)
    assert run.robot.sense()["joint_pos"] == approx([0.4, 0, -0.3], abs=2e-3)
    assert ("gaps left out" in run.match.method) == (actuators == REVERSED)


TWO_ROBOTS = lifts().replace("</body><body><joint", "</body></body><body><body><joint")
UNNAMED = {"motors": (None, None)}


@pytest.mark.parametrize(
    ("changes", "text", "words"),
    [
        (
            {"motors": ("a", "knee")},
            lifts(),
            "no joint for 1 of the 2 motors .*: knee. Its other joints are: b",
        ),
        ({"motors": ("a", "a_joint")}, lifts(), "motors a, a_joint fit the same joint"),
        ({}, lifts("", ["one/a", "two/a"]), "a fits several joints of the scene: one/a, two/a"),
        ({}, TWO_ROBOTS, "belong to 2 separate bodies"),
        (UNNAMED, lifts('<motor joint="a"/>'), "has 1 actuators, and the controller has 2 motors"),
        (
            UNNAMED,
            lifts('<motor joint="a"/>' * 2),
            "Actuator 1 of the scene has no hinge or slide of its own",
        ),
        ({}, lifts('<motor joint="a"/>'), "needs one actuator in the scene: b has 0"),
        ({}, lifts(MOTORS + '<motor joint="a"/>'), "a has 2"),
        (
            {},
            lifts('<motor joint="a"/><intvelocity joint="b" actrange="-1 1"/>'),
            "actuators of b are neither",
        ),
        (NO_GAINS, lifts(), "lacks the stiffness or damping of a, b"),
        ({"damping": (None, 1.0)}, lifts(), "lacks the stiffness or damping of a, and"),
        (
            NO_GAINS,
            lifts('<position joint="a"/><velocity joint="b"/>'),
            "lacks the stiffness or damping of b",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "<" not in value else "",
)
def test_a_scene_that_does_not_fit_is_refused(simulation, changes, text, words):
    with pytest.raises(SimulationError, match=words):
        simulation(constant(**changes), text)
