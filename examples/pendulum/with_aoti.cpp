// Balances a pendulum with a package that AOTInductor compiled from the file that `rebuild pt2` wrote.
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdlib>

#include "pendulum.hpp"

int main(int argc, char **argv) {
    if (argc < 2) {
        std::fprintf(stderr, "usage: %s policy_aoti.pt2 [--act | --show]\n", argv[0]);
        return 2;
    }
    // Without this, the package reads any tensor as if it had the right type, shape and strides.
    setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);
    try {
        torch::inductor::AOTIModelPackageLoader policy(argv[1]);
        c10::InferenceMode no_gradients;

        // The package takes only batches.
        auto act = [&](pendulum::Observation obs) {
            return policy.run({at::from_blob(obs.data(), {1, 3})})[0].item<float>();
        };
        return pendulum::run(act, argc > 2 ? argv[2] : "");
    } catch (const std::exception &error) {
        std::fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}
