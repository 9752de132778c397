import itertools

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC

import rebuild
from rebuild import targets
from rebuild.graph import ports
from rebuild.graph.values import stack
from tests.support.baselines import BOUNDS, VECTOR, assert_same, library_action, observations
from tests.writers.onnx.games import Unity, choosing, made, trained
from tests.writers.onnx.test_onnx import NO_ACTION, assert_barracuda_imports

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

BATCHES = (slice(0, 1), slice(1, 4), slice(4, None))
RNG = np.random.default_rng(0)


@pytest.fixture
def export(tmp_path):
    """Gives ML-Agents with the file, whose `said` is what the command would print."""

    def run(policy, **settings):
        path = tmp_path / "policy.onnx"
        said = targets.export(policy._bundle, path, None, False, engine="ml-agents", **settings)
        if "opset" not in settings:
            assert_barracuda_imports(model := onnx.load(path))
            assert (model.ir_version, model.opset_import[0].version) == (4, 9)
        unity = Unity(path)
        unity.said, unity.path = said, path
        return unity

    return run


@pytest.mark.parametrize(
    "algorithm, space, sizes, said",
    [
        (SAC, spaces.Box(-1, 1, (2,)), [2], None),
        (PPO, BOUNDS, [3], "can be from -2 to 3"),
        (PPO, spaces.Box(-1, 1, (2, 3)), [6], "row by row"),
        (DQN, spaces.Discrete(5), [5], "no mask"),
        (PPO, spaces.MultiDiscrete([3, 2, 2]), [3, 2, 2], "no mask"),
        (PPO, spaces.MultiBinary(3), [2, 2, 2], "Each bit"),
    ],
)
def test_each_kind_of_action(algorithm, space, sizes, said, export, tmp_path):
    model, policy = trained(algorithm, VECTOR, space, tmp_path)
    unity, obs = export(policy, sensors=[2, 3]), observations(VECTOR)
    assert unity.sizes == sizes and (said in unity.said if said else len(unity.said.splitlines()) == 2)
    for game, rows in itertools.product((unity, Unity(unity.path, deterministic=True)), BATCHES):
        expected = library_action(model, obs[rows]).reshape(len(obs[rows]), -1)
        assert_same(game.decide([obs[rows, :2], obs[rows, 2:]]), expected)


def test_branches_undo_the_wrappers_flattening(export, tmp_path):
    model, policy = trained(DQN, VECTOR, spaces.Discrete(24), tmp_path)
    unity, obs = export(policy, branches=[3, 2, 4]), observations(VECTOR, 200)
    table = np.array([*itertools.product(range(3), range(2), range(4))])
    assert unity.sizes == [3, 2, 4] and len({*library_action(model, obs)}) > 6
    for rows in BATCHES:
        assert_same(unity.decide([obs[rows]]), table[library_action(model, obs[rows])])


@pytest.mark.parametrize(
    "space, width", [(spaces.Discrete(4), 4), (spaces.MultiDiscrete([3, 2]), 5), (spaces.MultiBinary(2), 4)]
)
def test_masks(space, width, export, tmp_path):
    model, policy = trained(MaskablePPO, VECTOR, space, tmp_path)
    unity, obs = export(policy), observations(VECTOR)
    forbidden = np.eye(width, dtype=bool)[np.arange(len(obs)) % width]
    assert "mask" not in unity.said and (unity.decide([obs]) != unity.decide([obs], forbidden)).any()
    for rows in BATCHES:
        expected = library_action(model, obs[rows], action_masks=~forbidden[rows])
        assert_same(unity.decide([obs[rows]], forbidden[rows]), expected.reshape(len(expected), -1))


def test_a_policy_without_a_mask_acts_as_in_training(export):
    policy, obs = choosing(), RNG.normal(size=(3, 4))
    chosen = policy.predict(obs)[0]
    assert_same(export(policy).decide([obs], np.eye(6, dtype=bool)[chosen]), chosen[:, None])


@pytest.mark.parametrize("agents", [1, 3])
def test_memory_through_the_end_of_an_episode(agents, export, tmp_path):
    model, policy = trained(RecurrentPPO, VECTOR, BOUNDS, tmp_path, "MlpLstmPolicy", {"lstm_hidden_size": 4})
    unity, state = export(policy), None
    assert unity.memory_size == 8 and "RequestDecision()" in unity.said
    for step in range(6):
        obs, starts = observations(VECTOR, agents, step), (np.arange(agents) == 0) & (step == 3)
        expected, state = model.predict(obs, state, starts, deterministic=True)
        # The first agent's row of zeros shares a batch with its next decision, as the advice brings about.
        ended = [0] * (step == 3)
        got = unity.decide([obs[[*ended, *range(agents)]]], agents=[*ended, *range(agents)], done=ended)
        assert_same(got[len(ended) :], expected)


