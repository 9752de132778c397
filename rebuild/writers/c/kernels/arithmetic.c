/* Functions of several elements, and casts. Inside a policy a bool is the float 0 or 1. */

/* A computed row of floats, a stored one, or one float that stands for a whole row. Not a struct, since compilers give
 * each temporary struct its own piece of the stack. */
#define OPERAND(x) int x##_is_row, const float *x##_row, float x##_single

#define each(row) 1, (row), 0.0f

#define stored(row) BY_FLASH(2, 1), (row), 0.0f

#define same(single) 0, NULL, (single)

#define AT(x) \
    IF_STORED(x##_is_row == 2, stored_float(x##_row + i), x##_is_row ? load_first(x##_row + i, m) : splat(x##_single))

#define ELEMENT(x) IF_STORED(x##_is_row == 2, stored_float(x##_row + i), x##_is_row ? x##_row[i] : x##_single)

INLINE vec v_maximum(vec a, vec b) { return if_equal(b, b, at_least(a, b), b); }

INLINE vec v_minimum(vec a, vec b) { return if_equal(b, b, at_most(a, b), b); }

/* The bounds are stored, and so are never NaN. */
INLINE vec v_clip(vec x, vec low, vec high) { return at_most(at_least(x, low), high); }

KERNEL void op_add(float *y, OPERAND(a), OPERAND(b), int n) { FOR_VECTORS(n, store(y + i, add(AT(a), AT(b)))); }

KERNEL void op_sub(float *y, OPERAND(a), OPERAND(b), int n) { FOR_VECTORS(n, store(y + i, sub(AT(a), AT(b)))); }

KERNEL void op_mul(float *y, OPERAND(a), OPERAND(b), int n) { FOR_VECTORS(n, store(y + i, mul_alone(AT(a), AT(b)))); }

KERNEL void op_div(float *y, OPERAND(a), OPERAND(b), int n) { FOR_VECTORS(n, store(y + i, divide(AT(a), AT(b)))); }

FUNCTION void op_fmod(float *y, OPERAND(a), OPERAND(b), int n) {
    for (int i = 0; i < n; i++) y[i] = fmodf(ELEMENT(a), ELEMENT(b));
}

FUNCTION void op_pow(float *y, OPERAND(a), OPERAND(b), int n) {
    for (int i = 0; i < n; i++) y[i] = raised(ELEMENT(a), ELEMENT(b));
}

KERNEL void op_maximum(float *y, OPERAND(a), OPERAND(b), int n) {
    FOR_VECTORS(n, store(y + i, v_maximum(AT(a), AT(b))));
}

KERNEL void op_minimum(float *y, OPERAND(a), OPERAND(b), int n) {
    FOR_VECTORS(n, store(y + i, v_minimum(AT(a), AT(b))));
}

KERNEL void op_less(float *y, OPERAND(a), OPERAND(b), int n) {
    FOR_VECTORS(n, store(y + i, if_less(AT(a), AT(b), splat(1.0f), splat(0.0f))));
}

KERNEL void op_equal(float *y, OPERAND(a), OPERAND(b), int n) {
    FOR_VECTORS(n, store(y + i, if_equal(AT(a), AT(b), splat(1.0f), splat(0.0f))));
}

KERNEL void op_clip(float *y, OPERAND(x), OPERAND(low), OPERAND(high), int n) {
    FOR_VECTORS(n, store(y + i, v_clip(AT(x), AT(low), AT(high))));
}

KERNEL void op_where(float *y, OPERAND(condition), OPERAND(a), OPERAND(b), int n) {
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
    for (int i = 0; i < whole; i += LANES) store(y + i, load_bytes(x + i));
    for (int i = whole; i < n; i++) y[i] = (float)x[i];
}

KERNEL void fill(float *y, float value, int n) { FOR_VECTORS(n, store_first(y + i, splat(value), m)); }
