"""`rebuild simulate`: its arguments, and its report in words."""

import contextlib
import importlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rebuild.cli.arguments import PATH, Command, extract_options, force_option, open_policy, protect_inputs
from rebuild.cli.progress import progress
from rebuild.errors import ExportError, OptionError, SimulationError
from rebuild.packages import needing_packages

if TYPE_CHECKING:
    from rebuild.simulation.run import Simulation, Trial


def _numbers(text: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        numbers = tuple(map(float, text.split(",")))
        if all(abs(number) < 3e38 for number in numbers):
            return numbers
    raise ValueError(f"{text!r} is not a list of finite numbers with commas between them, such as 0.5,0,0.")


@click.command(cls=Command)
@click.argument("path", type=PATH, metavar="BUNDLE|CHECKPOINT")
@click.argument("scene", type=PATH, metavar="SCENE.xml")
@click.option(
    "--command",
    type=_numbers,
    metavar="0.5,0,0",
    help="The policy's command. For walking: forward and sideways in m/s, and turning in rad/s.",
)
@click.option("--picture", type=PATH, metavar="FILE", help="Write a strip of frames as a PNG. Needs OpenGL.")
@extract_options
@force_option
def simulate(
    path: Path,
    scene: Path,
    command: tuple[float, ...] | None,
    picture: Path | None,
    force: bool,
    **options: Any,
) -> int:
    """Run a robot's controller in a MuJoCo scene, and report its speed or its fall.

    The policy must be extracted with --controller. It runs for 10 seconds from each of three headings. The
    status is 1 if the robot falls.
    """
    from rebuild.cli.summary import labelled

    _import_packages(picture is not None)
    from rebuild.simulation.picture import draw
    from rebuild.simulation.run import Simulation

    with progress(f"Reading {path}") as say:
        policy, _ = open_policy(path, options)
        simulation = Simulation(policy._bundle, scene, command)
        with contextlib.ExitStack() as stack:
            if picture:
                stack.enter_context(_naming_picture())
                protect_inputs([picture], path, options | {"scene": scene})
                staged = stack.enter_context(_staged_picture(picture, force, simulation))
            say(f"Simulating {scene}")
            trials = simulation.run(policy.predict)
            if picture:
                say(f"Drawing {picture}")
                shown = draw(simulation, trials, scene, staged)
    _print(simulation, trials, command)
    if picture:
        click.echo(labelled(("Wrote", [f"{picture}: the end of the run from {shown.heading} degrees"])))
    if falls := sum(trial.fall is not None for trial in trials):
        raise SimulationError(
            f"The robot fell from {falls} of {len(trials)} headings.",
            "Check the order of the joints and motors, the pose, the gains and the scales. A right "
            "controller can also fall, in a scene that differs from that of training.",
        )
    return 0


def _import_packages(draws: bool) -> None:
    """MuJoCo loads OpenGL on import unless told not to. Only the process that draws needs it."""
    chosen = os.environ.get("MUJOCO_GL")
    os.environ["MUJOCO_GL"] = "disable"
    try:
        with needing_packages(SimulationError, "`rebuild simulate`"):
            for package in ("mujoco", "PIL") if draws else ("mujoco",):
                importlib.import_module(package)
    finally:
        del os.environ["MUJOCO_GL"]
        os.environ.update({} if chosen is None else {"MUJOCO_GL": chosen})


@contextlib.contextmanager
def _naming_picture() -> Iterator[None]:
    """The refusals of an output advise -o, which this command does not have."""
    try:
        yield
    except ExportError as error:
        raise ExportError(error.problem, error.advice.replace("with -o", "with --picture")) from None


def _staged_picture(
    picture: Path, force: bool, simulation: "Simulation"
) -> contextlib.AbstractContextManager[Path]:
    from rebuild.output import staged_file

    if picture.suffix.lower() != ".png":
        raise OptionError(f"The picture is a PNG, and {picture} is not named so.", "End its name with .png.")
    # MuJoCo keeps these paths without the folder that it found them in.
    assets = {Path(os.fsdecode(name)).name for name in simulation.model.paths.split(b"\0")}
    if os.path.lexists(picture) and Path(os.path.realpath(picture)).name in assets:
        raise ExportError(f"{picture} has the name of a file that the scene reads.", "Choose another name.")
    return staged_file(picture, force)


def _print(simulation: "Simulation", trials: Sequence["Trial"], command: Sequence[float] | None) -> None:
    from rebuild.cli.summary import labelled, print_table

    is_speed = command is not None and len(command) == 3
    other = [] if is_speed or not command else [", ".join(f"{number:g}" for number in command)]
    click.echo(labelled(("Motors", [simulation.match.method]), ("Command", other)))
    rows = [["command", *_speeds(command or ()), ""]] if is_speed else []
    for trial in trials:
        end = trial.moments[-1].time
        if trial.fall:
            cells = ["", "", "", f"FELL after {end:.2f} s: {trial.fall}"]
        else:
            cells = [
                *_speeds(trial.speed.tolist()),
                f"{'stayed up' if simulation.robot.is_free else 'ran'} for {end:.3g} s",
            ]
        rows.append([f"from {trial.heading} degrees", *cells])
    print_table(["", "forward m/s", "sideways m/s", "turning rad/s", "result"], rows)
    notes = simulation.notes
    wanted = math.hypot(*command[:2]) if command and is_speed and simulation.robot.is_free else 0
    if wanted >= 0.2 and any(
        not trial.fall and math.hypot(*trial.speed[:2]) < wanted / 2 for trial in trials
    ):
        notes.append(
            "The robot moved at less than half the commanded speed. Check the command's scale and the gains, "
            "and that training had such a command."
        )
    if notes:
        click.echo(labelled(("Notes", [f"- {note}" for note in notes])))


def _speeds(numbers: Sequence[float]) -> list[str]:
    return [f"{round(number, 2) + 0.0:5.2f}" for number in numbers]  # The sum turns -0.0 into 0.0.