def test_frames_are_kept_in_the_memory(export, tmp_path):
    options = {"frame_stack": 3, "stacked_by": "VecFrameStack"}
    model, policy = trained(PPO, spaces.Box(-3, 3, (6,)), BOUNDS, tmp_path, **options)
    unity, frames = export(policy), np.zeros((3, 6), np.float32)
    assert "stacks the frames itself" in unity.said
    for _ in range(4):
        frames = np.hstack([frames[:, 2:], np.float32(RNG.normal(size=(3, 2)))])
        assert_same(unity.decide([frames[:, -2:]]), library_action(model, frames))


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_camera_among_unread_sensors(channels_last, export, tmp_path):
    space, network = (
        spaces.Box(0, 255, (36, 40, 3), np.uint8),
        {"features_extractor_kwargs": {"features_dim": 8}},
    )
    model, policy = trained(PPO, space, BOUNDS, tmp_path, "CnnPolicy", network, channels_last=channels_last)
    unity, obs = export(policy, sensors=[7, (3, 36, 40), (1, 4, 4)]), observations(space, 5)
    assert "does not read obs_0, obs_2" in unity.said and "multiplied by 255" in unity.said
    sensors = [np.full((5, 7), np.nan), obs.transpose(0, 3, 1, 2) / 255, np.full((5, 1, 4, 4), np.nan)]
    for rows in BATCHES:
        assert_same(unity.decide([it[rows] for it in sensors]), library_action(model, obs[rows]))


def test_dict_entries_take_the_sensors_in_order(export, tmp_path):
    space = spaces.Dict(a=VECTOR, b=spaces.Discrete(4), c=spaces.Box(0, 1, (2, 3, 4)))
    model, policy = trained(PPO, space, BOUNDS, tmp_path, "MultiInputPolicy")
    unity, obs = export(policy, sensors=[(2, 3, 4), 4, 1, 1], opset=15), observations(space)
    assert "obs_1 + obs_2 for the entry 'a', obs_3 for the entry 'b', obs_0 for the entry 'c'" in unity.said
    assert "the entry 'b' as whole numbers" in unity.said and "needs --opset 9" in unity.said
    sensors = [obs["c"], obs["a"][:, :4], obs["a"][:, 4:], obs["b"][:, None]]
    assert_same(unity.decide(sensors), library_action(model, obs))
    # Neither a fraction nor an index out of range may pass for a choice.
    bad = unity.decide([*(it[:4] for it in sensors[:3]), np.array([[1.5], [4], [-1], [np.nan]])])
    assert np.isnan(bad).all()


def test_numbered_keys_keep_unitys_order(export):
    policy, obs = made({f"obs_{n}": (1,) for n in range(12)}), RNG.normal(size=(12, 3, 1))
    assert_same(export(policy).decide(obs), policy.predict({f"obs_{n}": x for n, x in enumerate(obs)})[0])


@pytest.mark.parametrize(
    "port, sensor, from_sensor, said",
    [
        (("uint8", (4, 5, 3)), (3, 4, 5), lambda x: np.floor(x * 255).transpose(0, 2, 3, 1), "by 255"),
        (("uint8", (4, 5)), (1, 4, 5), lambda x: np.floor(x * 255)[:, 0], "by 255"),
        (("float32", (3, 4, 5), ports.Box(0, 255), "chw"), (3, 4, 5), lambda x: x * 255, "by 255"),
        (("float32", (4, 5, 3), None, "hwc"), (3, 4, 5), lambda x: x.transpose(0, 2, 3, 1), "unscaled"),
        (("float32", (4, 4, 4)), (4, 4, 4), lambda x: x, "channels are assumed to come first"),
        (("uint8", (4, 4, 4), None, "chw"), (4, 4, 4), lambda x: np.floor(x * 255), "assumed to come first"),
        (("float32", (4, 5)), (4, 5), lambda x: x, "4x5"),
        (("float32", (4, 5)), (20,), lambda x: x.reshape(-1, 4, 5), "row by row"),
    ],
)
def test_layouts_and_scales(port, sensor, from_sensor, said, export):
    # Grey levels, which are the mean of three bytes.
    x = (RNG.integers(255, size=(3, *sensor)) + RNG.choice([1, 2], (3, *sensor)) / 3) / 255
    policy = made(port, lambda y: y, None)
    unity = export(policy, sensors=[sensor])
    assert said in unity.said
    assert_same(unity.decide([x]), policy.predict(from_sensor(x))[0])


