"""The manual's ways from a TorchScript or .pt2 file to C++, with the libtorch of the installed torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rebuild
from tests.support.paths import EXAMPLES, PENDULUM, PENDULUM_ACTIONS, ROOT

pytestmark = [pytest.mark.ci_only, pytest.mark.libtorch]

PAGE = (ROOT / "docs" / "targets" / "libtorch.md").read_text()


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(words):
    """Run the commands of the page's one `console` block that holds these words."""
    (block,) = (block for block in re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL) if words in block)
    run("sh", "-ec", re.sub(r"^\$ ", "", block, flags=re.MULTILINE))


def built(runtime):
    """CMake needs the CUDA toolkit beside a CUDA build of torch, and the compiler alone does not."""
    if torch.version.cuda is None:
        run(
            "cmake",
            "-S",
            "examples/pendulum",
            "-B",
            "build",
            f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
        )
        run("cmake", "--build", "build", "--target", f"pendulum_{runtime}")
        return Path(f"build/pendulum_{runtime}").absolute()
    shutil.copy(EXAMPLES / "pendulum" / f"with_{runtime}.cpp", "examples/pendulum/with_libtorch.cpp")
    follow("c++ -std")
    return Path("pendulum_libtorch").absolute()


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    if not (shutil.which("cmake") and shutil.which("c++")) and not os.environ.get("CI"):
        pytest.skip("needs CMake and a C++ compiler")
    shutil.copytree(EXAMPLES / "pendulum", tmp_path / "examples" / "pendulum")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CFLAGS")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    rebuild.extract(PENDULUM).export("policy.torchscript.pt")


def assert_matches_sbx_and_balances(program, file):
    recorded = np.load(PENDULUM_ACTIONS)
    observations = "\n".join(" ".join(map(str, row)) for row in recorded["obs"])
    actions = run(program, file, "--act", stdin=observations)
    np.testing.assert_allclose(np.array(actions.split(), float), recorded["action"][:, 0], rtol=0, atol=5e-5)
    assert -200 < float(run(program, file).split()[-1]) < -100
    assert run(program, file, "--show").endswith("The pendulum is upright.\n")


def test_torchscript():
    assert_matches_sbx_and_balances(built("libtorch"), "policy.torchscript.pt")


def test_pt2_through_aotinductor():
    rebuild.extract(PENDULUM).export("policy.pt2")
    follow("aoti_compile_and_package")
    assert_matches_sbx_and_balances(built("aoti"), "policy_aoti.pt2")

    call = "import torch; torch._inductor.aoti_load_package('policy_aoti.pt2')(torch.ones(1, 3).double())"
    checking = os.environ | {"AOTI_RUNTIME_CHECK_INPUTS": "1"}
    refused = subprocess.run([sys.executable, "-c", call], env=checking, capture_output=True, text=True)
    assert refused.returncode and "unmatched dtype" in refused.stderr
