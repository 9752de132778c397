"""Wrong arguments to the Python API."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rebuild
from tests.support.paths import PENDULUM

MASKED = Path(__file__).with_name("format_1") / "sb3_maskable_ppo_multidiscrete"


@pytest.mark.parametrize(
    "name, value",
    [
        ("trust_code", "false"),
        ("no_vecnormalize", "false"),
        ("channels_last", 1),
        ("vecnormalize", 3),
        ("outputs", [1]),
        ("agents", 0),
        ("agents", True),
        ("obs_shape", "3,84,84"),
        ("obs_shape", 3),
        ("group", 0),
    ],
)
def test_an_option_of_the_wrong_kind(name, value):
    with pytest.raises(rebuild.OptionError, match=f"{name} must be"):
        rebuild.extract(PENDULUM, **{name: value})


@pytest.mark.parametrize("format, setting", [("c", {"opset": 9}), ("onnx", {"name": "arm"})])
def test_a_setting_of_another_format(format, setting, tmp_path):
    with pytest.raises(rebuild.OptionError, match=f"does not apply to the {format} format"):
        rebuild.extract(PENDULUM).export(tmp_path / "out", format, **setting)


@pytest.mark.parametrize("forbidden", [-np.inf, np.nan, 0.5])
def test_a_mask_holds_only_truth_values(forbidden):
    policy, recorded = rebuild.load(MASKED), np.load(MASKED / "expected.npz")
    obs, mask = recorded["obs"], recorded["action_mask"]
    np.testing.assert_array_equal(policy.predict(obs, action_masks=mask * 1.0)[0], recorded["action"])
    with pytest.raises(rebuild.InputError, match="True and False"):
        policy.predict(obs, action_masks=np.where(mask, 0, forbidden))


@pytest.mark.parametrize("opener", [rebuild.load, rebuild.extract])
def test_a_name_too_long_for_the_file_system(opener):
    with pytest.raises(rebuild.RebuildError, match="xxx"):
        opener("x" * 5000)


def test_a_vecnormalize_object_with_a_checkpoint():
    with pytest.raises(rebuild.OptionError, match="goes with a live model"):
        rebuild.extract(PENDULUM, vecnormalize=SimpleNamespace(normalize_obs=abs))
