"""The controller file that people write."""

import re

import numpy as np
import pytest
import torch
import yaml

import rebuild
from tests.support.controllers import ISAAC_LAB, PHASE, WHEELS, WRITTEN, mirror, steps
from tests.support.robots import assert_close, doubted


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("---\n# A comment\n" + text.replace("\n", "  # another\n")).encode(),
        lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=True).encode(),
        lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=False).encode(),
        lambda text: (
            text.replace("0.02", "2e-2").replace("0.25]", "25e-2]").replace(": 100", ": 1e2").encode()
        ),
    ],
)
def test_it_reads_the_same_however_it_was_saved(robot, save):
    run = robot(WRITTEN)
    clean = run.extract().describe()
    run.controller = run.folder / "My robot.txt"
    run.controller.write_bytes(save((run.folder / "controller.yaml").read_text()))
    assert run.extract().describe() == clean


def test_from_is_relative_to_the_file_and_may_be_typed_as_on_windows(robot):
    run = robot(ISAAC_LAB)
    run.check(run.replace(run.controller, "params/env.yaml", "params\\env.yaml").extract())


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("damping", "dampin", "dampin in controller.yaml is not a key.*\nDid you mean `damping`"),
        ("damping: 2", "damping: 2\ndamping: 3", "the key damping stands twice"),
        ("observation:", "observations:", "Did you mean `observation`"),
        (".*_knee: 0.3", "'(a.*|b.*)(.*|c)[|].*.*.*': 0.3", "past the limit"),
        ("damping: 2", "damping:", "damping in controller.yaml has no value"),
        ("damping: 2", "damping: -2", "a gain of zero or more"),
        ("damping: 2", "damping: [2, 2]", "one for each of the 4 joints"),
        ("damping: 2", "damping: .inf", "a finite number"),
        ("damping: 2", "damping: 0,5", "where a number belongs"),
        ("period: 0.02", "period: 0", "a positive number"),
        ("period: 0.02\n", "", "does not give `period`"),
        ("action: {scale: 0.25}", "", "does not give `action`"),
        ("{scale: 0.25}", "{type: torque}", "'torque', which rebuild does not know.*\n.*effort"),
        ("{scale: 0.25}", "{joints: .*_hip}", r"drive 2 joints \(action 2\), and the network gives 4"),
        ("{scale: 0.25}", "[{joints: .*_hip}, {joints: left.*}]", "Two action terms drive left_hip"),
        ("{scale: 0.25}", "{offset: {.*_hip: 1}}", "leaves out left_knee, right_knee"),
        ("{scale: 0.25}", "{clip: [1, -1]}", r"where \[low, high\] belongs"),
        ("{scale: 0.25}", "{clip: [1]}", r"where \[low, high\] belongs"),
        ("{scale: 0.25}", "{clip: [[0, 1]]}", "an interval for each of the 4 joints"),
        (".*_knee: 0.3", "knee: 0.3", "'knee' of default_pose in controller.yaml matches none of left_hip"),
        (".*_knee: 0.3", "left.*: 0.3", r"both '\.\*_hip' and 'left\.\*' match left_hip"),
        (".*_knee: 0.3", "'(knee': 0.3", "is not valid"),
        (".*_knee: 0.3", "'(.*)*x': 0.3", "past the limit"),
        (".*_knee: 0.3", ".*.*.*.*.*x: 0.3", "past the limit"),
        ("default_pose: {.*_hip: -0.1, .*_knee: 0.3}\n", "", "needs the default pose"),
        ("motors: [right_hip", "motors: [right_hop", "`motors` lacks the joints right_hip"),
        ("joints: [left_hip", "joints: [left_knee", "has 'left_knee' twice"),
        ("joints: [left_hip", "joints: [1", "with quotes"),
        ("joints: [left_hip", "joints: [''", "a list of names"),
        ("joints: [left_hip", "joints: [" + "x" * 101, "past the limit"),
        ("joints: [left_hip, left_knee, right_hip, right_knee]\n", "", "never guesses it.\nAdd to"),
        ("term: last_action", "term: actions", "'actions', which rebuild does not know.*\n.*input: NAME"),
        ("term: last_action", "term: last_action, joints: a", "observation.5.joints in .* is not a key"),
        (
            "term: last_action",
            "term: last_action, history: 2",
            "add up to 27 numbers, and the network takes 23",
        ),
        ("term: last_action", "term: last_action, history: 1.5", "a whole number from 0 to 10,000"),
        ("term: last_action", "input: joint_pos, size: 4", "a sensor's name"),
        ("term: last_action", "input: command, size: 4", "command has both 3 and 4 numbers"),
        (
            "term: last_action",
            "input: a}\n  - {input: b",
            r"terms a, b, which make up 4 .*\n.*\{a: N, b: N\}",
        ),
        ("term: last_action", "input: a, history: 3", "add up to 19 numbers without a"),
        ("[2, 2, 0.25]", "[2, 2]", "command has 3 numbers, and its scale has 2"),
        (", period: 0.8", "", "the seconds of one cycle"),
        ("damping: 2", "sizes: {scan: 3}", "scan in controller.yaml is no term.*\nThose are: command"),
        ("damping: 2", "history_order: newest", "It can be term, time"),
        ("damping: 2", "phase_still_below: -1", "a number of zero or more"),
        ("0.8}", "0.8, history: 2}\nhistory: 2", "are both given"),
        ("0.8}", "0.8, history: 2}\nhistory_order: time", "the terms keep 1, 2 frames"),
        ("term: phase, period: 0.8}", "input: x}\nphase_still_below: 1", "has no phase to act on"),
        ("damping: 2", "from: case.json", "which is no deploy.yaml or env.yaml"),
        ("damping: 2", "from: lost.yaml", "lost.yaml is missing"),
    ],
)
def test_a_slip_is_named_and_nothing_is_written(robot, cli, tmp_path, old, new, words):
    run = robot(WRITTEN)
    run.replace(run.controller, old, new)
    status, _, error = cli("extract", run.checkpoint, "--controller", run.controller)
    assert status == 1
    assert re.search(words, error), error
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("text", ["", "- a", "seed: 1"])
def test_a_file_that_is_no_controller(robot, text):
    (run := robot(WRITTEN)).controller.write_text(text)
    with pytest.raises(rebuild.OptionError, match="describes no controller"):
        run.extract()


