/* $stamp, which replaces this file when it runs again. $name.h says how to call it.
 *
 * First come the weights, then the kernels, and near the end the network itself, in forward().
 *
 * -DREBUILD_PORTABLE selects plain C without vectors. -DREBUILD_NO_DISPATCH uses only the instructions
 * that the compiler's flags allow. -DREBUILD_BATCH adds ${name}_act_batch. */

#include "$name.h"

#if !defined(${NAME}_EXPORT_ID) || ${NAME}_EXPORT_ID != 0x$export_id
#error "$name.c and $name.h come from different exports. Copy all the files of one export together."
#endif

$fast_math
/* In a long forward pass, a copy of a kernel for each step would cost too much flash and compile time. */
#define LONG_PASS $is_long

$prelude
$flash
$avr_limits
$constants
#define FIRST_ALIGNED(floats) ((floats) + (64 - (uintptr_t)(floats) % 64) % 64 / sizeof(float))
#define SCRATCH FIRST_ALIGNED(p->workspace)
#define BATCH_SCRATCH FIRST_ALIGNED(b->of.rows.workspace)

/* Each vector width has its own version of these. */
$renames
#ifdef AVX_AT_RUN_TIME
#define HAS_AVX512 __builtin_cpu_supports("avx512f")
#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))

/* The very text that follows this section, compiled for processors that turn out to have AVX-512 or AVX2. */
#define LANES 16
#define INSTRUCTIONS __attribute__((target("avx512f,fma")))

$vector_network
#undef LANES
#undef INSTRUCTIONS
#define LANES 8
#define INSTRUCTIONS __attribute__((target("avx2,fma,f16c")))

$vector_network
#undef LANES
#undef INSTRUCTIONS
#endif

#define LANES BASE_LANES
#define INSTRUCTIONS

$network
void ${name}_reset(${name}_t *p) {
    $reset
}

int ${name}_act($parameters) {
$reach_check#ifdef AVX_AT_RUN_TIME
    if (HAS_AVX512) return forward_x16($arguments);
    if (HAS_AVX2) return forward_x8($arguments);
#endif
    return forward($arguments);
}

$act_batch$draw_noise
$self_test
/* The header's macros gave the functions above the names of this export. Other languages call the plain ones. */
$plain_functions