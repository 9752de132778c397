"""The tables and the chart."""

import platform
import re
import subprocess
from pathlib import Path

import onnxruntime
import torch
from contenders import CC, CFLAGS, EIGEN, HALVES, LIBTORCH, ONNX_RUNTIME, OURS, WORST
from networks import DESCRIPTIONS

_FACTS = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
_VECTORS = next((name for name in ("avx512f", "avx2") if name in _FACTS.get("flags", "").split()), "")

GOALS = {
    EIGEN: {"A": 1.0, "B": 2.2, "C": 1.6, "D": 1.0},
    LIBTORCH: {"A": 30, "B": 10, "C": 5.5, "D": 2.6, "E": 2.1},
    ONNX_RUNTIME: {
        "A": 10, "B": 5.5, "C": 3.3, "D": 1.5, "E": 1.2, "mlp1024x3": 1.1, "simba": 1.8, "one_hot5000": 50,
        "lstm256": 1.6, "gru128": 3.2, "shared8": 1.25, "per_agent8": 1.3, "gatv2": 2.3, "transformer": 1.25,
        "lidar": 1.4,
    } | ({"E": 1.3, "shared8": 1.7, "shared32": 1.3, "transformer": 1.6} if _VECTORS == "avx512f" else {}),
}  # fmt: skip
"""How many times faster than each peer `rebuild` is meant to be, where that is more than once."""

_FLOAT16_GOAL = 1.6
_MEASURED = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.DOTALL)


def _table(columns, rows):
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value):
    return "" if value is None else f"{value:#.3g}".rstrip(".") if value < 999 else f"{value:.0f}"


def _lead(row):
    return row[ONNX_RUNTIME] / row[OURS]


def shortfalls(warm):
    leads = [
        (f"{name} leads {peer}", row[peer] / row[OURS], GOALS[peer].get(name, 1))
        for name, row in warm.items()
        for peer in GOALS.keys() & row.keys()
    ]
    if row := warm.get("mlp1024x3"):
        leads.append(("mlp1024x3 gains from float16", row[OURS] / row[HALVES], _FLOAT16_GOAL))
    return [f"{what} by {lead:.2f}, short of {goal}." for what, lead, goal in leads if lead < goal]


def _machine():
    details = f" (family {_FACTS['cpu family']}, model {_FACTS['model']}, {_VECTORS})" if _VECTORS else ""
    compiler = subprocess.run([CC, "--version"], capture_output=True, text=True).stdout.splitlines()[0]
    return (
        f"One core of {_FACTS.get('model name', platform.machine())}{details}; {compiler} with `{CFLAGS}`;\n"
        f"ONNX Runtime {onnxruntime.__version__}; libtorch {torch.__version__}."
    )


def markdown(warm, cold, trained, costs):
    def line(name, row):
        ours = row[OURS], row.get(WORST), cold[name].get(WORST, cold[name][OURS]), row.get(HALVES)
        times = *ours, row[ONNX_RUNTIME], _lead(row), row.get(LIBTORCH), row.get(EIGEN)
        return [f"{name}: {DESCRIPTIONS[name]}", *map(_figure, times)]

    columns = ["Microseconds", OURS, WORST, "cold", HALVES, ONNX_RUNTIME, "times faster", LIBTORCH, EIGEN]
    seconds, megabytes = map(max, zip(*costs.values(), strict=True))
    parts = [
        f"{_machine()} Trained weights and recorded observations: {', '.join(trained) or 'none'}.\n",
        _table(columns, [line(name, row) for name, row in warm.items()]),
        f"Generating and compiling any of them took at most {seconds:.1f} s and {megabytes:.0f} MB.\n",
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
    leads = dict(sorted(((name, _lead(row)) for name, row in warm.items()), key=lambda it: it[1]))
    figure = Figure(figsize=(7.5, 0.2 * len(leads) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(leads), [lead - 1 for lead in leads.values()], 0.75, left=1, color="#0b6bcb")
    axes.bar_label(bars, list(map(_figure, leads.values())), padding=3)
    axes.set_title("Times faster than ONNX Runtime, on a logarithmic scale", loc="left")
    axes.set(xscale="log", xlim=(0.9, 1.4 * max(leads.values())), ylim=(-0.6, len(leads) - 0.4))
    axes.set_xticks([1, 2, 5, 10, 100], ["1", "2", "5", "10", "100"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(length=0, which="both")
    axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
