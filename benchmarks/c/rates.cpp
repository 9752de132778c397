// The most that one core can do. These have the signature of policy_act, so they are timed as it is.
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int BYTES = 64, SUMS = 24;
#elif defined(__AVX__)
constexpr int BYTES = 32, SUMS = 12;
#elif defined(__aarch64__)
constexpr int BYTES = 16, SUMS = 24;
#else
constexpr int BYTES = 16, SUMS = 12;
#endif
using Floats = float __attribute__((vector_size(BYTES)));
using Bits = uint32_t __attribute__((vector_size(BYTES)));
constexpr int TURNS = 20000, LOADS = 4;

extern "C" const long multiply_adds_a_call = long(TURNS) * SUMS * BYTES / 4;

// There are enough sums that none waits for its own last result. `numbers` is any two floats below 1.
extern "C" int multiply(void *, const float *numbers, float *result) {
    const Floats factor = Floats{} + numbers[0], term = Floats{} + numbers[1];
    Floats sums[SUMS], total{};
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; ++i) sums[i] = term + float(i);
    for (int turn = 0; turn < TURNS; ++turn) {
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; ++i) sums[i] = sums[i] * factor + term;
    }
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; ++i) total += sums[i];
    std::memcpy(result, &total, BYTES);
    return 0;
}

// `data` is aligned to a vector, and `bytes` is a multiple of 256.
extern "C" int read_through(const long *bytes, const Bits *data, float *result) {
    Bits seen[LOADS] = {};
    for (const Bits *end = data + *bytes / BYTES; data < end; data += LOADS) {
#pragma GCC unroll 4
        for (int i = 0; i < LOADS; ++i) seen[i] ^= data[i];
    }
    const Bits total = seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
    std::memcpy(result, &total, BYTES);
    return 0;
}
