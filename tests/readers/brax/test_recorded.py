"""Files that Brax 0.14.2 saved, with its actions. They are the fuzzer's seeds too."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rebuild


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("recorded").iterdir()), ids=lambda it: it.name
)
def test_it_is_read_with_no_framework(folder, tmp_path):
    case, recorded = json.loads((folder / "case.json").read_text()), np.load(folder / "expected.npz")
    arguments = ["extract", case["checkpoint"], *case["extract_args"], "-o", str(tmp_path / "bundle")]
    script = f"import sys; from rebuild.cli import main; assert main({arguments}) == 0; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True
    )
    imported = set(done.stdout.splitlines()[-1].split())
    assert not imported & {"jax", "flax", "brax", "orbax", "torch"}
    assert ("tensorstore" in imported) == (folder.name != "pickle")
    obs = {name[4:]: recorded[name] for name in recorded if name.startswith("obs.")} or recorded["obs"]
    np.testing.assert_allclose(
        rebuild.load(tmp_path / "bundle").predict(obs)[0], recorded["action"], atol=2e-5
    )
