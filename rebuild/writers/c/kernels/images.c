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

/* `pixels` pixels by `vectors` vectors of channels, summed in registers. */
INLINE void conv2d_tile(float *y, const float *x, const float *w, windows g, int channels, int pixel_size, int pixel,
                        int pixels, int channel, int vectors) {
    const float *window[TILE_PIXELS], *weights[TILE_VECTORS];
    vec sum[TILE_PIXELS][TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        const int first = channel + (j < vectors ? j * LANES : 0);
        weights[j] = w + first / 16 * 16 * (g.taps + 1) + first % 16;
    }
    UNROLLED for (int i = 0; i < TILE_PIXELS; i++) {
        window[i] = window_at(x, g, i < pixels ? pixel + i : pixel);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sum[i][j] = load(weights[j]);
    }
    for (ptrdiff_t tap = 0; tap < g.taps; tap++) {
        const ptrdiff_t offset = g.offsets[tap];
        vec weight[TILE_VECTORS];
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) weight[j] = load(weights[j] + (tap + 1) * 16);
        UNROLLED for (int i = 0; i < TILE_PIXELS; i++) {
            const vec input = splat(window[i][offset]);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                if (i < pixels && j < vectors) sum[i][j] = mul_add(input, weight[j], sum[i][j]);
            }
        }
    }
    UNROLLED for (int i = 0; i < TILE_PIXELS; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            const int first = channel + j * LANES, room = channels % LANES ? channels - first : LANES;
            if (i < pixels && j < vectors) store_first(y + (pixel + i) * pixel_size + first, sum[i][j], room);
        }
    }
}

INLINE void conv2d_channels(float *y, const float *x, const float *w, windows g, int channels, int pixel_size,
                            int channel, int vectors) {
    const int rest = g.rows * g.columns % TILE_PIXELS, whole = g.rows * g.columns - rest;
    for (int pixel = 0; pixel < whole; pixel += TILE_PIXELS) {
        conv2d_tile(y, x, w, g, channels, pixel_size, pixel, TILE_PIXELS, channel, vectors);
    }
    if (rest) conv2d_tile(y, x, w, g, channels, pixel_size, whole, rest, channel, vectors);
}

/* The weights are in panels of 16 channels: the bias, then a row for each tap. A pixel of y has room for
 * `pixel_size` channels, which is more than `channels` if there are other groups. */
KERNEL void op_conv2d(float *y, const float *x, const float *w, windows g, int channels, int pixel_size) {
    const int vectors = (channels + LANES - 1) / LANES, whole = (vectors - vectors % TILE_VECTORS) * LANES;
    for (int channel = 0; channel < whole; channel += TILE_VECTORS * LANES) {
        conv2d_channels(y, x, w, g, channels, pixel_size, channel, TILE_VECTORS);
    }
    if (whole < channels) conv2d_channels(y, x, w, g, channels, pixel_size, whole, vectors % TILE_VECTORS);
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
