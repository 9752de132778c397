// A network in LiteRT's C API: XNNPACK on one thread, which is the default, and buffers made once.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// The wheel has no headers, so this declares what is needed of version 2.4. Every handle is a pointer.
using Handle = void *;
struct EnvironmentOption {
    int tag;
    struct {
        int type;
        int64_t value;
    } any;
};
struct TensorType {
    alignas(8) char opaque[256];
};
extern "C" {
int LiteRtCreateEnvironment(int, const EnvironmentOption *, Handle *);
int LiteRtCreateModelFromFile(Handle environment, const char *, Handle *);
int LiteRtCreateOptions(Handle *);
int LiteRtSetOptionsHardwareAccelerators(Handle options, int);
int LiteRtCreateCompiledModel(Handle environment, Handle model, Handle options, Handle *);
int LiteRtGetModelSubgraph(Handle model, size_t, Handle *);
int LiteRtGetSubgraphInput(Handle subgraph, size_t, Handle *);
int LiteRtGetSubgraphOutput(Handle subgraph, size_t, Handle *);
int LiteRtGetRankedTensorType(Handle tensor, TensorType *);
int LiteRtGetCompiledModelInputBufferRequirements(Handle compiled, size_t signature, size_t, Handle *);
int LiteRtGetCompiledModelOutputBufferRequirements(Handle compiled, size_t signature, size_t, Handle *);
int LiteRtCreateManagedTensorBufferFromRequirements(Handle environment, const TensorType *, Handle, Handle *);
int LiteRtGetTensorBufferHostMemory(Handle buffer, void **);
int LiteRtGetTensorBufferPackedSize(Handle buffer, size_t *);
int LiteRtRunCompiledModel(Handle compiled, size_t signature, size_t, Handle *inputs, size_t, Handle *outputs);
}

static void check(int status) {
    if (!status) return;
    std::fprintf(stderr, "LiteRT failed with status %d.\n", status);
    std::exit(1);
}

template <class Function, class... Arguments>
static Handle make(Function function, Arguments... arguments) {
    Handle made;
    check(function(arguments..., &made));
    return made;
}

// The inputs, or the outputs: the observation or the action, then any state.
struct Side {
    std::vector<Handle> buffers;
    std::vector<void *> data;
    std::vector<size_t> bytes;

    void add(Handle environment, Handle tensor, Handle requirements) {
        TensorType type;
        check(LiteRtGetRankedTensorType(tensor, &type));
        buffers.push_back(make(LiteRtCreateManagedTensorBufferFromRequirements, environment, &type, requirements));
        check(LiteRtGetTensorBufferPackedSize(buffers.back(), &bytes.emplace_back()));
        data.push_back(std::memset(make(LiteRtGetTensorBufferHostMemory, buffers.back()), 0, bytes.back()));
    }
};

struct Peer {
    Handle compiled;
    Side in, out;
};

extern "C" Peer *open_peer(const char *path, long count) {
    const int auto_register_accelerators = 24, least_severity_logged = 25, integer = 2, cpu = 1, errors = 3;
    const EnvironmentOption settings[] = {{auto_register_accelerators, {integer, cpu}},
                                          {least_severity_logged, {integer, errors}}};
    static Handle environment = make(LiteRtCreateEnvironment, 2, settings);
    Handle model = make(LiteRtCreateModelFromFile, environment, path), options = make(LiteRtCreateOptions);
    check(LiteRtSetOptionsHardwareAccelerators(options, cpu));

    Peer *peer = new Peer{make(LiteRtCreateCompiledModel, environment, model, options), {}, {}};
    Handle graph = make(LiteRtGetModelSubgraph, model, 0);
    for (long i = 0; i < count; ++i) {
        peer->in.add(environment, make(LiteRtGetSubgraphInput, graph, i),
                     make(LiteRtGetCompiledModelInputBufferRequirements, peer->compiled, 0, i));
        peer->out.add(environment, make(LiteRtGetSubgraphOutput, graph, i),
                      make(LiteRtGetCompiledModelOutputBufferRequirements, peer->compiled, 0, i));
    }
    return peer;
}

extern "C" int act(Peer *peer, const void *x, float *y) {
    Side &in = peer->in, &out = peer->out;
    const size_t count = in.buffers.size();
    std::memcpy(in.data[0], x, in.bytes[0]);
    const int status = LiteRtRunCompiledModel(peer->compiled, 0, count, in.buffers.data(), count, out.buffers.data());
    std::memcpy(y, out.data[0], out.bytes[0]);
    if (count == 2) std::memcpy(in.data[1], out.data[1], out.bytes[1]);
    return status;
}
