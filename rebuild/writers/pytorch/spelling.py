"""How each op is spelled in PyTorch: as an expression, as a layer, or as both."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input, Output, Type

COMPARISON, SUM, PRODUCT, ATOM = range(4)

NAN_IN_SCORES = "The scores hold NaN, so no action is the best. Check the observation."
ZERO_STATE = "self.zero_state.repeat(batch, 1)"


class Code(NamedTuple):
    """An expression, with how tightly it binds."""

    text: str
    binding: int = ATOM

    def at(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Term(NamedTuple):
    code: Code
    type: Type
    number: float | None = None
    """Set if the operand is written as a plain number."""

    def __str__(self) -> str:
        return self.code.text

    @property
    def dot(self) -> str:
        """The operand's text, in parentheses if a method call on it needs them."""
        return self.code.at(ATOM)


def number(value: float) -> str:
    """The shortest text for a float32."""
    if not math.isfinite(value):
        return f'float("{value}")'
    # The shortest text for the largest float32 lies just beyond it, and torch refuses that.
    return repr(value if abs(value) > 3e38 else float(str(np.float32(value))))


def plain_number(graph: Graph, node: ops.Op, name: str) -> Term | None:
    """This operand of the node as a plain number, if it can be written as one."""
    type = graph.types[name]
    if not type.constant or type.dtype != "float32" or type.shape or isinstance(node, ops.Broadcast):
        return None
    value = float(tensor := graph.tensors[name])
    # TorchScript merges equal numbers, and takes minus zero for equal to zero.
    return None if has_minus_zero(tensor) else Term(Code(number(value)), type, value)


def has_minus_zero(tensor: Array) -> bool:
    return bool(np.signbit(tensor[tensor == 0]).any())


def signature(graph: Graph, dict_type: str = "dict", tuple_type: str = "tuple") -> str:
    """The signature of `forward`. Saved TorchScript has other names for the two containers."""
    arguments = [f"obs: {dict_type}[str, Tensor]" if graph.takes_dict else "obs: Tensor"]
    arguments += [f"{port.name}: Tensor" for port in (graph.mask, graph.noise, graph.state) if port]
    results = _listed(["Tensor"] * len(graph.outputs))
    returned = f"{tuple_type}[{results}]" if graph.outputs[1:] else results
    return f"forward(self, {_listed(arguments)}) -> {returned}"


def result(graph: Graph, port: Output, code: Code) -> str:
    """C++ callers read results through a raw pointer, so none may be a view with strides of its own."""
    source = last = graph.producers.get(port.value)
    while source and _may_share_memory(graph, source):
        source = graph.producers.get(source.inputs[0])
    # A broadcast may be a view of a weight, which the caller must not be able to change.
    calls = ".clone()" if isinstance(source, ops.Broadcast) else ""
    if source is not last or isinstance(last, ops.TopK) or len(port.shape) > 1:
        calls += ".contiguous()"
    return code.at(ATOM) + calls if calls else code.text


def _may_share_memory(graph: Graph, node: ops.Op) -> bool:
    """Whether torch may give the first operand, or a view of it, as the node's result."""
    if isinstance(node, ops.Clip):
        bounds = (plain_number(graph, node, name) for name in node.inputs[1:])
        return [bound and bound.number for bound in bounds] == [-math.inf, math.inf]
    if isinstance(node, ops.Cast):
        return graph.types[node.inputs[0]].dtype == node.to
    return isinstance(node, ops.Slice | ops.Reshape | ops.Transpose)


def draw(noise: Input) -> str:
    """The standard noise of one step, for `batch` rows, on the module's device."""
    arguments = _listed(["batch", *noise.shape, "device=self.zero_noise.device"])
    uniform = f"torch.rand({arguments}).clamp(min={2.0**-25})"
    return {
        "normal": f"torch.randn({arguments})",
        "gumbel": f"-(-{uniform}.log()).log()",
        "logistic": f"{uniform}.logit()",
    }[str(noise.distribution)]


