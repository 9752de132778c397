// Walks the biped in MuJoCo with the folder that `rebuild c` wrote. That holds all the controller's numbers.
#include <mujoco/mujoco.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "policy.hpp"

namespace robot = rebuild::policy;

[[noreturn]] void fail(const char *problem, const char *detail = "") {
    std::fprintf(stderr, "%s%s\n", problem, detail);
    std::exit(1);
}

// Stands in for the robot's driver.
class Biped {
public:
    explicit Biped(const char *scene) {
        char error[500] = "";
        model = mj_loadXML(scene, nullptr, error, sizeof error);
        if (!model) fail("cannot load the scene: ", error);
        data = mj_makeData(model);
        for (std::size_t motor = 0; motor < robot::motor_count; motor++) {
            const char *name = robot::motor_names[motor];
            const int servo = servos[motor] = mj_name2id(model, mjOBJ_ACTUATOR, name);
            joints[motor] = mj_name2id(model, mjOBJ_JOINT, name);
            if (servo < 0 || joints[motor] < 0) fail("the scene lacks the motor ", name);
            model->actuator_gainprm[servo * mjNGAIN] = robot::stiffness[motor];
            model->actuator_biasprm[servo * mjNBIAS + 1] = -robot::stiffness[motor];
            model->actuator_biasprm[servo * mjNBIAS + 2] = -robot::damping[motor];
            data->qpos[model->jnt_qposadr[joints[motor]]] = robot::default_pose[motor];
        }
    }
    Biped(const Biped &) = delete;
    ~Biped() {
        mj_deleteData(data);
        mj_deleteModel(model);
    }

    // The free joint comes first: a position and a quaternion, and an angular velocity in the base's frame.
    robot::BaseAngVel gyro() const { return floats<3>(data->qvel + 3); }
    robot::BaseQuatWxyz orientation() const { return floats<4>(data->qpos + 3); }
    robot::JointPos positions() const { return by_motor(data->qpos, model->jnt_qposadr); }
    robot::JointVel speeds() const { return by_motor(data->qvel, model->jnt_dofadr); }

    void send(std::size_t motor, float target) { data->ctrl[servos[motor]] = target; }
    void wait(double seconds) {
        for (long left = std::lround(seconds / model->opt.timestep); left > 0; left--) mj_step(model, data);
    }

    double time() const { return data->time; }
    double distance() const { return std::hypot(data->qpos[0], data->qpos[1]); }
    bool has_fallen() const { return data->qpos[2] < 0.25; }

private:
    template <std::size_t Size>
    static std::array<float, Size> floats(const mjtNum *first) {
        std::array<float, Size> values;
        std::transform(first, first + Size, values.begin(), [](mjtNum x) { return static_cast<float>(x); });
        return values;
    }

    std::array<float, robot::motor_count> by_motor(const mjtNum *all, const int *addresses) const {
        std::array<float, robot::motor_count> values;
        std::transform(joints.begin(), joints.end(), values.begin(),
                       [&](int joint) { return static_cast<float>(all[addresses[joint]]); });
        return values;
    }

    mjModel *model;
    mjData *data;
    std::array<int, robot::motor_count> joints, servos;
};

int main(int argc, char **argv) {
    if (argc != 2) fail("usage: walk SCENE.xml");
    Biped biped(argv[1]);

    robot::Policy policy;
    robot::Action targets;
    const robot::Command command{0.5f, 0.0f, 0.0f};

    while (biped.time() < 10 && !biped.has_fallen()) {
        const auto result = policy.act(biped.gyro(), biped.orientation(), command, biped.positions(),
                                       biped.speeds(), targets);
        if (result != robot::Result::ok) fail("a sensor gave NaN");
        for (std::size_t i = 0; i < targets.size(); i++) biped.send(robot::action_motors[i], targets[i]);
        biped.wait(robot::period);
    }

    const char *verdict = biped.has_fallen() ? "Fell after" : "Walked";
    std::printf("%s %.1f m in %.1f s\n", verdict, biped.distance(), biped.time());
    return biped.has_fallen();
}
