import pytest

from tests.support import c_builds


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The C of `every_op`, `typical` and `tuned`, which no test may change."""
    root = tmp_path_factory.mktemp("c")
    return {
        name: c_builds.written(getattr(c_builds, name)(), root / name)
        for name in ("every_op", "typical", "tuned")
    }
