"""The checks by which a policy that an AVR chip cannot hold is refused there, and never runs wrongly."""

import re
from collections.abc import Iterable

from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.writers.c.headers import filled, memory_bytes
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.program import Plan

_STACK = 320
"""Bytes for the kernels' own variables and calls, in an optimised build."""

_LAYER_SIZES = 32
"""The two structs of kernels/tiles.c, for each shape of layer. Without --gc-sections they stay in RAM."""


def limits(graph: Graph, interface: Interface, plan: Plan, examples: Iterable[Array]) -> str:
    """The `#error`s for too large a policy. In any other, every index and size fits AVR's 16-bit int."""
    weights, tests = ([array.nbytes for array in arrays] for arrays in (plan.constants.values(), examples))
    # A broadcast value takes no memory, but loops count its elements.
    values = [4 * type.size for type in graph.types.values() if not type.constant]
    arguments = (
        a.port.type.size * (4 if a.c_type in ("float", "int32_t") else 1) for a in interface.arguments
    )
    copies = (plan.constants[name].nbytes for name in plan.copies.values())
    # Unoptimised, `forward` keeps each pointer and loop counter on the stack, each argument twice, and the
    # address and the result of each read from flash.
    loops = sum(len(step.lines) - 1 for step in plan.steps)
    reads = sum(len(re.findall(r"\bstored_(?:float|int)\(", step.lines[-1])) for step in plan.steps)
    variables = 2 * (len(plan.slots) + loops + 2 * len(interface.arguments)) + 6 * reads
    memory = memory_bytes(graph, plan)
    return filled(
        "avr_limits.c",
        interface,
        largest=max(*weights, *values, memory),
        weights=sum(weights),
        data=sum(weights) + sum(tests),
        ram=memory + sum(arguments) + sum(copies) + variables + _LAYER_SIZES * len(plan.functions) + _STACK,
    )


def reach_check(interface: Interface, plan: Plan) -> str:
    """NAME_act's check that the constants lie in the first 64 KB, since only the linker knows their place."""
    error = interface.macro("ERROR_FLASH")
    checks = (
        f"    if (pgm_get_far_address({name}) + sizeof {name} > 0x10000) return {error};\n"
        for name in plan.constants
    )
    return f"#if defined(__AVR_HAVE_ELPM__) && BY_FLASH(1, 0)\n{''.join(checks)}#endif\n"
