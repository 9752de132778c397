import gc
import os
from importlib.metadata import version

# Set before any library is imported: tests run side by side, on small networks.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# JAX spends most of its time compiling tiny programs. Together these two flags halve that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
if version("jaxlib").startswith("0.10."):  # Later ones abort on the second.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# One vector width compiles in a quarter of the time. tests/writers/c builds the others.
os.environ["CFLAGS"] = "-O1 -DREBUILD_NO_DISPATCH"

import pytest
from hypothesis import HealthCheck, settings

from rebuild.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """The libraries and their caches come to millions of objects. Frozen, they are passed over by the
    garbage collector, and by each live extraction's search for what holds its module."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def tmp_path(tmp_path):
    """A folder in a repository of its own, at whose root the search for a nearby source stops. That search
    would otherwise read what every other test has left behind."""
    (tmp_path / ".git").mkdir()
    (folder := tmp_path / "work").mkdir()
    return folder


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