@pytest.mark.parametrize(
    "options", [{"action_scale": 2}, {"action_offset": 0}, {"frame_stack": 2, "stacked_by": "CatFrames"}]
)
def test_options_whose_work_it_does(robot, options):
    with pytest.raises(rebuild.OptionError, match="contradict each other"):
        robot(WRITTEN).extract(**options)


def test_the_terms_give_the_width_that_a_torchscript_file_does_not(robot):
    from tests.support import jit

    class Head(torch.nn.Module):
        def forward(self, x):
            return x[:, :4] + x.sum(1, keepdim=True)

    run = robot(WRITTEN)
    jit.script(Head()).save(run.checkpoint)
    with pytest.raises(rebuild.OptionError, match="--obs-shape"):
        rebuild.extract(run.checkpoint)
    assert run.extract().describe() == run.extract(obs_shape=[23]).describe()
    with pytest.raises(rebuild.OptionError, match="--obs-shape"):
        run.replace(run.controller, "term: last_action", "input: more").extract()


def test_its_keys_replace_those_of_the_record(robot):
    run = robot(ISAAC_LAB)
    run.controller.write_text(
        run.controller.read_text() + "clip_action: 0.001\ndefault_pose: 2\ndamping: 7\n"
    )
    policy = run.extract()
    assert policy.describe()["controller"]["damping"] == [7] * 12
    # The record clips the calves' targets at -1.2.
    assert np.abs(run.actions(policy) - [2, 2, -1.2] * 4).max() < 0.002


def test_a_checkpoints_clip_cannot_be_widened(robot):
    run = robot("isaaclab-3.0").set("clip_actions", 1).write(source="params/env.yaml", clip_action=2)
    with pytest.raises(rebuild.OptionError, match="run clips at 1"):
        run.extract()


