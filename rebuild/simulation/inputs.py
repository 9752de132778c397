"""Checks that a simulation can give a policy everything that it takes."""

from collections.abc import Sequence

from rebuild.bundle import Bundle
from rebuild.controller.description import (
    BASE_ANG_VEL,
    BASE_LIN_VEL,
    BASE_QUAT,
    COMMAND,
    JOINT_POS,
    JOINT_VEL,
    Controller,
)
from rebuild.errors import OptionError, SimulationError, listed


def checked_controller(bundle: Bundle, command: Sequence[float] | None) -> Controller:
    controller = bundle.built_controller
    if controller is None:
        raise SimulationError(
            "This policy has no controller built in, so nothing says which sensors and motors it uses.",
            "Extract it with --controller FILE, giving the run's deploy.yaml or env.yaml, or a written file.",
        )
    sizes = {port.name: port.type.size for port in bundle.graph.observations}
    wanted, count = sizes.pop(COMMAND, 0), len(controller.motors or ())
    sensors = {BASE_ANG_VEL: 3, BASE_LIN_VEL: 3, BASE_QUAT: 4, JOINT_POS: count, JOINT_VEL: count}
    if others := [f"{name} ({size} numbers)" for name, size in sizes.items() if sensors.get(name) != size]:
        raise SimulationError(
            f"The policy takes {listed(others)}, which the simulation cannot compute.",
            "If that is a stock term or the command, say so under `observation` in a controller file. "
            "Otherwise write a loop of your own around `policy.predict`.",
        )
    if command is not None and not wanted:
        raise OptionError("This policy takes no command.", "Leave out --command.")
    if len(command or ()) != wanted:
        given = "none was given" if command is None else f"--command has {len(command)}"
        example = "0.5,0,0, for forward and sideways in m/s and turning in rad/s"
        advice = f"Pass, for example, --command {example if wanted == 3 else ','.join('0' * wanted)}."
        raise OptionError(f"The policy's command has {wanted} numbers, and {given}.", advice)
    return controller
