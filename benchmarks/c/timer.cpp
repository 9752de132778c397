// Times any contender through one signature, which is that of policy_act.
#include <chrono>
#include <cstddef>
#include <vector>

using Act = int (*)(void *self, const void *obs, float *result);
using Clock = std::chrono::steady_clock;

static double microseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

// The mean time of `calls` calls, on successive observations from `first` on.
extern "C" double time_warm(Act act, void *self, const char *observations, long bytes, long rows, float *result,
                            long first, long calls) {
    long row = first % rows;
    const auto start = Clock::now();
    for (long call = 0; call < calls; ++call) {
        act(self, observations + row * bytes, result);
        row = row + 1 == rows ? 0 : row + 1;
    }
    return microseconds_since(start) / double(calls);
}

// The time of one call after other work has passed 4 MiB through the caches. It includes reading the clock.
extern "C" double time_cold(Act act, void *self, const char *obs, float *result) {
    static std::vector<char> other_work(4 << 20);
    volatile char *bytes = other_work.data();
    for (std::size_t at = 0; at < other_work.size(); at += 64) bytes[at] = char(bytes[at] + 1);
    microseconds_since(Clock::now());
    const auto start = Clock::now();
    act(self, obs, result);
    return microseconds_since(start);
}
