"""Several ops that work element by element take one pass over a large value.

Any chip fuses an activation that is made of such ops, such as hardswish. With vectors, a chain may also read
several values, and end in a sum along an axis. Each chain is then a C function, which costs flash.
"""

from collections.abc import Mapping, Sequence

from rebuild.graph import ops
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.literals import number
from rebuild.writers.c.views import View, merged, padded

_FEWEST_ELEMENTS = 256
_LONGEST = 12
_SHORT_ROW, _LONGEST_IN_SHORT_ROWS = 8, 3
_LONGEST_UNROLLED_ROW = 64
_LONGEST_SUMMED_ROW = 512
"""A longer row needs the two levels of `op_reduce_sum` to keep its rounding errors small."""

_OPERATORS: dict[type[ops.Op], str] = {
    ops.Add: "add",
    ops.Sub: "sub",
    ops.Mul: "mul_alone",
    ops.Div: "divide",
}
_ON_ANY_CHIP = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Clip, ops.Relu, ops.Sigmoid, ops.Tanh)
_CHEAP = (ops.Add, ops.Sub, ops.Mul, ops.Clip, ops.Relu, ops.LeakyRelu, ops.Abs, ops.Maximum, ops.Minimum)
_COSTLY = (ops.Div, ops.Sqrt, ops.Exp, ops.Sigmoid, ops.Tanh, ops.Elu, ops.Gelu, ops.Silu, ops.Sin, ops.Cos)


def name_and_settings(node: ops.Op) -> tuple[str, list[str]]:
    """What follows `op_` or `v_` in the name of the op's C function, and the numbers that this takes."""
    match node:
        case ops.LeakyRelu(slope=setting) | ops.Elu(alpha=setting):
            return node.kind(), [number(setting)]
        case ops.Gelu(form=form):
            return f"gelu_{form}", []
    return node.kind(), []


def leader(sources: Sequence[View], shape: tuple[int, ...]) -> View | None:
    """The source in whose order an op of this shape goes through its elements."""
    return next((v for v in sources if v.shape == shape and v.stored is None and all(v.strides)), None)


def is_step(forward: Forward, node: ops.Op, values: Sequence[str]) -> bool:
    """Whether the node works element by element on some of these values, and on single numbers."""
    tensors, types = forward.graph.tensors, forward.graph.types
    fits = (name in values or (name in tensors and tensors[name].size == 1) for name in node.inputs)
    return isinstance(node, _ON_ANY_CHIP) and all(fits) and forward.shape(node) == types[values[0]].shape


def steps_from(forward: Forward, node: ops.Op) -> list[ops.Op]:
    """This node and the next ones, for as long as only the last result is needed. Empty if it is alone."""
    graph, first = forward.graph, forward.places[node.name]
    if graph.types[node.name].size < _FEWEST_ELEMENTS:
        return []
    steps: list[ops.Op] = []
    for step in graph.nodes[first : first + _LONGEST]:
        if step.name in forward.values or not _may_follow(forward, node, steps, step):
            break
        steps.append(step)
    while len(steps) > 1 and not (
        all(forward.is_only_for(step.name, steps) for step in steps[:-1]) and _suits_layout(forward, steps)
    ):
        steps.pop()
    return steps if len(steps) > 1 else []


def _may_follow(forward: Forward, first: ops.Op, steps: Sequence[ops.Op], node: ops.Op) -> bool:
    if not forward.has_vectors:
        values = [first.inputs[0], *(step.name for step in steps)]
        return values[0] not in forward.graph.tensors and is_step(forward, node, values)
    if steps and isinstance(steps[-1], ops.ReduceSum):
        return False
    if isinstance(node, ops.ReduceSum):
        return node.inputs[0] == steps[-1].name
    # Two costly ops in a row wait for each other so long that a processor overlaps too few vectors.
    is_welcome = isinstance(node, _CHEAP) or (isinstance(node, _COSTLY) and not _is_costly(steps))
    return is_welcome and forward.shape(node) == forward.shape(first)


