// Two policies in one program, through their C++ headers. It prints what each does.
#include <cmath>
#include <cstdio>

#include "pendulum.hpp"
#include "robot.hpp"

int main() {
    rebuild::pendulum::Policy pendulum;
    static rebuild::robot::Policy robot;
    if (!pendulum.self_test() || !robot.self_test()) return 1;

    rebuild::pendulum::Action torque{};
    if (!pendulum.act({0.96f, 0.28f, -1.5f}, torque) || pendulum.act({NAN, 0, 0}, torque)) return 2;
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
        if (!robot.act(camera, joints, mask, action) || !robot.act(camera, joints, mask, action, &scores)) return 3;
        std::printf("%d %.9g\n", int(action[0]), double(scores[0]));
    }
}
