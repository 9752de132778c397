/* Vectors of LANES floats: AVX-512, AVX2, SSE2, NEON, WebAssembly's SIMD128 or a single float. Other files
 * seldom tell them apart. MSVC has no operators for them, so those files compute through these functions.
 *
 * In all files here, definitions stand between blank lines. The writer emits those that a policy needs. */

typedef BY_CHIP(BY_WIDTH(__m512, __m256, __m128), float32x4_t, v128_t, float) vec;

typedef BY_CHIP(BY_WIDTH(__m512i, __m256i, __m128i), uint32x4_t, v128_t, uint32_t) uvec;

INLINE vec splat(float x) { return BY_CHIP(X86(set1_ps)(x), vdupq_n_f32(x), wasm_f32x4_splat(x), x); }

INLINE uvec splat_bits(uint32_t x) {
    return BY_CHIP(X86(set1_epi32)((int)x), vdupq_n_u32(x), wasm_i32x4_splat((int32_t)x), x);
}

INLINE vec load(const float *x) { return BY_CHIP(X86(loadu_ps)(x), vld1q_f32(x), wasm_v128_load(x), *x); }

/* Scratch has room for a whole vector at the end of its last row. So a kernel whose rows are written in
 * rising order may run past the end of each. */
INLINE void store(float *y, vec v) { BY_CHIP(X86(storeu_ps)(y, v), vst1q_f32(y, v), wasm_v128_store(y, v), *y = v); }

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
#else
    const float first[4] = {x[0], n > 1 ? x[1] : 0.0f, n > 2 ? x[2] : 0.0f, 0.0f};
    return load(first);
#endif
}

/* The same two loads from a constant. */
#define load_stored(x) BY_FLASH(stored_float(x), load(x))

#define load_first_stored(x, n) BY_FLASH(((void)(n), stored_float(x)), load_first(x, n))

/* Element k of `count` side by side, in every lane. NEON multiplies by any lane of a vector, so one load serves four.
 */
INLINE vec splat_one_of(const float *x, int k, int count) {
#if IS_NEON
    if (count == 4) {
        const vec v = load(x);
        return k == 0   ? vdupq_laneq_f32(v, 0)
               : k == 1 ? vdupq_laneq_f32(v, 1)
               : k == 2 ? vdupq_laneq_f32(v, 2)
                        : vdupq_laneq_f32(v, 3);
    }
#endif
    (void)count;
    return splat(x[k]);
}

INLINE uvec bits_of(vec v) {
#if LANES == 1
    uvec bits;
    memcpy(&bits, &v, sizeof bits);
    return bits;
#else
    return BY_CHIP(X86_BITS(castps)(v), vreinterpretq_u32_f32(v), v, );
#endif
}

INLINE vec from_bits(uvec bits) {
#if LANES == 1
    vec v;
    memcpy(&v, &bits, sizeof v);
    return v;
#else
    return BY_CHIP(BY_WIDTH(_mm512_castsi512_ps, _mm256_castsi256_ps, _mm_castsi128_ps)(bits),
                   vreinterpretq_f32_u32(bits), bits, );
#endif
}

INLINE uvec bits_and(uvec a, uint32_t b) {
    return BY_CHIP(X86_BITS(and)(a, splat_bits(b)), vandq_u32(a, splat_bits(b)), wasm_v128_and(a, splat_bits(b)),
                   a & b);
}

INLINE uvec bits_or(uvec a, uvec b) { return BY_CHIP(X86_BITS(or)(a, b), vorrq_u32(a, b), wasm_v128_or(a, b), a | b); }

INLINE uvec bits_sub(uvec a, uvec b) {
    return BY_CHIP(X86(sub_epi32)(a, b), vsubq_u32(a, b), wasm_i32x4_sub(a, b), a - b);
}

INLINE uvec shift_left(uvec a, int n) {
    return BY_CHIP(X86(slli_epi32)(a, n), vshlq_u32(a, vdupq_n_s32(n)), wasm_i32x4_shl(a, n), a << n);
}

INLINE uvec shift_right(uvec a, int n) {
    return BY_CHIP(X86(srli_epi32)(a, n), vshlq_u32(a, vdupq_n_s32(-n)), wasm_u32x4_shr(a, n), a >> n);
}

/* Whole numbers below 2^31 as floats. */
INLINE vec to_float(uvec whole) {
    return BY_CHIP(X86(cvtepi32_ps)(whole), vcvtq_f32_u32(whole), wasm_f32x4_convert_i32x4(whole), (float)whole);
}

