import numpy as np
import onnx
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC

from rebuild import targets
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.policy import Policy
from rebuild.writers.onnx import runtime
from tests.support.baselines import VECTOR, assert_same, library_action, observations
from tests.support.graphs import bundle_of
from tests.writers.onnx.games import PLUGINS, Godot, choosing, made, trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def export(tmp_path):
    def run(policy, space):
        path = tmp_path / "policy.onnx"
        said = targets.export(policy._bundle, path, None, False, engine="godot")
        # ONNX Runtime 1.15.1 loads IR versions up to 9.
        assert onnx.load(path).ir_version == 8
        godot = Godot(path, space)
        godot.said = said
        return godot

    return run


@pytest.mark.parametrize(
    "algorithm, space, entries",
    [
        (SAC, spaces.Box(-1, 1, (3,)), [("continuous", 2), ("continuous", 1)]),
        (PPO, spaces.Box(-0.5, 1, (2, 2)), [("continuous", 4)]),
        (DQN, spaces.Discrete(5), [("discrete", 5)]),
        (PPO, spaces.MultiDiscrete([3, 1, 2]), [("discrete", 3), ("discrete", 1), ("discrete", 2)]),
        (PPO, spaces.MultiBinary(2), [("discrete", 2)] * 2),
    ],
)
def test_each_kind_of_action_in_each_plugin(algorithm, space, entries, export, tmp_path):
    model, policy = trained(algorithm, spaces.Dict(obs=VECTOR), space, tmp_path, "MultiInputPolicy")
    godot, obs = export(policy, entries), observations(VECTOR, 30)
    expected = library_action(model, {"obs": obs}).reshape(30, -1)
    assert len(np.unique(expected, axis=0)) > 2 and "April 2025" not in godot.said
    assert ("also has discrete actions" in godot.said) == (algorithm is SAC)
    for plugin in PLUGINS:
        assert_same(np.array([godot.act({"obs": row}, plugin) for row in obs]), expected)


def test_any_choice_of_many_from_any_start(export):
    builder, space = Builder(), ports.Discrete(3000, -5)
    policy = Policy(bundle_of(builder.finish(builder.observation("int64", (), space), space)))
    godot = export(policy, [("discrete", 3000)])
    for plugin in PLUGINS:
        choices = [0, 1, 999, 1000, 1001, 2999]
        assert [godot.act({"obs": [it - 5]}, plugin)[0] for it in choices] == choices


def test_every_key_keeps_its_name(export):
    policy = made({"state": (2,), "action": (2, 3), "näme 1": ("bool", (2,))})
    godot = export(policy, [("continuous", 6)])
    obs = {"state": [0.3, -0.2], "action": np.arange(6).reshape(2, 3) / 9, "näme 1": [1, 0]}
    assert "April 2025" in godot.said and "the entry 'action', of shape [2, 3], row by row" in godot.said
    assert_same(np.array(godot.act(obs)), policy.predict(obs)[0])


def test_nan_never_becomes_an_action(export):
    obs = {"obs": [0, np.nan, 0, 0]}
    assert np.isnan(export(made(), [("continuous", 6)]).act(obs)).all()
    with pytest.raises(runtime.ERRORS, match="the observation holds NaN"):
        export(choosing(), [("discrete", 6)]).act(obs)


def test_bounds_that_were_scaled_to_fit_are_taken_despite_rounding(export, tmp_path):
    options = {"action_scale": 2 / 9, "action_offset": -11 / 9}
    model, policy = trained(SAC, VECTOR, spaces.Box(1, 10, (2,)), tmp_path, **options)
    godot, obs = export(policy, [("continuous", 2)]), observations(VECTOR)
    assert_same(np.array([godot.act({"obs": x}) for x in obs]), (2 * library_action(model, obs) - 11) / 9)
