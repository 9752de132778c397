import pytest

from tests.support import c_builds
from tests.support.kernel_policies import POLICIES


class _Folders(dict):
    def __init__(self, root):
        self._root = root

    def __missing__(self, name):
        self[name] = c_builds.written(POLICIES[name](), self._root / name)
        return self[name]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The C of each of the `POLICIES`, written when it is first needed. No test may change it."""
    return _Folders(tmp_path_factory.mktemp("c"))
