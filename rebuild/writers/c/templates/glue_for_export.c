/* What Python needs beside the functions of an export. Sizes are in floats. No policy's name has two
 * underscores in a row, so these cannot clash. */
#include "$name.h"

#include <stddef.h>

int glue__size(void) { return (int)(sizeof(${name}_t) / sizeof(float)); }

#ifdef ${NAME}_BATCH_ROWS
int glue__batch_size(void) { return (int)(sizeof(${name}_batch_t) / sizeof(float)); }

int glue__act_batch(void *b, size_t count, $arrays, int *errors) {
    return ${name}_act_batch((${name}_batch_t *)b, count, $names, errors);
}
#else
int glue__batch_size(void) { return 0; }

int glue__act_batch(void) { return -1; }
#endif