def _suits_layout(forward: Forward, steps: Sequence[ops.Op]) -> bool:
    """Whether the operands lie in rows that make one pass quicker than several."""
    if not forward.has_vectors:
        return True
    last, shape, sources = steps[-1], forward.shape(steps[0]), list(operands(forward, steps).values())
    views = [view.broadcast(shape) for view in sources]
    if not views:
        return False
    if isinstance(last, ops.ReduceSum):
        length = shape[last.axis]
        if length > _LONGEST_SUMMED_ROW or max(view.strides[last.axis] for view in views) != 1:
            return False
    else:
        order = view.memory_order() if (view := leader(sources, shape)) else range(len(shape))
        length = merged([view.transposed(order) for view in views])[0].shape[-1]
    # By itself an op may run over whole vectors, however short the rows of the other ops.
    if _is_costly(steps):
        return padded(length) <= 1.125 * length
    return length >= _SHORT_ROW or len(steps) <= _LONGEST_IN_SHORT_ROWS


def operands(forward: Forward, steps: Sequence[ops.Op]) -> dict[str, View]:
    """What the steps read, other than their own results and single numbers."""
    views = {name: forward.view(name) for name in _read_by(steps)}
    return {name: view for name, view in views.items() if view.single_value() is None}


def kernel(forward: Forward, steps: Sequence[ops.Op]) -> str:
    """The name of a C function that takes `(y, x, n)`, as the kernels of single activations do."""
    lines, result = _statements(forward, steps, {steps[0].inputs[0]: "load_first(x + i, m)"})
    loop = ["FOR_VECTORS(n, {", *_indented([*lines, f"store(y + i, {result});"]), "});"]
    return forward.program.function("fused", "float *y, const float *x, int n", *loop)


def run(forward: Forward, steps: Sequence[ops.Op], target: View, sources: Sequence[View]) -> None:
    """Does the steps along the last axis of these views, which have one shape. `sources` are the `operands`.
    One call of a C function takes the last two axes."""
    views, pointers = [target, *sources], ["y", *(f"x{place}" for place in range(len(sources)))]
    starts = merged([view.outer() for view in views])
    loads = {
        name: f"load_first({pointer} + i, m)" if view.strides[-1] else f"splat(*{pointer})"
        for name, pointer, view in zip(operands(forward, steps), pointers[1:], sources, strict=True)
    }
    loop = _one_row(forward, steps, loads, target.shape[-1])
    if (rows := starts[0].shape[-1]) > 1:
        moves = (f", {p} += {view.step}" for p, view in zip(pointers, starts, strict=True) if view.step)
        loop = [f"for (int row = 0; row < {rows}; row++{''.join(moves)}) {{", *_indented(loop), "}"]
    name = forward.program.function("fused", "float *" + ", const float *".join(pointers), *loop)
    forward.call(name, [view.outer() for view in starts])


def _one_row(forward: Forward, steps: Sequence[ops.Op], loads: Mapping[str, str], length: int) -> list[str]:
    is_sum = isinstance(steps[-1], ops.ReduceSum)
    lines, result = _statements(forward, steps[:-1] if is_sum else steps, loads)
    lines.append(f"sum = add(sum, first_lanes({result}, m));" if is_sum else f"store(y + i, {result});")
    macro = "FOR_FEW_VECTORS" if length <= _LONGEST_UNROLLED_ROW and not _is_costly(steps) else "FOR_VECTORS"
    loop = [f"{macro}({length}, {{", *_indented(lines), "});"]
    return ["vec sum = splat(0.0f);", *loop, "*y = sum_lanes(sum);"] if is_sum else loop


def _is_costly(steps: Sequence[ops.Op]) -> bool:
    return any(isinstance(step, _COSTLY) for step in steps)


def _read_by(steps: Sequence[ops.Op]) -> list[str]:
    made = {step.name for step in steps}
    return list(dict.fromkeys(name for step in steps for name in step.inputs if name not in made))


def _statements(forward: Forward, steps: Sequence[ops.Op], loads: Mapping[str, str]) -> tuple[list[str], str]:
    """The C for one vector, and the variable with its result. An operand that has no load is one number."""
    values = dict(loads)
    names = {name: f"v{place}" for place, name in enumerate([*loads, *(step.name for step in steps)])}
    for step in steps:
        function, settings = name_and_settings(step)
        arguments = [names.get(name) or _splat(forward.view(name)) for name in step.inputs] + settings
        values[step.name] = f"{_OPERATORS.get(type(step), f'v_{function}')}({', '.join(arguments)})"
    return [f"const vec {names[name]} = {value};" for name, value in values.items()], names[steps[-1].name]


def _splat(view: View) -> str:
    value = view.single_value()
    assert value is not None
    return f"splat({number(value)})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
