"""Chooses the frames of a picture, and finds a kind of OpenGL that draws them."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rebuild.errors import SimulationError
from rebuild.output import VERSIONED_STAMP
from rebuild.simulation.run import Simulation, Trial

_FRAMES, _SECONDS_APART = 6, 0.1


def draw(simulation: Simulation, trials: Sequence[Trial], scene: Path, target: Path) -> Trial:
    """Writes the last moments of the first trial with a fall, or else of the first, and gives that trial."""
    trial = next((trial for trial in trials if trial.fall), trials[0])
    stride = min(round(_SECONDS_APART / simulation.period), (len(trial.moments) - 1) // (_FRAMES - 1))
    moments = trial.moments[:: -max(stride, 1)][:_FRAMES][::-1]
    job = {
        "scene": str(scene),
        "target": str(target),
        "stamp": VERSIONED_STAMP,
        "base": simulation.robot.base,
        "heading": math.degrees(moments[0].place[2]),
        "frames": [(moment.time, moment.qpos.tolist()) for moment in moments],
    }
    failures = []
    for backend in _backends():
        # MuJoCo settles on a backend when it is imported, and one that fails can take the process with it.
        result = subprocess.run(
            [sys.executable, str(Path(__file__).with_name("render.py"))],
            input=json.dumps(job).encode(),
            env=os.environ | {"MUJOCO_GL": backend},
            capture_output=True,
        )
        if result.returncode == 0:
            return trial
        said = result.stderr.decode(errors="replace").strip().splitlines() or [f"status {result.returncode}"]
        failures.append(f"{backend or 'the default'}: {said[-1][:200]}")
    raise SimulationError(
        f"--picture needs OpenGL, and MuJoCo could not draw with it ({'; '.join(failures)}).",
        "Leave out --picture, or unset MUJOCO_GL if it is set. On Linux with no display, install OSMesa: "
        "`apt install libosmesa6`.",
    )


def _backends() -> list[str]:
    if chosen := os.environ.get("MUJOCO_GL"):
        return [chosen]
    if not sys.platform.startswith("linux"):
        return [""]
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return ["glfw", "egl", "osmesa"] if has_display else ["egl", "osmesa"]
