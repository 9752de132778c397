/* Convolution and pooling. Both write channels last, so that a vector holds channels of one pixel. */

/* A grid of `rows` by `columns` windows, `down` and `across` floats apart. Each has `taps` elements, and
 * `offsets` says where they are: that covers any layout and any dilation. */
typedef struct {
    int rows, columns, down, across;
    const int32_t *offsets;
    int taps;
} windows;

INLINE windows grid(int rows, int columns, int down, int across, const int32_t *offsets, int taps) {
    const windows g = {rows, columns, down, across, offsets, taps};
    return g;
}

INLINE const float *window_at(const float *x, windows g, int pixel) {
    return x + pixel / g.columns * g.down + pixel % g.columns * g.across;
}

#define TILE_PIXELS 6

#define TILE_VECTORS 2

/* Up to TILE_PIXELS pixels by `vectors` vectors of channels, summed in registers. */
INLINE void conv2d_tile(float *y, const float *x, const float *w, windows g, int pixel, int channel,
                        int channels, int pixel_size, int vectors) {
    const int last = g.rows * g.columns - 1;
    const float *window[TILE_PIXELS], *weights[TILE_VECTORS];
    vec sum[TILE_PIXELS][TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        const int first = channel + (j < vectors ? j * LANES : 0);
        weights[j] = w + first / 16 * 16 * (g.taps + 1) + first % 16;
    }
    UNROLLED for (int i = 0; i < TILE_PIXELS; i++) {
        window[i] = window_at(x, g, pixel + i < last ? pixel + i : last);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sum[i][j] = load(weights[j]);
    }
    for (ptrdiff_t tap = 0; tap < g.taps; tap++) {
        const ptrdiff_t offset = g.offsets[tap];
        vec weight[TILE_VECTORS];
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) weight[j] = load(weights[j] + (tap + 1) * 16);
        UNROLLED for (int i = 0; i < TILE_PIXELS; i++) {
            const vec input = splat(window[i][offset]);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                if (j < vectors) sum[i][j] = mul_add(input, weight[j], sum[i][j]);
            }
        }
    }
    UNROLLED for (int i = 0; i < TILE_PIXELS; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            const int first = channel + j * LANES;
            if (j < vectors && pixel + i <= last) {
                store_first(y + (pixel + i) * pixel_size + first, sum[i][j], channels - first);
            }
        }
    }
}

/* The weights are in panels of 16 channels: the bias, then a row for each tap. */
KERNEL void op_conv2d(float *y, const float *x, const float *w, windows g, int channels, int pixel_size) {
    const int vectors = (channels + LANES - 1) / LANES, whole = (vectors - vectors % TILE_VECTORS) * LANES;
    for (int channel = 0; channel < whole; channel += TILE_VECTORS * LANES) {
        for (int pixel = 0; pixel < g.rows * g.columns; pixel += TILE_PIXELS) {
            conv2d_tile(y, x, w, g, pixel, channel, channels, pixel_size, TILE_VECTORS);
        }
    }
    for (int pixel = 0; whole < channels && pixel < g.rows * g.columns; pixel += TILE_PIXELS) {
        conv2d_tile(y, x, w, g, pixel, whole, channels, pixel_size, vectors % TILE_VECTORS);
    }
}

FUNCTION void op_max_pool2d(float *y, const float *x, windows g, int channels) {
    for (int pixel = 0; pixel < g.rows * g.columns; pixel++) {
        const float *window = window_at(x, g, pixel);
        FOR_VECTORS(channels, {
            vec most = load_first(window + i, m);
            for (int tap = 1; tap < g.taps; tap++) most = v_maximum(most, load_first(window + g.offsets[tap] + i, m));
            store(y + pixel * channels + i, most);
        });
    }
}

FUNCTION void op_avg_pool2d(float *y, const float *x, windows g, int channels) {
    for (int pixel = 0; pixel < g.rows * g.columns; pixel++) {
        const float *window = window_at(x, g, pixel);
        FOR_VECTORS(channels, {
            vec sum = splat(0.0f);
            for (int tap = 0; tap < g.taps; tap++) sum += load_first(window + g.offsets[tap] + i, m);
            store(y + pixel * channels + i, sum / (float)g.taps);
        });
    }
}
