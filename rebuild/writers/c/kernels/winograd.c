/* Winograd's convolution, which takes fewer products than the direct sum. A patch of the image becomes the values
 * of a polynomial at a few points, each point has a matrix product of its own, and the products become a patch of
 * results. winograd.py has the points, and transforms the weights. Images are channels last. */

/* How the lines, or the columns, are cut into patches. */
typedef struct {
    int results, patch; /* The results in all, and those of one patch. */
    int points;         /* 1, 4, 5 or 6. */
    int stride, fold;   /* The pixels from one point to the next, and those that count as channels of one. */
} cuts;

typedef struct {
    cuts lines, columns;
    int inputs, outputs, down;    /* The channels, and the floats from one line of the image to the next. */
    int group;                    /* The patches that are multiplied together. */
    int input_step, product_step; /* In scratch, the floats from one point to the next. */
    int y_down, y_across, has_relu_before, has_relu;
    int has_residual, residual_down, residual_across;
} patches;

#define MOST_POINTS 6

INLINE int patch_count(cuts c) { return (c.results + c.patch - 1) / c.patch; }

INLINE int first_line(patches s, int patch) {
    return start_within(patch / patch_count(s.columns) * s.lines.patch, s.lines.patch, s.lines.results);
}

INLINE int first_column(patches s, int patch) {
    return start_within(patch % patch_count(s.columns) * s.columns.patch, s.columns.patch, s.columns.results);
}

INLINE vec plus_times(vec a, float factor, vec b) { return mul_add(splat(factor), b, a); }

/* Four points are 0, 1, -1 and infinity. Five are a near and a far one, each with its opposite, and infinity. Six have
 * 0 before those. These sizes round less than the textbook's 1 and 2. */
INLINE float near_point(int points) { return points == 6 ? 0.625f : 0.5f; }

INLINE float far_point(int points) { return points == 6 ? 1.5f : 1.25f; }

/* In place, from pixels to points. */
INLINE void to_points(vec *v, int points) {
    if (points == 4) {
        const vec second = v[1], third = v[2];
        v[0] = sub(third, v[0]);
        v[1] = add(third, second);
        v[2] = sub(third, second);
        v[3] = sub(v[3], second);
    } else if (points > 4) {
        const float a = near_point(points), b = far_point(points), sum = a * a + b * b, both = a * a * b * b;
        vec *u = v + (points - 5);
        const vec high_a = plus_times(u[3], -b * b, u[1]), low_a = plus_times(u[2], -b * b, u[0]);
        const vec high_b = plus_times(u[3], -a * a, u[1]), low_b = plus_times(u[2], -a * a, u[0]);
        if (points == 6) v[0] = plus_times(plus_times(v[4], -sum, v[2]), both, v[0]);
        u[4] = plus_times(plus_times(u[4], -sum, u[2]), both, u[0]);
        u[0] = plus_times(high_a, a, low_a);
        u[1] = plus_times(high_a, -a, low_a);
        u[2] = plus_times(high_b, b, low_b);
        u[3] = plus_times(high_b, -b, low_b);
    }
}

/* In place, from points to at most four results. Result i is the sum of each value times its point to the i, and the
 * value at infinity counts only for the last. */
INLINE void from_points(vec *v, cuts c) {
    const vec at_infinity = v[c.points - 1];
    if (c.points == 4) {
        const vec even = add(v[1], v[2]), odd = sub(v[1], v[2]);
        v[0] = add(v[0], even);
        v[1] = odd;
        v[2] = even;
    } else if (c.points > 4) {
        const float a = near_point(c.points), b = far_point(c.points);
        const vec *u = v + (c.points - 5);
        const vec even_a = add(u[0], u[1]), odd_a = sub(u[0], u[1]), even_b = add(u[2], u[3]), odd_b = sub(u[2], u[3]);
        v[0] = add(c.points == 6 ? add(v[0], even_a) : even_a, even_b);
        v[1] = plus_times(mul(splat(a), odd_a), b, odd_b);
        v[2] = plus_times(mul(splat(a * a), even_a), b * b, even_b);
        v[3] = plus_times(mul(splat(a * a * a), odd_a), b * b * b, odd_b);
    }
    if (c.points > 1) v[c.patch - 1] = add(v[c.patch - 1], at_infinity);
}

