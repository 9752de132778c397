"""--sample for Stable-Baselines3 and SBX against their own draws, and through each target."""

import ctypes
import json
import runpy

import numpy as np
import pytest
import sb3_contrib as contrib
import sbx
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

import rebuild
from rebuild import OptionError
from tests.support import jit
from tests.support.baselines import BOUNDS, VECTOR, assert_same, make_env, make_model, observations, save
from tests.support.c_builds import STRICT, run
from tests.support.exports import is_traced, runners
from tests.support.paths import PENDULUM
from tests.support.sampling import DRAWS, assert_same_distribution, assert_samples_like, repeated

pytestmark = pytest.mark.slow

CHOICE, CHOICES, BITS = spaces.Discrete(4), spaces.MultiDiscrete([3, 3, 2]), spaces.MultiBinary(3)
OBS = observations(VECTOR)[1] / 3


class Sine(FlattenExtractor):
    def forward(self, observations):
        return observations.sin()


def model_of(cls, space, **settings):
    policy = "MlpLstmPolicy" if cls is contrib.RecurrentPPO else "MlpPolicy"
    return make_model(cls, policy, make_env(VECTOR, space), **settings)


@pytest.mark.parametrize(
    "cls, space",
    [
        *((cls, space) for cls in (sb3.PPO, sbx.PPO) for space in (BOUNDS, CHOICE, CHOICES, BITS)),
        *((cls, BOUNDS) for cls in (sb3.SAC, contrib.TQC, contrib.RecurrentPPO, sbx.SAC)),
    ],
)
def test_the_distribution_is_the_librarys(tmp_path, cls, space):
    model = model_of(cls, space)
    policy = rebuild.extract(save(model, tmp_path)[0], sample=True)
    assert_samples_like(policy, OBS, model.predict(repeated(OBS), deterministic=False)[0])
    obs = observations(VECTOR)
    assert_same(policy.predict(obs)[0], model.predict(obs, deterministic=True)[0])
    assert list(policy.run(obs)) == ["action", *["next_state"] * (cls is contrib.RecurrentPPO)]


@pytest.mark.parametrize("cls, settings", [(sb3.PPO, {"squash_output": True}), (sb3.PPO, {}), (sb3.SAC, {})])
def test_gsde_gives_each_steps_marginal(tmp_path, cls, settings):
    model = model_of(cls, BOUNDS, use_sde=True, policy_kwargs=settings | {"net_arch": [3]})
    getattr(model.policy, "actor", model.policy).reset_noise(DRAWS)
    policy = rebuild.extract(save(model, tmp_path)[0], sample=True)
    assert_samples_like(policy, OBS, model.predict(repeated(OBS), deterministic=False)[0])
    assert any("gSDE keeps one draw" in note for note in policy.notes)


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize(
    "space, mask", [(CHOICE, [0, 1, 1, 0]), (CHOICES, [1, 0, 1, 0, 1, 1, 0, 1]), (BITS, [1, 1, 0, 1, 1, 1])]
)
def test_a_forbidden_action_is_never_drawn(space, mask, is_custom):
    settings = {"features_extractor_class": Sine} if is_custom else {}
    model, masks = model_of(contrib.MaskablePPO, space, policy_kwargs=settings), repeated(np.bool_(mask))
    policy = rebuild.extract(model, sample=True, outputs="scores")
    theirs = model.predict(repeated(OBS), deterministic=False, action_masks=masks)[0]
    assert set(map(str, assert_samples_like(policy, OBS, theirs, action_masks=masks))) <= set(
        map(str, theirs.astype(int))
    )
    pushed = policy.run(OBS, action_masks=mask, noise=np.where(mask, -100, 100))
    assert str(pushed["action"]) in set(map(str, theirs.astype(int)))
    assert_same(pushed["scores"], policy.run(OBS)["scores"])
    assert is_traced(policy) == is_custom


@pytest.mark.parametrize(
    "cls, space", [(sb3.PPO, BOUNDS), (sb3.PPO, CHOICES), (sb3.PPO, BITS), (sb3.SAC, BOUNDS)]
)
def test_a_traced_model(cls, space):
    model = model_of(cls, space, policy_kwargs={"features_extractor_class": Sine})
    policy = rebuild.extract(model, sample=True)
    assert is_traced(policy)
    assert_samples_like(policy, OBS, model.predict(repeated(OBS), deterministic=False)[0])


@pytest.mark.parametrize("cls, space", [(sbx.PPO, CHOICE), (sbx.SAC, BOUNDS)])
def test_a_traced_sbx_policy(cls, space):
    model = model_of(cls, space)
    policy = rebuild.extract(model.policy, sample=True)
    assert is_traced(policy)
    assert_samples_like(policy, OBS, model.predict(repeated(OBS), deterministic=False)[0])


