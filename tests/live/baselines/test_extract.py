"""Live Stable-Baselines3, sb3-contrib and SBX models, and their files under --trust-code."""

import json
import sys
import zipfile

import flax.linen as flax
import numpy as np
import pytest
import sb3_contrib
import sbx
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import rebuild
from tests.support.baselines import (
    BOUNDS,
    IMAGE,
    VECTOR,
    library_action,
    make_env,
    make_model,
    observations,
    save,
)
from tests.support.exports import assert_close, assert_exports_match, is_traced, kinds

pytestmark = pytest.mark.slow

CHOICES = spaces.MultiDiscrete([3, 2, 4])
MIXED = spaces.Dict({"z": VECTOR, "mode": spaces.Discrete(3), "bits": spaces.MultiBinary(2), "dial": CHOICES})
SMALL = {"net_arch": [6]}


def graph_of(policy):
    return policy.describe()["fingerprint"]


class Residual(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)
        self.head = nn.Sequential(nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, x):
        return self.head(x + self.norm(self.conv(x)).sin())


@pytest.mark.parametrize(("cls", "action_space"), [(sb3.PPO, CHOICES), (sb3.SAC, BOUNDS), (sbx.TD3, BOUNDS)])
def test_a_stock_model_gives_the_graph_of_its_file(cls, action_space, tmp_path):
    model = make_model(cls, "MlpPolicy", make_env(VECTOR, action_space, clip_obs=2), policy_kwargs=SMALL)
    path, options = save(model, tmp_path)
    model.log = (line for line in ())  # It does not pickle.
    model.policy.train()
    expected = graph_of(rebuild.extract(path, **options))
    assert graph_of(rebuild.extract(model)) == expected
    assert graph_of(rebuild.extract(path, trust_code=True, **options)) == expected
    assert model.policy.training and model.get_vec_normalize_env().training


@pytest.mark.parametrize(
    ("cls", "policy", "observation_space", "action_space", "settings", "outputs"),
    [
        (sb3.PPO, "MultiInputPolicy", MIXED, CHOICES, {}, "scores,value"),
        (sb3.A2C, "MlpPolicy", VECTOR, spaces.MultiBinary(3), {}, "scores"),
        (sb3.PPO, "MlpPolicy", VECTOR, BOUNDS, {"use_sde": True}, "log_std,mean"),
        (sb3.DQN, "MlpPolicy", spaces.Discrete(5), spaces.Discrete(4), {}, "scores"),
        (sb3.SAC, "MlpPolicy", VECTOR, BOUNDS, {}, "mean,log_std"),
        (sb3.TD3, "MlpPolicy", VECTOR, BOUNDS, {}, ()),
        (sb3_contrib.QRDQN, "MlpPolicy", VECTOR, spaces.Discrete(4), {}, "scores"),
        (sb3_contrib.CrossQ, "MlpPolicy", VECTOR, BOUNDS, {}, "mean"),
        (sb3_contrib.ARS, "MlpPolicy", VECTOR, spaces.Discrete(4), {}, "scores"),
        (sb3_contrib.MaskablePPO, "MlpPolicy", VECTOR, CHOICES, {}, "scores,value"),
        (sb3_contrib.RecurrentPPO, "MlpLstmPolicy", VECTOR, BOUNDS, {}, "value"),
        (sbx.PPO, "MlpPolicy", VECTOR, CHOICES, {}, "scores,value"),
        (sbx.PPO, "MlpPolicy", VECTOR, BOUNDS, {}, "mean,log_std"),
        (sbx.DQN, "MlpPolicy", spaces.Discrete(5), spaces.Discrete(4), {}, "scores"),
        (sbx.CrossQ, "MultiInputPolicy", spaces.Dict(b=VECTOR, a=BOUNDS), BOUNDS, {}, "mean,log_std"),
    ],
    ids=lambda it: f"{it.__module__[:3]}-{it.__name__}" if isinstance(it, type) else "",
)
def test_custom_code_acts_like_the_library_and_has_the_interface_of_a_stock_policy(
    cls, policy, observation_space, action_space, settings, outputs
):
    sizes = {"lstm_hidden_size": 4, "n_lstm_layers": 2} if "Lstm" in policy else {}
    env = make_env(observation_space, action_space)
    model = make_model(cls, policy, env, policy_kwargs=SMALL | sizes, **settings)
    stock = rebuild.extract(model, outputs=outputs)
    model.policy.register_forward_hook(lambda *_: None)
    traced = rebuild.extract(model, outputs=outputs)
    assert is_traced(traced) and not is_traced(stock)
    for part in ("inputs", "outputs", "provenance"):
        assert traced.describe()[part] == stock.describe()[part]

    obs, rng = observations(observation_space), np.random.default_rng(0)
    masks = {"action_masks": rng.random((12, 9)) < 0.7} if cls is sb3_contrib.MaskablePPO else {}
    assert_close(traced.predict(obs, **masks)[0], library_action(model, obs, **masks))
    state = rng.random((12, 32)) if sizes else None
    for name, expected in stock.run(obs, state, **masks).items():
        assert_close(traced.run(obs, state, **masks)[name], expected)


