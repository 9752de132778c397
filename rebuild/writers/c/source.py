"""Writes NAME.c."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.writers.c import avr, library, literals
from rebuild.writers.c.batch import Batch
from rebuild.writers.c.headers import filled
from rebuild.writers.c.interface import Function, Interface
from rebuild.writers.c.literals import either
from rebuild.writers.c.program import Plan, Plans, body
from rebuild.writers.c.self_test import SelfTest
from rebuild.writers.c.slots import Slot

Define = Callable[[Mapping[str, Array], Mapping[str, Array]], str]
"""Writes the C for some constants, given those and all that are compiled with them."""

_MOST_INLINED_STEPS = 120
_FAST_MATH_ADVICE = (
    "With -ffast-math, -Ofast, /fp:fast or a part of them, a NaN could become an action. Build {name}.c with "
    "-fno-fast-math after the other flags, or with /fp:precise. Your own files can keep their flags."
)
_DRAWS: dict[str | None, str] = {
    "normal": "sqrtf(-2.0f * logf(u)) * cosf(6.2831853f * next_uniform(seed))",
    "gumbel": "-logf(-logf(u))",
    "logistic": "logf(u / (1.0f - u))",
}


def c_source(
    graph: Graph,
    interface: Interface,
    plans: Plans,
    batch: Batch,
    self_test: SelfTest | None,
    export_id: str,
    define: Define = literals.definitions,
) -> str:
    noise = graph.noise
    draw_noise = filled("draw_noise.c", interface, from_uniform=_DRAWS[noise.distribution]) if noise else ""
    network = _network(interface, plans, batch)
    functions = [f for f in interface.functions() if self_test or not f.name.endswith("_self_test")]
    return filled(
        "policy.c",
        interface,
        export_id=export_id,
        fast_math=filled("fast_math.c", interface, advice=_FAST_MATH_ADVICE.format(name=interface.name)),
        vector_network=network.for_vectors,
        network=network.for_any_chip,
        parameters=interface.parameters(private=True),
        arguments=interface.private_arguments(),
        prelude=library.file_text("kernels/prelude.h"),
        flash=library.file_text("kernels/flash.h"),
        avr_limits=avr.limits(graph, interface, plans.plain, self_test.data.values() if self_test else ()),
        reach_check=avr.reach_check(interface, plans.plain),
        is_long=literals.by_vectors(*(int(len(plan.steps) > _MOST_INLINED_STEPS) for plan in plans)),
        renames="".join(f"#define {name} WITH_LANES({name}, LANES)\n" for name in network.names),
        constants=for_constants(plans, define),
        reset="memset(p->state, 0, sizeof p->state);" if graph.state else "(void)p;",
        draw_noise=draw_noise,
        self_test=self_test.code if self_test else "",
        plain_functions="".join(map(_plain_function, functions)),
        act_batch=_act_batch(graph, interface, batch),
    )


def for_constants(plans: Plans, write: Define) -> str:
    """What `write` makes of the constants of both passes, and then of those that only one has."""
    vector, plain = plans.vector.constants, plans.plain.constants
    shared = {name: array for name, array in plain.items() if name in vector}
    own = (write({k: x for k, x in arrays.items() if k not in shared}, arrays) for arrays in (vector, plain))
    return write(shared, plain) + either(*own)


class _Network(NamedTuple):
    """The kernels, the layers and the forward pass: the text that is compiled once for each vector width."""

    for_vectors: str
    for_any_chip: str
    names: list[str]
    """The functions and types that it defines."""


def _network(interface: Interface, plans: Plans, batch: Batch) -> _Network:
    def text(kernels: Sequence[library.Definition], but: Sequence[library.Definition]) -> str:
        return "".join(f"{kernel.code}\n\n" for kernel in kernels if kernel not in but)

    vector, plain = (_layers(plan, interface) for plan in plans)
    for_vector, for_plain, for_batch = map(library.needed_by, (vector, plain, batch.code))
    shared = [kernel for kernel in for_vector if kernel in for_plain]
    start = text(shared, but=())
    vector, plain = text(for_vector, but=shared) + vector, text(for_plain, but=shared) + plain
    rows = text(for_batch, but=for_vector) + batch.code
    rows = rows and f"\n#if defined(REBUILD_BATCH) && LANES > 1\n{rows}\n#endif\n"
    kernels = (kernel.name for kernel in (*for_vector, *for_plain, *for_batch) if not kernel.is_macro)
    names = [*kernels, *plans.vector.functions, *plans.plain.functions, "forward", *batch.functions]
    return _Network(start + vector + rows, start + either(vector, plain) + rows, list(dict.fromkeys(names)))


def _layers(plan: Plan, interface: Interface) -> str:
    lines = (line for step in plan.steps for line in step.lines)
    text = body(plan.steps, [*map(_declaration, plan.slots), *plan.copy_declarations(lines)], "return 0;")
    forward = f"FUNCTION CALLER int forward({interface.parameters(private=True)}) {{\n{text}}}\n"
    return "\n\n".join([*plan.functions.values(), forward])


def _act_batch(graph: Graph, interface: Interface, batch: Batch) -> str:
    function, names = interface.batch_function(private=True), ", ".join(interface.batch_array_names())
    alone = ", ".join(argument.private_name for argument in interface.arguments)
    copy = "    memcpy({}, {}, sizeof b->of.one.state);\n" if graph.state else ""
    return filled(
        "act_batch.c",
        interface,
        parameters=function.parameters,
        arrays=interface.batch_arrays(private=True),
        names=names,
        alone=alone,
        take_state=copy.format("b->of.one.state", "state"),
        give_state=copy.format("state", "b->of.one.state"),
        has_rows=f"(BASE_LANES > 1 && {int(batch.rows > 1)})",
        in_row=interface.row_arguments("done"),
        plain_function=_plain_function(function),
    )


def _plain_function(function: Function) -> str:
    """The parentheses keep the header's macro from the name that is defined, but not from the call."""
    result, name, parameters, arguments = function
    call = f"{name}({arguments});" if result == "void" else f"return {name}({arguments});"
    return f"{result} ({name})({parameters}) {{ {call} }}\n"


def _declaration(slot: Slot) -> str:
    type, start = ("int32_t", "p->indices") if slot.is_int else ("float", "SCRATCH")
    return f"{type} *const {slot.name} = {start}{f' + {slot.offset}' if slot.offset else ''};"
