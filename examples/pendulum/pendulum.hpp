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
constexpr double seconds_per_step = 0.05;

using Observation = std::array<float, 3>;

struct Simulation {
    double angle;  // 0 is upright.
    double speed;

    Observation observe() const {
        return {float(std::cos(angle)), float(std::sin(angle)), float(speed)};
    }

    double tilt() const { return std::remainder(angle, 2 * pi); }

    // Applies a torque for one step, and returns the reward.
    double step(double torque) {
        constexpr double gravity = 10;
        torque = std::clamp(torque, -2.0, 2.0);
        const double cost = tilt() * tilt() + 0.1 * speed * speed + 0.001 * torque * torque;
        speed = std::clamp(speed + (1.5 * gravity * std::sin(angle) + 3 * torque) * seconds_per_step, -8.0, 8.0);
        angle += speed * seconds_per_step;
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

// Prints one episode that starts almost straight down, and says whether it ends upright.
template <class Policy>
bool show_swing_up(Policy &act) {
    Simulation simulation{3, 0};
    std::printf("seconds  degrees from upright  torque\n");
    for (int step = 0; step <= 100; ++step) {
        const double torque = act(simulation.observe());
        if (step % 10 == 0) {
            std::printf("%7.1f  %20.1f  %6.2f\n", step * seconds_per_step, simulation.tilt() * 180 / pi, torque);
        }
        simulation.step(torque);
    }
    const bool is_upright = std::abs(simulation.tilt()) < 0.25;
    std::puts(is_upright ? "The pendulum is upright." : "The pendulum has fallen.");
    return is_upright;
}

// With no option, runs 100 episodes. With --show, prints one swing-up. With --act, prints the action for each
// observation on standard input.
template <class Policy>
int run(Policy act, const std::string &option) {
    if (option == "--act") {
        Observation obs;
        while (std::scanf("%f %f %f", &obs[0], &obs[1], &obs[2]) == 3) {
            std::printf("%.9g\n", double(act(obs)));
        }
    } else if (option == "--show") {
        return show_swing_up(act) ? 0 : 1;
    } else if (option.empty()) {
        std::printf("mean return over 100 episodes: %.1f\n", mean_return(act, 100));
    } else {
        std::fprintf(stderr, "unknown option %s\n", option.c_str());
        return 2;
    }
    return 0;
}

}  // namespace pendulum
