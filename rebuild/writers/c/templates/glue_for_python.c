/* What `Policy.compile` calls. Each argument costs ctypes some time, so all arrays come as one table. */
#include "$name.h"

int glue__batch_size(void) { return (int)(sizeof(${name}_batch_t) / sizeof(float)); }

int glue__act(void *const *table, size_t count) { return ${name}_act_batch(table[0], count, $arrays); }
