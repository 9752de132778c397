import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import rebuild
from tests.support.onnx_files import File, run
from tests.support.paths import PENDULUM, ROOT
from tests.support.robots import RECORDED, Case

OBS = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
CLIP = {"head": "clip", "action_low": [-1, 0, -2], "action_high": 0.5}
HEADS = [
    ({"head": "argmax"}, lambda x: x.argmax(1), {"type": "discrete", "n": 3}),
    ({"head": "tanh"}, np.tanh, {"type": "box", "low": -1, "high": 1}),
    (CLIP, lambda x: x.clip([-1, 0, -2], 0.5), {"type": "box", "low": [-1, 0, -2], "high": 0.5}),
    ({"head": "none"}, lambda x: x, {"type": "box"}),
    ({"head": "tanh", "action_scale": 2}, lambda x: 2 * np.tanh(x), {"type": "box", "low": -2, "high": 2}),
]


def network(path, end=lambda f, y: y, width=3):
    f = File()
    return f.save(path, y=end(f, f.dense(f.input("x", ["batch", 4]), 4, width)))


def shaped(*shape):
    return lambda f, y: f("Reshape", y, np.array([-1, *shape]))


def said(policy):
    return " ".join([policy.describe()["not_seen"], *policy.notes])


@pytest.fixture
def scores(tmp_path):
    return network(tmp_path / "scores.onnx")


@pytest.mark.parametrize("options, step, space", HEADS)
def test_each_head_and_its_verification(scores, cli, options, step, space):
    policy = rebuild.extract(scores, **options)
    np.testing.assert_allclose(policy.predict(OBS)[0], step(run(scores, x=OBS)["y"]), atol=1e-5)
    assert json.loads(json.dumps(policy.describe()["outputs"][0]["space"])) == space
    assert len(policy.describe()["built_in"]) > 1
    policy.save("bundle")
    status, printed, _ = cli("verify", "bundle", "--against", scores)
    assert (status, "--head" in printed) == (0, options["head"] != "none")


def test_each_bare_source_names_the_option_until_it_is_given(scores, tmp_path):
    net = nn.Sequential(nn.Linear(4, 3))
    torch.save(net, tmp_path / "whole.pt")
    sources = [(scores, {}), (tmp_path / "whole.pt", {}), (net, {"example": OBS[:1]})]
    for source, options in [*sources, described(tmp_path)]:
        assert said(rebuild.extract(source, **options)).count("--head") == 1
        chosen = rebuild.extract(source, head="argmax", **options)
        assert "--head" not in said(chosen) and chosen.predict(OBS)[0].dtype == np.int64
    assert "--head" not in said(rebuild.extract(PENDULUM))


def described(folder, outputs=("action",)):
    np.savez(folder / "w.npz", **{"pi.weight": OBS[:3], "pi.bias": OBS[3, :3]})
    descriptor = {
        "inputs": [{"name": "obs", "shape": [4]}],
        "nodes": [{"op": "linear", "layer": "pi", "name": "y"}],
        "outputs": [{"name": name, "value": "y"} for name in outputs],
        "provenance": {"library": "RLlib", "algorithm": "custom"},
    }
    (folder / "net.json").write_text(json.dumps(descriptor))
    return folder / "w.npz", {"architecture": folder / "net.json"}


def test_noise_comes_before_the_head_and_other_outputs_stay(tmp_path):
    weights, options = described(tmp_path, ("action", "scores"))
    noise = np.random.default_rng(1).gumbel(size=(32, 3))
    got = rebuild.extract(weights, head="argmax", sample=True, **options).run(OBS, noise=noise)
    np.testing.assert_allclose(got["scores"], OBS @ OBS[:3].T + OBS[3, :3], atol=1e-5)
    np.testing.assert_array_equal(got["action"], (got["scores"] + noise).argmax(1))


def test_the_state_and_the_frames_are_kept():
    def step(obs, state):
        return obs[:, :3] - obs[:, 1:] + state, state + obs[:, :3]

    options = {"example": torch.zeros(1, 4), "state": torch.zeros(1, 3)}
    options |= {"frame_stack": 2, "stacked_by": "VecFrameStack"}
    bare, headed = (rebuild.extract(step, head=head, **options) for head in (None, "argmax"))
    state = None
    for obs in OBS[:4, :2]:
        (result, wanted), (action, state) = bare.predict(obs, state), headed.predict(obs, state)
        assert action == result.argmax() and np.array_equal(state, wanted)


def test_axes_of_size_one_and_a_reference_that_has_chosen(tmp_path, cli):
    policy = rebuild.extract(network(tmp_path / "column.onnx", shaped(1, 3, 1)), head="argmax")
    assert policy.predict(OBS)[0].shape == (32,)
    policy.save("bundle")
    chosen = network(tmp_path / "chosen.onnx", lambda f, y: f("ArgMax", y, axis=1))
    assert cli("verify", "bundle", "--against", chosen)[0] == 0
    other = network(tmp_path / "other.onnx", lambda f, y: f("Neg", y))
    assert cli("verify", "bundle", "--against", other)[0] == 1


