"""Writes the C header, the C++ header and the CMake file."""

import hashlib
from string import Template

from rebuild._version import VERSION
from rebuild.bundle import Bundle
from rebuild.controller.description import Controller
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input
from rebuild.output import VERSIONED_STAMP
from rebuild.writers.c import robot
from rebuild.writers.c.batch import Batch
from rebuild.writers.c.interface import Argument, Function, Interface
from rebuild.writers.c.library import file_text
from rebuild.writers.c.literals import comment, either, number
from rebuild.writers.c.program import Plan, Plans
from rebuild.writers.c.views import WIDEST_VECTOR
from rebuild.writers.names import Namer

_MOST_BOUNDS = 400
_LAYOUTS = {"chw": "channels, height, width", "hwc": "height, width, channels"}
_ACT_MEANING = "Computes the action for one observation. Arrays are row-major."
_BATCH_MEANING = (
    "Computes the actions for many observations. Each array is that of {name}_act, with a row for each "
    "observation, and no output may overlap an input."
)
_BATCH_STATE = (
    "The state has a row for each too. It is updated in place, and a row of zeros starts an episode."
)
_BATCH_ERRORS = (
    "A row that does not act keeps its outputs and its state, and the others act. The last argument gets "
    "each row's result, and may be NULL. Returns the first result that is not 0, or 0."
)
_MAY_HAVE_VECTORS = " || ".join(
    f"defined({macro})" for macro in ("__x86_64__", "_M_X64", "__aarch64__", "_M_ARM64", "__wasm__")
)
"""Only the architecture may decide a struct's size, since the caller can be built with other flags."""

_OWN_TYPES_OR_ARRAYS = "Each argument has its own type, or is a plain std::array of that size."
_OWN_TYPES_ONLY = "Each input must have its own type. Wrap a std::array in it, as in JointPos{positions}."


def filled(template: str, interface: Interface, **parts: object) -> str:
    """A file of templates/, with its $names replaced."""
    names = {"stamp": VERSIONED_STAMP, "name": interface.name, "NAME": interface.name.upper()}
    return Template(file_text(f"templates/{template}")).substitute(names, **parts)


def _members(graph: Graph, *plans: Plan) -> list[tuple[str, int, str]]:
    """The arrays in a NAME_t that serves these plans: type and name, length, and purpose."""
    state = graph.state
    floats, indices = (max(plan.scratch(is_int) for plan in plans) for is_int in (False, True))
    remembered = "float state", state.type.size if state else 0, "What the policy remembers of the episode."
    return [array for array in (remembered, *_scratch(floats, indices)) if array[1]]


def _scratch(floats: int, indices: int) -> list[tuple[str, int, str]]:
    # The slack lets the code align its vectors, wherever the caller has put the struct.
    arrays = ("float workspace", floats + WIDEST_VECTOR - 1), ("int32_t indices", indices)
    return [(array, size, "Private.") for array, size in arrays if size]


def _declared(members: list[tuple[str, int, str]], depth: int = 1) -> str:
    return "".join(f"{'    ' * depth}{array}[{size}]; /* {why} */\n" for array, size, why in members)


def memory_bytes(graph: Graph, *plans: Plan) -> int:
    """The size of a NAME_t that serves these plans. Every element has four bytes."""
    return 4 * sum(size for _, size, _ in _members(graph, *plans))


