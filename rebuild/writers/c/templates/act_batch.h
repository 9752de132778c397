/* For many observations in one call, define REBUILD_BATCH for $name.c and for the caller. */
#ifdef REBUILD_BATCH

/* How many observations go through the layers together. A call may have any number. */
#define ${NAME}_BATCH_ROWS $rows
$state_size
/* Scratch, which keeps nothing from call to call. Use one for each thread, and keep it off a small stack. */
typedef struct {
    union {
        ${name}_t one;
$for_rows    } of;
} ${name}_batch_t;

${about}int ${name}_act_batch($parameters);

$tied_function
#endif
