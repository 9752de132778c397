import pytest

from rebuild.simulation.run import Simulation


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    """Puts a policy into a scene that is given as text. MuJoCo must leave no log in the current folder."""
    monkeypatch.chdir(tmp_path)

    def make(policy, text, command=None):
        (tmp_path / "scene.xml").write_text(text)
        return Simulation(policy._bundle, tmp_path / "scene.xml", command)

    yield make
    assert not list(tmp_path.glob("MUJOCO_LOG*"))


@pytest.fixture
def settled(simulation):
    """The simulation after a run that is long enough for the lifts to come to rest."""

    def run(policy, text):
        made = simulation(policy, text)
        made.run(policy.predict, seconds=1.2)
        return made

    return run