def export_id(bundle: Bundle, interface: Interface, plans: Plans, batch: Batch) -> str:
    """Hex digits that the files of one export share.

    The fingerprint alone would not do, since another release may lay out the same bundle's NAME_t otherwise.
    """
    sizes = [_members(bundle.graph, plan) for plan in plans], batch.floats, batch.indices
    facts = bundle.fingerprint(), VERSION, interface.parameters(private=False), sizes
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def c_header(bundle: Bundle, interface: Interface, plans: Plans, batch: Batch, export_id: str) -> str:
    graph, controller = bundle.graph, bundle.built_controller
    act = [
        robot.act_meaning(interface) if controller else _ACT_MEANING,
        "",
        *(line for argument in interface.arguments for line in _described(argument, interface, controller)),
        "",
        "Returns 0 when it acted. After an error, the outputs and the state are untouched.",
    ]
    return filled(
        "policy.h",
        interface,
        about=comment([bundle.title, *bundle.remarks]),
        fingerprint=bundle.fingerprint(),
        export_id=export_id,
        export_version=VERSION,
        bundle_version=bundle.rebuild_version or "",
        sizes="".join(f"#define {interface.size_macro(a)} {a.port.type.size}\n" for a in interface.arguments),
        robot=robot.c_constants(controller, interface) if controller else "",
        members=either(
            _declared(_members(graph, *plans)), _declared(_members(graph, plans.plain)), _MAY_HAVE_VECTORS
        ),
        act_batch=_batch_declarations(graph, interface, batch, export_id),
        act_comment=comment(act),
        parameters=interface.parameters(private=False),
        draw_noise=filled("draw_noise.h", interface) if interface.noise else "",
        tied_functions="".join(_tied(function, export_id) for function in interface.functions()),
    )


def _batch_declarations(graph: Graph, interface: Interface, batch: Batch, export_id: str) -> str:
    rows = f"        struct {{\n{_declared(_scratch(batch.floats, batch.indices), 3)}        }} rows;\n"
    about = [_BATCH_MEANING.format(name=interface.name), *([_BATCH_STATE] if graph.state else [])]
    return filled(
        "act_batch.h",
        interface,
        rows=batch.rows,
        state_size=f"#define {interface.macro('STATE_SIZE')} {graph.state.type.size}\n"
        if graph.state
        else "",
        for_rows=either(rows if batch.rows > 1 else "", "", _MAY_HAVE_VECTORS),
        about=comment([*about, "", _BATCH_ERRORS]),
        parameters=interface.batch_function(private=False).parameters,
        tied_function=_tied(interface.batch_function(private=True), export_id),
    )


def _tied(function: Function, export_id: str) -> str:
    """Declares a function under a name that only this export has, and sends each call there."""
    name = f"{function.name}_of_export_{export_id}"
    return (
        f"{function.result} {name}({function.parameters});\n"
        f"#define {function.name}(...) {name}(__VA_ARGS__)\n"
    )


def _meaning(argument: Argument, interface: Interface, controller: Controller | None) -> str | None:
    """What the argument is to the robot, if a controller is built in."""
    if controller and _is_entry(argument):
        return robot.input_meaning(controller, argument.port.name)
    return robot.action_meaning(interface) if controller and argument is interface.outputs[0] else None


def _is_entry(argument: Argument) -> bool:
    return isinstance(argument.port, Input) and argument.port.role == "entry"


def _described(argument: Argument, interface: Interface, controller: Controller | None) -> list[str]:
    port, meaning = argument.port, _meaning(argument, interface, controller)
    facts = [f"{argument.c_type}{''.join(f'[{size}]' for size in port.shape) or '[1]'}"]
    if isinstance(port, Input):
        is_plain = meaning and port.name == argument.name
        facts += [f"the key {port.name!r}"] if port.role == "entry" and not is_plain else []
        facts += ["true where an action is allowed"] if port.role == "action_mask" else []
        facts += [f"standard {port.distribution} noise, or zeros not to sample"] if port.distribution else []
        facts += [f"as {_LAYOUTS[port.layout]}"] if port.layout else []
    elif interface.is_optional(argument):
        facts.append("or NULL if it is not wanted")
    low, high = port.bounds()
    if port.dtype == "bool":
        bounds = []
    elif (low < -1e38).all() and (high > 1e38).all():
        bounds = [] if meaning else ["    unbounded"]
    else:
        kind = "whole numbers " if port.is_discrete else ""
        bounds = [f"    {kind}from {_bounds(low, port.is_discrete)} to {_bounds(high, port.is_discrete)}"]
    heading = f"{argument.name} ({'in' if isinstance(port, Input) else 'out'}): {', '.join(facts)}"
    return [heading, *([f"    {meaning}"] if meaning else []), *bounds]


