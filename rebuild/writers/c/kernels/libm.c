/* Functions of libm, with what AVR's lacks or gets wrong made good, and with vector forms of the common ones. */

/* AVR has no erff. Near zero the tail would cancel, so the Taylor series takes over. */
INLINE float error_function(float x) {
#ifdef __AVR__
    const float s = x * x;
    if (s < 0.0625f) return x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f - s * 0.0268661706f)));
    const float size = 1.0f - 2.0f * normal_tail(x * 1.41421356f);
    return x < 0.0f ? -size : size;
#else
    return erff(x);
#endif
}

/* AVR's sine and cosine drift from 10^5 on. fmodf is exact, and the product adds what 2 pi gained as a float. */
INLINE float small_angle(float x) {
#ifdef __AVR__
    const float rest = fmodf(x, 6.28318548f);
    /* Further out that product is too coarse, and no action is better than a wrong one. */
    return fabsf(x) > 1e10f ? NAN : rest + (x - rest) * 2.78275344e-8f;
#else
    return x;
#endif
}

/* AVR's powf is not exact for whole numbers, and a floor or a cast would make 8 of 8.999999. */
INLINE float raised(float base, float exponent) {
#ifdef __AVR__
    if (exponent == 0.5f) return sqrtf(base);
    if (fabsf(exponent) <= 32.0f && exponent == floorf(exponent)) {
        float result = 1.0f;
        for (int left = (int)fabsf(exponent); left; left >>= 1, base *= base) {
            if (left & 1) result *= base;
        }
        return exponent < 0.0f ? 1.0f / result : result;
    }
#endif
    return powf(base, exponent);
}

/* Below this, an angle has under 2^13 quarter turns. */
#define LARGEST_VECTOR_ANGLE 12000.0f

INLINE float libm_wave(float x, int is_cosine) { return is_cosine ? cosf(small_angle(x)) : sinf(small_angle(x)); }

/* Only the lanes with a large angle are replaced, so that no result depends on its neighbours. */
FUNCTION vec with_large_angles(vec waves, vec angles, int is_cosine) {
    float y[LANES], x[LANES];
    store(y, waves);
    store(x, angles);
    for (int i = 0; i < LANES; i++) {
        if (fabsf(x[i]) > LARGEST_VECTOR_ANGLE) y[i] = libm_wave(x[i], is_cosine);
    }
    return load(y);
}

/* Splits x as k quarter turns + r. A cosine is the sine of one quarter turn more. */
INLINE vec wave(vec x, int is_cosine) {
#if LANES == 1
    return libm_wave(x, is_cosine);
#else
    const vec rounder = splat(is_cosine ? ROUNDER + 1.0f : ROUNDER);
    const vec shifted = mul_add(x, splat(0.636619772f), rounder), k = sub(shifted, rounder);
    /* The first three parts of pi / 2 have 11 bits each, so that their products are exact even if not fused. */
    vec r = mul_add(k, splat(-4.83751297e-4f), mul_add(k, splat(-1.5703125f), x));
    r = mul_add(k, splat(-2.56334415e-12f), mul_add(k, splat(-7.54953362e-8f), r));
    const vec square = mul(r, r), one = splat(1.0f);
    vec odd = mul_add(square, splat(-1.95136108e-4f), splat(8.33214865e-3f));
    odd = mul(r, mul_add(square, mul_add(square, odd, splat(-0.166666544f)), one));
    vec even = mul_add(square, mul_add(square, splat(2.4431251e-5f), splat(-1.38872999e-3f)), splat(0.0416666454f));
    even = mul_add(square, mul_add(square, even, splat(-0.5f)), one);
    /* As a float, this is 0, 2, -0 or -2 in the four quarters. */
    const uvec quarter = shift_left(bits_of(shifted), 30);
    const vec chosen = if_equal(from_bits(quarter), splat(0.0f), odd, even);
    const vec waves = from_bits(bits_sub(bits_of(chosen), bits_and(quarter, 0x80000000u)));
    const int has_large = has_sign(sub(splat(LARGEST_VECTOR_ANGLE), v_abs(x)));
    return has_large ? with_large_angles(waves, x, is_cosine) : waves;
#endif
}

INLINE vec v_sin(vec x) { return wave(x, 0); }

INLINE vec v_cos(vec x) { return wave(x, 1); }

FUNCTION void op_log(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = logf(x[i]);
}

FUNCTION void op_sqrt(float *y, const float *x, int n) { MAP(v_sqrt); }

FUNCTION void op_erf(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = error_function(x[i]);
}

FUNCTION void op_floor(float *y, const float *x, int n) { MAP(v_floor); }

FUNCTION void op_sin(float *y, const float *x, int n) { MAP(v_sin); }

FUNCTION void op_cos(float *y, const float *x, int n) { MAP(v_cos); }
