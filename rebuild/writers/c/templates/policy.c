/* $stamp, which replaces this file when it runs again. $name.h says how to call it.
 *
 * The first half holds the kernels and then the network, in forward(). The second half holds the weights
 * and the public functions. It includes this file again, to compile the first half once for each vector
 * width that the processor may turn out to have, so the file must keep its name.
 *
 * -DREBUILD_PORTABLE selects plain C without vectors. -DREBUILD_NO_DISPATCH uses only the instructions
 * that the compiler's flags allow. */

#ifdef REBUILD_FIRST_HALF

$kernels

FUNCTION int forward($parameters) {
$forward
    return 0;
}

#else

#include "$name.h"

$prelude
$kernel_style

/* Each width has its own version of these. */
$renames
static float *scratch_of(${name}_t *p) {
    return p->scratch + (64 - (uintptr_t)p->scratch % 64) % 64 / sizeof(float);
}

$constants
#define REBUILD_FIRST_HALF

#ifdef AVX2_AT_RUN_TIME
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#include "$name.c"
#undef LANES
#undef TARGET
#endif

#define LANES BASE_LANES
#define TARGET
#include "$name.c"

void ${name}_reset(${name}_t *p) {
    $reset
}

int ${name}_act($parameters) {
#ifdef AVX2_AT_RUN_TIME
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return forward_x8($arguments);
#endif
    return forward($arguments);
}

$self_test
#endif