INLINE vec add(vec a, vec b) { return BY_CHIP(X86(add_ps)(a, b), vaddq_f32(a, b), wasm_f32x4_add(a, b), a + b); }

INLINE vec sub(vec a, vec b) { return BY_CHIP(X86(sub_ps)(a, b), vsubq_f32(a, b), wasm_f32x4_sub(a, b), a - b); }

INLINE vec mul(vec a, vec b) { return BY_CHIP(X86(mul_ps)(a, b), vmulq_f32(a, b), wasm_f32x4_mul(a, b), a * b); }

/* A product that is rounded by itself. Fused with a later sum, an action could pass its bound. */
INLINE vec mul_alone(vec a, vec b) {
    vec product = mul(a, b);
#ifdef HAS_ATTRIBUTES
    __asm__("" : BY_CHIP("+v", "+w", "+r", "+m")(product));
#endif
    return product;
}

/* a * b + c. Spelled out, because -std=c99 stops gcc from fusing the two by itself. */
INLINE vec mul_add(vec a, vec b, vec c) {
#if LANES > 4 || IS_NEON
    return BY_CHIP(X86(fmadd_ps)(a, b, c), vfmaq_f32(c, a, b), , );
#elif LANES == 1 && defined(__GNUC__) && defined(__FP_FAST_FMAF)
    return __builtin_fmaf(a, b, c);
#else
    return add(mul(a, b), c);
#endif
}

INLINE vec divide(vec a, vec b) { return BY_CHIP(X86(div_ps)(a, b), vdivq_f32(a, b), wasm_f32x4_div(a, b), a / b); }

INLINE vec v_sqrt(vec x) { return BY_CHIP(X86(sqrt_ps)(x), vsqrtq_f32(x), wasm_f32x4_sqrt(x), sqrtf(x)); }

#define IF_COMPARED(predicate, sse2, neon, wasm, plain) \
    BY_CHIP(BY_WIDTH(_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, predicate), otherwise, then), \
                     _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, predicate)), \
                     _mm_or_ps(_mm_and_ps(sse2(a, b), then), _mm_andnot_ps(sse2(a, b), otherwise))), \
            vbslq_f32(neon(a, b), then, otherwise), wasm_v128_bitselect(then, otherwise, wasm(a, b)), \
            plain ? then : otherwise)

INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return IF_COMPARED(_CMP_LT_OQ, _mm_cmplt_ps, vcltq_f32, wasm_f32x4_lt, a < b);
}

INLINE vec if_equal(vec a, vec b, vec then, vec otherwise) {
    return IF_COMPARED(_CMP_EQ_OQ, _mm_cmpeq_ps, vceqq_f32, wasm_f32x4_eq, a == b);
}

INLINE vec v_floor(vec x) {
#if IS_X86 && LANES == 4
    /* SSE2 can only round towards zero, by way of integers. From 2^23 on, every float is whole. */
    const vec cut = to_float(_mm_cvttps_epi32(x)), size = from_bits(bits_and(bits_of(x), 0x7fffffffu));
    const vec rounded = if_equal(x, cut, x, if_less(x, cut, sub(cut, splat(1.0f)), cut));
    return if_less(size, splat(8388608.0f), rounded, x);
#else
    return BY_CHIP(X86(floor_ps)(x), vrndmq_f32(x), wasm_f32x4_floor(x), floorf(x));
#endif
}

/* The first n lanes, then zeros. */
INLINE vec first_lanes(vec v, int n) {
#if LANES > 1
    const float places[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (n < LANES) return if_less(load(places), splat((float)n), v, splat(0.0f));
#endif
    (void)n;
    return v;
}

/* A NaN in x stays NaN, where fmaxf would give the bound. */
INLINE vec at_least(vec x, vec bound) {
    return BY_CHIP(X86(max_ps)(bound, x), vmaxq_f32(x, bound), wasm_f32x4_pmax(x, bound), x < bound ? bound : x);
}

/* A NaN in x stays NaN, where fminf would give the bound. */
INLINE vec at_most(vec x, vec bound) {
    return BY_CHIP(X86(min_ps)(bound, x), vminq_f32(x, bound), wasm_f32x4_pmin(x, bound), x > bound ? bound : x);
}

/* Bit i says whether lane i is not zero. */
INLINE unsigned nonzero_lanes(uvec v) {
#if LANES == 16
    return _mm512_test_epi32_mask(v, v);
#elif IS_X86
    return (unsigned)X86(movemask_ps)(from_bits(X86(cmpeq_epi32)(v, splat_bits(0)))) ^ ((1u << LANES) - 1u);
#elif IS_NEON
    const uint32_t place[4] = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(vtstq_u32(v, v), vld1q_u32(place)));
#elif IS_WASM
    return (unsigned)wasm_i32x4_bitmask(wasm_i32x4_ne(v, splat_bits(0)));
#else
    return v != 0;
#endif
}

