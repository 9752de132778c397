/* Functions of one element that networks use, vectorised. The rest are in libm.c. */

#define MAP(function) FOR_VECTORS(n, store(y + i, function(load_first(x + i, m))))

/* Splits x, which must lie within 170 of zero, as k * ln(2) + r. Gives exp(r) - 1, and k + 256 in `power`. */
INLINE vec exp_parts(vec x, uvec *power) {
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the lowest bits. */
    *power = bits_and(bits_of(mul_add(x, splat(1.44269504f), splat(12582912.0f + 256.0f))), 0x1ffu);
    const vec k = sub(to_float(*power), splat(256.0f));
    const vec r = mul_add(k, splat(-1.42860677e-6f), mul_add(k, splat(-0.693145752f), x));
    const vec square = mul(r, r);
    const vec low = mul_add(r, splat(0.166665435f), splat(0.499999982f));
    const vec high = mul_add(r, splat(0.00836653912f), splat(0.0416671997f));
    return mul_add(square, mul_add(square, mul_add(square, splat(0.00138825765f), high), low), r);
}

/* 2 to the power of `exponent` - `zero`. */
INLINE vec two_to(uvec exponent, uint32_t zero) {
    return from_bits(shift_left(bits_sub(exponent, splat_bits(zero - 127u)), 23));
}

INLINE vec v_exp(vec x) {
    uvec power;
    const vec rest = exp_parts(at_most(at_least(x, splat(-104.0f)), splat(89.0f)), &power);
    /* 2^k in two factors, so that the result can overflow and underflow as it should. */
    const uvec half = shift_right(power, 1);
    return mul(mul(add(rest, splat(1.0f)), two_to(half, 128)), two_to(bits_sub(power, half), 128));
}

/* exp(x) - 1, accurate near zero too. An x above 20 counts as 20. */
INLINE vec v_expm1(vec x) {
    uvec power;
    const vec rest = exp_parts(at_most(at_least(x, splat(-20.0f)), splat(20.0f)), &power);
    const vec scale = two_to(power, 256);
    return mul_add(scale, rest, sub(scale, splat(1.0f)));
}

INLINE vec negate(vec x) { return sub(splat(-0.0f), x); }

INLINE vec v_abs(vec x) { return from_bits(bits_and(bits_of(x), 0x7fffffffu)); }

INLINE vec v_relu(vec x) { return at_least(x, splat(0.0f)); }

/* x / (x + 2), which several of these end in. */
INLINE vec over_two_more(vec x) { return divide(x, add(x, splat(2.0f))); }

INLINE vec v_tanh(vec x) { return over_two_more(v_expm1(add(x, x))); }

INLINE vec times_sigmoid(vec factor, vec x) { return divide(factor, add(splat(1.0f), v_exp(negate(x)))); }

INLINE vec v_sigmoid(vec x) { return times_sigmoid(splat(1.0f), x); }

INLINE vec v_silu(vec x) { return times_sigmoid(x, x); }

INLINE vec v_elu(vec x, float alpha) { return if_less(splat(0.0f), x, x, mul(splat(alpha), v_expm1(x))); }

/* tanh(log(1 + e)) is e (e + 2) / (e (e + 2) + 2). */
INLINE vec v_mish(vec x) {
    const vec e = v_exp(at_most(x, splat(20.0f)));
    return mul(x, over_two_more(mul(e, add(e, splat(2.0f)))));
}

/* max(x, 0) + log(1 + e) for e = exp(-|x|). That logarithm is 2 atanh(s) for s = e / (e + 2). */
INLINE vec v_softplus(vec x) {
    const vec s = over_two_more(v_exp(negate(v_abs(x))));
    vec series = splat(2.0f / 15);
    UNROLLED for (int odd = 13; odd > 0; odd -= 2) series = mul_add(series, mul(s, s), splat(2.0f / (float)odd));
    return mul_add(series, s, v_relu(x));
}

/* (1 + tanh(u)) / 2 is sigmoid(2 u). */
INLINE vec v_gelu_tanh(vec x) {
    return times_sigmoid(x, mul(x, mul_add(mul(x, x), splat(0.0713548163f), splat(1.59576912f))));
}

/* The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, halved. */
INLINE vec normal_tail(vec x) {
    const vec t = divide(splat(1.0f), mul_add(v_abs(x), splat(0.3275911f * 0.707106781f), splat(1.0f)));
    vec series = mul_add(t, splat(1.061405429f / 2), splat(-1.453152027f / 2));
    series = mul_add(t, mul_add(t, series, splat(1.421413741f / 2)), splat(-0.284496736f / 2));
    series = mul_add(t, series, splat(0.254829592f / 2));
    return mul(mul(t, series), v_exp(mul(mul(splat(-0.5f), x), x)));
}

INLINE vec v_gelu_erf(vec x) {
    const vec tail = normal_tail(x);
    return mul(x, if_less(x, splat(0.0f), tail, sub(splat(1.0f), tail)));
}

KERNEL void op_leaky_relu(float *y, const float *x, float slope, int n) {
    FOR_VECTORS(n, const vec v = load_first(x + i, m); store(y + i, if_less(splat(0.0f), v, v, mul(splat(slope), v))));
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
