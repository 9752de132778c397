/* Functions of libm, with what AVR's lacks or gets wrong made good. */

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

FUNCTION void op_log(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = logf(x[i]);
}

FUNCTION void op_sqrt(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = sqrtf(x[i]);
}

FUNCTION void op_erf(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = error_function(x[i]);
}

FUNCTION void op_floor(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = floorf(x[i]);
}

FUNCTION void op_sin(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = sinf(small_angle(x[i]));
}

FUNCTION void op_cos(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = cosf(small_angle(x[i]));
}
