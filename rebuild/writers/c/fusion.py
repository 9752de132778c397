"""An activation that is made of several ops, such as hardswish, takes one pass over a large value."""

from collections.abc import Sequence

from rebuild.graph import ops
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.literals import number

_FEWEST_ELEMENTS = 256
_LONGEST = 12
_FUNCTIONS: dict[type[ops.Op], str] = {
    ops.Add: "add", ops.Sub: "sub", ops.Mul: "mul_alone", ops.Div: "divide", ops.Clip: "v_clip",
    ops.Relu: "v_relu", ops.Sigmoid: "v_sigmoid", ops.Tanh: "v_tanh",
}  # fmt: skip


def is_step(forward: Forward, node: ops.Op, values: Sequence[str]) -> bool:
    """Whether the node works element by element on some of these values, and on single numbers."""
    tensors, types = forward.graph.tensors, forward.graph.types
    fits = (name in values or (name in tensors and tensors[name].size == 1) for name in node.inputs)
    return type(node) in _FUNCTIONS and all(fits) and forward.shape(node) == types[values[0]].shape


def steps_from(forward: Forward, node: ops.Op) -> list[ops.Op]:
    """This node and the next ones, for as long as only the last result is needed. Empty if it is alone."""
    graph, source = forward.graph, node.inputs[0]
    if graph.types[node.name].size < _FEWEST_ELEMENTS or source in graph.tensors:
        return []
    first, values, steps = forward.places[node.name], [source], []
    for step in graph.nodes[first : first + _LONGEST]:
        if step.name in forward.values or not is_step(forward, step, values):
            break
        values.append(step.name)
        steps.append(step)
    while not all(forward.is_only_for(step.name, steps) for step in steps[:-1]):
        steps.pop()
    return steps if len(steps) > 1 else []


def kernel(forward: Forward, steps: Sequence[ops.Op]) -> str:
    """The name of a C function that takes `(y, x, n)`, as the kernels of single activations do."""
    names, lines = {steps[0].inputs[0]: "v0"}, ["const vec v0 = load_first(x + i, m);"]
    tensors = forward.graph.tensors
    for count, step in enumerate(steps, 1):
        operands = (names.get(name) or f"splat({number(tensors[name].item())})" for name in step.inputs)
        lines.append(f"const vec v{count} = {_FUNCTIONS[type(step)]}({', '.join(operands)});")
        names[step.name] = f"v{count}"
    lines.append(f"store(y + i, v{len(steps)});")
    loop = ["FOR_VECTORS(n, {", *(f"    {line}" for line in lines), "});"]
    return forward.program.function("fused", "float *y, const float *x, int n", *loop)
