/* Activations, vectorised. The other functions of one element are in libm.c. */

#define MAP(function) FOR_VECTORS(n, store(y + i, function(load_first(x + i, m))))

/* Adding 1.5 * 2^23 rounds a float to a whole number, and leaves that number in the lowest bits. */
#define ROUNDER 12582912.0f

/* Splits x, which must lie within 170 of zero, as k * ln(2) + r. Gives exp(r) - 1, and k + bias in the lowest nine bits
 * of `power`. */
INLINE vec exp_parts(vec x, float bias, uvec *power) {
    const vec shifted = mul_add(x, splat(1.44269504f), splat(ROUNDER + bias));
    *power = bits_of(shifted);
    /* A single float may be kept with more digits, as on x87, and then only its bits are sure to be rounded. */
    const vec k =
        LANES > 1 ? sub(shifted, splat(ROUNDER + bias)) : sub(to_float(bits_and(*power, 0x1ffu)), splat(bias));
    const vec r = mul_add(k, splat(-1.42860677e-6f), mul_add(k, splat(-0.693145752f), x));
    const vec square = mul(r, r);
    const vec low = mul_add(r, splat(0.166665435f), splat(0.499999982f));
    const vec high = mul_add(r, splat(0.00836653912f), splat(0.0416671997f));
    return mul_add(square, mul_add(square, mul_add(square, splat(0.00138825765f), high), low), r);
}

/* 2^k, from k + 127 in the lowest nine bits. */
INLINE vec two_to(uvec power) { return from_bits(shift_left(power, 23)); }

INLINE vec v_exp(vec x) {
    uvec power;
    const vec rest = exp_parts(at_most(at_least(x, splat(-104.0f)), splat(89.0f)), 2 * 127.0f, &power);
    /* 2^k in two factors, so that the result can overflow and underflow as it should. */
    const uvec half = shift_right(power, 1);
    return mul(mul_add(rest, two_to(half), two_to(half)), two_to(bits_sub(power, half)));
}

/* exp(x) - 1, accurate near zero too. It means nothing for an x above 88. */
INLINE vec v_expm1(vec x) {
    uvec power;
    const vec rest = exp_parts(at_least(x, splat(-20.0f)), 127.0f, &power);
    const vec scale = two_to(power);
    return mul_add(scale, rest, sub(scale, splat(1.0f)));
}

INLINE vec negate(vec x) { return sub(splat(-0.0f), x); }

INLINE vec v_abs(vec x) { return from_bits(bits_and(bits_of(x), 0x7fffffffu)); }

INLINE vec v_relu(vec x) { return at_least(x, splat(0.0f)); }

/* For the usual slopes it is the larger of the two lines, which saves vectors an instruction. */
INLINE vec v_leaky_relu(vec x, float slope) {
    const vec scaled = mul(splat(slope), x);
    return LANES > 1 && slope > 0.0f && slope <= 1.0f ? at_least(x, scaled) : if_less(splat(0.0f), x, x, scaled);
}

/* x / (x + 2), which several of these end in. */
INLINE vec over_two_more(vec x) { return divide(x, add(x, splat(2.0f))); }

INLINE vec v_tanh(vec x) { return over_two_more(v_expm1(at_most(add(x, x), splat(20.0f)))); }

/* By way of exp(-x) / 2, whose power of two is still a float where exp(-x) overflows. */
INLINE vec times_sigmoid(vec factor, vec x) {
    uvec power;
    const vec rest = exp_parts(at_most(at_least(negate(x), splat(-20.0f)), splat(89.0f)), 126.0f, &power);
    const vec half = mul_add(rest, two_to(power), two_to(power));
#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2
    /* In x87's registers it would not overflow, and a huge factor would outweigh it. */
    return divide(factor, add(mul_alone(half, splat(2.0f)), splat(1.0f)));
#else
    return divide(factor, mul_add(half, splat(2.0f), splat(1.0f)));
#endif
}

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

/* The normal distribution's tail is 0.5 / (1 + u)^8, for a polynomial u of |x| that is fitted to within 7e-8. Its terms
 * are paired so that none can overflow to minus infinity. */
INLINE vec normal_tail(vec x) {
    const vec size = v_abs(x), square = mul(x, x);
    vec u = mul_add(size, splat(2.67781693e-6f), splat(-1.35211287e-5f));
    u = mul_add(u, square, mul_add(size, splat(8.12153338e-5f), splat(1.54047456e-4f)));
    u = mul_add(u, square, mul_add(size, splat(9.19589059e-4f), splat(8.63869767e-3f)));
    u = mul(size, mul_add(u, square, mul_add(size, splat(0.0447711586f), splat(0.0997348865f))));
    /* Rounding 1 + u first would double the error. */
    const vec second = mul_add(u, add(u, splat(2.0f)), splat(1.0f)), fourth = mul(second, second);
    return divide(splat(0.5f), mul(fourth, fourth));
}

INLINE vec v_gelu_erf(vec x) {
    const vec tail = normal_tail(x);
    return mul(x, if_less(x, splat(0.0f), tail, sub(splat(1.0f), tail)));
}

KERNEL void op_leaky_relu(float *y, const float *x, float slope, int n) {
    FOR_VECTORS(n, store(y + i, v_leaky_relu(load_first(x + i, m), slope)));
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
