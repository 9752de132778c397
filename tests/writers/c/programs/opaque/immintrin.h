/* The x86 intrinsics that the kernels use, in plain C. As in MSVC, the types are structs with no operators.
 * It also lets the AVX-512 code run on any processor. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t __mmask16;
enum { _CMP_EQ_OQ, _CMP_LT_OQ };

#define LANE_BY_LANE(type, n, value) { type r; for (int i = 0; i < n; i++) r.v[i] = value; return r; }
#define SAME_BITS(type, source) { type r; memcpy(&r, source, sizeof r); return r; }
#define HOLDS(a, b, test) (test == _CMP_EQ_OQ ? a.v[i] == b.v[i] : a.v[i] < b.v[i])

static inline float opaque_half(const void *halves, int i) {
    uint16_t bits;
    memcpy(&bits, (const char *)halves + 2 * i, 2);
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    return ldexpf((float)(bits >> 15 ? -1 : 1) * (float)(fraction + (exponent ? 1024 : 0)), (exponent ? exponent : 1) - 25);
}

#define ONE_WIDTH(mm, bits, n, F, I) \
    typedef struct { float v[n]; } F; \
    typedef struct { uint32_t v[n]; } I; \
    static inline F mm##_set1_ps(float x) LANE_BY_LANE(F, n, x) \
    static inline I mm##_set1_epi32(int x) LANE_BY_LANE(I, n, (uint32_t)x) \
    static inline F mm##_loadu_ps(const float *x) SAME_BITS(F, x) \
    static inline I mm##_loadu_si##bits(const I *x) SAME_BITS(I, (const void *)x) \
    static inline void mm##_storeu_ps(float *y, F a) { memcpy(y, &a, sizeof a); } \
    static inline I mm##_castps_si##bits(F a) SAME_BITS(I, &a) \
    static inline F mm##_castsi##bits##_ps(I a) SAME_BITS(F, &a) \
    static inline I mm##_and_si##bits(I a, I b) LANE_BY_LANE(I, n, a.v[i] & b.v[i]) \
    static inline I mm##_or_si##bits(I a, I b) LANE_BY_LANE(I, n, a.v[i] | b.v[i]) \
    static inline I mm##_sub_epi32(I a, I b) LANE_BY_LANE(I, n, a.v[i] - b.v[i]) \
    static inline I mm##_slli_epi32(I a, int by) LANE_BY_LANE(I, n, a.v[i] << by) \
    static inline I mm##_srli_epi32(I a, int by) LANE_BY_LANE(I, n, a.v[i] >> by) \
    static inline I mm##_cmpeq_epi32(I a, I b) LANE_BY_LANE(I, n, 0u - (a.v[i] == b.v[i])) \
    static inline I mm##_cmpgt_epi32(I a, I b) LANE_BY_LANE(I, n, 0u - ((int32_t)a.v[i] > (int32_t)b.v[i])) \
    static inline F mm##_cvtepi32_ps(I a) LANE_BY_LANE(F, n, (float)(int32_t)a.v[i]) \
    static inline F mm##_add_ps(F a, F b) LANE_BY_LANE(F, n, a.v[i] + b.v[i]) \
    static inline F mm##_sub_ps(F a, F b) LANE_BY_LANE(F, n, a.v[i] - b.v[i]) \
    static inline F mm##_mul_ps(F a, F b) LANE_BY_LANE(F, n, a.v[i] * b.v[i]) \
    static inline F mm##_div_ps(F a, F b) LANE_BY_LANE(F, n, a.v[i] / b.v[i]) \
    static inline F mm##_sqrt_ps(F a) LANE_BY_LANE(F, n, sqrtf(a.v[i])) \
    static inline F mm##_floor_ps(F a) LANE_BY_LANE(F, n, floorf(a.v[i])) \
    static inline F mm##_max_ps(F a, F b) LANE_BY_LANE(F, n, a.v[i] > b.v[i] ? a.v[i] : b.v[i]) \
    static inline F mm##_min_ps(F a, F b) LANE_BY_LANE(F, n, a.v[i] < b.v[i] ? a.v[i] : b.v[i]) \
    static inline F mm##_fmadd_ps(F a, F b, F c) LANE_BY_LANE(F, n, fmaf(a.v[i], b.v[i], c.v[i])) \
    static inline I mm##_holds(F a, F b, int test) LANE_BY_LANE(I, n, 0u - HOLDS(a, b, test)) \
    static inline F mm##_cmp_ps(F a, F b, int test) { return mm##_castsi##bits##_ps(mm##_holds(a, b, test)); } \
    static inline int mm##_movemask_ps(F a) { \
        int mask = 0; \
        for (int i = 0; i < n; i++) mask |= (signbit(a.v[i]) != 0) << i; \
        return mask; \
    }

ONE_WIDTH(_mm, 128, 4, __m128, __m128i)
ONE_WIDTH(_mm256, 256, 8, __m256, __m256i)
ONE_WIDTH(_mm512, 512, 16, __m512, __m512i)

#define ON_BITS(function, a, b) _mm_castsi128_ps(function(_mm_castps_si128(a), _mm_castps_si128(b)))
#define _mm_and_ps(a, b) ON_BITS(_mm_and_si128, a, b)
#define _mm_or_ps(a, b) ON_BITS(_mm_or_si128, a, b)
#define _mm_andnot_ps(a, b) ON_BITS(_mm_andnot_si128, a, b)
#define _mm_cmplt_ps(a, b) _mm_cmp_ps(a, b, _CMP_LT_OQ)
#define _mm_cmpeq_ps(a, b) _mm_cmp_ps(a, b, _CMP_EQ_OQ)
#define _mm_cvtss_f32(a) (a).v[0]
static inline __m128i _mm_andnot_si128(__m128i a, __m128i b) LANE_BY_LANE(__m128i, 4, ~a.v[i] & b.v[i])
static inline __m128i _mm_cvttps_epi32(__m128 a)
    LANE_BY_LANE(__m128i, 4, fabsf(a.v[i]) < 2147483648.0f ? (uint32_t)(int32_t)a.v[i] : 0x80000000u)
static inline __m128 _mm_movehl_ps(__m128 a, __m128 b) LANE_BY_LANE(__m128, 4, i < 2 ? b.v[i + 2] : a.v[i])
static inline __m128 _mm_shuffle_ps(__m128 a, __m128 b, int by) LANE_BY_LANE(__m128, 4, (i < 2 ? a : b).v[by >> 2 * i & 3])
static inline __m128i _mm_loadl_epi64(const __m128i *x) {
    __m128i r = {{0}};
    memcpy(&r, (const void *)x, 8);
    return r;
}
#define HALF_WORD(a) (a.v[i / 2] >> i % 2 * 16 & 0xffffu)
#define BYTE(a) (a.v[i / 4] >> i % 4 * 8 & 0xffu)
static inline __m128i _mm_unpacklo_epi16(__m128i a, __m128i b) LANE_BY_LANE(__m128i, 4, HALF_WORD(a) | HALF_WORD(b) << 16)

#define _mm256_setr_epi32(...) ((__m256i){{__VA_ARGS__}})
#define _mm256_castps256_ps128(a) _mm256_extractf128_ps(a, 0)
static inline __m128 _mm256_extractf128_ps(__m256 a, int part) SAME_BITS(__m128, a.v + 4 * part)
static inline __m256 _mm256_maskload_ps(const float *x, __m256i m) LANE_BY_LANE(__m256, 8, m.v[i] >> 31 ? x[i] : 0.0f)
static inline __m256 _mm256_blendv_ps(__m256 a, __m256 b, __m256 m) LANE_BY_LANE(__m256, 8, (signbit(m.v[i]) ? b : a).v[i])
static inline __m256i _mm256_cvtepu8_epi32(__m128i a) LANE_BY_LANE(__m256i, 8, BYTE(a))
static inline __m256 _mm256_cvtph_ps(__m128i a) LANE_BY_LANE(__m256, 8, opaque_half(&a, i))

#define _mm512_cmp_ps_mask(a, b, test) (__mmask16)_mm512_movemask_ps(_mm512_cmp_ps(a, b, test))
#define _mm512_test_epi32_mask(a, b) \
    (__mmask16)~_mm512_movemask_ps(_mm512_castsi512_ps(_mm512_cmpeq_epi32(_mm512_and_si512(a, b), _mm512_set1_epi32(0))))
static inline __m128 _mm512_extractf32x4_ps(__m512 a, int part) SAME_BITS(__m128, a.v + 4 * part)
static inline __m512 _mm512_maskz_loadu_ps(__mmask16 m, const float *x) LANE_BY_LANE(__m512, 16, m >> i & 1 ? x[i] : 0.0f)
static inline __m512 _mm512_mask_blend_ps(__mmask16 m, __m512 a, __m512 b) LANE_BY_LANE(__m512, 16, (m >> i & 1 ? b : a).v[i])
static inline __m512i _mm512_cvtepu8_epi32(__m128i a) LANE_BY_LANE(__m512i, 16, BYTE(a))
static inline __m512 _mm512_cvtph_ps(__m256i a) LANE_BY_LANE(__m512, 16, opaque_half(&a, i))
