"""The tables and the chart of docs/reference/speed.md."""

import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

from networks import DESCRIPTIONS
from timing import CC, CFLAGS

OURS, ACTIVE, HALVES, FLOOR = "rebuild", "every unit active", "float16", "floor"
PLAIN, COMPILED = "`predict`", "compiled"
LITERT, ONNX_RUNTIME, EIGEN, SB3 = PEERS = "LiteRT", "ONNX Runtime", "Eigen", "Stable-Baselines3"

_FACTS = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
VECTORS = next((name for name in ("avx512f", "avx2") if name in _FACTS.get("flags", "").split()), "")

_WITH_AVX512 = {"E": 1.7, "shared8": 1.7, "shared32": 1.3, "transformer": 1.6, "impala": 2.1}
_GOALS = {
    LITERT: {},
    EIGEN: {"B": 2.2, "C": 1.6},
    ONNX_RUNTIME: {
        "A": 10, "B": 5.5, "C": 3.3, "D": 1.5, "E": 1.6, "mlp1024x3": 1.1, "simba": 1.8, "one_hot5000": 50,
        "lstm256": 1.6, "gru128": 3.2, "shared8": 1.25, "per_agent8": 1.3, "gatv2": 2.3, "transformer": 1.25,
        "lidar": 1.4, "impala": 1.7, "board": 1.7, "fourier": 2.5,
    } | (_WITH_AVX512 if VECTORS == "avx512f" else {}),
}  # fmt: skip
"""How many times faster than each peer `rebuild` is meant to be, where that is more than once."""
_FLOAT16_GOAL = 1.6


def table(columns, rows):
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value):
    return "" if value is None else f"{value:#.3g}".rstrip(".") if value < 999 else f"{value:.0f}"


def _best_peer(times):
    return min(times[peer] for peer in PEERS if peer in times)


def machine(trained, rate):
    details = f" (family {_FACTS['cpu family']}, model {_FACTS['model']}, {VECTORS})" if VECTORS else ""
    compiler = subprocess.check_output([CC, "--version"], text=True).splitlines()[0]
    packages = {LITERT: "ai-edge-litert", ONNX_RUNTIME: "onnxruntime", SB3: "stable-baselines3"}
    packages |= {"torch": "torch", "NumPy": "numpy"}
    versions = ", ".join(
        f"{name} {importlib.metadata.version(package)}" for name, package in packages.items()
    )
    return (
        f"One core of {_FACTS.get('model name', platform.machine())}{details}, which did {rate / 1000:.0f} "
        f"multiply-adds a nanosecond.\n{compiler} with `{CFLAGS}`.\n{versions}.\n"
        f"Trained weights and recorded observations: {', '.join(trained) or 'none'}.\n"
    )


def single(results, builds):
    """`results` has the microseconds of each contender, for each network."""
    columns = [column for column in (OURS, *PEERS, FLOOR) if any(column in row for row in results.values())]

    def line(name, times):
        ratios = _best_peer(times) / times[OURS], times[OURS] / times[FLOOR]
        return [f"{name}: {DESCRIPTIONS[name]}", *map(_figure, (*map(times.get, columns), *ratios))]

    heads = ["Microseconds", *columns, "lead over the best peer", "times the floor"]
    seconds, megabytes = max(build.seconds for build in builds), max(build.megabytes for build in builds)
    costs = f"Generating and compiling any of them took at most {seconds:.1f} s and {megabytes:.0f} MB.\n"
    return f"{table(heads, [line(*item) for item in results.items()])}\n{costs}"


def halves(results):
    rows = [
        [name, _figure(times[HALVES]), _figure(times[OURS] / times[HALVES])]
        for name, times in results.items()
        if HALVES in times
    ]
    return table(["Network", "Microseconds", "lead over float32"], rows)


def delays(results):
    columns = {ACTIVE: ACTIVE, "first": "first call", "prepared": "first call after warming up"}
    columns["emptied"] = "caches emptied"
    rows = [[name, *(_figure(times.get(key)) for key in columns)] for name, times in results.items()]
    return table(["Microseconds", *columns.values()], rows)


def batches(results, ours, others):
    """`results` is by network and rows. The last of `ours` is compared with the best peer."""
    columns, lines = [*ours, *others], []
    for (name, rows), times in results.items():
        figures = *(times[column] / rows for column in columns), _best_peer(times) / times[ours[-1]]
        lines.append([name, f"{rows:,}", *map(_figure, figures)])
    return table(["Microseconds a row", "rows", *columns, "lead over the best peer"], lines)


def shortfalls(results):
    leads = [
        (f"{name} leads {peer}", times[peer] / times[OURS], goals.get(name, 1))
        for name, times in results.items()
        for peer, goals in _GOALS.items()
        if peer in times
    ]
    if times := results.get("mlp1024x3"):
        leads.append(("mlp1024x3 gains from float16", times[OURS] / times[HALVES], _FLOAT16_GOAL))
    return [f"{what} by {lead:.2f}, short of {goal}." for what, lead, goal in leads if lead < goal]


def with_sections(page, sections):
    """The page with each text between the comment of its name and the next `<!-- end -->`."""
    for name, text in sections.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        page = before + start + text + rest[rest.index("<!-- end -->") :]
    return page


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "rebuild", "svg.fonttype": "none", "font.size": 9})
    names = sorted(results, key=lambda name: _best_peer(results[name]) / results[name][OURS])
    leads, limits = (
        [_best_peer(results[name]) / results[name][key] for name in names] for key in (OURS, FLOOR)
    )
    figure = Figure(figsize=(7.5, 0.21 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [lead - 1 for lead in leads], 0.7, left=1, color="#0b6bcb", label="rebuild's C")
    label = "the floor of direct products"
    marks = axes.scatter(limits, names, 70, "#d9480f", marker="|", linewidths=2, zorder=3, label=label)
    axes.set_title("Times faster than the best peer, on one observation", loc="left")
    axes.set(xscale="log", xlim=(0.95 * min(1, *leads, *limits), 1.1 * max(leads + limits)))
    axes.set_ylim(-0.6, len(names) - 0.4)
    axes.set_yticks(names, [f"{name}  {lead:.2f}" for name, lead in zip(names, leads, strict=True)])
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 20, 50) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.grid(axis="x", color="#e3e3e3")
    axes.set_axisbelow(True)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(handles=[bars, marks], loc="lower right")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
