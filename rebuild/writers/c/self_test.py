"""Writes NAME_self_test and the data that it checks."""

from typing import NamedTuple

import numpy as np

from rebuild.graph.graph import Graph
from rebuild.graph.ports import NEXT_STATE, Array
from rebuild.writers.c import literals
from rebuild.writers.c.examples import Example, choose_examples
from rebuild.writers.c.forward import last_layer
from rebuild.writers.c.interface import STATE, Interface
from rebuild.writers.c.library import file_text
from rebuild.writers.c.program import Plans

_MOST_LAYER_OUTPUTS = 64
_LARGEST_NAN_EXAMPLE = 1024
_CHECKS = ("floats_differ", "ignores_nan")


class SelfTest(NamedTuple):
    code: str
    data: dict[str, Array]
    examples: int


class _Result(NamedTuple):
    label: str
    value: str
    pointer: str
    size: int


def self_test(graph: Graph, interface: Interface, plans: Plans) -> SelfTest:
    results = [_Result(a.name, a.port.value, a.private_name, a.port.type.size) for a in interface.outputs]
    if graph.state:
        results.append(_Result(NEXT_STATE, graph.outputs[-1].value, STATE, graph.state.type.size))
    if (layer := last_layer(graph)) and plans.vector.kept and plans.plain.kept:
        # Clipping and arg-max can hide a fault from the action, but not from the layer before them.
        count = min(graph.types[layer].size, _MOST_LAYER_OUTPUTS)
        offset = literals.by_vectors(plans.vector.kept.offset, plans.plain.kept.offset)
        results.append(_Result("last_layer", layer, f"SCRATCH + {offset}", count))
    examples = choose_examples(graph, [result.value for result in results])
    writer = _Writer(graph, interface)
    for number, example in enumerate(examples, 1):
        writer.check_example(number, example, results)
    if examples:
        writer.check_refusal(len(examples) + 1)
    return SelfTest(writer.code(), writer.data, len(examples))


class _Writer:
    def __init__(self, graph: Graph, interface: Interface) -> None:
        self.graph, self.interface = graph, interface
        self.data: dict[str, Array] = {}
        self._names = interface.private_names()
        self._lines: list[str] = []
        self._inputs: list[str] = []

    def check_example(self, number: int, example: Example, results: list[_Result]) -> None:
        feeds = zip(self.interface.inputs, example.inputs, strict=False)
        self._inputs = [self._store(f"example_{number}_{argument.name}", feed) for argument, feed in feeds]
        if self.graph.state:
            state = self._store(f"example_{number}_state", example.inputs[-1])
            self._lines.append(f"memcpy_stored(p->state, {state}, sizeof p->state);")
        failures = []
        for label, value, pointer, count in results:
            if value not in example.tolerances:
                continue
            expected = self._store(f"example_{number}_{label}", example.expected[value].ravel()[:count])
            if self.graph.types[value].dtype == "float32":
                tolerance = literals.number(float(f"{example.tolerances[value]:.2g}"))
                failures.append(f"floats_differ({pointer}, {expected}, {count}, {tolerance})")
            else:
                failures.append(f"memcmp_stored({pointer}, {expected}, sizeof {expected}) != 0")
        self._act(number, self._inputs, "0", failures)

    def check_refusal(self, number: int) -> None:
        """A build that acts on NaN, or may lose one that arises inside the network, must not pass."""
        self._lines.append(f"if (ignores_nan()) return {number};")
        for index, argument in enumerate(self.interface.inputs):
            if argument.port.dtype == "float32" and argument.port.type.size <= _LARGEST_NAN_EXAMPLE:
                broken = self.data[self._inputs[index]].flatten()
                broken[-1] = np.nan
                inputs = self._inputs.copy()
                inputs[index] = self._store(f"example_{number}_{argument.name}", broken)
                self._act(number, inputs, self.interface.macro("ERROR_NAN"), [])
                return

    def code(self) -> str:
        name = self.interface.name
        inputs = [
            f"DECLARE_COPY({a.c_type}, {a.private_name}, {self.interface.size_macro(a)});"
            for a in self.interface.inputs
        ]
        outputs = [
            f"{a.c_type} {a.private_name}[{self.interface.size_macro(a)}];" for a in self.interface.outputs
        ]
        if self._lines:
            lines = [*inputs, *outputs, *self._lines, "return 0;"]
        else:
            why = "/* No example gave a result that can be checked, so nothing can be proved. */"
            lines = [why, "(void)p;", "return -1;"]
        body = "".join(f"    {line}\n" for line in lines)
        return "\n".join(
            [
                literals.definitions(self.data),
                *(file_text(f"kernels/{check}.c") for check in _CHECKS if f"{check}(" in body),
                f"static CALLER int first_failure({name}_t *p) {{\n{body}}}\n",
                f"int {name}_self_test({name}_t *p) {{\n"
                f"    const int failure = first_failure(p);\n    {name}_reset(p);\n    return failure;\n}}\n",
            ]
        )

    def _act(self, number: int, inputs: list[str], status: str, failures: list[str]) -> None:
        names = [argument.private_name for argument in self.interface.arguments]
        self._lines += [
            *(f"SET_COPY({name}, {stored});" for name, stored in zip(names, inputs, strict=False)),
            f"if ({self.interface.name}_act(p, {', '.join(names)}) != {status}",
            *(f"    || {failure}" for failure in failures),
        ]
        self._lines[-1] += f") return {number};"

    def _store(self, name: str, array: Array) -> str:
        name = self._names.fresh(name)
        self.data[name] = array.astype(np.int32) if array.dtype == np.int64 else array
        return name
