/* Prints the constants of a controller as JSON, with each name as its bytes. */
#include <stdio.h>

#include "policy.h"

#define PRINT(type, name, list) \
    do { \
        static const type values[] = list; \
        printf("\"" name "\": ["); \
        for (size_t i = 0; i < sizeof values / sizeof *values; i++) printf(i ? ",%g" : "%g", (double)values[i]); \
        printf("], "); \
    } while (0)

int main(void) {
    printf("{");
#ifdef POLICY_MOTOR_NAMES
    static const char *const names[] = POLICY_MOTOR_NAMES;
    printf("\"names\": [");
    for (size_t motor = 0; motor < sizeof names / sizeof *names; motor++) {
        printf(motor ? ", \"" : "\"");
        for (const char *at = names[motor]; *at; at++) printf("%02x", (unsigned char)*at);
        printf("\"");
    }
    printf("], ");
#endif
#ifdef POLICY_STIFFNESS
    PRINT(float, "stiffness", POLICY_STIFFNESS);
#endif
#ifdef POLICY_DAMPING
    PRINT(float, "damping", POLICY_DAMPING);
#endif
#ifdef POLICY_DEFAULT_POSE
    PRINT(float, "default_pose", POLICY_DEFAULT_POSE);
#endif
    PRINT(int, "motors", POLICY_ACTION_MOTORS);
    PRINT(int, "types", POLICY_ACTION_TYPES);
    printf("\"codes\": [%d, %d, %d], ", POLICY_TARGET_POSITION, POLICY_TARGET_VELOCITY, POLICY_TARGET_EFFORT);
    printf("\"period\": %g, \"count\": %d}", POLICY_PERIOD, POLICY_MOTOR_COUNT);
    return 0;
}
