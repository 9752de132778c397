#ifdef REBUILD_BATCH
#define HAS_BLOCKS $has_rows

/* One row, or where there are blocks, up to ${NAME}_BATCH_ROWS. */
static void act_on_block(${name}_batch_t *b, int rows, $arrays, int *errors) {
#if HAS_BLOCKS
    if (rows > 1) {
        memset(errors, 0, (size_t)rows * sizeof *errors);
#ifdef AVX_AT_RUN_TIME
        if (HAS_AVX512) forward_rows_x16(b, rows, $names, errors);
        else if (HAS_AVX2) forward_rows_x8(b, rows, $names, errors);
        else
#endif
            forward_rows(b, rows, $names, errors);
        return;
    }
#endif
    (void)rows;
$take_state    *errors = ${name}_act(&b->of.one, $alone);
$give_state}

int ${name}_act_batch($parameters) {
    const size_t most = HAS_BLOCKS ? ${NAME}_BATCH_ROWS : 1;
    int first_error = 0;
    for (size_t done = 0; done < count; done += most) {
        const int rows = (int)(count - done < most ? count - done : most);
        int results[${NAME}_BATCH_ROWS];
        act_on_block(b, rows, $in_row, results);
        for (int row = 0; row < rows; row++) {
            if (!first_error) first_error = results[row];
            if (errors) errors[done + (size_t)row] = results[row];
        }
    }
    return first_error;
}

$plain_function#endif
