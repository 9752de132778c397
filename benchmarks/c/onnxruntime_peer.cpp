// The bare network in ONNX Runtime's C API: one thread, every optimisation, tensors made once.
#include <onnxruntime_c_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

static const OrtApi *const api = OrtGetApiBase()->GetApi(ORT_API_VERSION);

static void check(OrtStatus *status) {
    if (!status) return;
    std::fprintf(stderr, "ONNX Runtime: %s\n", api->GetErrorMessage(status));
    std::exit(1);
}

struct Peer {
    OrtSession *session;
    OrtRunOptions *options;
    OrtIoBinding *binding;
    OrtValue *input, *output;
    void *input_data, *output_data;
    size_t input_bytes, output_bytes;
};

// Variant 1 binds its tensors beforehand, and variant 0 passes them to each call.
extern "C" Peer *open_peer(const char *path, const int64_t *shape, long rank, long outputs, long variant) {
    static OrtEnv *env;
    if (!env) check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "benchmark", &env));
    check(api->DisableTelemetryEvents(env));
    OrtSessionOptions *settings;
    check(api->CreateSessionOptions(&settings));
    check(api->SetIntraOpNumThreads(settings, 1));
    check(api->SetInterOpNumThreads(settings, 1));
    check(api->SetSessionGraphOptimizationLevel(settings, ORT_ENABLE_ALL));

    Peer *peer = new Peer{};
    check(api->CreateSession(env, path, settings, &peer->session));
    check(api->CreateRunOptions(&peer->options));
    OrtAllocator *allocator;
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    const int64_t output_shape[] = {1, outputs};
    const auto type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    check(api->CreateTensorAsOrtValue(allocator, shape, size_t(rank), type, &peer->input));
    check(api->CreateTensorAsOrtValue(allocator, output_shape, 2, type, &peer->output));
    check(api->GetTensorMutableData(peer->input, &peer->input_data));
    check(api->GetTensorMutableData(peer->output, &peer->output_data));
    peer->input_bytes = sizeof(float);
    for (long axis = 0; axis < rank; ++axis) peer->input_bytes *= size_t(shape[axis]);
    peer->output_bytes = size_t(outputs) * sizeof(float);
    if (variant == 1) {
        check(api->CreateIoBinding(peer->session, &peer->binding));
        check(api->BindInput(peer->binding, "x", peer->input));
        check(api->BindOutput(peer->binding, "y", peer->output));
    }
    return peer;
}

extern "C" int act(Peer *peer, const void *x, float *y) {
    std::memcpy(peer->input_data, x, peer->input_bytes);
    const char *input = "x", *output = "y";
    check(peer->binding ? api->RunWithBinding(peer->session, peer->options, peer->binding)
                        : api->Run(peer->session, peer->options, &input, &peer->input, 1, &output, 1, &peer->output));
    std::memcpy(y, peer->output_data, peer->output_bytes);
    return 0;
}
