import json
import re
import zipfile

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC

import rebuild
from rebuild import targets
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.policy import Policy
from rebuild.writers.onnx import runtime
from tests.support.baselines import VECTOR, assert_same, library_action, observations, save
from tests.support.graphs import bundle_of
from tests.writers.onnx.games import PLUGINS, Godot, choosing, made, saved_under, trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def export(tmp_path):
    def run(policy, space, actions=None):
        path = tmp_path / "policy.onnx"
        said = targets.export(policy._bundle, path, None, False, engine="godot", actions=actions)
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
    actions = "a:2,b:1" if algorithm is SAC else None
    godot, obs = export(policy, entries, actions), observations(VECTOR, 30)
    expected = library_action(model, {"obs": obs}).reshape(30, -1)
    assert len(np.unique(expected, axis=0)) > 2 and "April 2025" not in godot.said
    assert ("April 2024" in godot.said) == any(size > 2 for kind, size in entries if kind == "discrete")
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
    godot = export(policy, [("continuous", 6)], "move:6")
    obs = {"state": [0.3, -0.2], "action": np.arange(6).reshape(2, 3) / 9, "näme 1": [1, 0]}
    assert "April 2025" in godot.said and "the entry 'action', of shape [2, 3], row by row" in godot.said
    assert_same(np.array(godot.act(obs)), policy.predict(obs)[0])


def test_nan_never_becomes_an_action(export):
    obs = {"obs": [0, np.nan, 0, 0]}
    assert np.isnan(export(made(), [("continuous", 6)], "move:6").act(obs)).all()
    with pytest.raises(runtime.ERRORS, match="the observation holds NaN"):
        export(choosing(), [("discrete", 6)]).act(obs)
    with pytest.raises(runtime.ERRORS, match="the observation holds NaN"):
        export(made(), [("continuous", 5), ("discrete", 2)], "a:5,b:2:discrete").act(obs)


def test_bounds_that_were_scaled_to_fit_are_taken_despite_rounding(export, tmp_path):
    options = {"action_scale": 2 / 9, "action_offset": -11 / 9}
    model, policy = trained(SAC, VECTOR, spaces.Box(1, 10, (2,)), tmp_path, **options)
    godot, obs = export(policy, [("continuous", 2)]), observations(VECTOR)
    assert_same(np.array([godot.act({"obs": x}) for x in obs]), (2 * library_action(model, obs) - 11) / 9)


def entries_of(actions):
    """The kind and the size of each entry, by its name."""
    parts = (text.split(":") for text in actions.split(","))
    return {name: (kind[0] if kind else "continuous", int(size)) for name, size, *kind in parts}


def sent_in_training(action, entries, is_sorted):
    """What godot-rl sends the game for one action of the policy, in the game's order."""
    # Gymnasium's Dict sorts a plain dict, as that of 1.0.0 also sorts an OrderedDict.
    spaces_by_name = [(name, spaces.Discrete(1)) for name in entries]
    sent, left = {}, list(action)
    for name in spaces.Dict(dict(spaces_by_name) if is_sorted else spaces_by_name):
        kind, size = entries[name]
        sent[name] = [left.pop(0) for _ in range(size if kind == "continuous" else 1)]
        if kind == "discrete" and action.dtype != np.int64:
            sent[name] = [sent[name][0] > 0]
    return [number for name in entries for number in sent[name]]


def assert_plays_as_trained(godot, obs, actions, entries, is_sorted):
    expected = np.float64([sent_in_training(action, entries, is_sorted) for action in actions])
    assert (expected.std(0) > 0).all()
    for plugin in PLUGINS:
        np.testing.assert_allclose([godot.act({"obs": row}, plugin) for row in obs], expected, atol=1e-5)


@pytest.fixture(scope="module")
def zips(tmp_path_factory):
    """For a Box and a MultiDiscrete, the model and its zip."""
    made_so_far = {}
    for kind, space in {"box": spaces.Box(-1, 1, (4,)), "choices": spaces.MultiDiscrete([3, 2, 3])}.items():
        folder = tmp_path_factory.mktemp(kind)
        model, _ = trained(PPO, spaces.Dict(obs=VECTOR), space, folder, "MultiInputPolicy")
        made_so_far[kind] = model, save(model, folder)[0]
    return made_so_far


def with_gymnasium(path, version, copy):
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(copy, "w") as changed:
        for name in original.namelist():
            content = original.read(name)
            if name == "system_info.txt":
                content = re.sub(rb"Gymnasium: \S+", b"Gymnasium: " + version.encode(), content)
            changed.writestr(name, content)
    return copy


