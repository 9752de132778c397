import pytest

from tests.support.robots import Case


@pytest.fixture
def case(tmp_path):
    return lambda name: Case(name, tmp_path)
