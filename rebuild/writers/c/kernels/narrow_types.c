/* Loads of numbers that are stored in fewer bits than a float: pixels, and weights of half precision. */

INLINE vec load_bytes(const uint8_t *x) {
#if LANES == 16
    return to_float(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(const void *)x)));
#elif LANES == 8
    return to_float(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(const void *)x)));
#elif IS_WASM
    return to_float(wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(x))));
#else
    float lanes[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = x[i];
    return load(lanes);
#endif
}

/* They must be finite, and a constant. */
INLINE vec load_float16(const uint16_t *x) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(const void *)x));
#elif LANES == 8 && (defined(__F16C__) || defined(AVX_AT_RUN_TIME) || !defined(HAS_ATTRIBUTES))
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(const void *)x));
#elif IS_NEON
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x)));
#elif defined(__GNUC__) && defined(__arm__) && defined(__ARM_FEATURE_FMA) && !defined(REBUILD_PORTABLE)
    vec v = from_bits(*x);
    __asm__("vcvtb.f32.f16 %0, %0" : "+t"(v));
    return v;
#else
#if LANES == 8
    const uvec half = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(const void *)x));
#elif IS_WASM
    const uvec half = wasm_u32x4_load16x4(x);
#elif IS_X86
    const uvec half = _mm_unpacklo_epi16(_mm_loadl_epi64((const __m128i *)(const void *)x), splat_bits(0));
#else
    const uvec half = stored_half(x);
#endif
    /* A half's exponent counts from 15, and a float's from 127. A half below 2^-14 has no leading one, so its
     * value is 2 * normal - 2^-14, and only then is that the smaller. No step makes a denormal float. */
    const vec normal = from_bits(bits_sub(shift_left(bits_and(half, 0x7fffu), 13), splat_bits(0xc8000000u)));
    const vec size = at_most(normal, sub(add(normal, normal), splat(6.103515625e-5f)));
    return from_bits(bits_or(bits_of(size), shift_left(bits_and(half, 0x8000u), 16)));
#endif
}

/* Weights are float32 or float16. Which, is a constant wherever it matters. */
INLINE const void *weights_at(const void *w, int is_half, ptrdiff_t at) {
    return (const char *)w + at * (is_half ? 2 : 4);
}

INLINE vec load_weights(const void *w, int is_half, ptrdiff_t at) {
    return is_half ? load_float16((const uint16_t *)w + at) : load_stored((const float *)w + at);
}