def _listed(numbers: Sequence[object]) -> str:
    return ", ".join(map(str, numbers))


def _call(function: str) -> Callable[..., Code]:
    return lambda node, *operands: Code(f"{function}({_listed(operands)})")


def _infix(symbol: str, binding: int) -> Callable[..., Code]:
    return lambda node, a, b: Code(f"{a.code.at(binding)} {symbol} {b.code.at(binding + 1)}", binding)


def _as_tensor(a: Term, like: Term) -> Term:
    return a if a.number is None else a._replace(code=Code(f"torch.full_like({like}, {a})"))


def _divide(node: ops.Div, a: Term, b: Term) -> Code:
    # torch takes `number / x` as `number * (1 / x)`, which rounds twice.
    return _infix("/", PRODUCT)(node, a if a.number == 1 else _as_tensor(a, b), b)


def _extreme(function: str, bound: str) -> Callable[..., Code]:
    def spell(node: ops.Op, a: Term, b: Term) -> Code:
        a, b = (b, a) if a.number is not None else (a, b)
        return Code(f"{function}({a}, {b})" if b.number is None else f"{a.dot}.clamp({bound}={b})")

    return spell


def _clip(node: ops.Clip, x: Term, low: Term, high: Term) -> Code:
    if (low.number is None) == (high.number is None) and math.inf not in (high.number, -(low.number or 0)):
        return Code(f"{x.dot}.clamp({low}, {high})")
    # One call cannot mix a number with a tensor.
    above = "" if low.number == -math.inf else f".clamp(min={low})"
    return Code(x.dot + above + ("" if high.number == math.inf else f".clamp(max={high})"))


def _reshape(node: ops.Reshape, x: Term) -> Code:
    flattens = len(node.shape) == 1 and x.type.rank > 1
    return Code(f"{x.dot}.flatten(1)" if flattens else f"{x.dot}.reshape({_listed([-1, *node.shape])})")


def _gather(node: ops.Gather, x: Term, indices: Term) -> Code:
    if indices.type.constant:
        return Code(f"{x.dot}.index_select({node.axis + 1}, {indices})")
    # Not table[indices], which would take a negative index from the end.
    shape = _listed([-1, *indices.type.shape, *x.type.shape[1:]])
    return Code(f"{x.dot}.index_select(0, {indices.dot}.flatten()).reshape({shape})")


def _top_k(node: ops.TopK, x: Term) -> Code:
    # Not topk, which leaves the order of equals open.
    order, axis = f"{x.dot}.sort(dim={node.axis + 1}, descending=True, stable=True)[1]", node.axis
    return Code(order if node.count == x.type.shape[axis] else f"{order}.narrow({axis + 1}, 0, {node.count})")


def _take_along(node: ops.TakeAlong, x: Term, indices: Term) -> Code:
    # Not take_along_dim, which would take a negative index from the end.
    shape = list(node.result_type(x.type, indices.type).shape)
    spread = "" if tuple(shape) == indices.type.shape else f".expand({_listed([-1, *shape])})"
    return Code(f"{x.dot}.gather({node.axis + 1}, {indices.dot}{spread})")


_CASTS = {"float32": "float()", "int64": "long()", "bool": "to(torch.bool)"}
_GELU = {"erf": "", "tanh": 'approximate="tanh"'}

