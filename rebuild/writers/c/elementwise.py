"""Activations, arithmetic and casts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rebuild.graph import ops
from rebuild.writers.c import fusion, margins
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.literals import number
from rebuild.writers.c.views import Cursor, View, inverse, merged, row_loops

UNARY = (
    ops.Relu, ops.LeakyRelu, ops.Elu, ops.Gelu, ops.Silu, ops.Mish, ops.Softplus, ops.Tanh, ops.Sigmoid,
    ops.Exp, ops.Log, ops.Sqrt, ops.Erf, ops.Abs, ops.Floor, ops.Sin, ops.Cos,
)  # fmt: skip
ARITHMETIC = (
    ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Fmod, ops.Pow, ops.Maximum, ops.Minimum, ops.Less, ops.Equal,
    ops.Clip, ops.Where,
)  # fmt: skip


def unary(forward: Forward, node: ops.Op) -> View:
    name, settings = fusion.name_and_settings(node)
    room = forward.padding_after(node.name)
    return _fused(forward, node) or mapped(forward, f"op_{name}", forward.first(node), room, *settings)


def arithmetic(forward: Forward, node: ops.Op) -> View:
    def call(y: Cursor, *places: Cursor, count: int) -> str:
        return f"op_{node.kind()}({y.pointer}, {', '.join(map(_operand, places))}, {count});"

    sources, room = list(map(forward.view, node.inputs)), forward.padding_after(node.name)
    return _fused(forward, node) or _each(forward, sources, forward.shape(node), room, call, steps=(0, 1))


def _fused(forward: Forward, node: ops.Op) -> View | None:
    if not (steps := fusion.steps_from(forward, node)):
        return None
    last, room = steps[-1], forward.padding_after(steps[-1].name)
    if not forward.has_vectors:
        result = mapped(forward, fusion.kernel(forward, steps), forward.first(node), room)
    else:
        sources = list(fusion.operands(forward, steps).values())
        if isinstance(last, ops.ReduceSum):
            result = forward.program.buffer(forward.shape(last))
            rows = [view.broadcast(forward.shape(node)).moved(last.axis, -1) for view in sources]
            target = replace(result, shape=rows[0].shape, strides=(*result.strides, 0))
        else:
            result, (target, *rows) = _laid_out(forward, sources, forward.shape(node), room, steps=(0, 1))
        fusion.run(forward, steps, target, rows)
    forward.values |= {step.name: result for step in steps}
    return result


def cast(forward: Forward, node: ops.Cast) -> View:
    program, source, origin = forward.program, forward.first(node), forward.graph.types[node.inputs[0]].dtype
    if source.is_int != (node.to == "int64"):
        source = program.contiguous(source)
        result = program.buffer((source.size,), is_int=not source.is_int)
        arguments = f"{result.pointer}, {source.pointer}, {source.size}"
        to_int = f"if (to_int({arguments})) {forward.on_index}"
        program.add(f"from_int({arguments});" if source.is_int else to_int)
        source = program.reshaped(result, source.shape)
    becomes_bool = node.to == "bool" and origin != "bool"
    return mapped(forward, "to_bool", source, (0, 0, 0, 0)) if becomes_bool else source


def mapped(forward: Forward, kernel: str, source: View, room: ops.Padding, *settings: str) -> View:
    def call(y: Cursor, x: Cursor, count: int) -> str:
        return f"{kernel}({', '.join([y.pointer, x.pointer, *settings])}, {count});"

    return _each(forward, [source], source.shape, room, call, steps=(1,))


def _each(
    forward: Forward,
    sources: Sequence[View],
    shape: tuple[int, ...],
    room: ops.Padding,
    call: Callable[..., str],
    steps: Sequence[int],
) -> View:
    result, rows = _laid_out(forward, sources, shape, room, steps)
    forward.program.add(*row_loops(rows, partial(call, count=rows[0].shape[-1])))
    return result


def _laid_out(
    forward: Forward, sources: Sequence[View], shape: tuple[int, ...], room: ops.Padding, steps: Sequence[int]
) -> tuple[View, list[View]]:
    """Scratch for the result, then the rows of that and of each source. They are in the order in which the
    data lies, so that an image stays channels last.

    The kernel takes rows whose elements are one of `steps` apart. An image gets `room` around it.
    """
    program, views = forward.program, [view.broadcast(shape) for view in sources]
    leader = fusion.leader(sources, shape)
    is_channels_last = bool(leader and leader.is_channels_last)
    image = margins.image(forward, shape, room, is_channels_last) if any(room) else None
    if image and image.transposed(image.memory_order()).step != 1:
        image = None
    leader = image or leader
    order = leader.memory_order() if leader else list(range(len(shape)))
    views = [
        replace(view, strides=(0,) * view.rank) if 0 in steps and view.single_value() is not None else view
        for view in (view.transposed(order) for view in views)
    ]
    views = [view if view.step in steps else program.copied(view) for view in views]
    if image:
        return image, merged([image.transposed(order), *views])
    rows, bases = merged(views), [view.base for view in views]
    in_place = [v for v in rows if v.strides == (1,) and not v.offset and bases.count(v.base) == 1]
    result = program.buffer(rows[0].shape, may_overwrite=in_place)
    return program.reshaped(result, views[0].shape).transposed(inverse(order)), [result, *rows]


def _operand(place: Cursor) -> str:
    if (value := place.view.single_value()) is not None:
        return f"same({number(value)})"
    if not place.step:
        return f"same({place.element})"
    place = replace(place, view=place.view.uncopied())
    return f"{'stored' if place.view.is_in_flash else 'each'}({place.pointer})"
