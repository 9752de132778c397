#include <math.h>
#include <stddef.h>
#include <string.h>

/* How many floats the compiler's flags let one instruction handle. */
#if defined(REBUILD_PORTABLE) || !defined(__GNUC__)
#define BASE_LANES 1
#elif defined(__x86_64__) && defined(__AVX512F__)
#define BASE_LANES 16
#elif defined(__x86_64__) && defined(__AVX2__) && defined(__FMA__)
#define BASE_LANES 8
#elif defined(__x86_64__) && defined(__SSE2__)
#define BASE_LANES 4
/* Not on Windows, where gcc misaligns the stack for AVX and clang may lack the run-time check. */
#if !defined(REBUILD_NO_DISPATCH) && !defined(_WIN32) && !defined(__CYGWIN__)
#define AVX2_AT_RUN_TIME
#endif
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define BASE_LANES 4
#else
#define BASE_LANES 1
#endif

#if BASE_LANES > 4 || defined(AVX2_AT_RUN_TIME)
#include <immintrin.h>
#elif BASE_LANES == 4 && defined(__x86_64__)
#include <emmintrin.h>
#elif BASE_LANES == 4
#include <arm_neon.h>
#endif

#if defined(__GNUC__)
#define ALIGNED __attribute__((aligned(64)))
#define FUNCTION static __attribute__((unused)) INSTRUCTIONS
#else
#define ALIGNED
#define FUNCTION static
#endif

/* Inlining gives each call its sizes as constants, and unrolling keeps the sums in registers. */
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define INLINE FUNCTION inline __attribute__((always_inline))
#else
#define INLINE FUNCTION inline
#endif
#if LONG_PASS || (BASE_LANES == 1 && defined(__OPTIMIZE_SIZE__))
#define KERNEL FUNCTION
#else
#define KERNEL INLINE
#endif
#if (defined(__clang__) && __clang_major__ >= 14) || (!defined(__clang__) && defined(__GNUC__) && __GNUC__ >= 8)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif

#define JOINED(name, lanes) name##_x##lanes
#define WITH_LANES(name, lanes) JOINED(name, lanes)
