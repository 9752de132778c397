/* What Python needs beside the functions of an export. Sizes are in floats. */
#include "$name.h"

#include <stddef.h>

int rebuild_size(void) { return (int)(sizeof(${name}_t) / sizeof(float)); }

#ifdef ${NAME}_BATCH_ROWS
int rebuild_batch_size(void) { return (int)(sizeof(${name}_batch_t) / sizeof(float)); }

int rebuild_act_batch(void *b, size_t count, $arrays, int *errors) {
    return ${name}_act_batch((${name}_batch_t *)b, count, $names, errors);
}
#else
int rebuild_batch_size(void) { return 0; }

int rebuild_act_batch(void) { return -1; }
#endif
