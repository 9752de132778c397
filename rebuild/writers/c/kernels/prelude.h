#include <math.h>
#include <stddef.h>
#include <string.h>

/* Vectors need only intrinsics. GNU's attributes are a help, where the compiler has them. */
#if defined(__GNUC__) || defined(__clang__)
#define HAS_ATTRIBUTES
#endif

/* BASE_LANES is how many floats the compiler's flags let one instruction handle. */
#if !defined(REBUILD_PORTABLE) && (defined(__SSE2__) && defined(__x86_64__) || defined(_M_X64))
#define BY_CHIP(x86, neon, wasm, plain) x86
#if defined(__AVX512F__)
#define BASE_LANES 16
#elif defined(__AVX2__) && (defined(__FMA__) || !defined(HAS_ATTRIBUTES))
#define BASE_LANES 8
#else
#define BASE_LANES 4
/* Not on Windows, where gcc misaligns the stack for AVX and clang may lack the run-time check. */
#if defined(HAS_ATTRIBUTES) && !defined(REBUILD_NO_DISPATCH) && !defined(_WIN32) && !defined(__CYGWIN__)
#define AVX_AT_RUN_TIME
#endif
#endif
#elif !defined(REBUILD_PORTABLE) && (defined(__ARM_NEON) && defined(__aarch64__) || defined(_M_ARM64))
#define BY_CHIP(x86, neon, wasm, plain) neon
#define BASE_LANES 4
#elif !defined(REBUILD_PORTABLE) && defined(__wasm_simd128__)
#define BY_CHIP(x86, neon, wasm, plain) wasm
#define BASE_LANES 4
#else
#define BY_CHIP(x86, neon, wasm, plain) plain
#define BASE_LANES 1
#endif

#define IS_X86 BY_CHIP(1, 0, 0, 0)
#define IS_NEON BY_CHIP(0, 1, 0, 0)
#define IS_WASM BY_CHIP(0, 0, 1, 0)

#if IS_NEON
#include <arm_neon.h>
#elif IS_WASM
#include <wasm_simd128.h>
#elif BASE_LANES == 4 && !defined(AVX_AT_RUN_TIME)
#include <emmintrin.h>
#elif IS_X86 && defined(__GNUC__) && !defined(__clang__)
/* g++ 12 warns of its own AVX-512 header. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif IS_X86
#include <immintrin.h>
#endif

#ifdef HAS_ATTRIBUTES
#define FUNCTION static __attribute__((unused)) INSTRUCTIONS
#define LAYER FUNCTION __attribute__((noinline))
#else
#define FUNCTION static
#define LAYER static
#endif

/* Before a string that is longer than the standard promises. */
#ifdef HAS_ATTRIBUTES
#define LONG_STRING __extension__
#else
#define LONG_STRING
#endif

/* On AVR the gaps would only waste flash. */
#if defined(HAS_ATTRIBUTES) && !defined(__AVR__)
#define ALIGNED __attribute__((aligned(64)))
#else
#define ALIGNED
#endif

/* Inlining gives each call its sizes as constants, and unrolling keeps the sums in registers. */
#if defined(HAS_ATTRIBUTES) && defined(__OPTIMIZE__)
#define INLINE FUNCTION inline __attribute__((always_inline))
#elif defined(_MSC_VER)
#define INLINE FUNCTION __forceinline
#else
#define INLINE FUNCTION inline
#endif
#if LONG_PASS || defined(__AVR__) || (BASE_LANES == 1 && defined(__OPTIMIZE_SIZE__))
#define KERNEL FUNCTION
#else
#define KERNEL INLINE
#endif
#if (defined(__clang__) && __clang_major__ >= 14) || (!defined(__clang__) && defined(__GNUC__) && __GNUC__ >= 8)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif

/* For a function that calls one kernel after another. Where avr-gcc 5.4 and 7.3 work out many addresses in a row,
 * their postreload pass can reuse a register that it has just overwritten. Only -O0 turns that pass off from the
 * source. The kernels, which take the time, are still optimised. */
#if defined(__AVR__) && !defined(__clang__)
#define CALLER __attribute__((noinline, optimize("O0")))
/* At -O2 avr-gcc 5.4 cannot see that a tile reads only the weights that it has loaded. */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#else
#define CALLER
#endif

#define JOINED(name, lanes) name##_x##lanes
#define WITH_LANES(name, lanes) JOINED(name, lanes)

/* On x86, the one of three things that is for the present width, and the name of an intrinsic for it. */
#define BY_WIDTH(avx512, avx2, sse2) WITH_LANES(PICK, LANES)(avx512, avx2, sse2)
#define PICK_x16(avx512, avx2, sse2) avx512
#define PICK_x8(avx512, avx2, sse2) avx2
#define PICK_x4(avx512, avx2, sse2) sse2
#define X86(name) BY_WIDTH(_mm512_##name, _mm256_##name, _mm_##name)
#define X86_BITS(name) BY_WIDTH(_mm512_##name##_si512, _mm256_##name##_si256, _mm_##name##_si128)
