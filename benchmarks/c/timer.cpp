// Times any contender through one signature, which is that of policy_act.
#include <ctime>

using Act = int (*)(void *self, const void *obs, float *result);

// The thread's own time, which leaves out the turns of other processes.
static double microseconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return double(now.tv_sec) * 1e6 + double(now.tv_nsec) * 1e-3;
}

// The mean microseconds of `calls` calls, on successive inputs from `first` on. There are `count`, of `bytes` each.
extern "C" double time_calls(Act act, void *self, const char *inputs, long bytes, long count, float *result,
                             long first, long calls) {
    long index = first % count;
    const double start = microseconds();
    for (long call = 0; call < calls; ++call) {
        act(self, inputs + index * bytes, result);
        index = index + 1 == count ? 0 : index + 1;
    }
    return (microseconds() - start) / double(calls);
}
