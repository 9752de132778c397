// Two policies in one program, through their C++ headers. It prints what each does.
#include <cmath>
#include <cstdio>

#include "pendulum.hpp"
#include "robot.hpp"

using Swung = rebuild::pendulum::Result;
using Moved = rebuild::robot::Result;

int main() {
    rebuild::pendulum::Policy pendulum;
    static rebuild::robot::Policy robot;
    if (pendulum.self_test() != Swung::ok || robot.self_test() != Moved::ok) return 1;

    rebuild::pendulum::Action torque{};
    if (pendulum.act({0.96f, 0.28f, -1.5f}, torque) != Swung::ok) return 2;
    if (pendulum.act({NAN, 0, 0}, torque) != Swung::error_nan) return 3;
    std::printf("%.9g\n", double(torque[0]));

    rebuild::robot::Camera camera;
    rebuild::robot::Joints joints;
    rebuild::robot::Action action;
    rebuild::robot::Scores scores;
    camera.fill(100);
    joints.fill(0.5f);
    const rebuild::robot::ActionMask mask{false, true, false, true, false};
    for (int episode = 0; episode < 2; ++episode) {
        robot.reset();
        if (robot.act(camera, joints, mask, action) != Moved::ok) return 4;
        if (robot.act(camera, joints, mask, action, &scores) != Moved::ok) return 5;
        std::printf("%d %.9g\n", int(action[0]), double(scores[0]));
    }
}
