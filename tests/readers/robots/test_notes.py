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
  legs: {class_type: "isaaclab.envs.mdp:JointPositionAction", joint_names: [.*],
         scale: {hip: 0.1, knee: 0.0}, offset: 0.0, use_default_offset: true, preserve_order: false}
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
actions:
  joint_pos: {actuator_names: [b, a], scale: 0.5, offset: 0.0, use_default_offset: true, preserve_order: true}
"""
LEFT = "These steps are left to your control loop. To build them all in, give the run's env.yaml to "
LEFT += "--controller."


def notes(run, text):
    (run.folder / "params" / "env.yaml").write_text(text)
    return list(run.extract().notes)


def test_isaac_lab(case, cli):
    run = case("rsl_rl-2.3.3-lstm")
    assert notes(run, ISAAC_LAB) == [
        "The policy acts every 0.02 s (50 Hz).",
        "The observation, term by term, oldest first: spin (base_ang_vel, 3 numbers, clip [-9, 9], then "
        "scale 0.25, 3 frames); */ joints\\x1b (joint_pos_rel, joints [hip, knee] in this order, 3 frames).",
        "The action: legs (position targets, scale {hip: 0.1, knee: 0}, plus the default pose).",
        "The default pose: {.*_knee: -1.5}.",
        "The stiffness: {.*: 25}.",
        "The damping: {.*: 0.5}.",
        LEFT,
        "By env.yaml the observation holds 3 frames, oldest first within each of 2 parts. To build that in, "
        "pass --frame-stack 3 --stacked-by IsaacLab --frame-terms 3,SIZE",
    ]
    status, printed, _ = cli("c", run.folder)
    header = (run.folder.parent / "policy_c" / "policy.h").read_text()
    assert status == 0
    assert "*/ joints" not in header
    for words in ("every 0.02 s", "spin (base_ang_vel", "the joints' order"):
        assert words in printed
        assert words in header


def test_mjlab(case):
    assert notes(case("rsl_rl-2.3.3-lstm"), MJLAB) == [
        "The policy acts every 0.02 s (50 Hz).",
        "The observation: last (last_action).",
        "The action: joint_pos (position targets, joints [b, a] in the simulator's order, scale 0.5, plus "
        "the default pose).",
        "The default pose: {hip: 0.2}.",
        "Training imitated the hardware's delay. Do not add one.",
        LEFT,
    ]


def test_the_groups_that_the_policy_reads(case):
    groups = "".join(f"  {name}: {{{name}_term: {{func: f}}}}\n" for name in ("command", "policy", "proprio"))
    found = notes(case("rsl_rl-3.3.0-state"), f"observations:\n{groups}")
    assert [note for note in found if note.startswith("The observation")] == [
        "The observation's group proprio: proprio_term (an input: f).",
        "The observation's group command: command_term (an input: f).",
    ]


def test_a_direct_task(case):
    found = notes(case("rsl_rl-2.3.3-lstm"), "decimation: 2\nsim: {dt: 0.01}\naction_scale: 100.0")
    assert found == ["The policy acts every 0.02 s (50 Hz).", "The task has action_scale 100."]


def test_genesis(case):
    assert case("rsl_rl-2.2.4").extract().notes == (
        "The joints and the motors, in the simulator's order: j0, j1, j2, j3.",
        "The action: action (position targets, scale 0.25, plus the default pose).",
        "The stiffness: 20 for all.",
        "The damping: 0.5 for all.",
        "Training imitated the hardware's delay. Do not add one.",
        "The observation's scales: {lin_vel: 2, dof_vel: 0.05}.",
    )


@pytest.mark.parametrize("name, options", [("rsl_rl-1.0.2", {"activation": "selu"}), ("skrl-1.1", {})])
def test_a_run_that_records_no_environment_has_no_note(case, name, options):
    policy = case(name).extract(**options)
    assert not policy.notes
    assert policy.describe()["not_seen"].startswith("the task's own clips")


@pytest.mark.parametrize("frames", [3, 4])
def test_deploy_yaml_counts_only_if_its_sizes_fit(case, frames):
    run = case("rsl_rl-2.3.3-lstm")
    deploy = {"joint_ids_map": [2, 0, 1], "step_dt": 0.01, "stiffness": [1.0, 2.0, 3.0]}
    deploy["observations"] = {"scale_first": True, "spin": {"scale": [0.2] * 3, "history_length": frames}}
    deploy["observations"]["spin"]["clip"] = [-1, 1]
    dump(run.folder / "params" / "deploy.yaml", deploy)
    found = "\n".join(run.extract().notes)
    assert ("spin (an input, 3 numbers, scale 0.2 for all, then clip [-1, 1]" in found) == (frames == 3)
    assert ("order have [2, 0, 1]" in found) == (frames == 3)
    assert ("add up to 12 numbers, but the policy takes 9" in found) == (frames == 4)


@pytest.mark.parametrize("text", ["a: [", "- a list", "a: &a [*a]"])
def test_a_damaged_env_yaml_is_only_a_note_where_the_action_cannot_depend_on_it(case, text):
    run = case("rsl_rl-2.3.3-lstm")
    assert notes(run, text) == ["env.yaml is damaged, or past a limit, and was not read."]
    run.check(run.extract())
