/* Linear layers for a block of observations, on the very weights that linear.c reads. Sizes are not constants here, so
 * one copy of each kernel serves all layers. Each sum is taken in the order of the single call. */

#define FOR_ROWS_THAT_ACT(stage) \
    for (int row = 0; row < rows; row++) errors[row] = errors[row] ? errors[row] : (stage)

/* `tall` rows of all channels, in the widest tiles that the registers hold. */
INLINE void tiles_across(float *y, const float *x, const float *w, const float *bias, windows g, product p, int row,
                         int tall) {
    const int width = LANES * (TILE_SUMS / tall < WIDEST ? TILE_SUMS / tall : WIDEST);
    /* What is left must be a multiple of 16 channels, as the whole is. */
    const int whole = p.channels - p.channels % (width % 3 ? width : 48), last = TILE_SUMS > 12 ? 16 : 2 * LANES;
    for (int channel = 0; channel < whole; channel += width) tile(y, x, w, bias, g, p, row, tall, channel, width);
    if (width == last) return;
    for (int channel = whole; channel < p.channels; channel += last)
        tile(y, x, w, bias, g, p, row, tall, channel, last);
}

/* Two or more rows times a matrix whose rows are padded. With no bias, it adds to the results that are there. */
LAYER void multiply_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                         int row_size, int rows, int y_pitch, int x_pitch) {
    const windows g = {1, rows, 0, x_pitch, 0, y_pitch, inputs, 1, NULL, inputs / 4 * 4};
    const product p = {outputs, row_size, 0, 0, 0, 0, 0};
    const int most = IS_NEON ? 4 : 6;
    /* The tiles differ in height by one at most, since a low one would be slow. */
    for (int row = 0, tiles = (rows + most - 1) / most, tall; tiles; tiles--, row += tall) {
        tall = (rows - row) / tiles;
        if (tall == 2) tiles_across(y, x, w, bias, g, p, row, 2);
        else if (tall == 3) tiles_across(y, x, w, bias, g, p, row, 3);
        else if (tall == 4 || most == 4) tiles_across(y, x, w, bias, g, p, row, 4);
        else if (tall == 5) tiles_across(y, x, w, bias, g, p, row, 5);
        else tiles_across(y, x, w, bias, g, p, row, 6);
    }
}

/* The inputs of which the weights for one panel of outputs fit the first cache. */
#define DEPTH 64

/* The stored weights are in panels of `panel` outputs. */
LAYER void linear_rows(float *y, const float *x, const void *w, int is_half, const float *bias, int inputs, int outputs,
                       int panel, int rows, int y_pitch, int x_pitch) {
    float copy[DEPTH * PANEL] ALIGNED;
    for (int first = 0; first < outputs; first += PANEL) {
        const int start = first - first % panel, row_size = PADDED(outputs - start < panel ? outputs - start : panel);
        const int width = PADDED(outputs - first < PANEL ? outputs - first : PANEL);
        /* In a copy, halves are converted only once, and rows do not compete for a few sets of the cache. */
        const int is_copied = is_half || row_size % 512 == 0;
        for (int tap = 0; tap < inputs; tap += DEPTH) {
            const int taps = inputs - tap < DEPTH ? inputs - tap : DEPTH;
            const void *block = weights_at(w, is_half, start * inputs + tap * row_size + first - start);
            for (int i = 0; is_copied && i < taps; i++)
                for (int j = 0; j < width; j += LANES)
                    store(copy + i * width + j, load_weights(block, is_half, i * row_size + j));
            multiply_rows(y + first, x + tap, is_copied ? copy : (const float *)block, tap ? NULL : bias + first, taps,
                          width, is_copied ? width : row_size, rows, y_pitch, x_pitch);
        }
    }
}

#define FOR_EACH_ROW(kernel, ...) \
    for (int row = 0; row < rows; row++) kernel(y + row * y_pitch, x + (ptrdiff_t)row * x_pitch, w, bias, __VA_ARGS__)

/* Whether skipping zeros row by row beats the tiles, going by the first row and the last. */
INLINE int is_mostly_zero(const float *x, int inputs, int rows, int x_pitch, int32_t *chosen) {
    const int active = list_nonzero(chosen, x, inputs) + list_nonzero(chosen, x + (rows - 1) * x_pitch, inputs);
    /* The tiles read each weight once, which takes as long as multiplying it for this many rows. */
    const int reading = LANES == 16 ? 5 : 3;
    return (int64_t)active * rows * reading < (int64_t)2 * inputs * (rows + reading);
}

KERNEL void op_linear_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                           int rows, int y_pitch, int x_pitch) {
    linear_rows(y, x, w, 0, bias, inputs, outputs, PANEL, rows, y_pitch, x_pitch);
}

KERNEL void op_linear_float16_rows(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                   int outputs, int rows, int y_pitch, int x_pitch) {
    linear_rows(y, x, w, 1, bias, inputs, outputs, PANEL, rows, y_pitch, x_pitch);
}

KERNEL void op_linear_sparse_rows(float *y, const float *x, const float *w, const float *bias, int inputs, int outputs,
                                  int32_t *chosen, int rows, int y_pitch, int x_pitch) {
    if (is_mostly_zero(x, inputs, rows, x_pitch, chosen)) FOR_EACH_ROW(op_linear_sparse, inputs, outputs, chosen);
    else linear_rows(y, x, w, 0, bias, inputs, outputs, PADDED(outputs), rows, y_pitch, x_pitch);
}

KERNEL void op_linear_sparse_float16_rows(float *y, const float *x, const uint16_t *w, const float *bias, int inputs,
                                          int outputs, int32_t *chosen, int rows, int y_pitch, int x_pitch) {
    if (is_mostly_zero(x, inputs, rows, x_pitch, chosen))
        FOR_EACH_ROW(op_linear_sparse_float16, inputs, outputs, chosen);
    else linear_rows(y, x, w, 1, bias, inputs, outputs, PADDED(outputs), rows, y_pitch, x_pitch);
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
