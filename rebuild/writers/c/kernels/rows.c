/* Functions of one row, and lookups. */

/* The sum of a row, or of the squares of its distances from `mean` if there is one. In two levels, so that rounding
 * errors stay small in a long row. */
INLINE float sum_along(const float *x, int n, const float *mean) {
    vec total = splat(0.0f);
    for (int start = 0; start < n; start += 512) {
        const int length = n - start < 512 ? n - start : 512;
        vec sum = splat(0.0f);
        FOR_VECTORS(length, {
            const vec v = load_first(x + start + i, m);
            const vec distance = mean ? first_lanes(sub(v, splat(*mean)), m) : v;
            sum = mean ? mul_add(distance, distance, sum) : add(sum, v);
        });
        total = add(total, sum);
    }
    return sum_lanes(total);
}

KERNEL float op_reduce_sum(const float *x, int n) { return sum_along(x, n, NULL); }

/* An element, or the square of its distance from `mean` if there is one. */
INLINE vec term(const float *x, int m, const float *mean) {
    const vec v = mean ? sub(load_first(x, m), load(mean)) : load_first(x, m);
    return mean ? mul(v, v) : v;
}

/* The sums of the terms in m columns of rows that are `step` floats apart. */
INLINE vec sum_some_down(const float *x, int rows, int step, int m, const float *mean) {
    vec total = splat(0.0f);
    const int whole = rows - rows % 16;
    for (int row = 0; row < whole; row += 16) {
        vec sum = term(x + row * step, m, mean);
        UNROLLED for (int k = 1; k < 16; k++) sum = add(sum, term(x + (row + k) * step, m, mean));
        total = add(total, sum);
    }
    for (int row = whole; row < rows; row++) total = add(total, term(x + row * step, m, mean));
    return total;
}

/* In three levels, since on a blank image every addition rounds the same way. */
INLINE vec sum_down(const float *x, int rows, int step, int m, const float *mean) {
    vec total = splat(0.0f);
    for (int row = 0; row < rows; row += 512) {
        total = add(total, sum_some_down(x + row * step, rows - row < 512 ? rows - row : 512, step, m, mean));
    }
    return total;
}

KERNEL void op_reduce_sum_down(float *y, const float *x, int rows, int step, int n) {
    FOR_VECTORS(n, store(y + i, sum_down(x + i, rows, step, m, NULL)));
}

KERNEL void op_reduce_max_down(float *y, const float *x, int rows, int step, int n) {
    memcpy(y, x, (size_t)n * sizeof(float));
    for (int row = 1; row < rows; row++) {
        FOR_VECTORS(n, store(y + i, v_maximum(load(y + i), load_first(x + row * step + i, m))));
    }
}

/* The first of the largest elements, or -1 if there is a NaN. */
KERNEL int32_t op_argmax(const float *x, int n) {
    int32_t best = 0;
    float most = x[0];
    for (int i = 1; i < n; i++) {
        best = x[i] > most ? i : best;
        most = x[i] > most ? x[i] : most;
    }
    return has_nan(x, n) ? -1 : best;
}

/* A NaN may be lost. */
INLINE float largest(const float *x, int n) {
    float most = x[0];
    if (n < LANES) {
        for (int i = 1; i < n; i++) most = x[i] > most ? x[i] : most;
        return most;
    }
    vec v = load(x + n - LANES);
    for (int i = 0; i + LANES < n; i += LANES) v = at_least(v, load(x + i));
    return max_lanes(v);
}

KERNEL float op_reduce_max(const float *x, int n) { return has_nan(x, n) ? NAN : largest(x, n); }

KERNEL void less_largest(float *y, const float *x, int n) {
    const vec most = splat(largest(x, n));
    FOR_VECTORS(n, store(y + i, sub(load_first(x + i, m), most)));
}

/* A NaN reaches every result by way of the total. */
INLINE void over_total(float *y, const float *x, int n) {
    const float total = op_reduce_sum(x, n);
    /* Dividing takes less flash, and multiplying takes less time. */
    if (LANES == 1) FOR_VECTORS(n, store(y + i, divide(load_first(x + i, m), splat(total))));
    else FOR_VECTORS(n, store(y + i, mul(load_first(x + i, m), splat(1.0f / total))));
}

KERNEL void op_softmax(float *y, const float *x, int n) {
    const vec most = splat(largest(x, n));
    FOR_VECTORS(n, store(y + i, v_exp(sub(load_first(x + i, m), most))));
    over_total(y, y, n);
}

