/* Prints the microseconds of the slow calls that a real-time loop meets. It reads one observation from stdin.
 *
 *     delays first       the first call of the process
 *     delays prepared    the first call after locking memory and warming up, as docs/reference/speed.md advises
 *     delays emptied     several calls, each after other work has emptied the caches
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "policy.h"

enum { OTHER_BYTES = 256 << 20, CACHE_LINE = 64, EMPTIED_CALLS = 9, WARMING_CALLS = 10 };

static policy_t policy;
/* No type of an observation or an action is wider than a float. */
static float obs[POLICY_OBS_SIZE], zeros[POLICY_OBS_SIZE], action[POLICY_ACTION_SIZE];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec * 1e6 + (double)t.tv_nsec * 1e-3;
}

static void act(const void *given) {
    if (policy_act(&policy, given, (void *)action) != 0) exit(1);
}

static void time_one_call(void) {
    now(); /* So that the clock's own code is at hand. */
    const double start = now();
    act(obs);
    printf("%f\n", now() - start);
}

int main(int count, char **arguments) {
    if (count != 2 || fread(obs, 1, sizeof obs, stdin) == 0) return 2;
    if (strcmp(arguments[1], "prepared") == 0 && mlockall(MCL_CURRENT | MCL_FUTURE) != 0) perror("mlockall");
    for (int i = 0; strcmp(arguments[1], "first") != 0 && i < WARMING_CALLS; i++) act(zeros);
    if (strcmp(arguments[1], "emptied") != 0) {
        time_one_call();
        return 0;
    }
    volatile char *other = calloc(1, OTHER_BYTES);
    for (int call = 0; other && call < EMPTIED_CALLS; call++) {
        for (size_t at = 0; at < OTHER_BYTES; at += CACHE_LINE) other[at]++;
        time_one_call();
    }
    return 0;
}
