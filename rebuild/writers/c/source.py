"""Writes NAME.c."""

from rebuild.graph.graph import Graph
from rebuild.writers.c import avr, library, literals
from rebuild.writers.c.headers import filled
from rebuild.writers.c.interface import Function, Interface
from rebuild.writers.c.program import Plan, Slot
from rebuild.writers.c.self_test import SelfTest

_MOST_INLINED_STEPS = 120
_COMMENT_COLUMN = 64
_FAST_MATH_ADVICE = (
    "With -ffast-math, -Ofast, /fp:fast or a part of them, a NaN could become an action. Build {name}.c with "
    "-fno-fast-math after the other flags, or with /fp:precise. Your own files can keep their flags."
)
_DRAWS: dict[str | None, str] = {
    "normal": "sqrtf(-2.0f * logf(u)) * cosf(6.2831853f * next_uniform(seed))",
    "gumbel": "-logf(-logf(u))",
    "logistic": "logf(u / (1.0f - u))",
}


def c_source(graph: Graph, interface: Interface, plan: Plan, self_test: SelfTest, export_id: str) -> str:
    forward = f"FUNCTION CALLER int forward({interface.parameters(private=True)}) {{\n{_body(plan)}}}"
    noise = graph.noise
    draw_noise = filled("draw_noise.c", interface, from_uniform=_DRAWS[noise.distribution]) if noise else ""
    layers = "\n\n".join([*plan.functions.values(), forward])
    kernels = library.needed_by(layers)
    versioned = [*(kernel.name for kernel in kernels if not kernel.is_macro), *plan.functions, "forward"]
    return filled(
        "policy.c",
        interface,
        export_id=export_id,
        fast_math=filled("fast_math.c", interface, advice=_FAST_MATH_ADVICE.format(name=interface.name)),
        network="\n\n".join([*(kernel.code for kernel in kernels), layers]),
        parameters=interface.parameters(private=True),
        arguments=interface.private_arguments(),
        prelude=library.file_text("kernels/prelude.h"),
        flash=library.file_text("kernels/flash.h"),
        avr_limits=avr.limits(graph, interface, plan, self_test.data.values()),
        reach_check=avr.reach_check(interface, plan),
        is_long=int(len(plan.steps) > _MOST_INLINED_STEPS),
        renames="".join(f"#define {name} WITH_LANES({name}, LANES)\n" for name in versioned),
        constants=literals.definitions(plan.constants),
        reset="memset(p->state, 0, sizeof p->state);" if graph.state else "(void)p;",
        draw_noise=draw_noise,
        self_test=self_test.code,
        plain_functions="".join(map(_plain_function, interface.functions())),
    )


def _plain_function(function: Function) -> str:
    """The parentheses keep the header's macro from the name that is defined, but not from the call."""
    result, name, parameters, arguments = function
    call = f"{name}({arguments});" if result == "void" else f"return {name}({arguments});"
    return f"{result} ({name})({parameters}) {{ {call} }}\n"


def _body(plan: Plan) -> str:
    lines = list(map(_declaration, plan.slots))
    for copy, name in plan.copies.items():
        type, size = literals.C_TYPES[plan.constants[name].dtype.name], plan.constants[name].size
        lines += [f"DECLARE_COPY({type}, {copy}, {size});", f"SET_COPY({copy}, {name});"]
    lines.append("")
    for step in plan.steps:
        first, *rest = step.lines
        lines += [f"{first:{_COMMENT_COLUMN}} /* {step.comment} */" if step.comment else first, *rest]
    return "".join(f"    {line}".rstrip() + "\n" for line in [*lines, "return 0;"])


def _declaration(slot: Slot) -> str:
    type, start = ("int32_t", "p->indices") if slot.is_int else ("float", "SCRATCH")
    return f"{type} *const {slot.name} = {start}{f' + {slot.offset}' if slot.offset else ''};"
