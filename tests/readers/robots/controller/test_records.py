"""The settings of env.yaml and deploy.yaml that the recorded runs do not have."""

import re
import shutil

import numpy as np
import onnx
import pytest
import yaml

import rebuild
from tests.support.controllers import GYM_HISTORY, ISAAC_LAB, ISAAC_LAB_3, MJLAB, PHASE, WHEELS
from tests.support.robots import assert_close, doubted, dump

STOCK = "isaaclab.envs.mdp.observations"


def test_the_refusal_for_the_joints_order_shows_a_file_that_works(robot):
    run = robot(ISAAC_LAB)
    names = yaml.safe_load(run.controller.read_text())
    with pytest.raises(rebuild.OptionError, match="order of the joints") as refusal:
        run.extract(controller=run.env)
    path, text = re.match(r"Write (.*), and give that: (\{.*\})\.", refusal.value.advice).groups()
    for key in ("joints", "motors"):
        text = text.replace("[FIRST, SECOND, ...]", str(names[key]), 1)
    (run.folder / path).write_text(text)
    run.check(run.extract(controller=path))


@pytest.mark.parametrize(
    "name, old, new, words",
    [
        (
            WHEELS,
            "isaaclab.envs.mdp.actions.joint_actions:JointPos",
            "walker:JointPos",
            "legs in env.yaml is walker",
        ),
        (ISAAC_LAB, ":JointPositionAction", ":RelativeJointPositionAction", "which rebuild does not know"),
        (
            WHEELS,
            "PositionAction\n    asset_name: robot",
            "PositionAction\n    asset_name: cart",
            "another asset",
        ),
        (ISAAC_LAB, "modifiers: null", "modifiers: [{func: a}]", "gyro.modifiers in env.yaml is a setting"),
        (ISAAC_LAB, "    offset:", "    alpha: 0.5\n    offset:", "alpha in env.yaml is a setting"),
        (ISAAC_LAB, "concatenate_terms: true", "concatenate_terms: false", "how the group policy .* joins"),
        (ISAAC_LAB, ".*: 0.0", ".*: 1.0", "default speeds.* are not all zero"),
        (ISAAC_LAB, f"{STOCK}:joint_pos_rel", "walker:joint_pos_rel", "taken for the sensor of that name"),
        (WHEELS, "name: robot\n          joint_names", "name: box\n          joint_names", "for the sensor"),
        (WHEELS, "action_name: wheels", "action_name: arms", "last action of arms, which is no action term"),
        (WHEELS, "    - wheel_.\n", "    - tyre\n", "'tyre' of actions.wheels.joint_names"),
        (
            ISAAC_LAB,
            "  policy:",
            "  other:",
            "reads the observation group 'policy', but env.yaml has only other",
        ),
        (ISAAC_LAB_3, "- .*_calf", "- .*", "knees.stiffness in env.yaml is the second that FR_hip gets"),
        (MJLAB, "actions:\n  joint_pos:", "actions:\n  wheels:", "does not show that the action term wheels"),
        (MJLAB, "    use_default_offset: true\n", "", "does not show that the action term joint_pos"),
        (
            MJLAB,
            "      joint_pos:\n          RR_thigh",
            "      joint_pos: null\n        a:\n          b",
            "default pose",
        ),
        (MJLAB, "        scale: 0.0625\n", "", "mjlab 0.1 ignored"),
        (
            MJLAB,
            "  joint_pos:\n    entity",
            "  a:\n    class_type: mjlab.envs.mdp.JointPositionAction\n    entity",
            "0.1",
        ),
    ],
)
def test_an_env_yaml_that_cannot_be_followed(robot, name, old, new, words):
    run = robot(name)
    with pytest.raises(rebuild.RebuildError, match=words):
        run.replace(run.env, old, new, 1).extract()
    assert rebuild.extract(run.checkpoint).describe()["controller"]["targets"] is None


def test_an_action_that_is_not_known_can_be_written_out(robot):
    run = robot(MJLAB)
    scale = {".*_(hip|thigh)_joint": 0.3727530387083568, ".*_calf_joint": 0.24850202580557115}
    run.replace(run.env, "actions:\n  joint_pos:", "actions:\n  legs:")
    run.check(run.write(source="params/env.yaml", action={"scale": scale}).extract())