INLINE void row_mean(float *mean, const float *x, int n) { *mean = op_reduce_sum(x, n) / (float)n; }

INLINE void row_scale(float *scale, const float *x, const float *mean, float epsilon, int n) {
    *scale = 1.0f / sqrtf(sum_along(x, n, mean) / (float)n + epsilon);
}

INLINE void normalise(float *y, const float *x, const float *mean, const float *scale, const float *weight,
                      const float *bias, int n) {
    const vec centre = splat(*mean), factor = splat(*scale);
    FOR_VECTORS(n, {
        const vec scaled = mul(sub(load_first(x + i, m), centre), factor);
        store(y + i, mul_add(scaled, load_first_stored(weight + i, m), load_first_stored(bias + i, m)));
    });
}

KERNEL void op_layer_norm(float *y, const float *x, const float *weight, const float *bias, float epsilon, int n) {
    float mean, scale;
    row_mean(&mean, x, n);
    row_scale(&scale, x, &mean, epsilon, n);
    normalise(y, x, &mean, &scale, weight, bias, n);
}

/* y has `rows` and `columns`, four or more of each. At an edge, the blocks overlap. */
KERNEL void op_transpose(float *y, const float *x, int rows, int columns, int y_step, int x_step) {
    for (int i = 0; i < rows; i += 4) {
        for (int j = 0; j < columns; j += 4) {
            const int row = i < rows - 4 ? i : rows - 4, column = j < columns - 4 ? j : columns - 4;
            transpose_block(y + row * y_step + column, x + column * x_step + row, y_step, x_step);
        }
    }
}

/* Non-zero if an index is out of range. */
FUNCTION int op_one_hot(float *y, const int32_t *indices, int count, int depth) {
    fill(y, 0.0f, count * depth);
    for (int i = 0; i < count; i++) {
        if (indices[i] < 0 || indices[i] >= depth) return 1;
        y[i * depth + indices[i]] = 1.0f;
    }
    return 0;
}

/* Copies `count` of a table's rows, each of `width` floats. Non-zero if an index is out of range. */
KERNEL int op_gather(float *y, const float *table, int rows, int width, const int32_t *indices, int count,
                     int has_stored_indices, int has_stored_table) {
    for (int i = 0; i < count; i++) {
        const int32_t row = IF_STORED(has_stored_indices, stored_int(indices + i), indices[i]);
        if (row < 0 || row >= rows) return 1;
        const size_t size = (size_t)width * sizeof(float);
        IF_STORED(has_stored_table, memcpy_stored(y + i * width, table + row * width, size),
                  memcpy(y + i * width, table + row * width, size));
    }
    return 0;
}

/* The same for a float16 table, after whose end a whole vector can be read. */
KERNEL int op_gather_float16(float *y, const uint16_t *table, int rows, int width, const int32_t *indices, int count,
                             int has_stored_indices) {
    for (int i = 0; i < count; i++) {
        const int32_t row = IF_STORED(has_stored_indices, stored_int(indices + i), indices[i]);
        if (row < 0 || row >= rows) return 1;
        for (int j = 0; j < width; j += LANES) store(y + i * width + j, load_float16(table + row * width + j));
    }
    return 0;
}

/* The larger element comes first, and of equals the earlier. */
INLINE int comes_after(const float *x, int32_t a, int32_t b) { return x[a] < x[b] || (x[a] == x[b] && a > b); }

/* Puts an index into a heap whose top comes last, starting from the vacant place `at`. */
FUNCTION void sift_down(int32_t *heap, int count, const float *x, int at, int32_t index) {
    for (int child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        if (child + 1 < count && comes_after(x, heap[child + 1], heap[child])) child++;
        if (!comes_after(x, heap[child], index)) break;
        heap[at] = heap[child];
    }
    heap[at] = index;
}

/* The indices of the `count` largest of n elements, in order. There must be no NaN. */
FUNCTION void op_top_k(int32_t *y, const float *x, int count, int n) {
    for (int i = count - 1; i >= 0; i--) sift_down(y, count, x, i, i);
    for (int i = count; i < n; i++) {
        if (x[i] > x[y[0]]) sift_down(y, count, x, 0, i);
    }
    for (int last = count - 1; last > 0; last--) {
        const int32_t moved = y[last];
        y[last] = y[0];
        sift_down(y, last, x, 0, moved);
    }
}
