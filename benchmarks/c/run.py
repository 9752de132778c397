"""Times policy_act beside ONNX Runtime, libtorch and Eigen. docs/reference/c-speed.md describes the method.

It needs Linux, a C and a C++ compiler, and this package's `dev` extra. Eigen takes part if its headers are
installed (Debian: libeigen3-dev). CC and CFLAGS choose how the policies are built.
"""

import argparse
import ctypes
import os
import random
import statistics
import sys
import warnings
from dataclasses import replace
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import contenders
import networks
import report
from contenders import HALVES, OURS, WORST, pointer

from rebuild.graph import ops
from rebuild.passes.rounding import round_weights

ROOT = Path(__file__).resolve().parents[2]
ROUND_MICROSECONDS = 1000
FEWEST_WARMING_CALLS = 8
WITH_HALVES = ("D", "E", "mlp1024x3")


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("networks", nargs="*", help=f"which to time, if not all: {', '.join(networks.DESCRIPTIONS)}")
    add("--eigen", type=Path, default=Path("/usr/include/eigen3"), help="the folder that holds Eigen/")
    add("--data", type=Path, default=ROOT.parent / "shared", help="trained agents and their observations")
    add("--rounds", type=int, default=200)
    add("--update-docs", action="store_true", help="write the table and the chart of c-speed.md")
    options = parser.parse_args()
    if set(options.networks) - set(networks.DESCRIPTIONS) or options.rounds < 1:
        parser.error("--help lists the networks, and --rounds takes a positive number.")
    return options


def build(network, options):
    """Every contender, and what it cost to build ours."""
    ours, cost = contenders.ours(network, OURS)
    field = [ours, *contenders.onnx_runtime(network)]
    if "op_linear_sparse" in (contenders.folder_of(network, OURS) / "c" / "policy.c").read_text():
        field.append(contenders.ours(network.without_zeros(), WORST)[0])
    if network.name in WITH_HALVES:
        rounded = round_weights(network.bundle)
        field.append(contenders.ours(replace(network, bundle=rounded), HALVES)[0])
    if network.name in networks.STOCK:
        field += contenders.libtorch(network)
        if options.eigen.exists() and all(isinstance(node, ops.Linear) for node in network.layers):
            field += contenders.eigen(network, options.eigen)
    return field, cost


def race(field, rounds):
    """Contenders take turns, so that whatever else the machine does falls on all alike."""
    timer = contenders.library(contenders.HERE / "timer.cpp", "-O2")
    timer.time_warm.restype = timer.time_cold.restype = ctypes.c_double

    def warm(contender, first, calls):
        rows = contender.observations
        sizes, span = map(ctypes.c_long, (rows[0].nbytes, len(rows))), map(ctypes.c_long, (first, calls))
        arguments = contender.act, contender.instance, pointer(rows), *sizes, pointer(contender.result), *span
        return timer.time_warm(*arguments)

    estimates = [min(warm(contender, 0, 8) for _ in range(5)) for contender in field]
    order, shuffle = list(zip(field, estimates, strict=True)), random.Random(0).shuffle
    for turn in range(rounds):
        # A fixed order would charge one contender for always following the heaviest.
        shuffle(order)
        for contender, estimate in order:
            calls = max(2, round(ROUND_MICROSECONDS / estimate))
            warming = max(FEWEST_WARMING_CALLS, calls // 4)
            # Untimed calls, on earlier observations, bring the weights back into the caches.
            first = turn * (warming + calls)
            warm(contender, first, warming)
            contender.warm.append(warm(contender, first + warming, calls))
    for contender in field * 4:
        for _ in range(max(1, rounds // 8)):
            obs = contender.observations[len(contender.cold) % len(contender.observations), None]
            arguments = contender.act, contender.instance, pointer(obs), pointer(contender.result)
            contender.cold.append(timer.time_cold(*arguments))


def best_medians(field, kind):
    medians = sorted(((statistics.median(getattr(it, kind)), it.name) for it in field), reverse=True)
    return {name: median for median, name in medians}


def main():
    options = parse_options()
    warnings.simplefilter("ignore")
    cores = os.sched_getaffinity(0)
    warm, cold, costs, trained = {}, {}, {}, []
    for name in options.networks or networks.DESCRIPTIONS:
        network = networks.load(name, options.data)
        print(f"{name}: {'trained' if network.is_trained else 'seeded'} weights", file=sys.stderr)
        trained += [name] * network.is_trained
        field, costs[name] = build(network, options)
        for contender in field:
            contender.check()
        os.sched_setaffinity(0, {max(cores)})
        race(field, options.rounds)
        os.sched_setaffinity(0, cores)
        warm[name], cold[name] = best_medians(field, "warm"), best_medians(field, "cold")
    text = report.markdown(warm, cold, trained, costs)
    print(text)
    if options.update_docs:
        report.update_docs(ROOT / "docs" / "reference", text, warm)
    print("\n".join(report.shortfalls(warm)) or "Every goal is met.")


if __name__ == "__main__":
    main()
