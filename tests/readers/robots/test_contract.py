"""What the notes say of the environment."""

import pytest

from tests.support.robots import dump

ISAAC_LAB = """
sim: {dt: 0.0025}
decimation: 8
scene:
  robot:
    init_state: {joint_pos: {.*_knee: -1.5}}
    actuators: {legs: {joint_names_expr: [.*], stiffness: 25.0, damping: 0.5}}
observations:
  critic: {secret: {func: "a.b:height"}}
  policy:
    concatenate_terms: true
    history_length: 3
    spin: {func: "isaaclab.envs.mdp:base_ang_vel", params: {}, noise: {n_min: -1},
           clip: !!python/tuple [-9.0, 9.0], scale: 0.25, history_length: 0}
    removed: null
    "*/ joints\\e":
      func: isaaclab.envs.mdp:joint_pos_rel
      params:
        asset_cfg: {name: robot, joint_names: [hip, knee], preserve_order: true, body_names: null,
                    joint_ids: !!python/object/apply:builtins.slice [null, null, null]}
actions:
  legs: {class_type: "a.b:JointPositionAction", joint_names: [.*], scale: {hip: 0.1, knee: 0.0}, offset: 0.0,
         use_default_offset: true, debug_vis: false}
  unused: null
"""
MJLAB = """
decimation: 4
sim: {mujoco: {timestep: 0.005}}
scene: {entities: {robot: {init_state: {joint_pos: {hip: 0.2}}}}}
observations:
  actor:
    terms:
      last: {func: !!python/name:mjlab.envs.mdp.last_action '', delay_max_lag: 2, delay_per_env: true}
"""


def notes(run, text):
    (run.folder / "params" / "env.yaml").write_text(text)
    return list(run.extract().notes)


def test_isaac_lab(case, cli):
    run = case("rsl_rl-2.3.3-lstm")
    assert notes(run, ISAAC_LAB)[1:-3] == [
        "The policy acts every 0.02 s (50 Hz).",
        "Observation term 1 of 2, spin: base_ang_vel; clip [-9, 9], scale 0.25, history_length 3.",
        "Observation term 2 of 2, */ joints\\x1b: joint_pos_rel; params {asset_cfg: {name: robot, "
        "joint_names: [hip, knee], preserve_order: True}}, history_length 3.",
        "A term is clipped first, and then scaled.",
        "Each term keeps its own history, oldest first. At a reset it is filled with the first frame.",
        "Action term 1 of 1, legs: JointPositionAction; joint_names [.*], scale {hip: 0.1, knee: 0}, "
        "use_default_offset True.",
        "A JointPositionAction or its like gives action * scale + offset, then any clip. With "
        "use_default_offset, the offset is the default pose or velocity.",
        "The default pose, by patterns of joint names, and 0 elsewhere: {.*_knee: -1.5}.",
        "The actuators legs: joint_names_expr [.*], stiffness 25, damping 0.5.",
    ]
    status, printed, _ = cli("c", run.folder)
    header = (run.folder.parent / "policy_c" / "policy.h").read_text()
    assert status == 0
    assert "*/ joints" not in header
    for words in ("every 0.02 s", "spin: base_ang_vel", "Not recorded: the order of the joints"):
        assert words in printed
        assert words in header


def test_mjlab(case):
    found = notes(case("rsl_rl-2.3.3-lstm"), MJLAB)
    assert found[1:3] == [
        "The policy acts every 0.02 s (50 Hz).",
        "Observation term 1 of 1, last: last_action; delay_max_lag 2.",
    ]
    assert found[3].endswith("{hip: 0.2}.")


def test_the_groups_that_the_policy_reads(case):
    groups = "".join(f"  {name}: {{{name}_term: {{func: f}}}}\n" for name in ("command", "policy", "proprio"))
    found = notes(case("rsl_rl-3.3.0-state"), f"observations:\n{groups}")
    assert [note for note in found if note.startswith(("Observation", "Not recorded: the control"))] == [
        "Not recorded: the control period.",
        "Observation term 1 of 1 in proprio, proprio_term: f.",
        "Observation term 1 of 1 in command, command_term: f.",
    ]


def test_a_direct_task(case):
    found = notes(case("rsl_rl-2.3.3-lstm"), "decimation: 2\nsim: {dt: 0.01}\naction_scale: 100.0")
    assert found[2].endswith("in its own code. env.yaml has action_scale 100.")


def test_genesis(case):
    found = case("rsl_rl-2.2.4").extract().notes
    assert found[1] == "The joints, in order: [j0, j1, j2, j3]."
    assert "clip_actions 100, action_scale 0.25, kp 20, kd 0.5" in found[2]
    assert found[4].startswith("Not recorded: the order of the observation's terms, the control period, and")


@pytest.mark.parametrize("frames", [3, 4])
def test_deploy_yaml_counts_only_if_its_sizes_fit(case, frames):
    run = case("rsl_rl-2.3.3-lstm")
    deploy = {"joint_ids_map": [2, 0, 1], "step_dt": 0.01, "stiffness": [1.0, 2.0, 3.0]}
    deploy["observations"] = {"spin": {"scale": [0.2] * 3, "history_length": frames}}
    dump(run.folder / "params" / "deploy.yaml", deploy)
    found = "\n".join(run.extract().notes)
    assert ("spin: 3 numbers; scale 0.2 for all, history_length 3" in found) == (frames == 3)
    assert ("by index: [2, 0, 1]" in found) == (frames == 3)
    assert ("add up to 12 numbers, but the policy takes 9" in found) == (frames == 4)


@pytest.mark.parametrize("text", ["a: [", "- a list", "a: &a [*a]"])
def test_a_damaged_env_yaml_does_not_stop_the_export(case, text):
    found = notes(case("rsl_rl-2.3.3-lstm"), text)
    assert found[0].startswith("env.yaml is damaged")
    assert found[1].startswith("No file here records")