def test_sizes_settle_two_terms_of_the_tasks_own(robot):
    run = robot(WHEELS)
    run.replace(run.env, "isaaclab.envs.mdp.observations:base_lin_vel", "walker.mdp:base_lin_vel")
    with pytest.raises(rebuild.OptionError, match=r"sizes: \{lin: N, foot_load: N\}"):
        run.extract()
    run.controller.write_text(run.controller.read_text() + "sizes: {lin: 3}")
    run.recorded["obs.lin"] = run.recorded.pop("obs.base_lin_vel")
    run.check(run.extract())


def test_joints_in_another_order_than_the_run_records(robot):
    run = robot("isaaclab-3.0")
    joints = run.extract().describe()["controller"]["motors"]
    run.replace(run.env, "- RL_calf", "- RL_calf\n    - passive").write(
        source="params/env.yaml", joints=joints[::-1]
    )
    doubted("config", "`joints` is in another order", run.checkpoint, controller=run.controller)


JOINTS, MOTORS = list("abcdefg"), [*"adbec", "", "", *"fg"]


@pytest.mark.parametrize(
    "names", [{"joints": JOINTS}, {"motors": MOTORS}, {"joints": JOINTS, "motors": MOTORS}]
)
def test_names_for_a_deploy_yaml_keep_its_map(robot, names):
    run = robot(PHASE).write(source="params/deploy.yaml", **names, damping={"d": 9})
    run.check(policy := run.extract())
    described = policy.describe()["controller"]
    assert [described["motors"][motor] for motor in described["joint_motors"]] == JOINTS
    assert described["damping"] == [2, 9, 2, 2, 2, 0, 0, 2, 2]


def test_both_lists_of_names_replace_the_map_of_a_deploy_yaml(robot):
    run, order = robot(PHASE), [0, 2, 4, 1, 3, 7, 8]
    run.write(source="params/deploy.yaml", joints=JOINTS, motors=JOINTS)
    policy = doubted(
        "config", "but joint_ids_map in deploy.yaml is", run.checkpoint, controller=run.controller
    )
    for name in ("obs.joint_pos", "obs.joint_vel"):
        run.recorded[name] = run.recorded[name][:, order]
    run.recorded["action"] = run.recorded["action"][:, [0, 2, 4, 1, 3, 5, 6]]
    run.check(policy)
    assert policy.describe()["controller"]["stiffness"] == [100, 100, 200, 150, 150, 40, 40]


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"joints": ["a"]}, "`joints` has 1 names, and deploy.yaml has 7"),
        ({"motors": JOINTS}, "`motors` has 7 names, and deploy.yaml has gains for 9"),
        ({"damping": {"a": 1}}, "does not name its joints"),
    ],
)
def test_names_that_do_not_fit_a_deploy_yaml(robot, keys, words):
    with pytest.raises(rebuild.OptionError, match=words):
        robot(PHASE).write(source="params/deploy.yaml", **keys).extract()


def test_each_type_of_target_has_its_own_offset_and_clip(tmp_path):
    action = [
        {"joints": ["j2", "j0"], "preserve_order": True, "scale": [2, 0], "clip": {"j2": [0, 6.5]}},
        {"joints": "j1", "type": "velocity", "scale": -3},
        {"joints": "j3", "type": "effort", "offset": 1, "clip": [-2, 2]},
    ]
    policy = mirror(tmp_path, 4, observation=[{"input": "x"}], default_pose=5, action=action)
    assert_close(
        steps(policy, {"x": np.array([[1, 2, 3, 4], [0, 0, 0, 0.0]])}), [[5, -9, 6.5, 2], [5, 0, 5, 1]]
    )


def test_patterns_for_some_joints_complete_the_record(robot):
    run = robot(ISAAC_LAB)
    before = run.extract().describe()["controller"]["stiffness"]
    more = "default_pose: {FL_hip: 0.1}\nstiffness: {'(.*FR_h.*|.*x.*|.*y.*)': 7}"
    run.controller.write_text(run.controller.read_text() + more)
    run.check(policy := run.extract())
    assert policy.describe()["controller"]["stiffness"] == [7, *before[1:]]
