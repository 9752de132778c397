// A network in ONNX Runtime's C API: one thread, every optimisation, tensors made once.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// The wheel has no headers. The API is a table of functions that only ever grows, so their places are enough.
enum Place {
    GetErrorMessage = 2, CreateEnv = 3, DisableTelemetryEvents = 6, CreateSession = 7, Run = 9,
    CreateSessionOptions = 10, SetIntraOpNumThreads = 24, SetInterOpNumThreads = 25, CreateRunOptions = 39,
    CreateTensorWithDataAsOrtValue = 49, CreateCpuMemoryInfo = 69, RunWithBinding = 133, CreateIoBinding = 134,
    BindInput = 136, BindOutput = 137,
};
struct ApiBase {
    void *const *(*get_api)(uint32_t version);
};
extern "C" const ApiBase *OrtGetApiBase();
static void *const *const api = OrtGetApiBase()->get_api(11);

template <class... Arguments>
static void call(Place place, Arguments... arguments) {
    void *status = reinterpret_cast<void *(*)(Arguments...)>(api[place])(arguments...);
    if (!status) return;
    std::fprintf(stderr, "ONNX Runtime: %s\n", reinterpret_cast<const char *(*)(void *)>(api[GetErrorMessage])(status));
    std::exit(1);
}

template <class... Arguments>
static void *make(Place place, Arguments... arguments) {
    void *made;
    call(place, arguments..., &made);
    return made;
}

// The inputs, or the outputs: the observation or the action, then any state.
struct Side {
    const char *names[2];
    std::vector<void *> values, data;
    std::vector<size_t> bytes;

    void add(const int64_t *shape, size_t rank, int type, size_t size) {
        for (size_t axis = 0; axis < rank; ++axis) size *= size_t(shape[axis]);
        bytes.push_back(size);
        data.push_back(std::memset(std::aligned_alloc(64, (size + 63) / 64 * 64), 0, size));
        void *memory = make(CreateCpuMemoryInfo, 0, 0);
        values.push_back(make(CreateTensorWithDataAsOrtValue, memory, data.back(), size, shape, rank, type));
    }
};

struct Peer {
    void *session, *options, *binding = nullptr;
    Side in{{"x", "state"}}, out{{"y", "next_state"}};
};

// Variant 1 binds its tensors beforehand, and variant 0 passes them to each call.
extern "C" Peer *open_peer(const char *path, const int64_t *shape, long rank, const int64_t *result_shape,
                           long result_rank, long variant, long type, long item_size, long state) {
    const int errors_only = 3, float32 = 1;
    static void *env = make(CreateEnv, errors_only, "benchmark");
    call(DisableTelemetryEvents, env);
    void *settings = make(CreateSessionOptions);
    call(SetIntraOpNumThreads, settings, 1);
    call(SetInterOpNumThreads, settings, 1);

    Peer *peer = new Peer{make(CreateSession, env, path, settings), make(CreateRunOptions)};
    peer->in.add(shape, size_t(rank), int(type), size_t(item_size));
    peer->out.add(result_shape, size_t(result_rank), float32, sizeof(float));
    const int64_t state_shape[] = {shape[0], state};
    for (Side *side : {&peer->in, &peer->out}) {
        if (state) side->add(state_shape, 2, float32, sizeof(float));
    }
    if (variant == 1) peer->binding = make(CreateIoBinding, peer->session);
    for (size_t i = 0; peer->binding && i < peer->in.values.size(); ++i) {
        call(BindInput, peer->binding, peer->in.names[i], peer->in.values[i]);
        call(BindOutput, peer->binding, peer->out.names[i], peer->out.values[i]);
    }
    return peer;
}

extern "C" int act(Peer *peer, const void *x, float *y) {
    Side &in = peer->in, &out = peer->out;
    const size_t count = in.values.size();
    std::memcpy(in.data[0], x, in.bytes[0]);
    if (peer->binding) call(RunWithBinding, peer->session, peer->options, peer->binding);
    else call(Run, peer->session, peer->options, in.names, in.values.data(), count, out.names, count, out.values.data());
    std::memcpy(y, out.data[0], out.bytes[0]);
    if (count == 2) std::memcpy(in.data[1], out.data[1], out.bytes[1]);
    return 0;
}
