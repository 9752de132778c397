/* Depthwise layers, pooling, padding and group norm. Images are channels last, so that a vector holds channels of
 * one pixel. */

/* Where a part of `size` starts. The last one overlaps the one before, so that every part is whole. */
INLINE int start_within(int start, int size, int all) {
    return start + size <= all ? start : all > size ? all - size : 0;
}

/* A depthwise layer whose windows overlap along a line. Its weights are in the panels of tiles.c. */
typedef struct {
    int channels, lines, columns;              /* Of the results. */
    int height, width, line_step, column_step; /* A window, which is at most 7 wide, and its strides in pixels. */
    int down, across, y_down, y_across;        /* The floats from one pixel to the next, and from one result. */
    int is_half, has_relu;
} sliding;

/* The first m lanes of `count` results along a line. Each pixel is loaded once, for all windows that hold it. */
INLINE void slide(float *y, const float *x, const void *w, const float *bias, sliding s, int count, int m) {
    vec sum[8], weight[7];
    FOR_FIRST (i, count, 8) sum[i] = load(bias);
    for (int line = 0; line < s.height; line++, x += s.down) {
        FOR_FIRST (k, s.width, 7) weight[k] = load_weights(w, s.is_half, (line * s.width + k) * 16);
        FOR_FIRST (j, (count - 1) * s.column_step + s.width, 16) {
            const vec pixel = load_first(x + j * s.across, m);
            FOR_FIRST (i, count, 8) {
                const int k = j - i * s.column_step;
                if (k >= 0 && k < s.width) sum[i] = mul_add(pixel, weight[k], sum[i]);
            }
        }
    }
    FOR_FIRST (i, count, 8) store_first(y + i * s.y_across, s.has_relu ? v_relu(sum[i]) : sum[i], m);
}

INLINE void op_sliding(float *y, const float *x, const void *w, const float *bias, sliding s) {
    const int room = (16 - s.width) / s.column_step + 1, most = room < 8 ? room : 8;
    const int parts = (s.columns + most - 1) / most, count = (s.columns + parts - 1) / parts;
    for (int line = 0; line < s.lines; line++) {
        for (int start = 0; start < s.columns; start += count) {
            const int column = start_within(start, count, s.columns);
            const float *pixels = x + line * s.line_step * s.down + column * s.column_step * s.across;
            float *results = y + line * s.y_down + column * s.y_across;
            FOR_VECTORS(s.channels, {
                const void *weights = weights_at(w, s.is_half, (i & ~15) * s.height * s.width + (i & 15));
                slide(results + i, pixels + i, weights, bias + i, s, count, m);
            });
        }
    }
}

INLINE void op_pool(float *y, const float *x, windows g, int channels, int is_max) {
    for (int line = 0; line < g.lines; line++) {
        for (int column = 0; column < g.columns; column++) {
            const float *window = x + line * g.down + column * g.across;
            FOR_VECTORS(channels, {
                vec v = load_first(window + i, m);
                for (int tap = 1; tap < g.taps; tap++) {
                    const vec next = load_first(window + tap_at(g, tap) + i, m);
                    v = is_max ? v_maximum(v, next) : add(v, next);
                }
                store(y + line * g.y_down + column * g.y_across + i, is_max ? v : divide(v, splat((float)g.taps)));
            });
        }
    }
}

/* Fills all that lies around `lines` lines of `length` floats. */
KERNEL void fill_margins(float *y, float value, int lines, int length, int before, int between, int after) {
    fill(y, value, before);
    y += before + length;
    for (int line = 1; line < lines; line++, y += between + length) fill(y, value, between);
    fill(y, value, after);
}

/* Turns each channel's sum into the mean of its group. */
INLINE void group_means(float *sums, int pixels, int channels, int groups) {
    const int size = channels / groups;
    for (float *group = sums; group < sums + channels; group += size) {
        const float mean = op_reduce_sum(group, size) / (float)pixels / (float)size;
        for (int i = 0; i < size; i++) group[i] = mean;
    }
}

/* `mean` and `scale` are scratch, with a float for each channel. */
KERNEL void op_group_norm(float *y, const float *x, float *mean, float *scale, int pixels, int channels, int groups,
                          float epsilon) {
    op_reduce_sum_down(mean, x, pixels, channels, channels);
    group_means(mean, pixels, channels, groups);
    FOR_VECTORS(channels, store(scale + i, sum_down(x + i, pixels, channels, m, mean + i)));
    group_means(scale, pixels, channels, groups);
    for (int i = 0; i < channels; i++) scale[i] = 1.0f / sqrtf(scale[i] + epsilon);
    for (int pixel = 0; pixel < pixels; pixel++, x += channels, y += channels) {
        FOR_VECTORS(channels, store(y + i, mul(sub(load_first(x + i, m), load(mean + i)), load(scale + i))));
    }
}
