"""Bundles of format 1, which every later release must open and act on as recorded. Never change them.

The actions are those of the real libraries. For `every_op` and `top_k_take_along`, the results are torch's.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import rebuild
from rebuild.graph import ops

BUNDLES = sorted(Path(__file__).with_name("format_1").iterdir())


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda path: path.name)
def test_the_recorded_results(folder):
    policy, recorded, state = rebuild.load(folder), dict(np.load(folder / "expected.npz")), None
    for row in range(len(recorded["action"])):
        step = {name: array[row] for name, array in recorded.items()}
        entries = {
            name.removeprefix("obs."): step.pop(name) for name in list(step) if name.startswith("obs.")
        }
        obs = entries or step.pop("obs")
        results = policy.run(
            obs, state, *(step.pop(it, None) for it in ("episode_start", "action_mask", "noise"))
        )
        state = results.pop("next_state", None)
        assert list(results) == list(step)
        for name, result in results.items():
            tolerance = 5e-5 * max(1, np.abs(recorded[name]).max()) * (result.dtype.kind == "f")
            np.testing.assert_allclose(result, step[name], rtol=0, atol=tolerance, strict=True, err_msg=name)


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda path: path.name)
def test_nothing_is_lost_on_opening(folder, tmp_path):
    rebuild.load(folder).save(tmp_path / "again")
    old, new = (json.loads((path / "architecture.json").read_text()) for path in (folder, tmp_path / "again"))
    assert new == old


def test_the_key_that_was_marked_to_keep_its_name_in_onnx(tmp_path):
    folder = BUNDLES[0].with_name("brax_ppo_dict_state")
    assert '"unprefixed": true' in (folder / "architecture.json").read_text()
    as_descriptor = rebuild.extract(folder / "weights.safetensors", architecture=folder / "architecture.json")
    for policy in (rebuild.load(folder), as_descriptor):
        policy.export(tmp_path / "policy.onnx")
        assert "state" in [port.name for port in onnx.load(tmp_path / "policy.onnx").graph.input]


@pytest.mark.parametrize(
    "name, fingerprint",
    [
        ("every_op", "7f8356ae27d2436d932a99d413514f7ab68e278394d98189f2aab662d69fe318"),
        ("brax_ppo_dict_state", "34be497930ea8f102ae3008c7fecbb6012b7402d20caaeaea3c5ecc3e64930eb"),
    ],
)
def test_the_fingerprint_by_which_verify_knows_an_earlier_export(name, fingerprint):
    assert rebuild.load(BUNDLES[0].with_name(name)).describe()["fingerprint"] == fingerprint


def test_together_they_use_every_op():
    descriptors = (json.loads((folder / "architecture.json").read_text()) for folder in BUNDLES)
    assert {node["op"] for descriptor in descriptors for node in descriptor["nodes"]} == set(ops.OPS)
