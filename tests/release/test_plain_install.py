"""What works with none of the extras, and what the rest says."""

import subprocess
import sys

import pytest
import torch

import rebuild
from rebuild.packages import PACKAGES
from tests.support import jit
from tests.support.paths import PENDULUM, PENDULUM_ACTIONS

pytestmark = pytest.mark.slow

NEEDS_TORCH = "Run `pip install torch`, which is the extra `torch`."
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({list(PACKAGES)})); import rebuild.cli\n"


def run(code, folder):
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS + code], cwd=folder, capture_output=True, text=True
    )


def command(folder, *words):
    return run(f"sys.exit(rebuild.cli.main({[*map(str, words)]}))", folder)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder, policy = tmp_path_factory.mktemp("exports"), rebuild.extract(PENDULUM)
    policy.save(folder / "bundle")
    policy.export(folder / "policy.pt")
    policy.export(folder / "folder", "pytorch")
    policy.export(folder / "policy.onnx")
    jit.script(torch.nn.Linear(3, 1)).save(str(folder / "theirs.pt"))
    torch.save(torch.nn.Linear(3, 1), folder / "pickled.pt")
    return folder


def test_the_main_job(exports, tmp_path):
    for words in (
        ["extract", PENDULUM],
        ["torchscript", "bundle"],
        ["c", "bundle"],
        ["verify", "bundle", "--against", PENDULUM_ACTIONS],
        ["extract", exports / "theirs.pt", "--obs-shape", "3", "-o", "theirs"],
    ):
        assert (done := command(tmp_path, *words)).returncode == 0, done.stderr
    assert (tmp_path / "policy.torchscript.pt").read_bytes() == (exports / "policy.pt").read_bytes()


@pytest.mark.parametrize(
    "words",
    [
        "pytorch bundle",
        "pt2 bundle",
        "verify bundle policy.pt",
        "verify bundle folder",
        "verify bundle --against theirs.pt --trust-code",
        "extract theirs.pt --trust-code --obs-shape 3 -o other",
        "extract pickled.pt --trust-code --obs-shape 3 -o other",
    ],
)
def test_a_command_that_needs_torch_names_the_extra(exports, words):
    done = command(exports, *words.split())
    assert done.returncode == 1 and NEEDS_TORCH in done.stderr and "Traceback" not in done.stderr


def test_an_onnx_file_as_the_reference_names_the_extra(exports):
    done = command(exports, "verify", "bundle", "--against", "policy.onnx")
    assert done.returncode == 1 and "which is the extra `onnx`" in done.stderr


@pytest.mark.parametrize(
    "code, start",
    [
        ("rebuild.load('bundle').to_torch()", "ExportError: to_torch()"),
        (
            "import numpy; rebuild.extract(lambda x: 2 * x, example=numpy.ones((1, 3)))",
            "OptionError: Tracing a function that is not written in JAX",
        ),
    ],
)
def test_a_call_that_needs_torch_names_the_extra(exports, code, start):
    assert run(code, exports).stderr.splitlines()[-2:] == [
        f"rebuild.errors.{start} needs the package torch, which could not be imported.",
        NEEDS_TORCH,
    ]
