/* Functions of several elements, and casts. Inside a policy a bool is the float 0 or 1. */

/* A row of floats, or one float that stands for a whole row. */
typedef struct {
    const float *row;
    float single;
    int is_row;
} operand;

INLINE operand each(const float *row) {
    const operand x = {row, 0.0f, 1};
    return x;
}

INLINE operand same(float single) {
    const operand x = {NULL, single, 0};
    return x;
}

#define AT(x) (x.is_row ? load_first(x.row + i, m) : splat(x.single))

INLINE vec v_maximum(vec a, vec b) {
    return if_equal(b, b, at_least(a, b), b);
}

INLINE vec v_minimum(vec a, vec b) {
    return if_equal(b, b, at_most(a, b), b);
}

KERNEL void op_add(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, AT(a) + AT(b)));
}

KERNEL void op_sub(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, AT(a) - AT(b)));
}

KERNEL void op_mul(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, AT(a) * AT(b)));
#if defined(__GNUC__)
    /* Fused with a later sum, the product would round differently, and an action could pass its bound. */
    __asm__ __volatile__("" : : "r"(y) : "memory");
#endif
}

KERNEL void op_div(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, AT(a) / AT(b)));
}

FUNCTION void op_pow(float *y, operand a, operand b, int n) {
    for (int i = 0; i < n; i++) y[i] = powf(a.is_row ? a.row[i] : a.single, b.is_row ? b.row[i] : b.single);
}

KERNEL void op_maximum(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, v_maximum(AT(a), AT(b))));
}

KERNEL void op_minimum(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, v_minimum(AT(a), AT(b))));
}

KERNEL void op_less(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, if_less(AT(a), AT(b), splat(1.0f), splat(0.0f))));
}

KERNEL void op_equal(float *y, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, if_equal(AT(a), AT(b), splat(1.0f), splat(0.0f))));
}

KERNEL void op_clip(float *y, operand x, operand low, operand high, int n) {
    FOR_VECTORS(n, store(y + i, v_minimum(v_maximum(AT(x), AT(low)), AT(high))));
}

KERNEL void op_where(float *y, operand condition, operand a, operand b, int n) {
    FOR_VECTORS(n, store(y + i, if_equal(AT(condition), splat(0.0f), AT(b), AT(a))));
}

KERNEL void to_bool(float *y, const float *x, int n) {
    FOR_VECTORS(n, store(y + i, if_equal(load_first(x + i, m), splat(0.0f), splat(0.0f), splat(1.0f))));
}

/* Non-zero if an element does not fit. */
FUNCTION int to_int(int32_t *y, const float *x, int n) {
    for (int i = 0; i < n; i++) {
        if (!(fabsf(x[i]) < 2147483648.0f)) return 1;
        y[i] = (int32_t)x[i];
    }
    return 0;
}

FUNCTION void from_int(float *y, const int32_t *x, int n) {
    for (int i = 0; i < n; i++) y[i] = (float)x[i];
}

FUNCTION void from_bool(float *y, const bool *x, int n) {
    for (int i = 0; i < n; i++) y[i] = x[i] ? 1.0f : 0.0f;
}

FUNCTION void from_uint8(float *y, const uint8_t *x, int n) {
    const int whole = n - n % LANES;
    for (int i = 0; i < whole; i += LANES) store(y + i, to_float(load_bytes(x + i)));
    for (int i = whole; i < n; i++) y[i] = (float)x[i];
}

FUNCTION void fill(float *y, float value, int n) {
    for (int i = 0; i < n; i += LANES) store(y + i, splat(value));
}
