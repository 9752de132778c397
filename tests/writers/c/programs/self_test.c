/* Runs the self-test on dirty memory at an odd address, with nothing to spare behind it. */
#include <stdlib.h>
#include <string.h>

#include "policy.h"

int main(void) {
    float *memory = (float *)malloc(sizeof(float) + sizeof(policy_t));
    policy_t *p = (policy_t *)(void *)(memory + 1);
    memset(p, 0xff, sizeof *p);
    const int failure = policy_self_test(p);
    free(memory);
    return failure;
}
