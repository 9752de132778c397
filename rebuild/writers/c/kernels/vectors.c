/* Vectors of LANES floats: AVX-512, AVX2, SSE2, NEON or a single float. Only this file tells them apart.
 *
 * In all files here, definitions stand between blank lines. The writer emits those that a policy needs. */

#if LANES == 1
typedef float vec;
#else
typedef float vec __attribute__((vector_size(4 * LANES)));
#endif

#if LANES == 1
typedef uint32_t uvec;
#else
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
#endif

#if LANES == 1
typedef float unaligned_vec;
#else
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#endif

INLINE vec load(const float *x) { return *(const unaligned_vec *)x; }

/* Scratch has room for a whole vector at the end of its last row. So a kernel whose rows are written in
 * rising order may run past the end of each. */
INLINE void store(float *y, vec v) { *(unaligned_vec *)y = v; }

INLINE void store_first(float *y, vec v, int n) {
    if (n >= LANES) store(y, v);
    else memcpy(y, &v, (size_t)n % LANES * sizeof(float));
}

/* The first n floats, for n from 1 to LANES, then zeros. Nothing past them is read. */
INLINE vec load_first(const float *x, int n) {
    if (n >= LANES) return load(x);
#if LANES == 16
    return _mm512_maskz_loadu_ps((__mmask16)((1u << n) - 1u), x);
#elif LANES == 8
    return _mm256_maskload_ps(x, _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
#elif LANES == 4
    const vec v = {x[0], n > 1 ? x[1] : 0.0f, n > 2 ? x[2] : 0.0f, 0.0f};
    return v;
#else
    return *x;
#endif
}

INLINE uvec load_bytes(const uint8_t *x) {
#if LANES == 16
    return (uvec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i *)(const void *)x));
#elif LANES == 8
    return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(const void *)x));
#elif LANES == 4
    const uvec v = {x[0], x[1], x[2], x[3]};
    return v;
#else
    return x[0];
#endif
}

INLINE vec splat(float x) {
#if LANES == 16
    return _mm512_set1_ps(x);
#elif LANES == 8
    return _mm256_set1_ps(x);
#elif LANES == 4
    const vec v = {x, x, x, x};
    return v;
#else
    return x;
#endif
}

INLINE uvec bits_of(vec v) {
#if LANES == 1
    uvec bits;
    memcpy(&bits, &v, sizeof bits);
    return bits;
#else
    return (uvec)v;
#endif
}

INLINE vec from_bits(uvec bits) {
#if LANES == 1
    vec v;
    memcpy(&v, &bits, sizeof v);
    return v;
#else
    return (vec)bits;
#endif
}

/* Whole numbers below 2^31 as floats. */
INLINE vec to_float(uvec whole) {
#if LANES == 16
    return _mm512_maskz_cvtepi32_ps(0xffff, (__m512i)whole);
#elif LANES == 8
    return _mm256_cvtepi32_ps((__m256i)whole);
#elif LANES == 4 && defined(__x86_64__)
    return _mm_cvtepi32_ps((__m128i)whole);
#elif LANES == 4
    return (vec)vcvtq_f32_u32((uint32x4_t)whole);
#else
    return (float)whole;
#endif
}

/* a * b + c. Spelled out, because -std=c99 stops gcc from fusing the two by itself. */
INLINE vec mul_add(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif LANES == 4 && defined(__aarch64__)
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#elif LANES == 1 && defined(__GNUC__) && defined(__FP_FAST_FMAF)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* a / b. -ffast-math would multiply by a rough reciprocal: 21 / 7 could fall short of 3, and a tanh pass 1. */
INLINE vec divide(vec a, vec b) {
#if !defined(__FAST_MATH__)
    return a / b;
#elif LANES > 4
    __asm__("vdivps {%2, %1, %0|%0, %1, %2}" : "=v"(a) : "v"(a), "v"(b));
    return a;
#elif LANES == 4 && defined(__x86_64__)
    __asm__("divps {%1, %0|%0, %1}" : "+x"(a) : "x"(b));
    return a;
#else
    const volatile vec divisor = b;
    return a / divisor;
#endif
}

INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
#if LANES == 1
    return a < b ? then : otherwise;
#else
    const uvec holds = (uvec)(a < b);
    return from_bits((bits_of(then) & holds) | (bits_of(otherwise) & ~holds));
#endif
}

INLINE vec if_equal(vec a, vec b, vec then, vec otherwise) {
#if LANES == 1
    return a == b ? then : otherwise;
#else
    const uvec holds = (uvec)(a == b);
    return from_bits((bits_of(then) & holds) | (bits_of(otherwise) & ~holds));
#endif
}

/* A NaN in x stays NaN, where fmaxf would give the bound. */
INLINE vec at_least(vec x, vec bound) {
#if LANES == 16
    return _mm512_maskz_max_ps(0xffff, bound, x);
#elif LANES == 8
    return _mm256_max_ps(bound, x);
#elif LANES == 4 && defined(__x86_64__)
    return _mm_max_ps(bound, x);
#elif LANES == 4
    return (vec)vmaxq_f32((float32x4_t)x, (float32x4_t)bound);
#else
    return x < bound ? bound : x;
#endif
}

/* A NaN in x stays NaN, where fminf would give the bound. */
INLINE vec at_most(vec x, vec bound) {
#if LANES == 16
    return _mm512_maskz_min_ps(0xffff, bound, x);
#elif LANES == 8
    return _mm256_min_ps(bound, x);
#elif LANES == 4 && defined(__x86_64__)
    return _mm_min_ps(bound, x);
#elif LANES == 4
    return (vec)vminq_f32((float32x4_t)x, (float32x4_t)bound);
#else
    return x > bound ? bound : x;
#endif
}

/* Bit i says whether lane i is not zero. */
INLINE unsigned nonzero_lanes(uvec v) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)v, (__m512i)v);
#elif LANES == 8
    return (unsigned)_mm256_movemask_ps((__m256)(v == 0)) ^ 0xffu;
#elif LANES == 4 && defined(__x86_64__)
    return (unsigned)_mm_movemask_ps((__m128)(v == 0)) ^ 0xfu;
#elif LANES == 4
    const uvec place = {1, 2, 4, 8};
    return vaddvq_u32((uint32x4_t)((uvec)(v != 0) & place));
#else
    return v != 0;
#endif
}

INLINE float sum_lanes(vec v) {
#if LANES == 1
    return v;
#else
    typedef float quad __attribute__((vector_size(16)));
    quad q = {v[0], v[1], v[2], v[3]};
    UNROLLED for (int i = 4; i < LANES; i += 4) {
        const quad next = {v[i], v[i + 1], v[i + 2], v[i + 3]};
        q += next;
    }
    return (q[0] + q[2]) + (q[1] + q[3]);
#endif
}

/* Runs `statement` for each vector of a row of n floats. It starts at i, and m of its lanes are in use. */
#define FOR_VECTORS(n, statement) \
    do { \
        const int whole = (n) - (n) % LANES; \
        for (int i = 0; i < whole; i += LANES) { \
            const int m = LANES; \
            statement; \
        } \
        if (whole < (n)) { \
            const int i = whole, m = (n) % LANES; \
            statement; \
        } \
    } while (0)

/* By the bits, which -ffast-math cannot reason away. */
KERNEL int has_nan(const float *x, int n) {
    uvec found = bits_of(splat(0.0f));
    FOR_VECTORS(n, found |= 0x7f800000u - (bits_of(load_first(x + i, m)) & 0x7fffffffu));
    return nonzero_lanes(found >> 31) != 0;
}
