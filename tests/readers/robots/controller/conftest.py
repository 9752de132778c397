import pytest

from tests.support.controllers import Robot


@pytest.fixture
def robot(tmp_path):
    return lambda name: Robot(name, tmp_path)