def as_floats(f, y):
    indices = f("Concat", f("ArgMax", y, axis=1), f("ArgMax", f("Neg", y), axis=1), axis=1)
    return f("Cast", indices, to=onnx.TensorProto.FLOAT)


def test_a_choice_is_not_chosen_again(tmp_path):
    dqn = ROOT / "tests/readers/rllib/fixtures/dqn-dueling.zip"
    for source in (dqn, network(tmp_path / "floats.onnx", as_floats)):
        wanted = rebuild.extract(source).describe()["fingerprint"]
        assert rebuild.extract(source, head="argmax").describe()["fingerprint"] == wanted
        with pytest.raises(rebuild.OptionError, match="does not apply to a discrete action"):
            rebuild.extract(source, head="tanh")


@pytest.mark.parametrize(
    "end, width, options, words",
    [
        (shaped(2, 3), 6, {"head": "argmax"}, "one row of scores"),
        (shaped(1), 1, {"head": "argmax"}, "at least two scores"),
        (shaped(3), 3, {"head": "softmax"}, "takes argmax, tanh, clip or none"),
        (shaped(3), 3, {"head": "clip", "action_low": 0}, "needs the bounds"),
        (shaped(3), 3, CLIP | {"action_low": 0.5}, "must be below"),
        (shaped(3), 3, CLIP | {"action_low": [0, 0]}, r"has the shape \[2\]"),
        (shaped(3), 3, CLIP | {"head": "tanh"}, "--action-low does not apply"),
        (shaped(3), 3, {"head": "argmax", "sample": True}, "no distribution"),
        (lambda f, y: f("Mul", f("Tanh", y), 2.0), 3, {"head": "tanh"}, "(?s)second time.*--accept output"),
    ],
)
def test_refusals(tmp_path, end, width, options, words):
    with pytest.raises(rebuild.OptionError, match=words):
        rebuild.extract(network(tmp_path / "net.onnx", end, width), **options)


@pytest.mark.parametrize("options", [{"head": "tanh"}, {"head": "argmax"}, CLIP])
def test_a_librarys_action_is_final(options):
    with pytest.raises(rebuild.OptionError, match="final: the policy has SBX's own last step"):
        rebuild.extract(PENDULUM, **options)


def test_a_bundles_own_head_is_final(scores, tmp_path):
    rebuild.extract(scores, **CLIP).save(saved := tmp_path / "bundle")
    with pytest.raises(rebuild.OptionError, match="an earlier --head"):
        rebuild.extract(saved / "weights.safetensors", architecture=saved / "architecture.json", head="tanh")


def test_a_librarys_unbounded_action_can_be_clipped(tmp_path):
    robot = Case("rsl_rl-2.3.3-student-crelu", tmp_path)
    robot.recorded["action"] = robot.recorded["action"].clip(-0.1, 0.1)
    robot.check(robot.extract(head="clip", action_low=-0.1, action_high=0.1))
    with pytest.raises(rebuild.OptionError, match="rsl_rl's own last step"):
        rebuild.extract(RECORDED / "rsl_rl-2.3.3-student-crelu", head="tanh")


def two_draws(f, y):
    draws = f("Concat", f("Multinomial", y), f("Multinomial", f("Neg", y)), axis=1)
    return f("Cast", draws, to=onnx.TensorProto.FLOAT)


def test_each_draw_of_an_onnx_file_becomes_the_likeliest(scores, tmp_path, cli):
    path, y = network(tmp_path / "draws.onnx", two_draws), run(scores, x=OBS)["y"]
    with pytest.raises(rebuild.UnsupportedError, match="Pass --head argmax"):
        rebuild.extract(path)
    policy = rebuild.extract(path, head="argmax")
    np.testing.assert_array_equal(policy.predict(OBS)[0], np.stack([y.argmax(1), y.argmin(1)], 1))
    assert policy.describe()["outputs"][0]["space"]["nvec"] == [3, 3]
    policy.save("bundle")
    assert cli("verify", "bundle", "--against", path)[0] == 0


@pytest.mark.parametrize(
    "end, words",
    [
        (lambda f, y: f("Multinomial", y, sample_size=2), "is a sample"),
        (lambda f, y: f("Multinomial", f("Add", y, f("RandomNormalLike", y))), "is a sample"),
        (lambda f, y: f.dense(two_draws(f, y), 2, 3), "is computed from samples"),
    ],
)
def test_other_samples_stay_refused(tmp_path, end, words):
    with pytest.raises(rebuild.UnsupportedError, match=words) as refusal:
        rebuild.extract(network(tmp_path / "net.onnx", end), head="argmax")
    assert "--head" not in refusal.value.advice