def test_a_tasks_own_term_becomes_an_input_under_another_key(robot):
    run = robot(WHEELS)
    run.replace(
        run.env, f"joint_vel:\n      func: {STOCK}:joint_vel_rel", "speeds:\n      func: walker:joint_vel"
    )
    run.controller.write_text(run.controller.read_text() + "sizes: {speeds: 7}")
    run.recorded["obs.speeds"] = run.recorded.pop("obs.joint_vel")[:, [4, 2, 3, 5, 1, 6, 0]]
    run.check(run.extract())


def test_isaac_lab_1_has_other_modules_and_ignored_an_order_of_all_joints(robot):
    run = robot(ISAAC_LAB)
    run.check(run.replace(run.env, "isaaclab.", "omni.isaac.lab.").extract())
    with pytest.raises(rebuild.UnsupportedError, match="Isaac Lab 1 ignored"):
        run.replace(run.env, "preserve_order: false", "preserve_order: true").extract()


def test_mjlab_clips_the_action_only_from_1_3_on(robot):
    run = robot(MJLAB)
    run.replace(run.env, "entity_name: robot\n    clip: null", "entity_name: robot\n    clip: {.*: [0, 0.5]}")
    assert run.actions(run.extract()).max() == 0.5
    with pytest.raises(rebuild.UnsupportedError, match=r"ignored before 1\.3"):
        run.replace(run.env, "auto_reset: true\n", "").extract()


def test_a_direct_task_lends_its_numbers_to_a_written_file(robot):
    run = robot("written-legged")
    own = yaml.safe_load(run.controller.read_text())
    env = {"decimation": 4, "sim": {"dt": 0.005}, "action_space": 4}
    dump(run.env, env | {"robot": {"init_state": {"joint_pos": own.pop("default_pose")}}})
    with pytest.raises(rebuild.OptionError, match="lists no terms"):
        run.extract(controller=run.env)
    del own["period"]
    run.check(run.write(source="params/env.yaml", **own).extract())


def test_groups_are_joined_in_the_order_of_agent_yaml(robot):
    run = robot(ISAAC_LAB)
    settings = "    history_length: 3\n    flatten_history_dim: true\n"
    run.replace(run.env, "    joint_vel:\n      func", f"  second:\n{settings}    joint_vel:\n      func")
    run.set("obs_groups", {"actor": ["policy", "second"], "policy": ["second"]})
    run.check(run.extract())


@pytest.mark.parametrize(
    "name, old, new, words",
    [
        (PHASE, "JointPositionAction", "legs", "legs in deploy.yaml is none of"),
        (PHASE, "  joint_vel_rel:", "  joint_vel:", "taken for the sensor"),
        (PHASE, "[0, 2, 4, 1,", "[0, 2, 4, 2,", "a motor of its own for each joint"),
        (PHASE, "[0, 2, 4, 1,", "[0, 2, null, 1,", "a list of indices"),
        (PHASE, "    scale: [1.0, 1.0]\n", "", "gait_phase.scale in deploy.yaml is missing"),
        (PHASE, "    offset: [", "    bias: [", "offset in deploy.yaml is missing"),
        (
            PHASE,
            "joint_ids: null",
            "joint_ids: !!python/object/apply:builtins.slice [0, 2, null]",
            "of indices",
        ),
        (GYM_HISTORY, "[4, 1]", "[6, 1]", "the index 6, but there are 6 joints"),
        (GYM_HISTORY, "history_length: 3", "history_length: 2", "the terms' histories differ"),
    ],
)
def test_a_deploy_yaml_that_cannot_be_followed(robot, name, old, new, words):
    run = robot(name)
    with pytest.raises(rebuild.RebuildError, match=words):
        run.replace(run.deploy, old, new, 1).extract()
    assert any("deploy.yaml" in note for note in rebuild.extract(run.checkpoint).notes)


def test_too_few_gains_can_be_written_out(robot):
    run = robot(PHASE)
    with pytest.raises(rebuild.CheckpointError, match="has 7 numbers, and the robot has 9 motors"):
        run.replace(run.deploy, " 0.0, 0.0, 40.0", " 40.0").extract()
    run.check(run.write(source="params/deploy.yaml", stiffness=[1] * 7, damping=2).extract())


def test_the_forms_that_forks_give_a_deploy_yaml(robot):
    run = robot(PHASE)
    deploy = yaml.safe_load(
        run.replace(run.deploy, "  velocity_c", "  keyboard_velocity_c").deploy.read_text()
    )
    dump(run.deploy, deploy | {"observations": {"obs": deploy["observations"]}})
    run.check(run.extract())


