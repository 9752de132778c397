/* Linear layers for a block of observations, on the very weights that linear.c reads. Sizes are not constants here, so
 * one copy of each kernel serves all layers. Each sum is taken in the order of the single call. */

#define FOR_ROWS_THAT_ACT(stage) \
    for (int row = 0; row < rows; row++) errors[row] = errors[row] ? errors[row] : (stage)

/* All rows of `wide` vectors of channels. */
INLINE void rows_of_strip(float *y, const float *x, const void *w, const float *bias, windows g, product p, int channel,
                          int wide) {
    int row = 0;
    /* Eight rows are quicker as four and four than as six and two. */
    for (; g.columns - row >= 6 && g.columns - row != 8; row += 6)
        tile(y, x, w, bias, g, p, row, 6, channel, wide * LANES);
    for (; g.columns - row >= 4; row += 4) tile(y, x, w, bias, g, p, row, 4, channel, wide * LANES);
    for (; g.columns - row >= 2; row += 2) tile(y, x, w, bias, g, p, row, 2, channel, wide * LANES);
    if (row < g.columns) tile(y, x, w, bias, g, p, row, 1, channel, wide * LANES);
}

/* The weights are in panels of `panel` outputs. */
INLINE void linear_rows(float *y, const float *x, const void *w, int is_half, const float *bias, int inputs,
                        int outputs, int panel, int rows, int y_pitch, int x_pitch) {
    const int wide = TILE_SUMS > 12 ? 4 : 2, depth = panel > PANEL ? 64 : 128;
    for (int first = 0; first < outputs; first += panel) {
        const int channels = outputs - first < panel ? outputs - first : panel;
        const product p = {channels, PADDED(channels), 0, is_half != 0, 0, 0, 0};
        for (int tap = 0; tap < inputs; tap += depth) {
            const int taps = inputs - tap < depth ? inputs - tap : depth;
            const windows g = {1, rows, 0, x_pitch, 0, y_pitch, taps, 1, NULL, taps / 4 * 4};
            const void *weights = weights_at(w, is_half, (ptrdiff_t)first * inputs + (ptrdiff_t)tap * p.row_size);
            const float *start = tap ? NULL : bias + first;
            int channel = 0;
            for (; channel + (wide * LANES > 16 ? wide * LANES - 16 : 0) < channels; channel += wide * LANES)
                rows_of_strip(y + first, x + tap, weights, start, g, p, channel, wide);
            for (; wide * LANES > 16 && channel < channels; channel += LANES)
                rows_of_strip(y + first, x + tap, weights, start, g, p, channel, 1);
        }
    }
}

LAYER void float_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs, int panel,
                      int rows, int y_pitch, int x_pitch) {
    linear_rows(y, x, w, 0, bias, inputs, outputs, panel, rows, y_pitch, x_pitch);
}

LAYER void float16_rows(float *y, const float *x, const uint16_t *w, const float *bias, int inputs, int outputs,
                        int panel, int rows, int y_pitch, int x_pitch) {
    linear_rows(y, x, w, 1, bias, inputs, outputs, panel, rows, y_pitch, x_pitch);
}

#define FOR_EACH_ROW(kernel, ...) \
    for (int row = 0; row < rows; row++) kernel(y + row * y_pitch, x + (ptrdiff_t)row * x_pitch, w, bias, __VA_ARGS__)

/* Whether skipping zeros row by row beats the tiles, going by the first row and the last. */
INLINE int is_mostly_zero(const float *x, int inputs, int rows, int x_pitch, int32_t *chosen) {
    const int active = list_nonzero(chosen, x, inputs) + list_nonzero(chosen, x + (rows - 1) * x_pitch, inputs);
    return active * (LANES == 16 ? 5 : 3) < 2 * inputs;
}

KERNEL void op_linear_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                           int rows, int y_pitch, int x_pitch) {
    float_rows(y, x, w, bias, inputs, outputs, PANEL, rows, y_pitch, x_pitch);
}

KERNEL void op_linear_float16_rows(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                   int outputs, int rows, int y_pitch, int x_pitch) {
    float16_rows(y, x, w, bias, inputs, outputs, PANEL, rows, y_pitch, x_pitch);
}

KERNEL void op_linear_sparse_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                                  int32_t *chosen, int rows, int y_pitch, int x_pitch) {
    if (is_mostly_zero(x, inputs, rows, x_pitch, chosen)) FOR_EACH_ROW(op_linear_sparse, inputs, outputs, chosen);
    else float_rows(y, x, w, bias, inputs, outputs, PADDED(outputs), rows, y_pitch, x_pitch);
}

KERNEL void op_linear_sparse_float16_rows(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                          int outputs, int32_t *chosen, int rows, int y_pitch, int x_pitch) {
    if (is_mostly_zero(x, inputs, rows, x_pitch, chosen))
        FOR_EACH_ROW(op_linear_sparse_float16, inputs, outputs, chosen);
    else float16_rows(y, x, w, bias, inputs, outputs, PADDED(outputs), rows, y_pitch, x_pitch);
}

/* A loop of its own, since a vector's load of the results would wait for their single stores. */
KERNEL void op_linear_narrow_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                                  int rows, int y_pitch, int x_pitch) {
    FOR_EACH_ROW(op_linear_narrow, inputs, outputs);
}

KERNEL void op_linear_narrow_float16_rows(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                          int outputs, int rows, int y_pitch, int x_pitch) {
    FOR_EACH_ROW(op_linear_narrow_float16, inputs, outputs);
}