/* Whether any lane has its sign bit set. */
INLINE int has_sign(vec v) {
#if IS_X86 && LANES < 16
    return X86(movemask_ps)(v) != 0;
#else
    return nonzero_lanes(shift_right(bits_of(v), 31)) != 0;
#endif
}

/* Returns what an x86 operation, such as add_ps, makes of all lanes of v. */
#define RETURN_FOLDED(operation) \
    __m128 q = BY_WIDTH(_mm_##operation(_mm_##operation(_mm512_extractf32x4_ps(v, 0), _mm512_extractf32x4_ps(v, 1)), \
                                        _mm_##operation(_mm512_extractf32x4_ps(v, 2), _mm512_extractf32x4_ps(v, 3))), \
                        _mm_##operation(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1)), v); \
    q = _mm_##operation(q, _mm_movehl_ps(q, q)); \
    return _mm_cvtss_f32(_mm_##operation(q, _mm_shuffle_ps(q, q, 1)))

/* The same for WebAssembly. */
#define RETURN_FOLDED_WASM(operation) \
    v = operation(v, wasm_i32x4_shuffle(v, v, 2, 3, 2, 3)); \
    return wasm_f32x4_extract_lane(operation(v, wasm_i32x4_shuffle(v, v, 1, 1, 1, 1)), 0)

INLINE float sum_lanes(vec v) {
    BY_CHIP(RETURN_FOLDED(add_ps), return vaddvq_f32(v), RETURN_FOLDED_WASM(add), return v);
}

/* A NaN may be lost. */
INLINE float max_lanes(vec v) {
    BY_CHIP(RETURN_FOLDED(max_ps), return vmaxvq_f32(v), RETURN_FOLDED_WASM(at_least), return v);
}

/* Four rows of four floats become four columns. */
INLINE void transpose_block(float *y, const float *x, int y_step, int x_step) {
#if IS_X86
    const __m128 a = _mm_loadu_ps(x), b = _mm_loadu_ps(x + x_step);
    const __m128 c = _mm_loadu_ps(x + 2 * x_step), d = _mm_loadu_ps(x + 3 * x_step);
    const __m128 ab[2] = {_mm_shuffle_ps(a, b, 0x44), _mm_shuffle_ps(a, b, 0xee)};
    const __m128 cd[2] = {_mm_shuffle_ps(c, d, 0x44), _mm_shuffle_ps(c, d, 0xee)};
    UNROLLED for (int i = 0; i < 2; i++) {
        _mm_storeu_ps(y + 2 * i * y_step, _mm_shuffle_ps(ab[i], cd[i], 0x88));
        _mm_storeu_ps(y + (2 * i + 1) * y_step, _mm_shuffle_ps(ab[i], cd[i], 0xdd));
    }
#else
    for (int i = 0; i < 16; i++) y[i / 4 * y_step + i % 4] = x[i % 4 * x_step + i / 4];
#endif
}

/* A loop to `count` that leaves no loop behind. Its bound is a literal, since clang unrolls before it inlines. */
#define FOR_FIRST(i, count, most) UNROLLED for (int i = 0; i < (most); i++) if (i < (count))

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

/* The same with no loop left, for a literal n of at most 64. Here m may exceed LANES. */
#define FOR_FEW_VECTORS(n, statement) UNROLLED for (int i = 0, m = (n); i < (n); i += LANES, m -= LANES) statement

/* Whether some float is NaN, or larger in size than the one with the bits `limit`. By the bits, which no flag of a
 * compiler can reason away. */
INLINE int any_beyond(const float *x, int n, uvec limit) {
    uvec found = splat_bits(0);
    FOR_VECTORS(n, found = bits_or(found, bits_sub(limit, bits_and(bits_of(load_first(x + i, m)), 0x7fffffffu))));
    return has_sign(from_bits(found));
}

KERNEL int has_nan(const float *x, int n) { return any_beyond(x, n, splat_bits(0x7f800000u)); }
