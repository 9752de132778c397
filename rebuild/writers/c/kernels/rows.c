/* Functions of one row, and lookups. */

/* In two levels, so that rounding errors stay small in a long row. */
KERNEL float op_reduce_sum(const float *x, int n) {
    vec total = splat(0.0f);
    for (int start = 0; start < n; start += 512) {
        const int length = n - start < 512 ? n - start : 512;
        vec sum = splat(0.0f);
        FOR_VECTORS(length, sum += load_first(x + start + i, m));
        total += sum;
    }
    return sum_lanes(total);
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

KERNEL float op_reduce_max(const float *x, int n) {
    const int32_t best = op_argmax(x, n);
    return best < 0 ? NAN : x[best];
}

KERNEL void op_softmax(float *y, const float *x, int n) {
    const float most = op_reduce_max(x, n);
    FOR_VECTORS(n, store(y + i, v_exp(load_first(x + i, m) - most)));
    const float total = op_reduce_sum(y, n);
    FOR_VECTORS(n, store(y + i, divide(load_first(y + i, m), splat(total))));
}

KERNEL void op_layer_norm(float *y, const float *x, const float *weight, const float *bias, float epsilon, int n) {
    const float mean = op_reduce_sum(x, n) / (float)n;
    FOR_VECTORS(n, const vec centred = load_first(x + i, m) - mean; store(y + i, centred * centred));
    const float scale = 1.0f / sqrtf(op_reduce_sum(y, n) / (float)n + epsilon);
    FOR_VECTORS(n, {
        const vec scaled = (load_first(x + i, m) - mean) * scale;
        store(y + i, mul_add(scaled, load_first(weight + i, m), load_first(bias + i, m)));
    });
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
KERNEL int op_gather(float *y, const float *table, int rows, int width, const int32_t *indices, int count) {
    for (int i = 0; i < count; i++) {
        if (indices[i] < 0 || indices[i] >= rows) return 1;
        memcpy(y + i * width, table + indices[i] * width, (size_t)width * sizeof(float));
    }
    return 0;
}
