"""Times policies from C and from Python, beside other runtimes. docs/reference/speed.md describes the method.

It needs Linux, a C and a C++ compiler, and this package's `dev` extra. Eigen takes part if its headers
are installed (Debian: libeigen3-dev). CC and CFLAGS choose how the policies are built.
"""

import argparse
import ctypes
import os
import shutil
import statistics
import sys
import warnings
from dataclasses import replace
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import aarch64
import cortex_m4
import floor
import networks
import numpy as np
import peers
import report
from ours import Build
from report import ACTIVE, COMPILED, FLOOR, HALVES, LITERT, ONNX_RUNTIME, OURS, PLAIN, SB3
from timing import FromC, FromPython, library, pointer, race

import rebuild
from rebuild.graph import ops
from rebuild.passes.rounding import round_weights

ROOT = Path(__file__).resolve().parents[2]
WITH_HALVES = "D", "E", "mlp1024x3"
ROWS = 1, 16, 256, 4096
MULTIPLY_ADD_RATE = "multiply-adds a microsecond"


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("networks", nargs="*", help=f"which to time, if not all: {', '.join(networks.DESCRIPTIONS)}")
    add("--eigen", type=Path, default=Path("/usr/include/eigen3"), help="the folder that holds Eigen/")
    add("--data", type=Path, default=ROOT.parent / "shared", help="trained agents and their observations")
    add("--seconds", type=float, default=1.2, help="how long each race lasts")
    add("--no-batches", action="store_true", help="leave out the batches and Python")
    add("--update-docs", action="store_true", help="write the tables and the chart of speed.md")
    options = parser.parse_args()
    if set(options.networks) - set(networks.DESCRIPTIONS):
        parser.error("--help lists the networks.")
    if options.update_docs and (options.networks or options.no_batches):
        parser.error("--update-docs needs every network and the batches.")
    return options


def checked(field):
    for contender in field:
        contender.check()
    return field


def race_with_floor(field, network, seconds):
    """The core's rates are measured in the same rounds. It reads as many bytes as a call's weights have."""
    work = floor.work_of(network.graph, network.observations)
    size = np.array([sum(layer.weight_bytes for layer in work) // 256 * 256], np.int64)
    memory, rates = (
        np.ones(size[0] + 64, np.uint8),
        library("rates.cpp", "-O2", "-march=native", "-ffp-contract=fast"),
    )
    aligned, vector = memory[-memory.ctypes.data % 64 :][None, : size[0]], [np.zeros(16, np.float32)]
    multiplying = FromC("multiplying", rates.multiply, None, np.float32([[0.5, 0.5]]), vector)
    reading = FromC("reading", rates.read_through, pointer(size), aligned, vector)
    times = race([*field, multiplying, reading], seconds)
    rate = ctypes.c_long.in_dll(rates, "multiply_adds_a_call").value / times.pop(multiplying.name)
    least = floor.floor(work, network.rows, rate, size[0] / times.pop(reading.name))
    return times | {FLOOR: least, MULTIPLY_ADD_RATE: rate}


def time_single(network, options):
    """The microseconds of each contender and of the slow calls, and the plain build."""
    slowest = build = Build(network, "plain")
    field = [build.single(OURS), *peers.OnnxRuntime(network).from_c(), peers.LiteRt(network).from_c()]
    if network.skips_zeros:
        slowest = Build(network.without_zeros(), "active")
        field.append(slowest.single(ACTIVE))
    if network.name in WITH_HALVES:
        field.append(Build(replace(network, bundle=round_weights(network.bundle)), "float16").single(HALVES))
    is_mlp = network.name in networks.STOCK and all(isinstance(node, ops.Linear) for node in network.layers)
    if is_mlp and options.eigen.exists():
        field += peers.eigen(network, options.eigen)
    return race_with_floor(checked(field), network, options.seconds) | slowest.delays(), build


def time_batches(network, seconds):
    """For each number of rows, the microseconds from C and from Python."""
    build, plain = Build(network, "batch", has_batch=True), rebuild.Policy(network.bundle)
    policies = {PLAIN: plain, COMPILED: plain.compile()}
    for rows in ROWS:
        batched = replace(network, rows=rows)
        onnx_runtime, litert = peers.OnnxRuntime(batched), peers.LiteRt(batched)
        field = [build.batched(OURS, batched), *onnx_runtime.from_c(), litert.from_c()]
        from_c = race_with_floor(checked(field), batched, seconds)
        field = [onnx_runtime.from_python(), litert.from_python(), peers.stable_baselines(batched)]
        field += [
            FromPython(name, policy.predict, batched.batches(), batched.actions)
            for name, policy in policies.items()
        ]
        yield rows, from_c, race(checked(field), seconds)


def instruction_counts():
    for module in (aarch64, cortex_m4):
        if all(map(shutil.which, module.TOOLS)):
            yield module.__name__, module.table()
        else:
            print(
                f"The table of {module.__name__} stays: it needs {' and '.join(module.TOOLS)}.",
                file=sys.stderr,
            )


def main():
    options = parse_options()
    warnings.simplefilter("ignore")
    single, from_c, from_python, builds, trained = {}, {}, {}, [], []
    for name in options.networks or networks.DESCRIPTIONS:
        network = networks.load(name, options.data)
        print(f"{name}: {'trained' if network.is_trained else 'seeded'} weights", file=sys.stderr)
        trained += [name] * network.is_trained
        single[name], build = time_single(network, options)
        builds.append(build)
        if name in networks.BATCHED and not options.no_batches:
            for rows, *times in time_batches(network, options.seconds / 2):
                from_c[name, rows], from_python[name, rows] = times
    rate = statistics.median(times[MULTIPLY_ADD_RATE] for times in single.values())
    sections = {
        "machine": report.machine(trained, rate),
        "single": report.single(single, builds),
        "float16": report.halves(single),
        "delays": report.delays(single),
        "batches": report.batches(from_c, [OURS], [LITERT, ONNX_RUNTIME, FLOOR]),
        "python": report.batches(from_python, [PLAIN, COMPILED], [LITERT, ONNX_RUNTIME, SB3]),
    }
    print(*sections.values(), "\n".join(report.shortfalls(single)) or "Every goal is met.", sep="\n")
    if options.update_docs:
        page = ROOT / "docs" / "reference" / "speed.md"
        page.write_text(report.with_sections(page.read_text(), sections | dict(instruction_counts())))
        report.chart(single, page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
