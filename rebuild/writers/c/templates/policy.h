/* $stamp, which replaces this file when it runs again. */

$about
#if defined(REBUILD_${NAME}_H) && (!defined(${NAME}_EXPORT_ID) || ${NAME}_EXPORT_ID != 0x$export_id)
#error "The $name.h of another export is already included. Give each policy its own --name."
#endif

#ifndef REBUILD_${NAME}_H
#define REBUILD_${NAME}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Identifies the bundle that this code came from. */
#define ${NAME}_FINGERPRINT "$fingerprint"

/* Ties this file to the $name.c and $name.hpp that were written with it. */
#define ${NAME}_EXPORT_ID 0x$export_id

/* The versions of rebuild that wrote this code, and that read the checkpoint, if the bundle says. */
#define ${NAME}_EXPORT_VERSION "$export_version"
#define ${NAME}_BUNDLE_VERSION "$bundle_version"

/* The number of elements in each argument. */
$sizes
${robot}/* What ${name}_act returns when it does not act. */
#define ${NAME}_ERROR_NAN 1   /* An input, a result or the scores of a choice hold NaN. */
#define ${NAME}_ERROR_INDEX 2 /* An index into a one-hot code or a table is out of range. */
#define ${NAME}_ERROR_FLASH 3 /* Only on AVR: other data has pushed the weights past the first 64 kB of flash. */

/* All the memory that the policy writes to. Use one for each thread. It may be copied, and needs no
 * special alignment. */
typedef struct {
$members} ${name}_t;

/* Call this at the start of each episode, the first one included. */
void ${name}_reset(${name}_t *p);

${act_comment}int ${name}_act($parameters);

$act_batch$draw_noise
/* Runs built-in examples, to prove the compiler, its flags and the chip. Returns 0 if all is well, or else
 * the number of the first example that failed, or -1 if it has none. It leaves p reset. */
int ${name}_self_test(${name}_t *p);

/* A call goes to a name that only this export has, so code that was compiled with this header does not link with
 * another export's $name.c. If the linker misses one of these names, compile the caller again. */
$tied_functions
#ifdef __cplusplus
}
#endif

#endif