def test_entries_of_one_shape_once_their_sensors_are_listed(export):
    policy, (goal, position) = made({"position": (2,), "goal": (2,)}), RNG.normal(size=(2, 3, 2))
    expected = policy.predict({"goal": goal, "position": position})[0]
    assert_same(export(policy, sensors=[2, 2]).decide([goal, position]), expected)


def test_a_camera_that_training_rescaled(export):
    policy, pixels = made(("float32", (3, 4, 5), ports.Box(-1, 1), "chw")), RNG.uniform(size=(3, 3, 4, 5))
    module = policy.to_torch()
    whole = rebuild.extract(lambda x: module(2 * x - 1), example=torch.zeros(1, 3, 4, 5))
    assert_same(export(whole, sensors=[(3, 4, 5)]).decide([pixels]), policy.predict(2 * pixels - 1)[0])
    assert_same(export(policy, sensors=[(3, 4, 5)]).decide([pixels]), policy.predict(pixels)[0])


def test_every_byte_survives_a_pixel_that_is_a_little_low(export):
    policy, pixels = made(("uint8", (1, 16, 16), None, "chw")), np.arange(256).reshape(1, 1, 16, 16)
    low = np.nextafter(np.float32(pixels / 255), np.float32(0))
    assert_same(export(policy).decide([low]), policy.predict(pixels)[0])


@pytest.mark.parametrize("branches", [None, [2, 3]])
def test_a_start_is_taken_off_and_a_fault_stays_one(branches, export):
    policy = made(
        head=lambda y: (y.argmax().cast("float32") - 2.0).cast("int64"), space=ports.Discrete(6, -2)
    )
    unity, obs = export(policy, branches=branches), RNG.normal(size=(20, 4))
    index = policy.predict(obs)[0] + 2
    obs[0, 1] = np.nan
    got = unity.decide([obs])
    assert "from -2, and the file from 0" in unity.said and (got[0] == NO_ACTION).all()
    assert_same(got[1:], np.stack(divmod(index, 3) if branches else [index], 1)[1:])


def test_more_branches_than_numpy_has_axes(export):
    policy, obs = choosing(), RNG.normal(size=(20, 4))
    expected = np.stack([*np.zeros((70, 20), int), *divmod(policy.predict(obs)[0], 2)], 1)
    assert_same(export(policy, branches=[1] * 70 + [3, 2]).decide([obs]), expected)


def test_other_outputs_are_left_out(export):
    unity = export(choosing(scores=True))
    assert "leaves out: scores" in unity.said
    assert "scores" not in [it.name for it in unity.session.get_outputs()]


# The ports of files from the ModelSerializer of mlagents 1.1.0, at opset 9. None is the batch.
CONSTANTS = {"version_number": ("float", 1), "memory_size": ("float", 1)}
CONTINUOUS = CONSTANTS | {
    "obs_0": ("float", None, 6),
    "obs_1": ("float", None, 3),
    "continuous_actions": ("float", None, 3),
    "continuous_action_output_shape": ("float", 1),
    "deterministic_continuous_actions": ("float", None, 3),
}
CAMERA_MEMORY_BRANCHES = CONSTANTS | {
    "obs_0": ("float", None, 3, 20, 22),
    "obs_1": ("float", None, 4),
    "action_masks": ("float", None, 7),
    "recurrent_in": ("float", None, 1, 16),
    "discrete_actions": ("int64", None, 2),
    "discrete_action_output_shape": ("float", 1, 2),
    "deterministic_discrete_actions": ("int64", None, 2),
    "recurrent_out": ("float", None, 1, 16),
}


def test_the_ports_are_those_of_ml_agents_own_exporter(export):
    def ports_of(unity):
        found = [*unity.session.get_inputs(), *unity.session.get_outputs()]
        return {it.name: (it.type[7:-1], *(None if n == "batch" else n for n in it.shape)) for it in found}

    def two_branches(y):
        return stack([y.slice(0, 4).argmax(), y.slice(3, 6).argmax()])

    assert ports_of(export(made((9,), lambda y: y.slice(0, 3), None), sensors=[6, 3])) == CONTINUOUS
    entries = {"camera": ("uint8", (3, 20, 22), None, "chw"), "vector": (4,)}
    policy = made(entries, two_branches, ports.MultiDiscrete((4, 3)), memory=16)
    assert ports_of(export(policy)) == CAMERA_MEMORY_BRANCHES
