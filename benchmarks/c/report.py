"""The tables and the chart."""

import platform
import re
import subprocess
from pathlib import Path

import onnxruntime
import torch
from contenders import CC, EIGEN, LIBTORCH, NATIVE, ONNX_RUNTIME, PLAIN, WORST
from networks import DESCRIPTIONS

PEERS = (EIGEN, ONNX_RUNTIME, LIBTORCH)
GOALS = {
    EIGEN: {"A": 1.0, "B": 2.2, "C": 1.6, "D": 1.0},
    ONNX_RUNTIME: {"A": 10, "B": 5.5, "C": 3.3, "D": 1.5, "E": 1.2},
    LIBTORCH: {"A": 30, "B": 10, "C": 5.5, "D": 2.6, "E": 2.1},
}
"""How many times faster than each peer `rebuild` is meant to be."""

_MEASURED = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.DOTALL)


def _table(columns, rows):
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value):
    return "" if value is None else f"{value:#.3g}".rstrip(".") if value < 999 else f"{value:.0f}"


def _times(times, names):
    rows = [[f"{k}: {DESCRIPTIONS[k]}", *(_figure(row.get(n)) for n in names)] for k, row in times.items()]
    return _table(["Microseconds", *names], rows)


def _leads(warm):
    def cell(letter, peer):
        if peer not in warm[letter]:
            return ""
        native, plain = (warm[letter][peer] / warm[letter][build] for build in (NATIVE, PLAIN))
        return f"{_figure(native)} / {_figure(plain)} ({GOALS[peer][letter]})"

    return _table(["Times faster than", *warm], [[peer, *(cell(k, peer) for k in warm)] for peer in PEERS])


def shortfalls(warm):
    return [
        f"{letter} leads {peer} by {row[peer] / row[NATIVE]:.2f}, short of {GOALS[peer][letter]}."
        for letter, row in warm.items()
        for peer in PEERS
        if peer in row and row[peer] / row[NATIVE] < GOALS[peer][letter]
    ]


def _machine():
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    vectors = next((name for name in ("avx512f", "avx2") if name in facts.get("flags", "").split()), "")
    details = f" (family {facts['cpu family']}, model {facts['model']}, {vectors})" if vectors else ""
    compiler = subprocess.run([CC, "--version"], capture_output=True, text=True).stdout.splitlines()[0]
    return (
        f"One core of {facts.get('model name', platform.machine())}{details}; {compiler}; "
        f"ONNX Runtime {onnxruntime.__version__}; libtorch {torch.__version__}."
    )


def markdown(warm, cold, trained, costs):
    seeded = [letter for letter in warm if letter not in trained]
    weights = [f"Trained weights and recorded observations: {', '.join(trained)}."] * bool(trained)
    weights += [f"Seeded weights and observations: {', '.join(seeded)}."] * bool(seeded)
    slowest = max(costs, key=costs.get)
    parts = [
        f"{_machine()}\n{' '.join(weights)}\n",
        "### One call\n",
        _times(warm, (NATIVE, PLAIN, WORST, *PEERS)),
        "### The lead\n\nWith `-O2 -march=native` / with plain `-O2`, and the goal in brackets.\n",
        _leads(warm),
        "### One call with cold caches\n",
        _times(cold, (NATIVE, PLAIN, WORST, *PEERS)),
        f"### Building\n\nGenerating {slowest} and compiling it with plain `-O2` took "
        f"{costs[slowest][0]:.1f} s, and at most {costs[slowest][1]:.0f} MB of memory.\n",
    ]
    return "\n".join(parts)


def update_docs(docs, text, warm):
    page = docs / "c-speed.md"
    page.write_text(_MEASURED.sub(lambda _: text, page.read_text()))
    _chart(warm, docs / "c-speed.svg")


def _chart(warm, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "rebuild", "svg.fonttype": "none", "font.size": 9})
    figure = Figure(figsize=(7.5, 1.15 * len(warm) + 0.3), layout="constrained")
    figure.suptitle("Microseconds for one action (each network has its own scale)", x=0.01, ha="left")
    for axes, (letter, row) in zip(figure.subplots(len(warm), squeeze=False).flat, warm.items(), strict=True):
        names = [name for name in (NATIVE, *PEERS) if name in row]
        colours = ["#0b6bcb" if name == NATIVE else "#b4bcc6" for name in names]
        bars = axes.barh(names, [row[name] for name in names], 0.75, color=colours)
        axes.bar_label(bars, [_figure(row[name]) for name in names], padding=3)
        axes.set_title(f"{letter}: {DESCRIPTIONS[letter]}", loc="left", fontsize=9, fontweight="bold")
        axes.set(xticks=[], ylim=(3.5, -0.5), xlim=(0, 1.08 * max(row[name] for name in names)))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
