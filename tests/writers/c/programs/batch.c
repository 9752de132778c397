/* A template. The self-test and then the batched call, on dirty memory with nothing to spare behind any array.
 * Each row of the batch must have the very result of the single call. */
#include <math.h>
#include <string.h>

#include "policy.h"

#define STORED
#define ALIGNED
#define ROWS (POLICY_BATCH_ROWS > 1 ? POLICY_BATCH_ROWS + 9 : 3)
#define BAD_ROW 1
#define INPUTS $inputs
#define OUTPUTS $outputs

$samples
#define X(type, name, size) \
    enum { SIZE_##name = size }; \
    static type name[ROWS * size], one_##name[size];
INPUTS OUTPUTS
#undef X

static policy_t p;
static policy_batch_t b;
static int errors[ROWS];

int main(void) {
    memset(&p, 0xff, sizeof p);
    memset(&b, 0xff, sizeof b);
    const int failure = policy_self_test(&p);
    if (failure) return failure;

#define SAMPLE(name, row) (some_##name + (row) % $count * SIZE_##name)
#define X(type, name, size) \
    for (int row = 0; row < ROWS; row++) memcpy(name + row * size, SAMPLE(name, row), sizeof one_##name);
    INPUTS
#undef X
    $spoil
    if (policy_act_batch(&b, ROWS, $in_batch, errors) != $has_bad_row) return 100;

    for (int row = 0; row < ROWS; row++) {
        const int is_bad = $has_bad_row && row == BAD_ROW;
        if (errors[row] != is_bad) return 101;
#define X(type, name, size) memcpy(one_##name, SAMPLE(name, row), sizeof one_##name);
        INPUTS
#undef X
#define X(type, name, size) memset(one_##name, 0, sizeof one_##name);
        OUTPUTS
#undef X
#ifdef POLICY_STATE_SIZE
        memcpy(p.state, one_state, sizeof p.state);
#endif
        if (!is_bad && policy_act(&p, $alone)) return 102;
#ifdef POLICY_STATE_SIZE
        for (int i = 0; i < SIZE_state; i++)
            if (state[row * SIZE_state + i] != p.state[i]) return 103;
#endif
#define X(type, name, size) \
    for (int i = 0; i < size; i++) \
        if (name[row * size + i] != one_##name[i]) return 104;
        OUTPUTS
#undef X
    }
    return 0;
}