@pytest.mark.parametrize("space, kind", [(BOUNDS, "normal"), (CHOICES, "gumbel"), (BITS, "logistic")])
def test_each_target_draws_its_own_noise(tmp_path, space, kind):
    model = model_of(contrib.RecurrentPPO, space)
    policy, theirs = rebuild.extract(model, sample=True), model.predict(repeated(OBS), deterministic=False)[0]
    _, port, memory = policy.describe()["inputs"]
    assert (port["name"], port["role"], port["distribution"]) == ("noise", "noise", kind)
    script, onnx, c = runners(policy, tmp_path)
    policy.export(tmp_path / "folder", "pytorch")
    policy.export(tmp_path / "policy.pt2")
    module = runpy.run_path(str(tmp_path / "folder" / "policy.py"))["load"]()
    obs, state = repeated(OBS), np.zeros((DRAWS, *memory["shape"]), np.float32)

    torch.manual_seed(0)
    for drawing in (jit.load(tmp_path / "script.pt"), module):
        noise = drawing.draw_noise(DRAWS).numpy()
        assert_same_distribution(script([obs, noise, state])[0], theirs)
    assert_same_distribution(onnx([obs, noise, state])[0], theirs)
    program = torch.export.load(tmp_path / "policy.pt2").module()
    assert_same_distribution(program(*map(torch.from_numpy, (obs, noise, state)))[0], theirs)

    run(
        "cc",
        "-std=c99",
        *STRICT,
        "-shared",
        "-fPIC",
        "policy.c",
        "-o",
        "policy.so",
        "-lm",
        cwd=tmp_path / "c",
    )
    draw, seed = ctypes.CDLL(str(tmp_path / "c" / "policy.so")).policy_draw_noise, ctypes.c_uint64(0)
    for row in noise:
        draw(ctypes.byref(seed), ctypes.c_void_p(row.ctypes.data))
    assert_same_distribution(c([obs, noise, state])[0], theirs)
    (tmp_path / "c" / "use.cpp").write_text(
        '#include "policy.hpp"\nauto draw(uint64_t s) { return rebuild::policy::Policy::draw_noise(s); }'
    )
    run("c++", "-std=c++17", *STRICT, "-c", "use.cpp", cwd=tmp_path / "c")


def test_a_key_named_noise_and_a_bundle_as_a_descriptor(tmp_path):
    space = spaces.Dict(noise=VECTOR)
    policy = rebuild.extract(make_model(sb3.PPO, "MultiInputPolicy", make_env(space)), sample=True)
    obs, noise = observations(space), np.float32(observations(BOUNDS))
    wanted = policy.run(obs, noise=noise)["action"]
    for target in runners(policy, tmp_path):
        assert_same(target([obs["noise"], noise])[0], wanted)
    policy.save(tmp_path / "b")
    again = rebuild.extract(
        tmp_path / "b" / "weights.safetensors", architecture=tmp_path / "b" / "architecture.json"
    )
    assert_same(again.run(obs, noise=noise)["action"], wanted)
    descriptor = json.loads((tmp_path / "b" / "architecture.json").read_text())
    del descriptor["inputs"][1]["distribution"]
    (tmp_path / "b" / "architecture.json").write_text(json.dumps(descriptor))
    with pytest.raises(rebuild.BundleError, match="must name a distribution"):
        rebuild.load(tmp_path / "b")


def test_a_seed_repeats_the_draws_and_scaling_comes_last():
    model = model_of(sb3.PPO, BOUNDS)
    plain, scaled = (rebuild.extract(model, sample=True, action_scale=it) for it in (None, 3))
    first = plain.predict(OBS, deterministic=False, rng=np.random.default_rng(5))[0]
    assert_same(scaled.predict(OBS, deterministic=False, rng=5)[0], 3 * first)
    assert len({plain.predict(OBS, deterministic=False)[0].tobytes() for _ in range(20)}) > 1


@pytest.mark.parametrize("is_policy", [False, True])
@pytest.mark.parametrize(
    "cls, space",
    [(sb3.DQN, CHOICE), (sb3.TD3, BOUNDS), (contrib.ARS, CHOICE), (sbx.DQN, CHOICE), (sbx.TD3, BOUNDS)],
)
def test_a_policy_with_no_distribution(cls, space, is_policy):
    model = model_of(cls, space)
    with pytest.raises(OptionError, match="no Gaussian, categorical or Bernoulli"):
        rebuild.extract(model.policy if is_policy else model, sample=True)


def test_other_refusals(tmp_path):
    with pytest.raises(OptionError, match="extract it again with --sample"):
        rebuild.extract(PENDULUM).predict([1, 0, 0], deterministic=False)
    with pytest.raises(OptionError, match="gives no distribution"):
        rebuild.extract(torch.nn.Linear(2, 2), example=torch.zeros(1, 2), sample=True)
    nodes = [
        {"op": "tanh", "name": "scores", "inputs": ["obs"]},
        {"op": "argmax", "inputs": ["obs"], "axis": 0},
    ]
    outputs = [{"name": "action"}, {"name": "scores", "value": "scores"}]
    (tmp_path / "a.json").write_text(
        json.dumps({"inputs": [{"shape": [3]}], "nodes": nodes, "outputs": outputs})
    )
    np.savez(tmp_path / "w.npz", unused=np.ones(1))
    with pytest.raises(rebuild.UnsupportedError, match="does not follow from the policy's scores"):
        rebuild.extract(tmp_path / "w.npz", architecture=tmp_path / "a.json", sample=True)
