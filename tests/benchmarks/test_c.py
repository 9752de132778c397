"""The parts of benchmarks/c whose mistakes would put a wrong figure on the speed page."""

import importlib
import re
import sys

import numpy as np
import pytest

from rebuild.compose import activations, layers
from rebuild.graph import ops, reference
from rebuild.graph.values import apply, matmul
from tests.support.composed import assert_close, graph_of
from tests.support.paths import ROOT

FOLDER = ROOT / "benchmarks" / "c"


@pytest.fixture
def load(monkeypatch):
    """Imports a script of the folder. Their names are common ones, so they are forgotten afterwards."""
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for script in FOLDER.glob("*.py"):
        sys.modules.pop(script.stem, None)


def test_the_floor_counts_each_product_and_skips_only_the_zeros_of_a_vector(load):
    def body(x):
        y = layers.conv2d(x, np.ones((4, 1, 3, 3)), groups=2).reshape(4, 9)
        y = matmul(y, np.ones((9, 2))).flatten() * np.float32([1, -1, -1, -1] * 2)
        return layers.linear(activations.relu(y), np.ones((5, 8)))

    floor, graph = load("floor"), graph_of(body, (2, 5, 5))
    assert floor.work_of(graph) == [(324, 144), (72, 72), (40, 160)]
    work = floor.work_of(graph, np.ones((3, 2, 5, 5), np.float32))
    assert work == [(324, 144), (72, 72), (10, 40)]
    assert floor.floor(work, 1, 2, 1) == 162 + 72 + 40
    assert floor.floor(work, 10, 2, 1) == 1620 + 360 + 50


@pytest.mark.parametrize("side", [12, 13])
def test_litert_gives_the_graphs_result(load, side):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    tflite, rng = load("tflite"), np.random.default_rng(0)

    def weights(*shape):
        return rng.normal(0, 0.3, shape), rng.normal(size=shape[0])

    def body(x):
        x = activations.relu(layers.conv2d(x, *weights(4, 3, 3, 3), padding=(2, 1, 0, 1)))
        x = apply(ops.MaxPool2d, x, kernel=(3, 3), stride=(2, 2), padding=(1, 1, 1, 1))
        x = x + layers.conv2d(x, *weights(4, 1, 3, 3), padding=(1, 1, 1, 1), groups=4)
        x = layers.linear(activations.relu(x.flatten()), *weights(5, x.size))
        return layers.layer_norm(x, *rng.normal(size=(2, 5)), 1e-3)

    graph, obs = graph_of(body, (3, side, side)), rng.standard_normal((2, 3, side, side), np.float32)
    file = tflite.translate(graph, graph.inputs[0].value, [graph.action.value], len(obs))
    runtime = interpreter.Interpreter(model_content=file, num_threads=1)
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], tflite.arranged(graph, obs))
    runtime.invoke()
    assert_close(runtime.get_tensor(runtime.get_output_details()[0]["index"]), reference.run(graph, [obs])[0])


def test_a_contender_with_a_wrong_result_is_not_timed(load):
    timing, inputs = load("timing"), np.ones((2, 1, 3))
    timing.FromPython("right", lambda x, _: (x, None), inputs, inputs).check()
    for wrong in (1.001, np.nan):
        with pytest.raises(SystemExit, match="wrong gave"):
            timing.FromPython("wrong", lambda x, _, by=wrong: (x * by, None), inputs, inputs).check()


def test_updating_the_page_replaces_every_table_of_figures_and_no_prose(load):
    report, page = load("report"), (ROOT / "docs" / "reference" / "speed.md").read_text()
    names = set(re.findall(r"<!-- (\w+) -->", page)) - {"end"}
    emptied = report.with_sections(page, dict.fromkeys(names, ""))
    assert emptied == re.sub(r"(<!-- (?!end)\w+ -->\n).*?(?=<!-- end)", r"\1", page, flags=re.DOTALL)
    assert "---:" not in emptied
