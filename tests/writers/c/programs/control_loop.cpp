// A robot's control loop, around a stand-in for its driver that prints what it is sent.
#include <array>
#include <chrono>
#include <cstdio>
#include <thread>

#include "policy.hpp"

namespace robot = rebuild::policy;

struct Hardware {
    std::array<float, 3> gyro{0.1f, 0.2f, 0.3f};
    std::array<float, 4> orientation{0.8f, 0.0f, 0.6f, 0.0f};
    std::array<float, robot::motor_count> positions{1, 2, 3, 4}, speeds{-1, 0, 1, 2};
    int steps_left = 2;

    bool read() { return steps_left-- > 0; }

    void send(std::size_t motor, float target, float kp, float kd) {
        std::printf("%s %.9g %g %g\n", robot::motor_names[motor], target, kp, kd);
    }
};

static_assert(robot::period == 0.005 && robot::default_pose[3] == 0.3f);
static_assert(robot::action_types[0] == robot::TargetType::position);
static_assert(robot::action_types[1] == robot::TargetType::velocity);
static_assert(robot::action_types[2] == robot::TargetType::effort);

int main() {
    Hardware hardware;

    robot::Policy policy;
    robot::Action targets;
    const robot::Command command{0.5f, 0.0f, 0.0f};
    const std::chrono::duration<double> period{robot::period};

    for (auto next = std::chrono::steady_clock::now() + period; hardware.read(); next += period) {
        const auto result = policy.act(robot::BaseAngVel{hardware.gyro}, robot::BaseQuatWxyz{hardware.orientation},
                                       command, robot::JointPos{hardware.positions},
                                       robot::JointVel{hardware.speeds}, targets);
        if (result != robot::Result::ok) return 1;
        for (std::size_t i = 0; i < targets.size(); i++) {
            const auto motor = robot::action_motors[i];
            hardware.send(motor, targets[i], robot::stiffness[motor], robot::damping[motor]);
        }
        std::this_thread::sleep_until(next);
    }
}
