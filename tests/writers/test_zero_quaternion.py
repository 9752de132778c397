"""An orientation of four zeros, as a sensor gives before its first reading, is no action in any target."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from rebuild.writers.c.runner import CompiledPolicy
from rebuild.writers.pytorch.module import runner
from tests.support.c_builds import EACH_WIDTH, need, width_flags
from tests.writers.test_every_op import LOADERS

pytestmark = pytest.mark.slow

# No history, whose NaN would stop C by itself.
CONTROLLER = """
period: 0.02
joints: [hip, knee]
default_pose: 0.1
observation:
  - {term: projected_gravity, clip: [-0.9, 0.9]}
  - {term: last_action}
clip_observation: 5
clip_action: 5
action: {scale: 0.25, clip: [-2, 2]}
"""
TILTED, ZEROS = np.float32([[0.8, 0, 0.6, 0]]), np.float32([[0, -0.0, 0, 0]])
HIDDEN = 4


def feed_forward():
    """Each activation in turn, so that any one that loses the NaN gives an action."""
    steps = nn.ReLU(), nn.ELU(), nn.Tanh(), nn.Hardtanh()
    hidden = [part for step in steps for part in (nn.Linear(35, 35), step)]
    return nn.Sequential(nn.Linear(5, 35), *hidden, nn.Linear(35, 2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(5, HIDDEN), nn.Linear(HIDDEN, 2)

    def forward(self, obs, state):
        h, c = self.cell(obs, state.chunk(2, dim=1))
        return self.head(h), torch.cat([h, c], dim=1)


@pytest.fixture(scope="module", params=["feed-forward", "LSTM"])
def policy(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("quaternion") / "controller.yaml"
    file.write_text(CONTROLLER)
    torch.manual_seed(0)
    extract = functools.partial(rebuild.extract, example=torch.zeros(1, 5), controller=file)
    if request.param == "LSTM":
        return extract(Recurrent(), state=torch.zeros(1, 2 * HIDDEN))
    return extract(feed_forward())


@pytest.fixture(scope="module")
def header(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quaternion") / "c"
    policy.export(folder, "c")
    return folder / "policy.h"


def builds():
    usual = ("gcc", "portable"), ("clang", "baseline")
    for build in ((compiler, width) for compiler in ("gcc", "clang") for width in EACH_WIDTH):
        yield pytest.param(*build, marks=() if build in usual else pytest.mark.ci_only)


@pytest.mark.parametrize(("compiler", "width"), list(builds()))
def test_c_refuses_and_keeps_its_state_and_its_last_targets(policy, header, compiler, width, monkeypatch):
    need(compiler)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("CFLAGS", " ".join(["-O2", *width_flags(width)]))
    graph, action = policy._bundle.graph, np.zeros(2, np.float32)
    compiled = CompiledPolicy(graph, header)
    assert compiled.self_test() == 0
    assert compiled.act(TILTED, action) == 0
    state = compiled.memory[: graph.state.type.size]
    before = state.tolist(), action.tolist()
    assert compiled.act(ZEROS, action) == 1
    assert (state.tolist(), action.tolist()) == before
    assert compiled.act(TILTED, action) == 0 and action.tolist() != before[1]


@pytest.mark.parametrize(
    "target",
    ["predict", "to_torch", "onnx", "torchscript", "pytorch", pytest.param("pt2", marks=pytest.mark.ci_only)],
)
def test_every_other_target_gives_nan_for_each_motor_of_that_row(policy, target, tmp_path):
    graph = policy._bundle.graph
    if target == "predict":

        def run(feeds):
            return policy.predict({"base_quat_wxyz": feeds[0]}, feeds[1])
    elif target == "to_torch":
        run = runner(graph, policy.to_torch())
    else:
        policy.export(tmp_path / "export", target)
        run = LOADERS[target](graph, tmp_path / "export")
    # Often enough for TorchScript to have optimised the graph.
    for _ in range(3):
        action, _ = run([np.concatenate([ZEROS, TILTED]), np.zeros((2, *graph.state.shape), np.float32)])
        assert np.isnan(action).tolist() == [[True, True], [False, False]]
