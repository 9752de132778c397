"""Times policy_act beside ONNX Runtime, libtorch and Eigen. docs/c-speed.md describes the method.

It needs Linux, a C and a C++ compiler, this package's `dev` extra, Eigen's headers (Debian: libeigen3-dev)
and ONNX Runtime's C headers, which its wheel lacks: conda-forge's onnxruntime-cpp has them, and so does a
release archive. They may be older than the wheel, whose library is the one that is timed.
"""

import argparse
import ctypes
import os
import random
import statistics
import sys
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")

import contenders
import networks
import report
from contenders import NATIVE, PLAIN, WORST, pointer

from rebuild.graph import ops

ROOT = Path(__file__).resolve().parents[2]
ROUND_MICROSECONDS = 1000
FEWEST_WARMING_CALLS = 8


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--onnxruntime",
        type=Path,
        default=Path("/usr"),
        help="a folder with ONNX Runtime's headers in include/",
    )
    add("--eigen", type=Path, default=Path("/usr/include/eigen3"), help="the folder that holds Eigen/")
    add("--data", type=Path, default=ROOT.parent / "shared", help="trained agents and their observations")
    add("--networks", default="ABCDE", help="which to time (default: ABCDE)")
    add("--rounds", type=int, default=400)
    add("--update-docs", action="store_true", help="write the tables and the chart of docs/c-speed.md")
    options = parser.parse_args()
    header = next((options.onnxruntime / "include").rglob("onnxruntime_c_api.h"), None)
    if header is None:
        parser.error(
            f"there is no onnxruntime_c_api.h under {options.onnxruntime}/include. Get one with\n"
            "  micromamba create -p build/onnxruntime -c conda-forge onnxruntime-cpp\n"
            "and pass --onnxruntime build/onnxruntime."
        )
    if not (options.eigen / "Eigen" / "Core").exists():
        parser.error(f"there is no Eigen/Core in {options.eigen}. Install libeigen3-dev, or pass --eigen.")
    if not options.networks or set(options.networks) - set(networks.DESCRIPTIONS) or options.rounds < 1:
        parser.error("--networks takes letters from A to E, and --rounds a positive number.")
    options.onnxruntime = header.parent
    return options


def build(network, options):
    """Every contender, and what it cost to build ours."""
    plain, cost = contenders.ours(network, PLAIN)
    field = [contenders.ours(network, NATIVE)[0], plain]
    if any(isinstance(node, ops.Relu) for node in network.graph.nodes):
        field.append(contenders.ours(network.without_zeros(), WORST)[0])
    field += [*contenders.onnx_runtime(network, options.onnxruntime), *contenders.libtorch(network)]
    if all(isinstance(node, ops.Linear) for node in network.layers):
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
            obs = contender.observations[len(contender.cold) % len(contender.observations)]
            arguments = contender.act, contender.instance, pointer(obs), pointer(contender.result)
            contender.cold.append(timer.time_cold(*arguments))


def best_medians(field, kind):
    medians = sorted(((statistics.median(getattr(it, kind)), it.name) for it in field), reverse=True)
    return {name: median for median, name in medians}


def main():
    options = parse_options()
    cores = os.sched_getaffinity(0)
    warm, cold, costs, trained = {}, {}, {}, []
    for letter in options.networks:
        network = networks.load(letter, options.data)
        print(f"{letter}: {'trained' if network.is_trained else 'seeded'} weights", file=sys.stderr)
        trained += [letter] * network.is_trained
        field, costs[letter] = build(network, options)
        for contender in field:
            contender.check()
        os.sched_setaffinity(0, {max(cores)})
        race(field, options.rounds)
        os.sched_setaffinity(0, cores)
        warm[letter], cold[letter] = best_medians(field, "warm"), best_medians(field, "cold")
    text = report.markdown(warm, cold, trained, costs)
    print(text)
    if options.update_docs:
        report.update_docs(ROOT / "docs", text, warm)
    print("\n".join(report.shortfalls(warm)) or "Every goal is met.")


if __name__ == "__main__":
    main()