def _bounds(bound: Array, whole: bool) -> str:
    flat = bound.ravel()
    shown = flat[:1] if (flat == flat[0]).all() else flat[:_MOST_BOUNDS]
    texts = [f"{x:.0f}" if whole else number(x).removesuffix("f").removesuffix(".0") for x in shown]
    more = ", ..." if flat.size > len(texts) else ""
    return texts[0] if len(texts) == 1 else f"{{{', '.join(texts)}{more}}}"


def cpp_header(bundle: Bundle, interface: Interface, export_id: str) -> str:
    controller = bundle.built_controller
    names = Namer(["Policy", "Result", *(robot.CPP_TYPES if controller else ())])
    # A type of one letter, or in capitals throughout, could be somebody's macro.
    wanted = (a.name.title().replace("_", "") for a in interface.arguments)
    types = [names.fresh(f"{word}Array" if word.isupper() else word) for word in wanted]
    aliases, template_parameters, parameters, pointers = [], [], [], []
    for argument, type in zip(interface.arguments, types, strict=True):
        name, array = argument.private_name, f"{argument.c_type}, {interface.size_macro(argument)}"
        aliases.append(f"using {type} = rebuild_detail::Argument<rebuild_detail::tags::{type}, {array}>;\n")
        if interface.is_optional(argument):
            parameters.append(f"rebuild_detail::Optional<{type}> {name} = nullptr")
            pointers.append(f"{name}.data")
            continue
        # Deduced, so that a std::array is not copied. A list in braces gets the default.
        given = names.fresh(f"Given{type}")
        if controller and _is_entry(argument):
            # Sensors often have equal sizes, so neither a list nor a std::array shows which one it is.
            template_parameters.append(
                f"class {given}, std::enable_if_t<std::is_same_v<{given}, {type}>, int> = 0"
            )
        else:
            template_parameters.append(f"class {given} = {type}, rebuild_detail::IfFits<{given}, {type}> = 0")
        parameters.append(f"{argument.qualifier}{given} &{name}")
        is_input = isinstance(argument.port, Input)
        pointers.append(f"rebuild_detail::elements<{type}>({name})" if is_input else f"{name}.data()")
    tags = [*types, *(["State"] if bundle.graph.state else [])]
    return filled(
        "policy.hpp",
        interface,
        # In lower case, since a name in capitals could be a macro.
        namespace=interface.name.lower(),
        export_id=export_id,
        argument=filled("argument.hpp", interface, tags="".join(f"struct {type};\n" for type in tags)),
        types="".join(aliases),
        robot=robot.cpp_constants(controller, interface) if controller else "",
        accepted=_OWN_TYPES_ONLY if controller else _OWN_TYPES_OR_ARRAYS,
        template_parameters=",\n              ".join(template_parameters),
        parameters=", ".join(parameters),
        pointers=", ".join(pointers),
        draw_noise=filled("draw_noise.hpp", interface) if interface.noise else "",
        batch=_cpp_batch(bundle.graph, interface, types, names.fresh("Batch")),
    )


def _cpp_batch(graph: Graph, interface: Interface, types: list[str], class_name: str) -> str:
    type_of = {a.private_name: type for a, type in zip(interface.arguments, types, strict=True)}
    state = f"rebuild_detail::Argument<rebuild_detail::tags::State, float, {interface.macro('STATE_SIZE')}>"
    alias = f"// What one episode remembers. Zeros start one.\nusing State = {state};\n\n"
    parameters, pointers = [], []
    for argument in interface.batch_arguments:
        name, default = argument.private_name, " = nullptr" if interface.is_optional(argument) else ""
        parameters.append(f"{argument.qualifier}{type_of.get(name, 'State')} *{name}{default}")
        pointers.append(f"rebuild_detail::from_row({name}, done)")
    return filled(
        "act_batch.hpp",
        interface,
        state=alias if graph.state else "",
        class_name=class_name,
        parameters=", ".join(parameters),
        pointers=", ".join(pointers),
    )