EXPRESSIONS: dict[type[ops.Op], Callable[..., Code]] = {
    ops.Matmul: _infix("@", PRODUCT),
    ops.Relu: _call("torch.relu"),
    ops.LeakyRelu: lambda n, x: Code(f"F.leaky_relu({x}, {number(n.slope)})"),
    ops.Elu: lambda n, x: Code(f"F.elu({x}, {number(n.alpha)})"),
    ops.Gelu: lambda n, x: Code(f"F.gelu({x})" if n.form == "erf" else f"F.gelu({x}, {_GELU[n.form]})"),
    ops.Silu: _call("F.silu"),
    ops.Mish: _call("F.mish"),
    ops.Softplus: _call("F.softplus"),
    ops.Tanh: _call("torch.tanh"),
    ops.Sigmoid: _call("torch.sigmoid"),
    ops.Exp: _call("torch.exp"),
    ops.Log: _call("torch.log"),
    ops.Sqrt: _call("torch.sqrt"),
    ops.Erf: _call("torch.erf"),
    ops.Abs: _call("torch.abs"),
    ops.Floor: _call("torch.floor"),
    ops.Sin: _call("torch.sin"),
    ops.Cos: _call("torch.cos"),
    ops.Cast: lambda n, x: Code(f"{x.dot}.{_CASTS[n.to]}"),
    ops.Add: _infix("+", SUM),
    ops.Sub: _infix("-", SUM),
    ops.Mul: _infix("*", PRODUCT),
    ops.Div: _divide,
    ops.Fmod: lambda n, a, b: Code(f"torch.fmod({_as_tensor(a, b)}, {b})"),
    ops.Pow: _call("torch.pow"),
    ops.Maximum: _extreme("torch.maximum", "min"),
    ops.Minimum: _extreme("torch.minimum", "max"),
    ops.Less: _infix("<", COMPARISON),
    ops.Equal: _infix("==", COMPARISON),
    ops.Clip: _clip,
    ops.Where: _call("torch.where"),
    ops.ReduceSum: lambda n, x: Code(f"{x.dot}.sum({n.axis + 1})"),
    ops.ReduceMax: lambda n, x: Code(f"{x.dot}.amax({n.axis + 1})"),
    ops.Argmax: lambda n, x: Code(f"{x.dot}.argmax({n.axis + 1})"),
    ops.Softmax: lambda n, x: Code(f"{x.dot}.softmax({n.axis + 1})"),
    ops.Reshape: _reshape,
    ops.Transpose: lambda n, x: Code(f"{x.dot}.permute({_listed([0, *(axis + 1 for axis in n.axes)])})"),
    ops.Slice: lambda n, x: Code(f"{x.dot}[{':, ' * (n.axis + 1)}{n.start}:{n.stop}]"),
    ops.Concat: lambda n, *parts: Code(f"torch.cat([{_listed(parts)}], {n.axis + 1})"),
    ops.Broadcast: lambda n, x: Code(
        f"{x.dot}.expand({_listed(['batch' if x.type.constant else -1, *n.shape])})"
    ),
    ops.Gather: _gather,
    ops.OneHot: lambda n, x: Code(f"F.one_hot({x}, {n.depth}).float()"),
    ops.TopK: _top_k,
    ops.TakeAlong: _take_along,
}
"""The ops that are not here exist only as layers."""


def _symmetric(node: ops.Conv2d | ops.Pool) -> bool:
    """Whether the layer's own `padding` argument can express the node's."""
    top, left, bottom, right = node.padding
    small = isinstance(node, ops.Conv2d) or (2 * top <= node.kernel[0] and 2 * left <= node.kernel[1])
    return (top, left) == (bottom, right) and small


def _window(node: ops.Conv2d | ops.Pool) -> dict[str, Any]:
    """The settings of a convolution or a pool, in the order in which its function takes them."""
    common = {"stride": node.stride, "padding": node.padding[:2] if _symmetric(node) else (0, 0)}
    if isinstance(node, ops.Pool):
        return {"kernel_size": node.kernel} | common
    return common | {"dilation": node.dilation, "groups": node.groups}


def _keywords(settings: dict[str, Any]) -> str:
    """Keyword arguments as a person would write them: one number for a square, and no defaults."""
    short = {
        name: value[0] if isinstance(value, tuple) and value[0] == value[1] else value
        for name, value in settings.items()
    }
    defaults = {"padding": 0, "dilation": 1, "groups": 1, "bias": True}
    return _listed([f"{name}={value}" for name, value in short.items() if defaults.get(name) != value])