/* The first m lanes of one patch go to their points. */
INLINE void spread_patch(float *y, const float *x, patches s, int m) {
    vec halfway[MOST_POINTS][MOST_POINTS], v[MOST_POINTS];
    for (int i = 0; i < s.lines.points; i++) {
        FOR_FIRST (j, s.columns.points, MOST_POINTS) {
            v[j] = load_first(x + i * s.lines.stride * s.down + j * s.columns.stride * s.inputs, m);
            if (s.has_relu_before) v[j] = v_relu(v[j]);
        }
        to_points(v, s.columns.points);
        FOR_FIRST (j, s.columns.points, MOST_POINTS) halfway[j][i] = v[j];
    }
    for (int j = 0; j < s.columns.points; j++) {
        FOR_FIRST (i, s.lines.points, MOST_POINTS) v[i] = halfway[j][i];
        to_points(v, s.lines.points);
        FOR_FIRST (i, s.lines.points, MOST_POINTS) store(y + (i * s.columns.points + j) * s.input_step, v[i]);
    }
}

/* For each point, a row of inputs for each patch of the group that starts at `first`. */
INLINE void spread_patches(float *y, const float *x, patches s, int first) {
    const int run = s.columns.fold * s.inputs;
    for (int patch = first; patch < first + s.group; patch++) {
        const float *corner = x + first_line(s, patch) * s.lines.stride * s.down;
        corner += first_column(s, patch) * s.columns.stride * s.inputs;
        for (int line = 0; line < s.lines.fold; line++, y += run) {
            for (int i = 0; i < run; i += LANES) {
                const int at = start_within(i, LANES, run);
                spread_patch(y + at, corner + line * s.down + at, s, run);
            }
        }
    }
}

/* What follows the convolution, for the first m lanes of one result. */
INLINE void finish_result(float *y, vec v, const float *residual, patches s, int line, int column, int channel, int m) {
    if (s.has_residual)
        v = add(v, load_first(residual + line * s.residual_down + column * s.residual_across + channel, m));
    store_first(y + line * s.y_down + column * s.y_across + channel, s.has_relu ? v_relu(v) : v, m);
}

/* The products of the group that starts at `first` become its results. */
INLINE void collect_patches(float *y, const float *products, const float *bias, const float *residual, patches s,
                            int first) {
    for (int patch = first; patch < first + s.group; patch++, products += PADDED(s.outputs)) {
        const ptrdiff_t top = first_line(s, patch), left = first_column(s, patch);
        for (int start = 0; start < s.outputs; start += LANES) {
            const int at = start_within(start, LANES, s.outputs);
            const vec offset = load(bias + at);
            float *corner = y + top * s.y_down + left * s.y_across + at;
            const float *other =
                s.has_residual ? residual + top * s.residual_down + left * s.residual_across + at : NULL;
            vec halfway[MOST_POINTS][MOST_POINTS], v[MOST_POINTS];
            for (int j = 0; j < s.columns.points; j++) {
                FOR_FIRST (i, s.lines.points, MOST_POINTS) {
                    v[i] = load_first(products + (i * s.columns.points + j) * s.product_step + at, s.outputs);
                }
                from_points(v, s.lines);
                FOR_FIRST (i, s.lines.patch, 4) halfway[i][j] = v[i];
            }
            for (int i = 0; i < s.lines.patch; i++) {
                FOR_FIRST (j, s.columns.points, MOST_POINTS) v[j] = halfway[i][j];
                from_points(v, s.columns);
                FOR_FIRST (j, s.columns.patch, 4)
                    finish_result(corner, add(v[j], offset), other, s, i, j, 0, s.outputs);
            }
        }
    }
}

/* The same steps for results that the direct kernel left in y. */
INLINE void finish_results(float *y, const float *residual, patches s) {
    for (int line = 0; line < s.lines.results; line++) {
        for (int column = 0; column < s.columns.results; column++) {
            const float *result = y + line * s.y_down + column * s.y_across;
            FOR_VECTORS(s.outputs, finish_result(y, load_first(result + i, m), residual, s, line, column, i, m));
        }
    }
}

/* Whether some float in these lines is NaN, or larger in size than `limit`. */
INLINE int has_outlier(const float *x, int lines, int length, int down, float limit) {
    int found = 0;
    for (int line = 0; line < lines; line++) found |= any_beyond(x + line * down, length, bits_of(splat(limit)));
    return found;
}