def test_a_known_key_with_other_parameters_is_an_input(robot):
    run = robot(PHASE)
    policy = run.replace(run.deploy, "{period: 0.7}", "{period: 0.7, offset: 0.5}").extract()
    assert "gait_phase" in [port["name"] for port in policy.describe()["inputs"]]


@pytest.fixture
def both(robot):
    """A run of unitree_rl_lab, which has both records."""
    run = robot(ISAAC_LAB)
    policy = run.extract()
    described = policy.describe()["controller"]
    run.replace(run.env, "    actuators:", f"    joint_sdk_names: {described['motors']}\n    actuators:")
    keys = (
        "base_ang_vel",
        "projected_gravity",
        "velocity_commands",
        "joint_pos_rel",
        "joint_vel_rel",
        "last_action",
    )
    observations = {
        key: {
            "params": {},
            "clip": x["clip"],
            "scale": np.broadcast_to(x["scale"], x["size"]).tolist(),
            "history_length": 3,
        }
        for key, x in zip(keys, described["observation"][0]["terms"], strict=True)
    }
    pose = [described["default_pose"][motor] for motor in described["joint_motors"]]
    clip = [[-np.inf, np.inf]] * 8 + [[-1.8, -1.2]] * 4
    action = {"clip": clip, "scale": described["action"][0]["scale"], "offset": pose, "joint_ids": None}
    deploy = {"joint_ids_map": described["joint_motors"], "step_dt": 0.02, "default_joint_pos": list(pose)}
    deploy |= {name: described[name] for name in ("stiffness", "damping")}
    deploy |= {"actions": {"JointPositionAction": action}, "observations": observations}
    run.deploy.write_text(yaml.safe_dump(deploy, sort_keys=False, default_flow_style=None))
    run.controller = run.deploy
    return run


@pytest.mark.parametrize("is_named", [True, False])
def test_three_digits_of_deploy_yaml_are_made_exact_from_env_yaml(both, is_named):
    both.replace(both.deploy, "0.125", "0.1255").replace(both.deploy, "0.05", "0.0502")
    if not is_named:
        both.replace(both.env, "joint_sdk_names", "unused")
    both.check(both.extract())


def test_deploy_yaml_gives_the_order_to_env_yaml(both):
    both.check(both.extract(controller=both.env))


@pytest.mark.parametrize(
    "old, new, words",
    [
        (
            f"{STOCK}:joint_pos_rel",
            f"{STOCK}:joint_pos",
            "joint_pos_rel is joint_pos_rel in deploy.yaml, and joint_pos",
        ),
        (
            f"{STOCK}:projected_gravity",
            "walker:projected_gravity",
            "and walker:projected_gravity in env.yaml",
        ),
        ("decimation: 4", "decimation: 2", "The period is 0.02 in deploy.yaml, and 0.01"),
        (".*_hip: 0.125", ".*_hip: 0.13", "at index 0, is 0.125 in deploy.yaml, and 0.13"),
        (".*_calf: -1.5", ".*_calf: -1.49", "The pose, at index 2, is -1.5"),
        ("stiffness: 40.0", "stiffness: 50.0", "The stiffness"),
        ("history_length: 3", "history_length: 2", "The history of the term base_ang_vel is 3"),
        ("history_length: 3", "history_length: 3\n    history_order: time", "The order of the history"),
        ("modifiers: null", "modifiers: [a]", "may not say all that training did.*modifiers"),
        ("    gravity:\n      func", "    gravity:\n      no_func", "The observation is|may not say all"),
        ("use_default_offset: true", "use_default_offset: false", "The offset of the action term"),
        ("- -1.8", "- -2.8", "The clip of the action term"),
        ("observations:\n", "observations: [\n", "damaged env.yaml"),
    ],
)
def test_records_that_disagree(both, old, new, words):
    both.replace(both.env, old, new, 1)
    both.check(doubted("config", f"({words})", both.checkpoint, controller=both.deploy))


def test_a_pose_that_each_environment_drew_is_no_disagreement(both):
    event = (
        "  a: {func: 'task:randomize_joint_default_pos', params: {pos_distribution_params: [-0.01, 0.01]}}\n"
    )
    both.replace(both.env, "\nevents:\n", f"\nevents:\n{event}").replace(
        both.deploy, "0.1, -0.1", "0.108, -0.093"
    )
    both.check(both.extract())


@pytest.mark.parametrize("clip", [1, None])
def test_the_record_of_another_run_with_another_clip(robot, clip):
    run = robot(ISAAC_LAB_3).set("clip_actions", 2)
    other = shutil.copytree(run.env.parent, run.folder / "other")
    run.set("clip_actions", clip)
    doubted(
        "config", f"has clip_action {clip or 'none'}, and .* 2", run.checkpoint, controller=other / "env.yaml"
    )


