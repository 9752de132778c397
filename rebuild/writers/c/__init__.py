"""`rebuild c`: a policy as C99 that needs only libm, with a C++ header and a CMake file."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from rebuild.bundle import Bundle
from rebuild.checking.actors import Actor, Export, Stateless
from rebuild.errors import ExportError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.output import is_ours, staged_folder
from rebuild.writers.c import headers, lowering
from rebuild.writers.c.batch import batch
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.program import Plans
from rebuild.writers.c.runner import CompiledPolicy, exports_in
from rebuild.writers.c.self_test import SelfTest, self_test
from rebuild.writers.c.source import c_source


def write(bundle: Bundle, path: Path, force: bool, name: str = "policy") -> str:
    graph = bundle.graph
    interface = Interface(graph, name)
    plans = lowering.plans(graph, interface)
    rows, test = batch(plans.vector, interface), self_test(graph, interface, plans)
    export_id = headers.export_id(bundle, interface, plans, rows)
    texts = {
        f"{name}.c": c_source(graph, interface, plans, rows, test, export_id),
        f"{name}.h": headers.c_header(bundle, interface, plans, rows, export_id),
        f"{name}.hpp": headers.cpp_header(bundle, interface, export_id),
        "CMakeLists.txt": headers.filled("CMakeLists.txt", interface),
    }
    with staged_folder(path, list(texts), force) as scratch:
        for file, text in texts.items():
            (scratch / file).write_bytes(text.encode("ascii"))
    lines = _sizes(graph, name, plans, test)
    if not test.examples:
        lines.append(f"No example gave a result that can be checked, so {name}_self_test will fail.")
    if others := sorted(file.stem for file in path.glob("*.hpp") if file.stem != name and is_ours(file)):
        lines.append(
            f"CMakeLists.txt now builds {name}, and no longer {', '.join(others)}: give each policy a folder."
        )
    return "\n".join(lines)


def _sizes(graph: Graph, name: str, plans: Plans, test: SelfTest) -> list[str]:
    def size(data: Mapping[str, Array]) -> int:
        return sum(array.nbytes for array in data.values())

    def by_chip(plain: int, vector: int, what: str) -> str:
        where = f" on a microcontroller ({vector:,} on x86-64, AArch64 or WebAssembly)"
        return f"{plain:,} bytes {what}{where if vector != plain else ''}"

    weights = by_chip(size(plans.plain.constants), size(plans.vector.constants), "of weights")
    memory = headers.memory_bytes(graph, plans.plain), headers.memory_bytes(graph, *plans)
    return [
        f"Flash: {weights} and {size(test.data):,} of self-test examples, plus the code.",
        f"RAM: {by_chip(*memory, f'for each {name}_t')}, plus the stack, and no heap.",
    ]


def open_export(path: Path, bundle: Bundle) -> Export:
    if not (found := exports_in(path)):
        raise ExportError(f"{path} is damaged, or has no header from `rebuild c`.", "Export it again.")
    # A folder may hold several policies, each under its own name.
    wanted = bundle.fingerprint()
    header, fingerprint = next((export for export in found if export.fingerprint == wanted), found[0])

    built = cache(lambda: CompiledPolicy(bundle.graph, header))

    def start() -> Actor:
        policy = built()
        # A result below zero means that the self-test has no examples, which says nothing against the build.
        if (failed := policy.self_test()) > 0:
            problem = f"{header.with_suffix('.c')} fails its self-test, at example {failed}."
            raise ExportError(problem, "Check CC and CFLAGS, or run `rebuild c` again.")

        def initial_state(rows: int) -> Array:
            # The policy's memory still holds the last episode's state, which its own reset must clear.
            policy.reset()
            return np.tile(policy.memory[: bundle.graph.inputs[-1].shape[0]], (rows, 1))

        return Stateless(bundle.graph, policy, initial_state)

    def other_calls() -> dict[str, Actor]:
        if not built().batch_memory.size:
            return {}
        return {f"{header.stem}_act_batch": Stateless(bundle.graph, built().in_one_call)}

    return Export({"fingerprint": fingerprint}, start, other_calls)
