"""A file in the manner of older ML-Agents, whose actions are only samples."""

import numpy as np
import pytest
from onnx import TensorProto

import rebuild
from tests.support.onnx_files import File, run, weights

OBS = weights(1, 4)


def agent(path, *outputs):
    f = File(9)
    memory = f("Add", f.input("obs_0", ["batch", 4]), f.input("recurrent_in", ["batch", 4]))
    scores = f.dense(memory, 4, 3)
    draw = f("Cast", f("Multinomial", scores), to=TensorProto.FLOAT)
    known = {
        "discrete_actions": draw,
        "continuous_actions": f("Add", scores, f("RandomNormalLike", scores)),
        "scaled": f("Mul", draw, 0.5),
        "scores": scores,
    }
    given = {name: known[name] for name in outputs}
    return f.save(path, version_number=f("Identity", 2.0), recurrent_out=f("Tanh", memory), **given)


def refusal(path, **options):
    with pytest.raises(rebuild.UnsupportedError, match="is a sample") as caught:
        rebuild.extract(path, **options)
    return caught.value.advice


def test_only_advice_that_works_is_given(tmp_path):
    path = tmp_path / "policy.onnx"
    advice = refusal(agent(path, "discrete_actions"))
    assert "--head argmax" in advice and "--action-output" not in advice
    assert "--" not in refusal(agent(path, "scaled"))
    assert "--" not in refusal(agent(path, "continuous_actions", "scaled"))
    advice = refusal(agent(path, "continuous_actions", "discrete_actions"))
    assert "--action-output: discrete_actions. Pass --head argmax" in advice
    assert refusal(agent(path, "continuous_actions", "scaled", "scores"), action_output="scaled").endswith(
        "--action-output: scores."
    )
    scores = run(path, obs_0=OBS, recurrent_in=OBS * 0)["scores"]
    agent(path, "continuous_actions", "discrete_actions")
    policy = rebuild.extract(path, action_output="discrete_actions", head="argmax")
    np.testing.assert_array_equal(policy.predict(OBS)[0], scores.argmax(1, keepdims=True))


def test_verify_says_that_the_draws_were_not_compared(tmp_path, cli):
    path = agent(tmp_path / "policy.onnx", "discrete_actions")
    rebuild.extract(path, head="argmax").save("likeliest")
    status, out, _ = cli("verify", "likeliest", "--against", path)
    assert status == 0 and "an arg-max in the place of each Multinomial" in out
    assert "agrees with the file. Only its likeliest choices were compared" in out
    rebuild.extract(agent(tmp_path / "scores.onnx", "scores")).save("scores")
    status, _, err = cli("verify", "scores", "--against", path)
    assert status == 1 and "Only a bundle that was extracted with --head argmax" in err
