"""The manual's control loop, against the steps that the real legged_gym recorded."""

import re

import numpy as np
import pytest

from tests.support.c_builds import STRICT, need, run
from tests.support.controllers import WRITTEN, Robot
from tests.support.paths import ROOT
from tests.support.robots import assert_close

STEPS = 3
HARDWARE = """
#include <array>
#include <cstdio>
#include <fstream>
struct Hardware {
  std::ifstream file{"sensors.txt"};
  std::array<float, 3> gyro, joystick;
  std::array<float, 4> orientation, positions, speeds;
  template <class... T> void fill(T &...arrays) { ([&] { for (auto &x : arrays) file >> x; }(), ...); }
  bool read() { return fill(gyro, orientation, joystick, positions, speeds), bool(file); }
  void send(std::size_t motor, float target, float kp, float kd) {
    std::printf("%zu %.8g %g %g ", motor, target, kp, kd);
  }
  void stop() {}
};
"""
MAIN = "int main() { Hardware hardware; control(hardware); }"


@pytest.mark.slow
def test_it_gives_the_joint_targets(tmp_path):
    need("cc", "c++")
    robot = Robot(WRITTEN, tmp_path)
    robot.extract().export(folder := tmp_path / "policy_c", format="c")
    loop = re.search(r"```cpp\n(.*?)```", (ROOT / "docs" / "sources" / "robots.md").read_text(), re.DOTALL)[1]
    (folder / "loop.cpp").write_text(HARDWARE + loop + MAIN)
    sensors = [x[:STEPS] for name, x in sorted(robot.recorded.items()) if name.startswith("obs.")]
    np.savetxt(folder / "sensors.txt", np.hstack(sensors))
    run("cc", "-c", "policy.c", cwd=folder)
    run("c++", "-std=c++17", *STRICT, "loop.cpp", "policy.o", "-o", "loop", cwd=folder)

    sent = np.array(run(folder / "loop", cwd=folder).split(), float).reshape(STEPS, 4, 4)
    assert_close(sent[..., 1], robot.recorded["action"][:STEPS])
    assert sent[0, :, [0, 2, 3]].tolist() == [[0, 1, 2, 3], [100, 150, 100, 150], [2] * 4]
