"""Files from older releases, against the actions that those gave. Each case.json has the versions."""

import json
from pathlib import Path

import numpy as np
import pytest

import rebuild
from tests.support.baselines import assert_same

CASES = Path(__file__).with_name("old_releases")


@pytest.mark.parametrize("case", sorted(CASES.iterdir()), ids=lambda path: path.name)
def test_the_recorded_actions(case):
    statistics = json.loads((case / "case.json").read_text())["extract_args"][1:]
    policy = rebuild.extract(
        case / "model.zip",
        vecnormalize=case / statistics[0] if statistics else None,
        act_as="inference" if case.name == "sbx-v0-12-ppo-box" else None,
    )
    recorded = dict(np.load(case / "expected.npz"))
    expected = recorded.pop("action")
    obs = recorded.get("obs", {name.removeprefix("obs."): array for name, array in recorded.items()})
    assert_same(policy.predict(obs)[0], expected)


@pytest.mark.parametrize(
    "case, words",
    [
        ("sb3-v1-6-ars-mlp-no-squash", "applied tanh even with squash_output off"),
        ("sb3-v1-8-ppo-squash-without-gsde", "actions can leave their bounds"),
    ],
)
def test_a_quirk_of_the_release_gets_a_note(case, words):
    assert words in " ".join(rebuild.extract(CASES / case / "model.zip").notes)
