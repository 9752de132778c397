/* A layer applied to one row. packing.py lays out the weights, and pads them and the bias. */

#define PANEL 64

#ifdef __AVR__
/* Not by a signed division, whose instructions simavr 1.6 runs wrongly. */
#define PADDED(n) (((n) + 15) & ~15)
#else
#define PADDED(n) (((n) + 15) / 16 * 16)
#endif

#define BLOCK (LANES == 16 ? 4 : LANES == 1 || IS_NEON ? 16 : 8)

/* `vectors` vectors of outputs, summed in registers. w has a row for each input. If there is a list of
 * `chosen` inputs, the others are skipped. */
INLINE void linear_block(float *y, const float *x, const void *w, int is_half, const float *bias, int row_size,
                         const int32_t *chosen, int count, int vectors) {
    vec sum[BLOCK];
    UNROLLED for (int j = 0; j < BLOCK; j++) sum[j] = j < vectors ? load_stored(bias + j * LANES) : splat(0.0f);
    for (ptrdiff_t k = 0; k < count; k++) {
        const ptrdiff_t i = chosen ? chosen[k] : k;
        const void *row = weights_at(w, is_half, i * row_size);
#if LANES == 1 && defined(__GNUC__)
        /* Else gcc works out each weight's address by itself, where an offset from the row would do. */
        __asm__("" : "+r"(row));
#endif
        const vec input = splat(x[i]);
        FOR_FIRST (j, vectors, BLOCK) sum[j] = mul_add(input, load_weights(row, is_half, j * LANES), sum[j]);
    }
    FOR_FIRST (j, vectors, BLOCK) store(y + j * LANES, sum[j]);
}

INLINE void linear_panel(float *y, const float *x, const void *w, int is_half, const float *bias, const int32_t *chosen,
                         int count, int outputs) {
    /* On a small chip the sizes are not constants, so the last blocks have a fixed size too. */
    const int vectors = (outputs + LANES - 1) / LANES, last = LANES == 1 ? 4 : vectors % BLOCK;
    int j = 0;
    for (; j + (BLOCK - 1) * LANES < outputs; j += BLOCK * LANES) {
        linear_block(y + j, x, weights_at(w, is_half, j), is_half, bias + j, PADDED(outputs), chosen, count, BLOCK);
    }
    for (; last && j < outputs; j += last * LANES) {
        linear_block(y + j, x, weights_at(w, is_half, j), is_half, bias + j, PADDED(outputs), chosen, count, last);
    }
}

/* The weights are in panels of PANEL outputs, so that they are read in the order in which they lie. */
INLINE void linear(float *y, const float *x, const void *w, int is_half, const float *bias, int inputs, int outputs) {
    const int rest = outputs % PANEL, whole = outputs - rest;
    for (int j = 0; j < whole; j += PANEL) {
        linear_panel(y + j, x, weights_at(w, is_half, j * inputs), is_half, bias + j, NULL, inputs, PANEL);
    }
    if (rest)
        linear_panel(y + whole, x, weights_at(w, is_half, whole * inputs), is_half, bias + whole, NULL, inputs, rest);
}

/* Bit i says whether element i of the first m is other than zero, as NaN is. */
INLINE unsigned nonzero_elements(const float *x, int m) {
    return nonzero_lanes(shift_left(bits_of(load_first(x, m)), 1));
}

