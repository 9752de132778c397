import io
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import vmas
from benchmarl.environments import PettingZooTask, VmasTask
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.modules import TanhNormal

import rebuild
from rebuild.containers import pickles, torch_files
from rebuild.options import Options
from rebuild.readers.benchmarl import scenarios
from rebuild.readers.benchmarl.bounds import resolve_bounds
from rebuild.readers.benchmarl.buffer import ReplayBuffer
from rebuild.readers.benchmarl.tasks import Task
from rebuild.readers.common.notes import Notes
from tests.readers.benchmarl.oracle import algorithm, check, has_confirmed_bounds, train
from tests.readers.benchmarl.toy import BOUNDS, HIGH, LOW, Toy

pytestmark = pytest.mark.slow

MPE = [task for task in PettingZooTask if task.name.startswith("SIMPLE")]
SETTINGS = [
    (VmasTask.GIVE_WAY, {"v_range": 0.8}),
    (VmasTask.GIVE_WAY, {"use_velocity_controller": False}),
    (VmasTask.GIVE_WAY, {"use_velocity_controller": False, "a_range": 2, "linear_friction": 0.3}),
    (VmasTask.MULTI_GIVE_WAY, {"u_range": 0.7, "a_range": 3}),
    (VmasTask.WIND_FLOCKING, {"v_range": 1.5}),
    (VmasTask.WIND_FLOCKING, {"use_controller": np.False_}),
    (VmasTask.WIND_FLOCKING, {"use_controller": False, "f_range": 7}),
    (VmasTask.FOOTBALL, {"enable_shooting": True, "ai_red_agents": False, "u_multiplier": 0.3}),
    (VmasTask.FOOTBALL, {"physically_different": True, "n_blue_agents": 5}),
    (VmasTask.JOINT_PASSAGE_SIZE, {"use_vel_controller": True}),
    (VmasTask.SIMPLE_CRYPTO, {"dim_c": 7}),
    (VmasTask.SIMPLE_SPEAKER_LISTENER, {"u_range": 3}),
    (PettingZooTask.SIMPLE_SPREAD, {"N": 5}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("member", "changes"), [*((task, {}) for task in (*VmasTask, *MPE)), *SETTINGS], ids=str
)
def test_the_table_of_tasks_agrees_with_the_real_environment(member, changes):
    real = member.get_from_yaml()
    real.config |= changes
    known, env = Task(pickles.loads(pickle.dumps(real), "task")), real.get_env_fun(1, True, 0, "cpu")()
    assert known.is_flat
    assert known.is_masked == (real.action_mask_spec(env) is not None)
    assert not real.get_env_transforms(env)
    for group in real.group_map(env):
        assert list(real.observation_spec(env)[group].keys(True, True)) == ["observation"]
        space = real.action_spec(env)[group, "action"].space
        if not changes:
            assert not known.sign_of_another_scenario(space.low.shape[-1])
        for ours, theirs in zip(known.bounds(space.low.shape[-1]), (space.low, space.high), strict=True):
            np.testing.assert_array_equal(np.broadcast_to(ours.astype(np.float32), theirs.shape), theirs)


def test_the_table_of_settings_agrees_with_vmas():
    assert set(scenarios.VMAS) == {task.name.lower() for task in VmasTask}
    for name, known in scenarios.VMAS.items():
        source = next(Path(vmas.__file__).parent.glob(f"scenarios/**/{name}.py")).read_text()
        assert set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source)) == set(known.split()), name


@pytest.mark.parametrize(
    ("member", "changes", "width", "words"),
    [
        (VmasTask.NAVIGATION, {"config": {"u_range": 0.4}}, 2, "has 'u_range'"),
        (VmasTask.NAVIGATION, {"get_env_fun": print}, 2, "get_env_fun of its own"),
        (VmasTask.NAVIGATION, {}, 3, "3 elements"),
        (PettingZooTask.SIMPLE_PUSH, {"config": {"task": "simple_push_v3", "N": 2}}, 5, "has 'N'"),
        (PettingZooTask.SIMPLE_PUSH, {}, 2, "2 elements"),
    ],
)
def test_another_scenario_under_a_stock_name_gets_no_bounds(member, changes, width, words):
    task = member.get_from_yaml()
    vars(task).update(changes)
    with pytest.raises(rebuild.OptionError, match=f"(?s){words}.*--action-low"):
        resolve_bounds(Task(pickles.loads(pickle.dumps(task), "task")), None, Options(), (3, width), Notes())