@pytest.mark.parametrize("gymnasium", ["0.29.1", "1.0.0", "1.1.0"])
@pytest.mark.parametrize(
    "kind, actions",
    [
        ("box", "steer:1,accelerate:1,Turret:2"),
        ("box", "steer:2,fire:2:discrete,jump:1"),
        ("box", "shoot:2:discrete,move:2,jump:2:discrete"),
        ("box", "d:2:discrete,a:2:discrete,b:2:discrete,c:2:discrete"),
        ("choices", "turn:3:discrete,jump:2:discrete,drive:3:discrete"),
    ],
)
def test_the_game_gets_what_it_got_in_training(kind, actions, gymnasium, zips, export, tmp_path):
    (model, path), entries, obs = zips[kind], entries_of(actions), observations(VECTOR, 40)
    rebuild.extract(with_gymnasium(path, gymnasium, tmp_path / "copy.zip")).save(tmp_path / "bundle")
    godot = export(rebuild.load(tmp_path / "bundle"), list(entries.values()), actions)
    assert_plays_as_trained(godot, obs, library_action(model, {"obs": obs}), entries, gymnasium == "1.0.0")
    assert ("sorted by name" in godot.said) == (gymnasium == "1.0.0")


@pytest.mark.parametrize(
    "gymnasium, actions, is_sorted",
    [
        ("1.0.0", "c:3:discrete,a:2:discrete,b:3:discrete", False),
        (None, "b:2:discrete,c:3:discrete,a:3:discrete", True),
    ],
)
def test_sizes_that_fit_only_one_order_show_it(gymnasium, actions, is_sorted, zips, export):
    (model, path), entries, obs = zips["choices"], entries_of(actions), observations(VECTOR, 40)
    godot = export(saved_under(rebuild.extract(path), gymnasium), list(entries.values()), actions)
    assert_plays_as_trained(godot, obs, library_action(model, {"obs": obs}), entries, is_sorted)


@pytest.mark.parametrize("versions", [[None], ["0.29.1", "2.1.0"], ["1.0.0a1"]])
def test_an_order_that_cannot_be_known_is_asked_for(versions, zips, export):
    (model, path), obs = zips["box"], observations(VECTOR, 40)
    policy, wanted = saved_under(rebuild.extract(path), *versions), library_action(model, {"obs": obs})
    with pytest.raises(rebuild.OptionError, match=r"(?s)sorted by name \(fire, steer\).*number the names"):
        export(policy, [], "steer:3,fire:2:discrete")
    godot = export(policy, [("continuous", 3), ("discrete", 2)], "01steer:3,02fire:2:discrete")
    assert_plays_as_trained(godot, obs, wanted, entries_of("steer:3,fire:2:discrete"), False)
    godot = export(policy, [("discrete", 2), ("continuous", 3)], "fire:2:discrete,steer:3")
    assert_plays_as_trained(godot, obs, wanted, entries_of("fire:2:discrete,steer:3"), True)


def test_a_loaded_model_does_not_claim_the_installed_gymnasium(zips, tmp_path):
    loaded = PPO.load(with_gymnasium(zips["box"][1], "1.0.0", tmp_path / "copy.zip"))
    assert "gymnasium" not in rebuild.extract(loaded).describe()["provenance"]["versions"]


def test_only_what_is_certain_is_written_without_the_actions(zips, export):
    box, choices = (rebuild.extract(path) for _, path in zips.values())
    narrow = made(head=lambda y: y.clip(-0.5, 1.0), space=ports.Box(-0.5, 1))
    for policy, gymnasium, words in [
        (box, "1.2.0", "4 action elements. Some may stand for discrete"),
        (box, "1.0.0", "sorted them by name.*Some may stand"),
        (choices, "1.0.0", "sorted them by name"),
        (choices, None, "sorted them by name"),
        (narrow, "1.0.0", "sorted them by name"),
    ]:
        with pytest.raises(rebuild.OptionError, match=f"(?s){words}.*--actions steer:1"):
            export(saved_under(policy, gymnasium), [])
    one = saved_under(made(head=lambda y: y.slice(0, 1).clip(-1.0, 1.0)), "1.0.0")
    obs = [0.1, -0.2, 0.3, 0.1]
    assert_same(np.array(export(one, [("continuous", 1)]).act({"obs": obs})), one.predict(obs)[0])


@pytest.mark.parametrize(("term", "problem"), [("last_action", "keeps a state"), ("joint_pos", "beyond -1")])
def test_a_controller_is_refused_without_advice_that_it_cannot_take(term, problem, tmp_path):
    file = tmp_path / "controller.yaml"
    terms = [{"term": "joint_vel"}, {"term": term}]
    robot = {"period": 0.02, "joints": ["hip"], "default_pose": 0, "action": {"scale": 0.5}}
    file.write_text(json.dumps(robot | {"observation": terms}))
    policy = rebuild.extract(torch.nn.Linear(2, 1), example=torch.zeros(1, 2), controller=file)
    with pytest.raises(rebuild.UnsupportedError, match=problem) as refusal:
        policy.export(tmp_path / "policy.onnx", engine="godot")
    assert re.findall(r"--[\w-]+", str(refusal.value)) == ["--engine"]
