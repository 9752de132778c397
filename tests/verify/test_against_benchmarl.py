"""`verify --against` for BenchMARL experiments."""

from pathlib import Path

import pytest
import torch
from torchrl.envs import ObservationNorm

import rebuild
from tests.readers.benchmarl import oracle
from tests.readers.benchmarl.toy import BOUNDS, Toy

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).with_name("fixtures")


class Normalised(Toy):
    def get_env_transforms(self, env):
        return [ObservationNorm(torch.arange(6.0), 0.5, in_keys=[("team", "observation")])]


@pytest.mark.parametrize("masked", [False, True])
def test_a_tasks_transforms_are_applied_whether_or_not_the_bundle_has_them(verify, tmp_path, masked):
    name = "iql" if masked else "ippo"
    experiment = oracle.train(tmp_path, Normalised(masked=masked), oracle.algorithm(name), oracle.mlp())
    checkpoint = oracle.checkpoint_of(experiment)
    rebuild.extract(experiment).save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert status == 0 and "ObservationNorm" in report["reference_description"]

    rebuild.extract(checkpoint, accept="wrappers", **{} if masked else BOUNDS).save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert report["verdict"] == "mismatch" and any("task's transforms" in note for note in report["notes"])


def test_agrees_with_a_recurrent_benchmarl_policy(verify):
    checkpoint = FIXTURES / "gru/checkpoints/checkpoint_24.pt"
    rebuild.extract(checkpoint).save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert status == 0 and "benchmarl" in report["reference_description"]


def test_finds_the_group_that_the_bundle_came_from(verify):
    checkpoint = FIXTURES / "two_groups/checkpoints/checkpoint_24.pt"
    rebuild.extract(checkpoint, group="listener").save("bundle")
    status, report, _ = verify("bundle", "--against", checkpoint, "--trust-code")
    assert status == 0 and "'listener'" in report["reference_description"]
    status, _, err = verify("bundle", "--against", checkpoint, "--trust-code", "--group", "nobody")
    assert status == 1 and "speaker, listener" in err
