"""`verify` on a bundle that was extracted with --accept or --act-as."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rebuild
from rebuild.policy import Policy
from tests.support.onnx_files import File, run, weights


def squashed(path, scale):
    f = File()
    return f.save(Path(path), y=f("Mul", f("Tanh", f.dense(f.input("x", [1, 4]), 4, 2)), scale))


@pytest.fixture
def save(cli, monkeypatch):
    """Writes the bundle of training.onnx, which gives three times the action of inference.onnx."""
    monkeypatch.setattr("rebuild.verify.samples._MOST_ROWS", 20)
    squashed("inference.onnx", 1.0)
    bundle = rebuild.extract(squashed("training.onnx", 3.0))._bundle
    return lambda **decisions: Policy(replace(bundle, **decisions)).save("bundle")


def test_a_bundle_that_acts_as_in_training_is_not_blamed_for_differing_from_inference(save, cli, verify):
    save(acts_as="training")
    cli("onnx", "bundle")
    status, report, error = verify("bundle", "policy.onnx", "--against", "inference.onnx")
    assert (status, report["verdict"]) == (1, "inconclusive") and "--act-as training" in error
    assert [(it["reference"], it["wrong"] > 0) for it in report["comparisons"]] == [
        ("file", True),
        ("bundle", False),
    ]
    assert verify("bundle", "policy.onnx", "--against", "training.onnx")[1]["verdict"] == "match"


def test_a_wrong_export_of_such_a_bundle_is_a_mismatch(save, verify):
    save(acts_as="training")
    rebuild.extract("inference.onnx").export("other.onnx")
    assert verify("bundle", "other.onnx", "--against", "inference.onnx")[1]["verdict"] == "mismatch"


@pytest.mark.parametrize(("source", "verdict"), [("training.onnx", "match"), ("inference.onnx", "mismatch")])
def test_a_recording_decides_for_such_a_bundle(save, verify, source, verdict):
    save(acts_as="training")
    obs = weights(8, 4)
    np.savez("log.npz", obs=obs, action=[run(source, x=x[None])["y"][0] for x in obs])
    _, report, _ = verify("bundle", "--against", "log.npz")
    assert report["verdict"] == verdict
    assert any("--act-as training" in note for note in report["notes"]) == (verdict == "mismatch")


def test_an_accepted_doubt_is_named_beside_either_verdict(save, verify):
    save(accepted=("statistics", "wrappers"))
    for file, status, words in [
        ("training.onnx", 0, "does not settle"),
        ("inference.onnx", 1, "may explain"),
    ]:
        found, report, _ = verify("bundle", "--against", file)
        assert found == status and "--accept statistics,wrappers" in report["notes"][-1]
        assert words in report["notes"][-1]
