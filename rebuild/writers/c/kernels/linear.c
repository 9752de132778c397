/* Matrix products. packing.py lays out the weights. */

#define PANEL 64

#define PADDED(n) (((n) + 15) / 16 * 16)

#define BLOCK (LANES == 16 ? PANEL / 16 : 8)

/* `vectors` vectors of outputs, summed in registers. w holds the bias, then a row for each input. */
INLINE void linear_block(float *y, const float *x, const float *w, int inputs, int row_size, int vectors) {
    vec sum[BLOCK];
    UNROLLED for (int j = 0; j < BLOCK; j++) sum[j] = j < vectors ? load(w + j * LANES) : splat(0.0f);
    for (int i = 0; i < inputs; i++) {
        const vec input = splat(x[i]);
        w += row_size;
        UNROLLED for (int j = 0; j < BLOCK; j++) {
            if (j < vectors) sum[j] = mul_add(input, load(w + j * LANES), sum[j]);
        }
    }
    UNROLLED for (int j = 0; j < BLOCK; j++) {
        if (j < vectors) store(y + j * LANES, sum[j]);
    }
}

INLINE void linear_panel(float *y, const float *x, const float *w, int inputs, int outputs) {
    const int vectors = (outputs + LANES - 1) / LANES, whole = (vectors - vectors % BLOCK) * LANES;
    for (int j = 0; j < whole; j += BLOCK * LANES) linear_block(y + j, x, w + j, inputs, PADDED(outputs), BLOCK);
    if (vectors % BLOCK) linear_block(y + whole, x, w + whole, inputs, PADDED(outputs), vectors % BLOCK);
}

/* The weights are in panels of PANEL outputs, so that they are read in the order in which they lie. */
KERNEL void op_linear(float *y, const float *x, const float *w, int inputs, int outputs) {
    const int rest = outputs % PANEL, whole = outputs - rest;
    for (int j = 0; j < whole; j += PANEL) linear_panel(y + j, x, w + j * (inputs + 1), inputs, PANEL);
    if (rest) linear_panel(y + whole, x, w + whole * (inputs + 1), inputs, rest);
}

/* Lists the elements that are not zero, NaN among them, and counts them. */
INLINE int list_nonzero(int32_t *chosen, const float *x, int n) {
    int count = 0;
#if LANES == 1
    for (int i = 0; i < n; i++) {
        chosen[count] = i;
        count += (int)nonzero_lanes(bits_of(x[i]) << 1);
    }
#else
    for (int start = 0; start < n; start += 64) {
        const int length = n - start < 64 ? n - start : 64;
        uint64_t left = 0;
        FOR_VECTORS(length, left |= (uint64_t)nonzero_lanes(bits_of(load_first(x + start + i, m)) << 1) << i);
        for (; left; left &= left - 1) chosen[count++] = start + __builtin_ctzll(left);
    }
#endif
    return count;
}

#define ROWS_AT_ONCE 8

/* After a ReLU most inputs are zero, and their weights are never read. All outputs form one panel, so that
 * an input's weights lie together. They must be finite. */
KERNEL void op_linear_sparse(float *y, const float *x, const float *w, int inputs, int outputs, int32_t *chosen) {
    const int count = list_nonzero(chosen, x, inputs);
    for (int j = 0; j < outputs; j += LANES) store(y + j, load(w + j));
    for (int first = 0; first < count; first += ROWS_AT_ONCE) {
        vec input[ROWS_AT_ONCE];
        const float *row[ROWS_AT_ONCE];
        UNROLLED for (int k = 0; k < ROWS_AT_ONCE; k++) {
            /* Past the end of the list, a row is taken again, times zero. */
            const int is_listed = first + k < count;
            const ptrdiff_t i = chosen[is_listed ? first + k : first];
            input[k] = from_bits(bits_of(splat(x[i])) & (0u - (uint32_t)is_listed));
            row[k] = w + (i + 1) * PADDED(outputs);
        }
        for (ptrdiff_t j = 0; j < outputs; j += LANES) {
            vec sum = load(y + j);
            UNROLLED for (int k = 0; k < ROWS_AT_ONCE; k++) sum = mul_add(input[k], load(row[k] + j), sum);
            store(y + j, sum);
        }
    }
}

/* For at most 8 outputs, each a dot product. w holds a padded row for each output, then the bias. */
KERNEL void op_linear_narrow(float *y, const float *x, const float *w, int inputs, int outputs) {
    const int row_size = PADDED(inputs);
    vec sum[8];
    UNROLLED for (int j = 0; j < 8; j++) sum[j] = splat(0.0f);
    FOR_VECTORS(
        inputs, UNROLLED for (int j = 0; j < 8; j++) {
            if (j < outputs) sum[j] = mul_add(load_first(x + i, m), load(w + j * row_size + i), sum[j]);
        });
    UNROLLED for (int j = 0; j < 8; j++) {
        if (j < outputs) y[j] = sum_lanes(sum[j]) + w[outputs * row_size + j];
    }
}

/* One row of a product whose right side is computed, and so cannot be packed. */
FUNCTION void op_matmul(float *y, const float *x, const float *matrix, int inputs, int outputs) {
    FOR_VECTORS(outputs, {
        vec sum = splat(0.0f);
        for (int k = 0; k < inputs; k++) sum = mul_add(splat(x[k]), load_first(matrix + k * outputs + i, m), sum);
        store(y + i, sum);
    });
}
