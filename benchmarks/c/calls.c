/* Makes instances of a policy, and gives policy_act_batch the signature of policy_act. */
#include <stdlib.h>

#include "policy.h"

policy_t *open_policy(void) { return calloc(1, sizeof(policy_t)); }

#ifdef REBUILD_BATCH
typedef struct {
    policy_batch_t scratch;
    size_t rows;
    float state[];
} batch_t;

batch_t *open_batch(size_t rows) {
    batch_t *b = calloc(1, sizeof(batch_t) + rows * STATE * sizeof(float));
    b->rows = rows;
    return b;
}

int act_batch(batch_t *b, const void *obs, void *action) {
#if STATE
    return policy_act_batch(&b->scratch, b->rows, obs, b->state, action, NULL);
#else
    return policy_act_batch(&b->scratch, b->rows, obs, action, NULL);
#endif
}
#endif