def test_a_task_setting_reaches_the_action(tmp_path):
    task = VmasTask.GIVE_WAY.get_from_yaml()
    task.config["v_range"] = 0.8
    check(train(tmp_path, task, algorithm("ippo")))


def test_a_patched_built_in_task_is_caught_by_its_buffer(tmp_path, monkeypatch):
    task, other = VmasTask.NAVIGATION.get_from_yaml(), VmasTask.GIVE_WAY.get_from_yaml()
    make = other.get_env_fun
    monkeypatch.setattr(type(task), "get_env_fun", lambda self, *args, **kwargs: make(*args, **kwargs))
    experiment = train(tmp_path, task, algorithm("ippo"))
    with pytest.raises(rebuild.OptionError, match="VMAS task navigation are not those of training"):
        rebuild.extract(experiment.folder_name)
    check(experiment, action_low=-0.5, action_high=0.5)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def trained(name, **changes):
        folder = tmp_path_factory.mktemp(name)
        return train(folder, Toy(), algorithm(name), **changes).folder_name

    return {
        "ippo": trained("ippo"),
        # Its first half is random warm-up, which has no log-probabilities.
        "isac": trained("isac", max_n_iters=2, off_policy_init_random_frames=16),
        "iddpg": trained("iddpg", exploration_eps_init=3.0, off_policy_collected_frames_per_batch=64),
    }


@pytest.mark.parametrize("name", ["ippo", "isac", "iddpg"])
def test_true_bounds_are_confirmed(folders, name):
    assert has_confirmed_bounds(rebuild.extract(folders[name], **BOUNDS))


@settings(max_examples=60)
@given(
    name=st.sampled_from(["ippo", "isac", "iddpg"]),
    where=st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 1)),
    change=st.sampled_from([-0.4, -0.02, 0.02, 0.4]),
)
def test_one_wrong_bound_of_one_agent_is_refused(folders, name, where, change):
    bounds = np.array([LOW, HIGH])
    bounds[where] += change
    with pytest.raises(rebuild.OptionError, match=f"not those of training: .*agent {where[1]}"):
        rebuild.extract(folders[name], action_low=bounds[0], action_high=bounds[1])


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [
        (None, None, "'toy' are not known.*--action-low"),
        (-1, None, "go together"),
        (1, -1, "not below"),
        ([-1, -1, -1], 1, "does not fit 3 agents with 2 numbers"),
        ([[-1], [-1, 2]], 1, "does not fit"),
        ("low", 1, "does not fit"),
        (float("nan"), 1, "does not fit"),
        (-np.inf, np.inf, "must be finite"),
    ],
)
def test_bounds_that_are_missing_or_malformed(folders, low, high, words):
    with pytest.raises(rebuild.OptionError, match=f"(?s){words}"):
        rebuild.extract(folders["ippo"], action_low=low, action_high=high)


@settings(max_examples=60)
@given(
    middle=st.sampled_from([0.0, 0.5, -30.0, 1000.0]),
    radius=st.sampled_from([0.01, 1.0, 250.0]),
    spread=st.sampled_from([0.1, 2.0, 20.0]),
    scale=st.sampled_from([1e-4, 0.01, 1.0, 30.0]),
    steps=st.sampled_from([1, 3, 50]),
)
def test_true_bounds_are_never_refused_however_saturated_or_sharp_the_policy(
    middle, radius, spread, scale, steps
):
    torch.manual_seed(steps)
    low, high = middle - radius, middle + radius
    normal = TanhNormal(
        spread * torch.randn(steps, 2, 3), torch.full((steps, 2, 3), scale), low=low, high=high
    )
    action = normal.sample()
    team = {"action": action, "loc": normal.loc, "scale": normal.scale, "log_prob": normal.log_prob(action)}
    file = io.BytesIO()
    torch.save(
        {"_storage": {"_storage": {"team": team, "next": {"done": torch.zeros(steps, 1)}}, "_len": steps}},
        file,
    )
    buffer = ReplayBuffer(torch_files.load(file, "buffer"), "team")
    bounds = resolve_bounds(Task(None), buffer, Options(action_low=low, action_high=high), (2, 3), Notes())
    assert (bounds.low == np.float32(low)).all()