def with_metadata(run, **more):
    """Gives the export the metadata of mjlab's exporter."""
    model = onnx.load(run.checkpoint)
    metadata = {"joint_names": "a,b,c,d,e,f,g", "observation_names": "phase", "action_scale": "0.250"}
    metadata["default_joint_pos"] = "-0.100,-0.100,0.000,0.300,0.300,0.250,-0.254"
    onnx.helper.set_model_props(model, metadata | more)
    onnx.save(model, run.checkpoint)
    return run


def test_the_phase_of_unitree_rl_mjlab_is_zero_at_rest(robot):
    run = robot(PHASE)
    lab, mjlab = run.extract(), with_metadata(run).extract()
    run.recorded["obs.command"][:] = [0.06, 0.06, 0.06]
    assert_close(run.actions(mjlab), run.actions(lab))
    run.recorded["obs.command"][:] = [0.05, 0.05, 0.05]
    run.replace(run.deploy, "scale: [1.0, 1.0]\n", "scale: [0.0, 0.0]\n")
    assert_close(run.actions(mjlab), run.actions(run.extract()))
    assert np.abs(run.actions(mjlab) - run.actions(lab)).max() > 0.01


@pytest.mark.parametrize(
    "key, value",
    [
        ("action_scale", "0.548"),
        ("default_joint_pos", "0,0,0,0,0,0,0"),
        ("default_joint_pos", "0," * 9 + "0"),
    ],
)
def test_a_deploy_yaml_that_the_exports_metadata_contradicts(robot, key, value):
    run = with_metadata(robot(PHASE), **{key: value})
    doubted("config", "metadata disagree on the .*: a has", run.checkpoint, controller=run.deploy)


def test_a_phase_whose_stack_no_file_shows(robot):
    run = robot(ISAAC_LAB)
    terms = {"gait_phase": {"params": {"period": 0.6}, "scale": None}, "velocity_commands": {"scale": None}}
    deploy = {
        "joint_ids_map": list(range(12)),
        "step_dt": 0.02,
        "observations": terms | {"rest": {"scale": None}},
    }
    dump(run.deploy, deploy | {"actions": {"JointPositionAction": {"scale": 1, "offset": 0}}})
    run.env.unlink()
    doubted("config", "limb by limb", run.checkpoint, controller=run.deploy)
    policy = run.write(source="params/deploy.yaml", phase_still_below=0.1).extract()
    assert policy.describe()["controller"]["observation"][0]["terms"][0]["still_below"] == 0.1


@pytest.mark.parametrize(
    "module, kind", [("unitree_rl_lab.tasks.locomotion.mdp.observations", "phase"), ("walker", "input")]
)
def test_only_unitrees_own_phase_is_known_in_env_yaml(robot, module, kind):
    run = robot(WHEELS)
    run.replace(
        run.env, "history_length: 2\n      flatten_history_dim: true\n  critic", "history_length: 5\n  critic"
    )
    run.replace(
        run.env,
        "walker.mdp:foot_load\n      params: {}",
        f"{module}:gait_phase\n      params: {{period: 0.5}}",
    )
    term = run.extract().describe()["controller"]["observation"][0]["terms"][-1]
    assert (term["kind"], term["size"]) == (kind, 2)


def test_metadata_may_have_further_joints(robot):
    run = with_metadata(robot(PHASE), default_joint_pos="5,-0.1,-0.1,0,0.3,5,0.3,0.25,-0.25")
    assert not run.extract().describe()["accepted"]


def test_a_resting_phase_with_a_forks_command(robot):
    run = with_metadata(robot(PHASE))
    deploy = yaml.safe_load(run.deploy.read_text())
    terms = deploy["observations"]
    terms["velocity_commands"]["scale"] *= 2
    del terms["projected_gravity"]
    dump(run.deploy, deploy)
    doubted("config", "This command has 6 numbers", run.checkpoint, controller=run.deploy)
    assert not run.replace(run.deploy, "gait_phase", "clock").extract().describe()["accepted"]


