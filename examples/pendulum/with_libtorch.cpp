// Balances a pendulum with the file that `rebuild torchscript` wrote.
#include <torch/script.h>

#include "pendulum.hpp"

int main(int argc, char **argv) {
    if (argc < 2) {
        std::fprintf(stderr, "usage: %s policy.torchscript.pt [--act | --show]\n", argv[0]);
        return 2;
    }
    try {
        torch::jit::Module policy = torch::jit::load(argv[1]);
        c10::InferenceMode no_gradients;

        // The raw observation goes in and the final torque comes out: tanh and rescaling are inside.
        auto act = [&](pendulum::Observation obs) {
            torch::Tensor action = policy.forward({torch::from_blob(obs.data(), {3})}).toTensor();
            return action.item<float>();
        };
        return pendulum::run(act, argc > 2 ? argv[2] : "");
    } catch (const std::exception &error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}
