"""The manual's control loop, against the real rsl_rl with the environment's side written out."""

import re

import pytest
import torch

import rebuild
from tests.support.c_builds import STRICT, need, run
from tests.support.paths import ROOT
from tests.support.robots import assert_close, rsl_rl_runner

MAIN = """
#include <cstdio>
int main() {
  Controller controller;
  const float gyro[] = {1, -2, 3}, position[] = {0.1f, -1.2f, 0.3f}, speed[] = {4, 5, -6};
  for (int step = 0; step < 2; step++) {
    float target[joints];
    if (!controller.step(gyro, position, speed, target)) return 1;
    for (float x : target) std::printf("%.8g ", x);
  }
}
"""


@pytest.mark.slow
def test_it_gives_the_joint_targets(tmp_path):
    need("cc", "c++")
    actor = {"class_name": "MLPModel", "hidden_dims": [8], "activation": "elu", "obs_normalization": True}
    actor["distribution_cfg"] = {"class_name": "GaussianDistribution"}
    runner, _ = rsl_rl_runner(tmp_path / "run", actor, {"policy": (12,)})
    rebuild.extract(tmp_path / "run").export(folder := tmp_path / "policy_c", format="c")
    (loop,) = re.findall(
        r"```cpp\n(.*?)```", (ROOT / "docs" / "sources" / "robots.md").read_text(), re.DOTALL
    )
    (folder / "loop.cpp").write_text(loop + MAIN)
    run("cc", "-c", "policy.c", cwd=folder)
    run("c++", "-std=c++17", *STRICT, "loop.cpp", "policy.o", "-o", "loop", cwd=folder)

    sensed, action, targets = (
        torch.tensor([0.25, -0.5, 0.75, 0.3, 0.1, 0.3, -0.3, 0.2, 0.25]),
        torch.zeros(3),
        [],
    )
    for _ in range(2):
        action = runner.get_inference_policy()({"policy": torch.cat([sensed, action])[None]})[0]
        targets.append((torch.tensor([0, 0, -1.5]) + action / 2)[[1, 2, 0]])
    assert_close(torch.tensor(list(map(float, run(folder / "loop").split()))).numpy(), torch.cat(targets))