def test_a_custom_extractor_with_vecnormalize_and_channels_last(tmp_path):
    settings = SMALL | {"features_extractor_class": Residual, "normalize_images": False}
    model = make_model(sb3.SAC, "CnnPolicy", make_env(IMAGE, BOUNDS, clip_obs=3), policy_kwargs=settings)
    policy = rebuild.extract(model, channels_last=True)
    assert {"conv2d", "sin", "linear", "relu"} <= set(kinds(policy))
    assert_exports_match(
        policy,
        tmp_path,
        lambda rows: [observations(IMAGE, rows).transpose(0, 2, 3, 1)],
        lambda feeds, _: (library_action(model, feeds[0].transpose(0, 3, 1, 2)), None),
    )


def test_a_custom_flax_activation_from_the_command_line(cli, tmp_path):
    settings = SMALL | {"activation_fn": lambda x: flax.relu(x) ** 2}
    model = make_model(sbx.SAC, "MlpPolicy", make_env(clip_obs=2), policy_kwargs=settings)
    path, options = save(model, tmp_path)
    command = ["extract", path, "--vecnormalize", options["vecnormalize"]]
    status, _, error = cli(*command)
    assert status == 1 and "--trust-code" in error
    assert cli(*command, "--trust-code")[0] == 0
    assert_exports_match(
        rebuild.load("bundle"),
        tmp_path,
        lambda rows: [observations(VECTOR, rows)],
        lambda feeds, _: (library_action(model, feeds[0]), None),
    )


@pytest.mark.parametrize("change", ["hook", "layer", "class"])
def test_what_a_file_cannot_show_is_traced(change, monkeypatch):
    model = make_model(sb3.PPO, "MlpPolicy", make_env(), policy_kwargs=SMALL)
    network = model.policy.mlp_extractor.policy_net
    if change == "hook":
        network.register_forward_hook(lambda module, inputs, y: y * 0.5)
    elif change == "layer":
        network[1] = nn.Softsign()
    else:
        monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    policy, obs = rebuild.extract(model), observations(VECTOR)
    assert is_traced(policy)
    assert_close(policy.predict(obs)[0], library_action(model, obs))


def test_a_replaced_predict_is_caught():
    model = make_model(sb3.PPO, "MlpPolicy", make_env(), policy_kwargs=SMALL)
    original = model.predict
    model.predict = lambda *args, **kwargs: (original(*args, **kwargs)[0].round(1), None)
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(model)


def stuck(action_space):
    """Within the observation's bounds its action never changes. Further out it does."""
    model = make_model(sb3.PPO, "MlpPolicy", make_env(VECTOR, action_space), policy_kwargs=SMALL)
    model.policy.action_net.bias.data += torch.tensor([40.0, -40.0, -40.0])
    return model


