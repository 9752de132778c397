/* Functions of one element. Those that networks use are vectorised, and the rest come from libm. */

#define MAP(function) FOR_VECTORS(n, store(y + i, function(load_first(x + i, m))))

/* Splits x, which must lie within 170 of zero, as k * ln(2) + r. Gives exp(r) - 1, and k + 256 in `power`. */
INLINE vec exp_parts(vec x, uvec *power) {
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the lowest bits. */
    *power = bits_of(mul_add(x, splat(1.44269504f), splat(12582912.0f + 256.0f))) & 0x1ffu;
    const vec k = to_float(*power) - 256.0f;
    const vec r = mul_add(k, splat(-1.42860677e-6f), mul_add(k, splat(-0.693145752f), x));
    const vec square = r * r;
    const vec low = mul_add(r, splat(0.166665435f), splat(0.499999982f));
    const vec high = mul_add(r, splat(0.00836653912f), splat(0.0416671997f));
    return mul_add(square, mul_add(square, mul_add(square, splat(0.00138825765f), high), low), r);
}

INLINE vec v_exp(vec x) {
    uvec power;
    const vec rest = exp_parts(at_most(at_least(x, splat(-104.0f)), splat(89.0f)), &power);
    /* 2^k in two factors, so that the result can overflow and underflow as it should. */
    const uvec half = power >> 1;
    return (rest + 1.0f) * from_bits((half - 1u) << 23) * from_bits((power - half - 1u) << 23);
}

/* exp(x) - 1, accurate near zero too. An x above 20 counts as 20. */
INLINE vec v_expm1(vec x) {
    uvec power;
    const vec rest = exp_parts(at_most(at_least(x, splat(-20.0f)), splat(20.0f)), &power);
    const vec scale = from_bits((power - 129u) << 23);
    return mul_add(scale, rest, scale - 1.0f);
}

INLINE vec v_abs(vec x) { return from_bits(bits_of(x) & 0x7fffffffu); }

INLINE vec v_relu(vec x) { return at_least(x, splat(0.0f)); }

INLINE vec v_tanh(vec x) {
    const vec e = v_expm1(x + x);
    return divide(e, e + 2.0f);
}

INLINE vec v_sigmoid(vec x) { return divide(splat(1.0f), 1.0f + v_exp(-x)); }

INLINE vec v_silu(vec x) { return divide(x, 1.0f + v_exp(-x)); }

INLINE vec v_elu(vec x, float alpha) { return if_less(splat(0.0f), x, x, alpha * v_expm1(x)); }

/* tanh(log(1 + e)) is e (e + 2) / (e (e + 2) + 2). */
INLINE vec v_mish(vec x) {
    const vec e = v_exp(at_most(x, splat(20.0f)));
    const vec product = e * (e + 2.0f);
    return x * (product / (product + 2.0f));
}

/* max(x, 0) + log(1 + e) for e = exp(-|x|). That logarithm is 2 atanh(s) for s = e / (e + 2). */
INLINE vec v_softplus(vec x) {
    const vec e = v_exp(-v_abs(x));
    const vec s = e / (e + 2.0f);
    vec series = splat(2.0f / 15);
    UNROLLED for (int odd = 13; odd > 0; odd -= 2) series = mul_add(series, s * s, splat(2.0f / (float)odd));
    return mul_add(series, s, v_relu(x));
}

/* (1 + tanh(u)) / 2 is sigmoid(2 u). */
INLINE vec v_gelu_tanh(vec x) { return x * v_sigmoid(x * mul_add(x * x, splat(0.0713548163f), splat(1.59576912f))); }

/* The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun. */
INLINE vec v_gelu_erf(vec x) {
    const vec t = 1.0f / mul_add(v_abs(x), splat(0.3275911f * 0.707106781f), splat(1.0f));
    vec series = mul_add(t, splat(1.061405429f), splat(-1.453152027f));
    series = mul_add(t, mul_add(t, series, splat(1.421413741f)), splat(-0.284496736f));
    series = mul_add(t, series, splat(0.254829592f));
    const vec tail = 0.5f * t * series * v_exp(-0.5f * x * x);
    return x * if_less(x, splat(0.0f), tail, 1.0f - tail);
}

KERNEL void op_leaky_relu(float *y, const float *x, float slope, int n) {
    FOR_VECTORS(n, const vec v = load_first(x + i, m); store(y + i, if_less(splat(0.0f), v, v, slope * v)));
}

KERNEL void op_elu(float *y, const float *x, float alpha, int n) {
    FOR_VECTORS(n, store(y + i, v_elu(load_first(x + i, m), alpha)));
}

KERNEL void op_relu(float *y, const float *x, int n) { MAP(v_relu); }

KERNEL void op_tanh(float *y, const float *x, int n) { MAP(v_tanh); }

KERNEL void op_sigmoid(float *y, const float *x, int n) { MAP(v_sigmoid); }

KERNEL void op_silu(float *y, const float *x, int n) { MAP(v_silu); }

KERNEL void op_mish(float *y, const float *x, int n) { MAP(v_mish); }

KERNEL void op_softplus(float *y, const float *x, int n) { MAP(v_softplus); }

KERNEL void op_gelu_tanh(float *y, const float *x, int n) { MAP(v_gelu_tanh); }

KERNEL void op_gelu_erf(float *y, const float *x, int n) { MAP(v_gelu_erf); }

KERNEL void op_exp(float *y, const float *x, int n) { MAP(v_exp); }

KERNEL void op_abs(float *y, const float *x, int n) { MAP(v_abs); }

FUNCTION void op_log(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = logf(x[i]);
}

FUNCTION void op_sqrt(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = sqrtf(x[i]);
}

FUNCTION void op_erf(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = erff(x[i]);
}

FUNCTION void op_floor(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = floorf(x[i]);
}

FUNCTION void op_sin(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = sinf(x[i]);
}

FUNCTION void op_cos(float *y, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = cosf(x[i]);
}
