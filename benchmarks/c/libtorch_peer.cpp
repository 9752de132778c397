// The bare network in libtorch: traced, frozen, one thread, inference mode, its input made once.
#include <ATen/Parallel.h>
#include <torch/script.h>

#include <cstring>

struct Peer {
    torch::jit::Module module;
    torch::jit::Method forward;
    torch::Tensor input;
};

// Variant 1 also passes through optimize_for_inference.
extern "C" Peer *open_peer(const char *path, const int64_t *shape, long rank, const int64_t *, long, long variant) {
    at::set_num_threads(1);
    torch::jit::Module module = torch::jit::load(path);
    module.eval();
    module = torch::jit::freeze(module);
    if (variant == 1) module = torch::jit::optimize_for_inference(module);
    c10::InferenceMode inference;
    return new Peer{module, module.get_method("forward"), torch::zeros(at::IntArrayRef(shape, size_t(rank)))};
}

extern "C" int act(Peer *peer, const void *x, float *y) {
    c10::InferenceMode inference;
    std::memcpy(peer->input.data_ptr(), x, peer->input.nbytes());
    const torch::Tensor output = peer->forward({peer->input}).toTensor();
    std::memcpy(y, output.data_ptr(), output.nbytes());
    return 0;
}