@pytest.mark.parametrize("action_space", [BOUNDS, spaces.Discrete(3)], ids=["saturated", "constant"])
def test_a_comparison_that_cannot_fail_does_not_vouch_for_a_stock_reading(action_space, monkeypatch):
    model, obs = stuck(action_space), 300 * observations(VECTOR, 50)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.relu())
    policy, expected = rebuild.extract(model), library_action(model, obs)
    assert len(np.unique(expected, axis=0)) > 1
    assert_close(policy.predict(obs)[0], expected)
    assert any("shows little" in note for note in policy.notes)


def test_inputs_are_sought_on_which_a_stock_policy_is_not_saturated():
    model = make_model(sb3.TD3, "MlpPolicy", make_env(), policy_kwargs={"net_arch": []})
    layer = model.policy.actor.mu[0]
    layer.weight.data *= 1e4
    policy = rebuild.extract(model)
    assert not is_traced(policy) and not any("shows little" in note for note in policy.notes)


def test_a_replaced_predict_that_no_comparison_can_test_is_refused():
    model = stuck(BOUNDS)
    original = model.predict
    model.predict = lambda *args, **kwargs: (original(*args, **kwargs)[0].round(1), None)
    with pytest.raises(rebuild.UnsupportedError, match="a `predict` of its own"):
        rebuild.extract(model)


@pytest.mark.parametrize("layout", ["given", "beside", "zipped"])
def test_trust_code_compares_with_the_librarys_own_vecnormalize(layout, tmp_path, monkeypatch):
    model = make_model(sb3.SAC, "MlpPolicy", make_env(clip_obs=2), policy_kwargs=SMALL)
    (path, options), name = save(model, tmp_path), "model/vecnormalize.pkl"
    if layout == "beside":
        (tmp_path / "model").mkdir()
        options.pop("vecnormalize").rename(tmp_path / name)
    elif layout == "zipped":
        with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
            archive.write(path, "run/model.zip")
            archive.write(options.pop("vecnormalize"), f"run/{name}")
        path = tmp_path / "run.zip"
    obs = observations(VECTOR)
    assert_close(
        rebuild.extract(path, trust_code=True, **options).predict(obs)[0], library_action(model, obs)
    )
    monkeypatch.setattr(VecNormalize, "_normalize_obs", lambda self, obs, running: obs - running.mean)
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(path, trust_code=True, **options)


def test_a_vecnormalize_that_does_not_pickle_is_named():
    env = make_env(clip_obs=2)
    env.log = (line for line in ())
    with pytest.raises(rebuild.UnsupportedError, match="Could not save the VecNormalize"):
        rebuild.extract(make_model(sb3.A2C, "MlpPolicy", env, policy_kwargs=SMALL))


def test_vecnormalize_is_never_forgotten(tmp_path):
    env = make_env(clip_obs=2)
    model = make_model(sb3.A2C, "MlpPolicy", env, policy_kwargs=SMALL).learn(8)
    path, options = save(model, tmp_path)
    loaded, expected = sb3.A2C.load(path), graph_of(rebuild.extract(model))
    for source, keywords in [(loaded, {}), (path, {"trust_code": True})]:
        with pytest.raises(rebuild.OptionError, match="trained under VecNormalize"):
            rebuild.extract(source, **keywords)
    assert graph_of(rebuild.extract(loaded, **options)) == expected
    assert graph_of(rebuild.extract(loaded, vecnormalize=env)) == expected
    assert "normalise each observation yourself" in rebuild.extract(model, vecnormalize=False).notes[0]
    with pytest.raises(rebuild.UnsupportedError, match="twice"):
        rebuild.extract(make_model(sb3.A2C, "MlpPolicy", VecNormalize(env)))
    with pytest.raises(rebuild.OptionError, match="do not fit"):
        rebuild.extract(make_model(sb3.A2C, "MlpPolicy", VecFrameStack(env, 2)))


OWN_MODULE = """
from stable_baselines3.common.torch_layers import FlattenExtractor

class Squaring(FlattenExtractor):
    def forward(self, x):
        return super().forward(x) ** 2
"""