@pytest.mark.parametrize("ranges, kind", [("", "phase"), ("      height: [0, 1]\n", "input")])
def test_the_phase_of_unitree_rl_mjlab_in_env_yaml(robot, ranges, kind):
    run = robot(MJLAB)
    function = "!!python/name:src.tasks.velocity.mdp.observations.phase ''"
    phase = (
        f"      phase: {{func: {function}, params: {{period: 0.6, command_name: twist}}, scale: [1, 1]}}\n"
    )
    run.replace(run.env, "      base_lin_vel:\n", f"{phase}      base_lin_vel:\n", 1)
    run.replace(run.env, "      lin_vel_x:", f"{ranges}      lin_vel_x:", 1)
    term = rebuild.extract(run.checkpoint).describe()["controller"]["observation"][0]["terms"][0]
    assert (term["kind"], term["still_below"]) == (kind, 0.1 if kind == "phase" else None)


def test_both_records_of_mjlab_give_the_same_order_of_motors(robot):
    run, order = robot(MJLAB), [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]
    histories = {"base_lin_vel": 1, "base_ang_vel": 1, "projected_gravity": 1, "joint_pos_rel": 3}
    histories |= {"joint_vel_rel": 1, "last_action": 2, "velocity_commands": 1}
    terms = {key: {"scale": None, "history_length": count} for key, count in histories.items()}
    terms["joint_vel_rel"] |= {"scale": 0.0625, "clip": [-3, 3]}
    pose = run.extract().describe()["controller"]["default_pose"]
    action = {"JointPositionAction": {"scale": [0.373, 0.373, 0.249] * 4, "offset": pose}}
    deploy = {"joint_ids_map": order, "step_dt": 0.02, "default_joint_pos": pose}
    dump(run.deploy, deploy | {"actions": action, "observations": terms})
    for name in ("obs.joint_pos", "obs.joint_vel", "action"):
        run.recorded[name] = run.recorded[name][:, order]
    run.check(run.extract())
    run.check(run.extract(controller=run.deploy))


def test_own_terms_in_another_order_than_in_training(both):
    for key, function in (("gyro", "base_ang_vel"), ("gravity", "projected_gravity")):
        both.replace(both.env, f"{STOCK}:{function}", f"walker:{key}", 1)
    both.replace(both.deploy, "projected_gravity", "gyro").replace(both.deploy, "base_ang_vel", "gravity")
    doubted("config", "The place of the term gravity is 1 .* and 2", both.checkpoint, controller=both.deploy)


@pytest.mark.parametrize(
    "edit, name, words",
    [
        (lambda text: yaml.safe_dump(yaml.safe_load(text)), "config", "alphabetical order"),
        (lambda text: f"{text}clip_actions: 1", "wrappers", "clip_actions in deploy.yaml is 1"),
    ],
)
def test_a_deploy_yaml_that_was_edited(robot, edit, name, words):
    run = robot(PHASE)
    run.deploy.write_text(edit(run.deploy.read_text()))
    doubted(name, words, run.checkpoint, controller=run.deploy)


def test_an_effort_term_that_lost_its_end(robot):
    run = robot(ISAAC_LAB)
    text = run.replace(run.env, ":JointPositionAction", ":JointEffortAction").env.read_text()
    assert run.extract().describe()["controller"]["targets"][0]["type"] == "effort"
    run.env.write_text(text[: text.index("    preserve_order")])
    with pytest.raises(rebuild.CheckpointError, match=r"preserve_order in env\.yaml is missing"):
        run.extract()


def test_our_own_export_of_the_network_does_not_lend_its_motors_as_joints(both, tmp_path):
    rebuild.extract(both.checkpoint).export(ours := tmp_path / "ours.onnx")
    both.check(rebuild.extract(ours, controller=both.deploy))
    both.check(rebuild.extract(ours, controller=both.folder / "controller.yaml"))


def test_env_yaml_knows_the_function_behind_a_key_of_the_tasks_own(both):
    both.check(both.replace(both.deploy, "last_action", "actions").extract())


def test_a_phase_in_both_records(both):
    function = "unitree_rl_lab.tasks.locomotion.mdp.observations:gait_phase"
    clock = f"    clock: {{func: '{function}', params: {{period: 0.6666667}}}}\n"
    both.replace(both.env, "    gyro:\n", f"{clock}    gyro:\n")
    phase = "  gait_phase: {params: {period: 0.667}, scale: null, history_length: 3}\n"
    phase += "  more: {scale: null, history_length: 3}\n"
    both.replace(both.deploy, "observations:\n", f"observations:\n{phase}")
    both.replace(both.env, "    gyro:\n", "    more: {func: 'walker:more'}\n    gyro:\n")
    described = rebuild.extract(both.checkpoint).describe()["controller"]
    assert described["observation"][0]["terms"][0]["period"] == 0.6666667
