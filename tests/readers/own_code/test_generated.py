"""Generated scripts, each run for real and followed from its text.

REBUILD_SOURCE_SEEDS=1000 makes a long run.
"""

import os

import pytest
import torch

import rebuild
from tests.support.generated_classes import generated_script
from tests.support.own_code import assert_acts_alike, observations, run_script, true_actions, write_project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(int(os.environ.get("REBUILD_SOURCE_SEEDS", "24"))))
def test_a_generated_class_acts_as_in_python(seed, tmp_path):
    text, inputs = generated_script(seed)
    names, episode = run_script(text), observations(inputs)
    weights, source = write_project(tmp_path, text, names["net"])
    print(source)
    act = names["agent"].act if "agent" in names else lambda obs: names["net"](torch.from_numpy(obs)[None])
    expected = true_actions(act, episode)
    # A batch norm that is made and never called looks like a normaliser.
    try:
        policy = rebuild.extract(weights, source=source, head="none", no_normalize=True)
    except rebuild.UnsupportedError as refusal:
        # A comparison of float64 numbers is refused by design, since float32 could fall on its other side.
        assert "does not follow in float64" in refusal.problem
    else:
        assert_acts_alike(policy, episode, expected)
