/* Layers with many rows of results: the pixels of a convolution, agents or tokens. A tile of several rows by
 * several vectors of channels is summed in registers, so that one load of a weight serves all its rows. */

/* A grid of `lines` by `columns` windows, each of which gives one row of results. */
typedef struct {
    int lines, columns;
    int down, across;       /* The floats from one window to the next, */
    int y_down, y_across;   /* and from one row of results to the next. */
    int taps, tap_step;     /* The elements of a window, and the floats between them, */
    const int32_t *offsets; /* unless this says where each is. That covers any layout and any dilation. */
    int in_fours;           /* How many of the first taps lie side by side, four at a time. */
} windows;

/* Weights, with a row of `channels` for each tap. */
typedef struct {
    int channels;
    int row_size; /* That of a plain matrix, or 0 for weights in panels of 16 channels. */
    bool is_computed, is_half, is_depthwise, has_relu, has_stored_inputs;
} product;

INLINE ptrdiff_t place(windows g, int row, int down, int across) {
    return g.lines == 1 ? row * across : row / g.columns * down + row % g.columns * across;
}

INLINE ptrdiff_t tap_at(windows g, ptrdiff_t tap) { return g.offsets ? stored_int(g.offsets + tap) : tap * g.tap_step; }

#ifdef __AVR__
/* Its registers hold no tile, and a tall one would take much of its stack. */
#define TALLEST 1
#else
#define TALLEST 8
#endif

#define WIDEST 4

/* Tuned for some processors, gcc would load a weight again for each row of a tile that just fits AVX2's registers. */
INLINE vec held_in_register(vec weight, int tall, int wide) {
#if LANES == 8 && defined(HAS_ATTRIBUTES)
    if (tall > 1 && (tall + 1) * wide < 16) __asm__("" : "+v"(weight));
#endif
    (void)tall, (void)wide;
    return weight;
}

/* Adds the products of `count` taps that lie side by side, from `tap` on. */
#define ADD_TAPS(count) \
    const ptrdiff_t offset = tap_at(g, tap); \
    FOR_FIRST (k, count, count) { \
        vec weight[WIDEST]; \
        FOR_FIRST (j, wide, WIDEST) { \
            weight[j] = p.is_computed \
                            ? load_first((const float *)weights[j] + (tap + k) * row_size, width - j * LANES) \
                            : load_weights(weights[j], p.is_half, (tap + k) * row_size); \
            weight[j] = held_in_register(weight[j], tall, wide); \
        } \
        FOR_FIRST (i, tall, TALLEST) { \
            FOR_FIRST (j, wide, WIDEST) { \
                const float *at = window[i] + offset; \
                const vec input = IF_STORED(p.has_stored_inputs, stored_float(at), \
                                            p.is_depthwise ? load_first(at + j * LANES, width - j * LANES) \
                                                           : splat_one_of(at, k, count)); \
                sum[i][j] = mul_add(input, weight[j], sum[i][j]); \
            } \
        } \
    }

/* `tall` rows from `row` on, by `width` channels from `channel` on. A computed matrix has no bias. A stored one
 * that is given none adds to the results that are there. */
INLINE void tile(float *y, const float *x, const void *w, const float *bias, windows g, product p, int row, int tall,
                 int channel, int width) {
    const int wide = (width + LANES - 1) / LANES, is_plain = p.is_computed || p.row_size;
    const int row_size = is_plain ? p.row_size : 16;
    const float *window[TALLEST];
    const void *weights[WIDEST];
    vec sum[TALLEST][WIDEST];
    FOR_FIRST (j, wide, WIDEST) {
        /* In this form the compiler sees which vectors share a panel, and reaches them from one address. */
        const int first = channel + j * LANES, within = (channel & 15) + j * LANES;
        const ptrdiff_t panel = (ptrdiff_t)(channel & ~15) * g.taps + (within & ~15) * g.taps;
        weights[j] = weights_at(w, p.is_half, is_plain ? first : panel + (within & 15));
        FOR_FIRST (i, tall, TALLEST) {
            if (p.is_computed) sum[i][j] = splat(0.0f);
            else if (is_plain && !bias) sum[i][j] = load(y + place(g, row + i, g.y_down, g.y_across) + first);
            else sum[i][j] = load_stored(bias + first);
        }
    }
    FOR_FIRST (i, tall, TALLEST) {
        window[i] = x + place(g, row + i, g.down, g.across) + (p.is_depthwise ? channel : 0);
    }
    ptrdiff_t tap = 0;
#if IS_NEON
    for (; !p.is_depthwise && tap < g.in_fours; tap += 4) {
        ADD_TAPS(4)
    }
#endif
    for (; tap < g.taps; tap++) {
        ADD_TAPS(1)
    }
    FOR_FIRST (i, tall, TALLEST) {
        float *result = y + place(g, row + i, g.y_down, g.y_across) + channel;
        FOR_FIRST (j, wide, WIDEST) {
            store_first(result + j * LANES, p.has_relu ? v_relu(sum[i][j]) : sum[i][j], width - j * LANES);
        }
    }
}

/* The vectors that a tile may keep in registers, beside its weights and one input. */
#define TILE_SUMS (LANES == 16 ? 24 : IS_NEON ? 16 : 12)

/* Along a line, the windows of a tile are a constant distance apart. Short lines are taken as one. */
INLINE int long_lines(windows g) { return g.columns >= 10 ? g.lines : 1; }

/* Some channels of every row. The tiles differ in height by one at most, since a low one would be slow. */
INLINE void strip(float *y, const float *x, const void *w, const float *bias, windows g, product p, int channel,
                  int width) {
    const int lines = long_lines(g), rows = g.lines / lines * g.columns;
    const int room = TILE_SUMS / ((width + LANES - 1) / LANES), most = room < TALLEST ? room : TALLEST;
    const int tiles = (rows + most - 1) / most, low = rows / tiles, in_high_tiles = rows % tiles * (low + 1);
    g.lines /= lines;
    for (int line = 0; line < lines; line++) {
        float *results = y + line * g.y_down;
        const float *inputs = x + line * g.down;
        for (int row = 0; row < in_high_tiles; row += low + 1)
            tile(results, inputs, w, bias, g, p, row, low + 1, channel, width);
        for (int row = in_high_tiles; row < rows; row += low)
            tile(results, inputs, w, bias, g, p, row, low, channel, width);
    }
}

/* Every argument but the pointers must be a constant, so each shape of layer has a function that calls this. */
INLINE void op_tiles(float *y, const float *x, const void *w, const float *bias, windows g, product p) {
    const int rows = g.lines * g.columns;
    const int width = LANES * (TILE_SUMS > 12 || rows <= 2 ? WIDEST : rows <= 4 ? 3 : 2);
    const int rest = p.channels % width, whole = p.channels - rest;
    /* With fewer weights than results, a line is finished before the next, and it is the weights that are reread. */
    const int lines = g.taps < rows ? long_lines(g) : 1;
    g.lines /= lines;
    for (int line = 0; line < lines; line++) {
        float *results = y + line * g.y_down;
        const float *inputs = x + line * g.down;
        for (int channel = 0; channel < whole; channel += width) strip(results, inputs, w, bias, g, p, channel, width);
        if (rest) strip(results, inputs, w, bias, g, p, whole, rest);
    }
}
