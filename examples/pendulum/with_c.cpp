// Balances a pendulum with the folder that `rebuild c` wrote. It needs no library.
#include <cstdlib>

#include "pendulum.hpp"
#include "policy.hpp"

int main(int argc, char **argv) {
    using rebuild::policy::Result;
    rebuild::policy::Policy policy;
    if (policy.self_test() != Result::ok) {
        std::fprintf(stderr, "this build does not reproduce the policy's recorded examples\n");
        return 1;
    }

    // The raw observation goes in and the final torque comes out: tanh and rescaling are inside.
    auto act = [&](const pendulum::Observation &obs) {
        rebuild::policy::Action torque;
        if (policy.act(obs, torque) != Result::ok) {
            std::fprintf(stderr, "the observation holds NaN\n");
            std::exit(1);
        }
        return torque[0];
    };
    return pendulum::run(act, argc > 1 ? argv[1] : "");
}