def _conv2d(node: ops.Conv2d, x: Type, weight: Type, *bias: Type) -> str:
    settings = {"kernel_size": weight.shape[2:], **_window(node), "bias": bool(bias)}
    return f"nn.Conv2d({x.shape[-3]}, {weight.shape[0]}, {_keywords(settings)})"


LAYERS: dict[type[ops.Op], Callable[..., str]] = {
    ops.Linear: lambda n, x, w, *bias: (
        f"nn.Linear({w.shape[1]}, {w.shape[0]}{'' if bias else ', bias=False'})"
    ),
    ops.Conv2d: _conv2d,
    ops.MaxPool2d: lambda n, x: f"nn.MaxPool2d({_keywords(_window(n))})",
    ops.AvgPool2d: lambda n, x: f"nn.AvgPool2d({_keywords(_window(n))})",
    ops.LayerNorm: lambda n, x, *_: f"nn.LayerNorm({x.shape[-1]}, eps={number(n.epsilon)})",
    ops.Relu: lambda n, x: "nn.ReLU()",
    ops.LeakyRelu: lambda n, x: f"nn.LeakyReLU({number(n.slope)})",
    ops.Elu: lambda n, x: f"nn.ELU({number(n.alpha)})",
    ops.Gelu: lambda n, x: f"nn.GELU({_GELU[n.form]})",
    ops.Silu: lambda n, x: "nn.SiLU()",
    ops.Mish: lambda n, x: "nn.Mish()",
    ops.Softplus: lambda n, x: "nn.Softplus()",
    ops.Tanh: lambda n, x: "nn.Tanh()",
    ops.Sigmoid: lambda n, x: "nn.Sigmoid()",
    ops.Reshape: lambda n, x: "nn.Flatten()",
}
"""From a node and the types of its operands to a constructor call."""


def is_plain_layer(node: ops.Op, x: Type) -> bool:
    """Whether calling the node's layer is all that it takes, so that it can stand in an nn.Sequential."""
    if isinstance(node, ops.Conv2d | ops.Pool):
        return x.rank == 3 and _symmetric(node)
    if isinstance(node, ops.Reshape):
        return len(node.shape) == 1 and x.rank > 1
    return type(node) in LAYERS


def layer_call(node: ops.Op, layer: str, x: Term, *more: object) -> Code:
    """The call of a layer, with the padding and the leading axes that the layer cannot see to itself."""
    if not isinstance(node, ops.Conv2d | ops.Pool):
        return Code(f"{layer}({_listed([x, *more])})")
    leading = x.type.shape[:-3]
    argument = f"{x.dot}.flatten(0, -4)" if leading else str(x)
    if not _symmetric(node):
        top, left, bottom, right = node.padding
        fill = ', value=float("-inf")' if isinstance(node, ops.MaxPool2d) else ""
        argument = f"F.pad({argument}, {[left, right, top, bottom]}{fill})"
    call = f"{layer}({_listed([argument, *more])})"
    return Code(f"{call}.unflatten(0, {[-1, *leading]})" if leading else call)


def layer_function(node: ops.Op, x: Term, *weights: Term) -> Code:
    """A layer as the function that its module calls, for code that has no modules."""
    arguments: list[object] = [*weights, None] if len(weights) == 1 else [*weights]
    if isinstance(node, ops.LayerNorm):
        arguments = [[x.type.shape[-1]], *arguments, number(node.epsilon)]
    if isinstance(node, ops.Conv2d | ops.Pool):
        arguments += [list(value) if isinstance(value, tuple) else value for value in _window(node).values()]
    # These ops have the names of torch's functions.
    return layer_call(node, f"F.{node.kind()}", x, *arguments)
