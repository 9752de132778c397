"""--frame-stack against the history that env.yaml or deploy.yaml records."""

import re

import numpy as np
import pytest

import rebuild
from tests.support.robots import assert_close, doubted, dump, sample

SPIN, OWN = {"func": "isaaclab.envs.mdp.observations:base_ang_vel"}, {"func": "task.mdp:height"}
WHOLE = {"frame_stack": 3, "stacked_by": "FrameStackObservation"}
BY_TERM = {"frame_stack": 3, "stacked_by": "IsaacLab", "frame_terms": [3, 1]}
KEPT = {"history_length": 3}
TERMS = {"spin": SPIN, "height": OWN}
TIME = KEPT | {"history_order": "time"} | TERMS


@pytest.fixture
def run(case):
    """A policy that takes three frames of four numbers."""

    def widen(saved):
        model = saved["model_state_dict"]
        model["actor.0.weight"] = model["actor.0.weight"].repeat(1, 3)[:, :12].cumsum(1) / 4

    return case("rsl_rl-3.0.1").edit(widen)


def record(run, group):
    env = {"decimation": 4, "observations": {"policy": group}, "actions": {"legs": {"scale": 1}}}
    return dump(run.folder / "params" / "env.yaml", env)


def assert_stacks(run, options, sizes):
    """`sizes` are those of the parts that keep their own frames together."""
    policy, frames, state = run.extract(**options), sample(4)[2:5], None
    for frame in frames:
        action, state = policy.predict(frame, state)
    whole = np.concatenate([part.ravel() for part in np.split(frames, np.cumsum(sizes)[:-1], 1)])
    assert_close(action, run.extract().predict(whole)[0])


@pytest.mark.parametrize(
    "group, sizes",
    [
        (TIME, [4]),
        (KEPT | {"flatten_history_dim": False} | TERMS, [4]),
        (KEPT | {"height": OWN}, [4]),
        (KEPT | TERMS, [3, 1]),
        (KEPT | {"history_order": "term", "terms": TERMS}, [3, 1]),
        ({"spin": SPIN | KEPT, "height": OWN | KEPT}, [3, 1]),
    ],
)
def test_the_advised_flags_give_the_recorded_layout_and_the_others_are_refused(run, group, sizes):
    record(run, group)
    right, wrong = (WHOLE, BY_TERM) if sizes == [4] else (BY_TERM, WHOLE)
    flags = "--frame-stack 3 --stacked-by " + right["stacked_by"]
    flags += "" if sizes == [4] else " --frame-terms 3,SIZE"
    assert any(note.endswith(flags) for note in run.extract().notes)
    assert_stacks(run, right, sizes)
    doubted("config", f"Pass {flags} in their place", run.folder, **wrong)


@pytest.mark.parametrize(
    "group, options",
    [
        (TIME, WHOLE | {"frame_stack": 2}),
        (TIME, WHOLE | {"stacked_by": "VecFrameStack"}),
        (TIME, WHOLE | {"stacked_by": "newest-first"}),
        (TIME, WHOLE | {"frame_terms": [3, 1]}),
        (KEPT | TERMS, BY_TERM | {"frame_terms": [1, 3]}),
        (KEPT | TERMS, BY_TERM | {"frame_terms": [2, 1, 1]}),
        (TERMS, BY_TERM),
        ({"spin": SPIN | KEPT, "height": OWN}, BY_TERM),
        (TIME | {"history_order": "newest"}, WHOLE),
    ],
)
def test_flags_that_contradict_env_yaml(run, group, options):
    record(run, group)
    doubted("config", "By env.yaml", run.folder, **options)


def test_another_name_for_the_same_stacking(run):
    record(run, TIME)
    assert_stacks(run, WHOLE | {"stacked_by": "catframes"}, [4])


def test_each_group_keeps_its_own_frames(run):
    run.set("obs_groups.policy", ["a", "b"])
    groups = {"b": KEPT | {"height": OWN}, "a": TIME}
    dump(run.folder / "params" / "env.yaml", {"observations": groups, "actions": {"legs": {"scale": 1}}})
    assert_stacks(run, BY_TERM, [3, 1])
    doubted("config", "each of 2 parts", run.folder, **WHOLE)


def test_hydras_config_holds_the_environment(run):
    env = record(run, TIME)
    nested = (
        f"{name}:\n" + re.sub("(?m)^", "  ", path.read_text())
        for name, path in (("env", env), ("agent", run.config))
    )
    (run.folder / "config.yaml").write_text("\n".join(nested))
    env.unlink()
    run.config.unlink()
    doubted("config", "whole and oldest first", run.folder, **BY_TERM)


@pytest.mark.parametrize("is_whole", [True, False])
def test_deploy_yaml(run, is_whole):
    terms = {"spin": KEPT | {"scale": [1] * 3}, "use_gym_history": is_whole, "height": KEPT | {"scale": [1]}}
    dump(run.folder / "params" / "deploy.yaml", {"joint_ids_map": [0], "observations": terms})
    assert_stacks(run, *((WHOLE, [4]) if is_whole else (BY_TERM, [3, 1])))
    doubted("config", "By deploy.yaml", run.folder, **BY_TERM | {"frame_terms": [1, 3]})


@pytest.mark.parametrize("group, wrong", [(TIME, BY_TERM), (KEPT | TERMS, WHOLE)])
def test_no_cut_of_env_yaml_lets_the_wrong_flags_through(run, group, wrong):
    lines = (path := record(run, group)).read_text().splitlines(keepends=True)
    for text in ("a: [", *("".join(lines[:count]) for count in range(len(lines)))):
        path.write_text(text)
        with pytest.raises(rebuild.OptionError, match=r"env\.yaml.*\n.*--accept config"):
            run.extract(**wrong)


@pytest.mark.parametrize("text", ["a: [", "", "joint_ids_map: [0]", "observations: {spin: {scale: [1]}}"])
def test_a_damaged_deploy_yaml_counts_only_without_env_yaml(run, text):
    env = record(run, TIME)
    env.with_name("deploy.yaml").write_text(text)
    assert_stacks(run, WHOLE, [4])
    env.unlink()
    doubted("config", "deploy.yaml is not whole", run.folder, **WHOLE)


def test_a_direct_task_records_no_history(run):
    dump(run.folder / "params" / "env.yaml", {"decimation": 4, "observation_space": 12})
    assert_stacks(run, WHOLE, [4])