/* Lists the elements that are not zero, and counts them. No branch depends on the data, which would be mispredicted. */
INLINE int list_nonzero(int32_t *chosen, const float *x, int n) {
    const int whole = LANES == 1 ? 0 : n - n % LANES;
    int count = 0;
#if LANES > 1
    /* For each value of four bits, which of them are set, and how many. */
    static const int32_t places[16][4] = {{0}, {0},    {1},    {0, 1},    {2},    {0, 2},    {1, 2},    {0, 1, 2},
                                          {3}, {0, 3}, {1, 3}, {0, 1, 3}, {2, 3}, {0, 2, 3}, {1, 2, 3}, {0, 1, 2, 3}};
    static const uint8_t counts[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
    for (int i = 0; i < whole; i += LANES) {
        const unsigned bits = nonzero_elements(x + i, LANES);
        UNROLLED for (int first = 0; first < LANES; first += 4) {
            const unsigned four = bits >> first & 15u;
            int32_t found[4];
            for (int k = 0; k < 4; k++) found[k] = i + first + places[four][k];
            memcpy(chosen + count, found, sizeof found);
            count += counts[four];
        }
    }
#endif
    for (int i = whole; i < n; i++) {
        chosen[count] = i;
        count += (int)nonzero_elements(x + i, 1);
    }
    return count;
}

#define ROWS_AT_ONCE 8

/* After a ReLU most inputs are zero, and their weights are never read. All outputs form one panel, so that
 * an input's weights lie together. They must be finite. */
INLINE void linear_sparse(float *y, const float *x, const void *w, int is_half, const float *bias, int inputs,
                          int outputs, int32_t *chosen) {
    const int count = list_nonzero(chosen, x, inputs);
    if (LANES == 1 || outputs <= BLOCK * LANES) {
        linear_panel(y, x, w, is_half, bias, chosen, count, outputs);
        return;
    }
    for (int j = 0; j < outputs; j += LANES) store(y + j, load_stored(bias + j));
    for (int first = 0; first < count; first += ROWS_AT_ONCE) {
        vec input[ROWS_AT_ONCE];
        const void *row[ROWS_AT_ONCE];
        UNROLLED for (int k = 0; k < ROWS_AT_ONCE; k++) {
            /* Past the end of the list, a row is taken again, times zero. */
            const int is_listed = first + k < count;
            const ptrdiff_t i = chosen[is_listed ? first + k : first];
            input[k] = from_bits(bits_and(bits_of(splat(x[i])), 0u - (uint32_t)is_listed));
            row[k] = weights_at(w, is_half, i * PADDED(outputs));
        }
        for (ptrdiff_t j = 0; j < outputs; j += LANES) {
            vec sum = load(y + j);
            UNROLLED for (int k = 0; k < ROWS_AT_ONCE; k++) {
                sum = mul_add(input[k], load_weights(row[k], is_half, j), sum);
            }
            store(y + j, sum);
        }
    }
}

/* For at most 8 outputs, each a dot product. w holds a padded row for each output. */
INLINE void linear_narrow(float *y, const float *x, const void *w, int is_half, const float *bias, int inputs,
                          int outputs) {
    const int row_size = PADDED(inputs);
    vec sum[8];
    UNROLLED for (int j = 0; j < 8; j++) sum[j] = splat(0.0f);
    FOR_VECTORS(inputs, {
        const vec input = load_first(x + i, m);
        FOR_FIRST (j, outputs, 8) sum[j] = mul_add(input, load_weights(w, is_half, j * row_size + i), sum[j]);
    });
    FOR_FIRST (j, outputs, 8) y[j] = sum_lanes(sum[j]) + stored_float(bias + j);
}

KERNEL void op_linear(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs) {
    linear(y, x, w, 0, bias, inputs, outputs);
}

KERNEL void op_linear_float16(float *y, const float *x, const uint16_t *w, const float *bias, int inputs, int outputs) {
    linear(y, x, w, 1, bias, inputs, outputs);
}

KERNEL void op_linear_sparse(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                             int32_t *chosen) {
    linear_sparse(y, x, w, 0, bias, inputs, outputs, chosen);
}

KERNEL void op_linear_sparse_float16(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                     int outputs, int32_t *chosen) {
    linear_sparse(y, x, w, 1, bias, inputs, outputs, chosen);
}

KERNEL void op_linear_narrow(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs) {
    linear_narrow(y, x, w, 0, bias, inputs, outputs);
}

KERNEL void op_linear_narrow_float16(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                     int outputs) {
    linear_narrow(y, x, w, 1, bias, inputs, outputs);
}
