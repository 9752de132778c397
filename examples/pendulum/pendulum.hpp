// Gymnasium's Pendulum-v1, and the command line that the example programs share.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>

namespace pendulum {

constexpr double pi = 3.14159265358979323846;
constexpr int steps_per_episode = 200;

using Observation = std::array<float, 3>;

struct Simulation {
    double angle;  // 0 is upright.
    double speed;

    Observation observe() const {
        return {float(std::cos(angle)), float(std::sin(angle)), float(speed)};
    }

    // Applies a torque for 0.05 s, and returns the reward.
    double step(double torque) {
        constexpr double gravity = 10, seconds = 0.05;
        torque = std::clamp(torque, -2.0, 2.0);
        const double tilt = std::remainder(angle, 2 * pi);
        const double cost = tilt * tilt + 0.1 * speed * speed + 0.001 * torque * torque;
        speed = std::clamp(speed + (1.5 * gravity * std::sin(angle) + 3 * torque) * seconds, -8.0, 8.0);
        angle += speed * seconds;
        return -cost;
    }
};

// `act` takes an Observation and returns the torque.
template <class Policy>
double mean_return(Policy &act, int episodes) {
    std::mt19937 random(0);
    // Not std::uniform_real_distribution, whose numbers differ from one standard library to the next.
    auto within = [&](double bound) { return bound * (double(random()) / 2147483648.0 - 1); };
    double total = 0;
    for (int episode = 0; episode < episodes; ++episode) {
        Simulation simulation{within(pi), within(1)};
        for (int step = 0; step < steps_per_episode; ++step) {
            total += simulation.step(act(simulation.observe()));
        }
    }
    return total / episodes;
}

// With no option, runs 100 episodes. With --act, prints the action for each observation on standard input.
template <class Policy>
int run(Policy act, const std::string &option) {
    if (option == "--act") {
        Observation obs;
        while (std::scanf("%f %f %f", &obs[0], &obs[1], &obs[2]) == 3) {
            std::printf("%.9g\n", double(act(obs)));
        }
    } else if (option.empty()) {
        std::printf("mean return over 100 episodes: %.1f\n", mean_return(act, 100));
    } else {
        std::fprintf(stderr, "unknown option %s\n", option.c_str());
        return 2;
    }
    return 0;
}

}  // namespace pendulum