def test_trust_code_imports_from_the_current_folder_and_writes_nothing_there(cli, tmp_path, monkeypatch):
    (tmp_path / "own_extractor.py").write_text(OWN_MODULE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.setattr(sys, "dont_write_bytecode", True)
        settings = SMALL | {"features_extractor_class": __import__("own_extractor").Squaring}
        model = make_model(sb3.TD3, "MlpPolicy", make_env(), policy_kwargs=settings)
        model.save("model.zip")
    del sys.modules["own_extractor"]
    assert cli("extract", "model", "--trust-code")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "model.zip", "own_extractor.py"]
    obs = observations(VECTOR)
    assert_close(rebuild.load("bundle").predict(obs)[0], library_action(model, obs))

    del sys.modules["own_extractor"]
    monkeypatch.chdir(tmp_path / "bundle")
    status, _, error = cli("extract", "../model.zip", "--trust-code")
    assert status == 1 and "needs the module own_extractor" in error


def rewritten(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, changes.get(name.split(".")[0], lambda data: data)(data))


def with_settings(**settings):
    return lambda data: json.dumps(json.loads(data) | settings)


@pytest.mark.parametrize(
    ("cls", "settings", "changes", "words"),
    [
        (sb3.A2C, {}, {"data": with_settings(policy_kwargs={"net_arch": [6, 6]})}, "no weights for"),
        (sb3.A2C, {}, {"data": with_settings(policy_kwargs={"net_arch": {"pi": [6]}})}, "failed to load"),
        (
            sb3_contrib.ARS,
            {"squash_output": False},
            {"_stable_baselines3_version": lambda _: "1.6.2"},
            "drops the tanh",
        ),
        (
            sb3.A2C,
            {"activation_fn": lambda: nn.ELU()},
            {"system_info": lambda _: "- Python: 3.7.1"},
            "bytecode of Python 3.7",
        ),
        (
            sbx.TD3,
            {},
            {"data": with_settings(policy={":serialized:": "Y2pheApub3RoaW5nCi4="})},
            "SBX failed to load",
        ),
    ],
)
def test_a_partial_load_is_an_error(cls, settings, changes, words, tmp_path):
    path, _ = save(make_model(cls, "MlpPolicy", make_env(), policy_kwargs=SMALL | settings), tmp_path)
    rewritten(path, **changes)
    with pytest.raises(rebuild.CheckpointError, match=words):
        rebuild.extract(path, trust_code=True)


def test_a_release_before_2_0_gets_the_spaces_as_they_were_saved(tmp_path, monkeypatch):
    model = make_model(sb3.A2C, "MlpPolicy", make_env(), policy_kwargs=SMALL)
    path, obs = save(model, tmp_path)[0], observations(VECTOR)
    monkeypatch.setattr(sb3, "__version__", "1.8.0")
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.vec_env.patch_gym", None)
    assert_close(rebuild.extract(path, trust_code=True).predict(obs)[0], library_action(model, obs))


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    path, _ = save(make_model(sbx.TD3, "MlpPolicy", make_env(), policy_kwargs=SMALL), tmp_path)
    monkeypatch.setitem(sys.modules, "sbx", None)
    with pytest.raises(rebuild.UnsupportedError, match=r"needs sbx.*\n.*pip install sbx-rl"):
        rebuild.extract(path, trust_code=True)


def test_trust_code_does_not_apply_to_rllib(tmp_path):
    (tmp_path / "rllib_checkpoint.json").write_text('{"type": "Algorithm", "checkpoint_version": "1.1"}')
    with pytest.raises(rebuild.OptionError, match=r"--trust-code does not apply.*\n.*--architecture"):
        rebuild.extract(tmp_path, trust_code=True)


def test_trust_code_on_a_file_without_code(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(rebuild.UnsupportedError, match="no code to trust"):
        rebuild.extract(tmp_path / "weights.pt", trust_code=True)
