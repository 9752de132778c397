"""Turns each op into calls of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.writers.c import packing
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.literals import number
from rebuild.writers.c.program import Plan, Program
from rebuild.writers.c.views import Cursor, View, inverse, loops, merged, padded, row_loops, row_major

_FEWEST_SPARSE_INPUTS = 32
_KEEP_ZEROS = ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.MaxPool2d
"""Only a guess, which picks the quicker of two kernels."""


def plan(graph: Graph, interface: Interface) -> Plan:
    """The forward pass. It keeps the result of `last_layer` in scratch, for the self-test."""
    lowering = _Lowering(graph, interface)
    lowering.take_inputs()
    for node in graph.nodes:
        lowering.lower(node)
    lowering.give_outputs()
    layer = last_layer(graph)
    return lowering.program.finish(lowering.values[layer] if layer else None)


def last_layer(graph: Graph) -> str | None:
    return next(
        (node.name for node in reversed(graph.nodes) if isinstance(node, ops.Linear | ops.Matmul)), None
    )


class _Lowering:
    def __init__(self, graph: Graph, interface: Interface) -> None:
        self.graph, self.interface = graph, interface
        self.program = Program(interface.private_names())
        self.values: dict[str, View] = {}
        self._mostly_zero: set[str] = set()
        self._packed: dict[tuple[Any, ...], View] = {}
        self._on_nan, self._on_index = (f"return {interface.macro(f'ERROR_{e}')};" for e in ("NAN", "INDEX"))

    def take_inputs(self) -> None:
        used = {port.value for port in self.graph.outputs} | {k for k, v in self.graph.users.items() if v}
        for argument in self.interface.inputs:
            port, name, size = argument.port, argument.private_name, argument.port.type.size
            view = View(name, (size,), (1,), is_int=port.dtype == "int64")
            if port.dtype == "float32":
                self._refuse_nan(view)
            elif port.value not in used:
                self.program.add(f"(void){name};")
            elif not view.is_int:
                view = self.program.buffer((size,))
                self.program.add(f"from_{port.dtype}({view.pointer}, {name}, {size});")
            self.values[port.value] = self._reshaped(view, port.shape)
        if state := self.graph.state:
            self.values[state.value] = View("p->state", state.shape, (1,))

    def lower(self, node: ops.Op) -> None:
        self.program.comment = f"{node.name} {list(self.graph.types[node.name].shape)}"
        # The arg-max kernel finds NaN by itself.
        for name in () if isinstance(node, ops.Argmax) else self.graph.nan_checks.get(node.name, ()):
            self._refuse_nan(self.program.contiguous(self.values[name]))
        self.values[node.name] = LOWERINGS[type(node)](self, node)
        keeps_zeros = isinstance(node, _KEEP_ZEROS) and self._mostly_zero.intersection(node.inputs)
        if isinstance(node, ops.Relu) or keeps_zeros:
            self._mostly_zero.add(node.name)

    def give_outputs(self) -> None:
        program = self.program
        program.comment = ""
        results = {}
        for port in self.graph.outputs:
            # By way of scratch, since an output may be the very memory of an input.
            view = self.values[port.value]
            results[port.name] = view = (
                program.contiguous(view) if program.is_scratch(view) else program.copied(view)
            )
            if not view.is_int:
                self._refuse_nan(view)
        targets = {argument.port.name: argument.private_name for argument in self.interface.outputs}
        for index, (name, view) in enumerate(results.items()):
            target = "p->state" if name == NEXT_STATE else targets[name]
            optional = f"if ({target}) " if index and name != NEXT_STATE else ""
            program.add(f"{optional}memcpy({target}, {view.pointer}, {view.size} * sizeof *{target});")

    def _refuse_nan(self, view: View) -> None:
        self.program.add(f"if (has_nan({view.pointer}, {view.size})) {self._on_nan}")

    def _view(self, name: str) -> View:
        if name not in self.values:
            self.values[name] = self.program.constant(name, self.graph.tensors[name])
        return self.values[name]

    def _first(self, node: ops.Op) -> View:
        return self._view(node.inputs[0])

    def _shape(self, node: ops.Op) -> tuple[int, ...]:
        return self.graph.types[node.name].shape

    def _reshaped(self, view: View, shape: tuple[int, ...]) -> View:
        return view.reshaped(shape) or replace(
            self.program.copied(view), shape=shape, strides=row_major(shape)
        )

    # Layers

    def linear(self, node: ops.Linear) -> View:
        return self._dense(node, self._first(node), *self._weight_and_bias(node))

    def matmul(self, node: ops.Matmul) -> View:
        *leading, rows, outputs = self._shape(node)
        a = self._first(node)
        if (stored := self.graph.tensors.get(node.inputs[1])) is not None:
            weight = stored.swapaxes(-1, -2)[..., None, :, :]
            return self._dense(node, a, weight, np.zeros(weight.shape[:-1], np.float32))
        a, b = self.program.in_rows(a), self.program.contiguous(self._view(node.inputs[1]))
        result = self.program.buffer(self._shape(node))
        matrices = replace(b, shape=(*b.shape[:-2], 1), strides=(*b.strides[:-2], 0))
        views = [view.broadcast((*leading, rows)) for view in (result.outer(), a.outer(), matrices)]
        self._call("op_matmul", views, f"{a.shape[-1]}, {outputs}")
        return result

    def _weight_and_bias(self, node: ops.Op) -> tuple[Array, Array]:
        weight, *bias = (self.graph.tensors[name] for name in node.inputs[1:])
        return weight, bias[0] if bias else np.zeros(len(weight), np.float32)

    def _dense(self, node: ops.Op, source: View, weight: Array, bias: Array) -> View:
        """The leading axes of the weight, [..., outputs, inputs], broadcast against those of the source."""
        outputs, inputs = weight.shape[-2:]
        source, result = self.program.in_rows(source), self.program.buffer(self._shape(node))
        kernel, sizes, width = "op_linear", f"{inputs}, {outputs}", packing.LINEAR_PANEL
        if outputs <= packing.MOST_NARROW and inputs > outputs:
            kernel, width = "op_linear_narrow", 0
        # Zero times infinity is NaN, and so may not be skipped.
        elif (
            node.inputs[0] in self._mostly_zero
            and inputs >= _FEWEST_SPARSE_INPUTS
            and np.isfinite(weight).all()
        ):
            kernel, width = "op_linear_sparse", padded(outputs)
            sizes += f", {self.program.buffer((inputs,), is_int=True).pointer}"
        if (key := (type(node), node.inputs[1:], width)) not in self._packed:
            packed = packing.panels(weight, bias, width) if width else packing.dot_products(weight, bias)
            self._packed[key] = self.program.constant(node.name, packed)
        views = [view.outer().broadcast(result.shape[:-1]) for view in (result, source, self._packed[key])]
        self._call(kernel, views, sizes)
        return result

    def conv2d(self, node: ops.Conv2d) -> View:
        weight, bias = self._weight_and_bias(node)
        image = self._padded(self._first(node), node.padding, 0.0)
        *leading, channels, rows, columns = self._shape(node)
        result = self.program.buffer((*leading, rows, columns, channels)).moved(-1, -3)
        spacing = np.multiply(image.strides[-3:], (1, *node.dilation))
        offsets = spacing @ np.indices(weight.shape[1:]).reshape(3, -1)
        order = np.argsort(offsets, kind="stable")
        grouped = weight.reshape(node.groups, channels // node.groups, -1)[..., order]
        packed = packing.panels(grouped, bias.reshape(node.groups, -1), packing.CONV_PANEL)
        views = [view.split(len(leading), node.groups).outer(3) for view in (result, image)]
        views.append(self.program.constant(node.name, packed).outer().broadcast(views[0].shape))
        settings = f"{self._grid(node, image, offsets[order])}, {channels // node.groups}, {channels}"
        self._call("op_conv2d", views, settings)
        return result

    def pool(self, node: ops.Pool) -> View:
        image = self._padded(
            self._first(node), node.padding, -np.inf if isinstance(node, ops.MaxPool2d) else 0.0
        )
        image = self.program.in_rows(image.moved(-3, -1)).moved(-1, -3)
        *leading, channels, rows, columns = self._shape(node)
        result = self.program.buffer((*leading, rows, columns, channels)).moved(-1, -3)
        grid = self._grid(node, image, np.array(image.strides[-2:]) @ np.indices(node.kernel).reshape(2, -1))
        self._call(f"op_{node.kind()}", [result.outer(3), image.outer(3)], f"{grid}, {channels}")
        return result

    def _padded(self, image: View, padding: ops.Padding, value: float) -> View:
        if not any(padding):
            return image
        (*leading, channels, rows, columns), (top, left, bottom, right) = image.shape, padding
        whole = self.program.buffer((*leading, top + rows + bottom, left + columns + right, channels))
        self.program.add(f"fill({whole.pointer}, {number(value)}, {whole.size});")
        inside = whole.sliced(-3, top, top + rows).sliced(-2, left, left + columns)
        self.program.copy(inside, image.moved(-3, -1))
        return whole.moved(-1, -3)

    def _call(self, kernel: str, views: Sequence[View], settings: str) -> None:
        """Call the kernel for each element of these views, with a pointer into each."""
        self.program.add(
            *loops(views, lambda *at: f"{kernel}({', '.join(x.pointer for x in at)}, {settings});")
        )

    def _grid(self, node: ops.Conv2d | ops.Pool, image: View, offsets: Array) -> str:
        counts = self._shape(node)[-2:]
        # With a single window the stride is unused, and may be too large for an int.
        down, across = np.multiply(node.stride, image.strides[-2:]) * np.greater(counts, 1)
        table = self.program.constant(f"{node.name}_taps", offsets)
        return f"grid({counts[0]}, {counts[1]}, {down}, {across}, {table.pointer}, {table.size})"

    def layer_norm(self, node: ops.LayerNorm) -> View:
        source, weight, bias = map(self._view, node.inputs)
        return self._row_by_row(node, source, weight.pointer, bias.pointer, number(node.epsilon))

    # Element by element

    def unary(self, node: ops.Op) -> View:
        match node:
            case ops.LeakyRelu(slope=setting) | ops.Elu(alpha=setting):
                return self._map(f"op_{node.kind()}", self._first(node), number(setting))
            case ops.Gelu(form=form):
                return self._map(f"op_gelu_{form}", self._first(node))
        return self._map(f"op_{node.kind()}", self._first(node))

    def _map(self, kernel: str, source: View, *settings: str) -> View:
        def call(y: Cursor, x: Cursor, count: int) -> str:
            return f"{kernel}({', '.join([y.pointer, x.pointer, *settings])}, {count});"

        return self._elementwise([source], source.shape, call, steps=(1,))

    def arithmetic(self, node: ops.Op) -> View:
        def call(y: Cursor, *places: Cursor, count: int) -> str:
            return f"op_{node.kind()}({y.pointer}, {', '.join(map(_operand, places))}, {count});"

        return self._elementwise(list(map(self._view, node.inputs)), self._shape(node), call, steps=(0, 1))

    def _elementwise(
        self, sources: Sequence[View], shape: tuple[int, ...], call: Callable[..., str], steps: Sequence[int]
    ) -> View:
        """Works in the order in which the data lies, so that an image stays channels last."""
        views = [view.broadcast(shape) for view in sources]
        leader = next((v for v in sources if v.shape == shape and v.stored is None and all(v.strides)), None)
        order = leader.memory_order() if leader else list(range(len(shape)))
        views = [
            replace(view, strides=(0,) * view.rank)
            if 0 in steps and view.single_value() is not None
            else view
            for view in (view.transposed(order) for view in views)
        ]
        views = [view if view.step in steps else self.program.copied(view) for view in views]
        ordered, rows = views[0].shape, merged(views)
        bases = [view.base for view in views]
        in_place = [v for v in rows if v.strides == (1,) and not v.offset and bases.count(v.base) == 1]
        result = self.program.buffer(rows[0].shape, may_overwrite=in_place)
        self.program.add(*row_loops([result, *rows], partial(call, count=result.shape[-1])))
        return self._reshaped(result, ordered).transposed(inverse(order))

    def cast(self, node: ops.Cast) -> View:
        source, origin = self._first(node), self.graph.types[node.inputs[0]].dtype
        if source.is_int != (node.to == "int64"):
            source = self.program.contiguous(source)
            result = self.program.buffer((source.size,), is_int=not source.is_int)
            arguments = f"{result.pointer}, {source.pointer}, {source.size}"
            self.program.add(
                f"from_int({arguments});" if source.is_int else f"if (to_int({arguments})) {self._on_index}"
            )
            source = self._reshaped(result, source.shape)
        return self._map("to_bool", source) if node.to == "bool" and origin != "bool" else source

    # Along one axis

    def reduction(self, node: ops.Reduction) -> View:
        source = self.program.in_rows(self._first(node).moved(node.axis, -1))
        result = self.program.buffer(self._shape(node), is_int=isinstance(node, ops.Argmax))

        def statement(y: Cursor, x: Cursor) -> str:
            assignment = f"{y.element} = op_{node.kind()}({x.pointer}, {source.shape[-1]})"
            return f"if (({assignment}) < 0) {self._on_nan}" if result.is_int else f"{assignment};"

        self.program.add(*loops([result, source.outer()], statement))
        return result

    def softmax(self, node: ops.Softmax) -> View:
        return self._row_by_row(node, self._first(node).moved(node.axis, -1)).moved(-1, node.axis)

    def _row_by_row(self, node: ops.Op, source: View, *settings: str) -> View:
        source, result = self.program.in_rows(source), self.program.buffer(source.shape)
        rest = ", ".join([*settings, str(source.shape[-1])])
        self._call(f"op_{node.kind()}", [result.outer(), source.outer()], rest)
        return result

    # Layout

    def reshape(self, node: ops.Reshape) -> View:
        return self._reshaped(self._first(node), node.shape)

    def transpose(self, node: ops.Transpose) -> View:
        return self._first(node).transposed(node.axes)

    def slice(self, node: ops.Slice) -> View:
        return self._first(node).sliced(node.axis, node.start, node.stop)

    def broadcast(self, node: ops.Broadcast) -> View:
        return self._first(node).broadcast(node.shape)

    def concat(self, node: ops.Concat) -> View:
        result, start = self.program.buffer(self._shape(node), self._first(node).is_int), 0
        for part in map(self._view, node.inputs):
            self.program.copy(result.sliced(node.axis, start, start + part.shape[node.axis]), part)
            start += part.shape[node.axis]
        return result

    def gather(self, node: ops.Gather) -> View:
        table, indices = (self.program.contiguous(self._view(name)) for name in node.inputs)
        result = self.program.buffer(self._shape(node))
        rows, width = table.shape[node.axis], row_major(table.shape)[node.axis]
        settings = f"{rows}, {width}, {indices.pointer}, {indices.size}"
        self.program.add(
            *loops(
                [view.outer(view.rank - node.axis) for view in (result, table)],
                lambda y, x: f"if (op_gather({y.pointer}, {x.pointer}, {settings})) {self._on_index}",
            )
        )
        return result

    def one_hot(self, node: ops.OneHot) -> View:
        indices, result = self.program.contiguous(self._first(node)), self.program.buffer(self._shape(node))
        call = f"op_one_hot({result.pointer}, {indices.pointer}, {indices.size}, {node.depth})"
        self.program.add(f"if ({call}) {self._on_index}")
        return result


def _operand(place: Cursor) -> str:
    if (value := place.view.single_value()) is not None:
        return f"same({number(value)})"
    return f"each({place.pointer})" if place.step else f"same({place.element})"


_UNARY = (
    ops.Relu, ops.LeakyRelu, ops.Elu, ops.Gelu, ops.Silu, ops.Mish, ops.Softplus, ops.Tanh, ops.Sigmoid,
    ops.Exp, ops.Log, ops.Sqrt, ops.Erf, ops.Abs, ops.Floor, ops.Sin, ops.Cos,
)  # fmt: skip
_ARITHMETIC = (
    ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Fmod, ops.Pow, ops.Maximum, ops.Minimum, ops.Less, ops.Equal,
    ops.Clip, ops.Where,
)  # fmt: skip

LOWERINGS: dict[type[ops.Op], Callable[[_Lowering, Any], View]] = {
    ops.Linear: _Lowering.linear,
    ops.Matmul: _Lowering.matmul,
    ops.Conv2d: _Lowering.conv2d,
    ops.MaxPool2d: _Lowering.pool,
    ops.AvgPool2d: _Lowering.pool,
    ops.LayerNorm: _Lowering.layer_norm,
    **dict.fromkeys(_UNARY, _Lowering.unary),
    **dict.fromkeys(_ARITHMETIC, _Lowering.arithmetic),
    ops.Cast: _Lowering.cast,
    **dict.fromkeys((ops.ReduceSum, ops.ReduceMax, ops.Argmax), _Lowering.reduction),
    ops.Softmax: _Lowering.softmax,
    ops.Reshape: _Lowering.reshape,
    ops.Transpose: _Lowering.transpose,
    ops.Slice: _Lowering.slice,
    ops.Concat: _Lowering.concat,
    ops.Broadcast: _Lowering.broadcast,
    ops.Gather: _Lowering.gather,
    ops.OneHot: _Lowering.one_hot,
}
