import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

import rebuild
from tests.support.paths import EXAMPLES, PENDULUM_ACTIONS

pytestmark = pytest.mark.ci_only


def run(*command, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_cpp_example_matches_sbx_and_balances_the_pendulum(tmp_path):
    if not (shutil.which("cmake") and shutil.which("c++")) and not os.environ.get("CI"):
        pytest.skip("needs CMake and a C++ compiler")
    exported, build = tmp_path / "policy.torchscript.pt", tmp_path / "build"
    rebuild.extract(EXAMPLES / "sbx_td3.zip").export(exported)
    run(
        "cmake",
        "-S",
        EXAMPLES / "pendulum",
        "-B",
        build,
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
    )
    run("cmake", "--build", build, "--target", "pendulum_libtorch")

    recorded = np.load(PENDULUM_ACTIONS)
    observations = "\n".join(" ".join(map(str, row)) for row in recorded["obs"])
    actions = run(build / "pendulum_libtorch", exported, "--act", stdin=observations)
    np.testing.assert_allclose(np.array(actions.split(), float), recorded["action"][:, 0], rtol=0, atol=5e-5)
    assert -200 < float(run(build / "pendulum_libtorch", exported).split()[-1]) < -100
