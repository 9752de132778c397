/* Pooling, padding and group norm. Images are channels last, so that a vector holds channels of one pixel. */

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
