"""`rebuild simulate`: its report, its picture and its refusals."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rebuild.simulation import picture
from rebuild.simulation.run import Simulation
from tests.support.paths import PENDULUM
from tests.support.scenes import constant, lifts, stool

WALKER = {"inputs": {"command": 3}, "stiffness": (400.0, 100.0)}
GO = ("--command", "0.5,0,0")


@pytest.fixture
def simulate(cli, monkeypatch):
    """Runs the command for half a second of simulated time."""
    monkeypatch.setattr(Simulation.run, "__defaults__", (0.5,))
    monkeypatch.delenv("MUJOCO_GL", raising=False)

    def run(*options, policy=None, text=None):
        (policy or constant(**WALKER)).save("bundle")
        Path("scene.xml").write_text(text or stool())
        return cli("simulate", "bundle", "scene.xml", *options)

    return run


@pytest.fixture
def no_drawing(monkeypatch):
    def draw(simulation, trials, scene, target):
        target.write_text("drawn")
        return trials[0]

    monkeypatch.setattr(picture, "draw", draw)


def rows(printed):
    return [" ".join(line.split()) for line in printed.splitlines()]


def fresh_process(prelude, *options, **environment):
    constant(period=0.5).save("bundle")
    Path("scene.xml").write_text(lifts())
    code = f"import sys; {prelude}; from rebuild.cli import run; sys.exit(run())"
    command = [sys.executable, "-c", code, "simulate", "bundle", "scene.xml", *options]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_the_report(simulate):
    status, printed, _ = simulate("--command", "-0.5,0,-1e-1")
    assert status == 0 and sorted(os.listdir()) == ["bundle", "scene.xml"]
    assert {
        "Motors 2, found by joint name",
        "command -0.50 0.00 -0.10",
        *(f"from {heading} degrees 0.00 0.00 0.00 stayed up for 0.5 s" for heading in (0, 120, 240)),
    } <= set(rows(printed))


def test_a_robot_that_stands_still_is_remarked_on(simulate):
    assert "less than half the commanded speed" in simulate("--command", "0,0.5,0")[1]
    assert "less than half" not in simulate("--command", "0,0,0")[1]


def test_a_fall_has_status_1(simulate):
    status, printed, error = simulate("--command", "7", policy=constant([0.4, 0], inputs={"command": 1}))
    assert status == 1 and "fell from 3 of 3 headings" in error
    assert "Command 7" in rows(printed) and printed.count("FELL after 0.") == 3


@pytest.mark.parametrize(
    ("options", "inputs", "words"),
    [
        ((), {"command": 3}, "has 3 numbers, and none was given.\nPass, for example, --command 0.5,0,0"),
        (GO, {"command": 2}, "has 2 numbers, and --command has 3.\nPass, for example, --command 0,0."),
        (GO, {}, "takes no command"),
        (("--command", "1,nan,0"), {"command": 3}, "not a list of finite numbers"),
        (("--command", "fast"), {"command": 3}, "not a list of finite numbers"),
        ((), {"height_scan": 187}, "takes height_scan (187 numbers), which the simulation cannot compute"),
        ((), {"base_lin_vel": 2}, "takes base_lin_vel (2 numbers)"),
    ],
)
def test_inputs_that_do_not_fit(simulate, options, inputs, words):
    status, printed, error = simulate(*options, "--picture", "walk.png", policy=constant(inputs=inputs))
    assert status and not printed and words in error
    assert sorted(os.listdir()) == ["bundle", "scene.xml"]


def test_a_policy_with_no_controller(cli):
    status, _, error = cli("simulate", PENDULUM, "scene.xml")
    assert status == 1 and "no controller built in" in error and "--controller FILE" in error


@pytest.mark.parametrize(
    ("text", "words"), [("<mujoco", "XML"), ('<mujoco><include file="robot.xml"/></mujoco>', "robot.xml")]
)
def test_a_scene_that_does_not_load(simulate, text, words):
    status, _, error = simulate(*GO, text=text)
    assert status == 1 and "MuJoCo cannot load scene.xml" in error and words in error
    assert sorted(os.listdir()) == ["bundle", "scene.xml"]


def test_a_scene_that_is_not_there(simulate, cli):
    simulate()
    assert "other.xml is not a file" in cli("simulate", "bundle", "other.xml", *GO)[2]


@pytest.mark.slow
def test_the_picture_shows_the_fall(simulate):
    status, printed, error = simulate(*GO, "--picture", "walk.png", policy=constant([0.4, 0], **WALKER))
    if "needs OpenGL" in error and not os.environ.get("CI"):
        pytest.skip("MuJoCo cannot draw here")
    assert status == 1 and "Wrote walk.png: the end of the run from 0 degrees" in rows(printed)
    frames = np.split(np.asarray(Image.open("walk.png").convert("L"), float)[30:], 6, axis=1)
    assert frames[0].shape == (210, 200) and np.abs(frames[0] - frames[-1]).mean() > 1
    assert picture.VERSIONED_STAMP.encode() in Path("walk.png").read_bytes()[:200]


def test_with_no_opengl_nothing_is_written(simulate, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "vulkan")
    status, _, error = simulate(*GO, "--picture", "walk.png")
    assert status == 1 and "--picture needs OpenGL" in error and "MUJOCO_GL: vulkan" in error
    assert sorted(os.listdir()) == ["bundle", "scene.xml"]


def test_a_strangers_picture_needs_force(simulate, no_drawing):
    Path("walk.png").write_text("a photo")
    status, _, error = simulate(*GO, "--picture", "walk.png")
    assert status == 1 and "another path with --picture, or pass --force" in error
    assert Path("walk.png").read_text() == "a photo"
    assert simulate(*GO, "--picture", "walk.png", "--force")[0] == 0
    assert Path("walk.png").read_text() == "drawn"


@pytest.mark.parametrize(
    ("name", "words"),
    [("scene.xml", "is an input"), ("maps/floor.png", "a file that the scene reads"), ("walk.jpg", ".png")],
)
def test_where_no_picture_goes_even_by_force(simulate, no_drawing, name, words):
    Path("maps").mkdir()
    Image.new("RGB", (2, 2)).save("maps/floor.png")
    texture = '<compiler texturedir="maps"/><asset><texture type="2d" file="floor.png"/></asset><option'
    status, _, error = simulate(*GO, "--picture", name, "--force", text=stool().replace("<option", texture))
    assert status == 1 and words in error
    assert not Path(name).exists() or Path(name).read_bytes() != b"drawn"


@pytest.mark.parametrize(("package", "options"), [("mujoco", ()), ("PIL", ("--picture", "walk.png"))])
def test_a_missing_package_names_the_extra(cli, package, options):
    done = fresh_process(f"sys.modules[{package!r}] = None", *options)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"needs the package {package}" in done.stderr and "the extra `mujoco`" in done.stderr


def test_only_a_picture_needs_opengl(cli):
    done = fresh_process("sys.modules.update(OpenGL=None, glfw=None, PIL=None)", MUJOCO_GL="vulkan")
    assert done.returncode == 0 and "ran for 10 s" in done.stdout
