/* For simavr. Prints the result of the self-test and the stack that it took. If there are OBSERVATIONS, it goes
 * on with the status and the action for each. Every line is a 32-bit word in hexadecimal. */
#include <avr/interrupt.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>
#include <stdlib.h>
#include <string.h>

#include "policy.h"

#define UNTOUCHED 0xa5

extern uint8_t __heap_start;
static policy_t policy;

static void put(char letter) {
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = letter;
}

static void print(uint32_t word) {
    char digits[9];
    for (const char *digit = ultoa(word, digits, 16); *digit; digit++) put(*digit);
    put('\n');
}

/* A function of its own, so that its frame counts towards the stack. */
static __attribute__((noinline)) int self_test(void) { return policy_self_test(&policy); }

int main(void) {
    UCSR0B = _BV(TXEN0);
    memset(&policy, 0xff, sizeof policy);
    volatile uint8_t *byte;
    for (byte = &__heap_start; byte < (uint8_t *)SP; byte++) *byte = UNTOUCHED;
    const int failure = self_test();
    for (byte = &__heap_start; *byte == UNTOUCHED;) byte++;
    print(failure);
    print(SP + 1 - (uintptr_t)byte);

#ifdef OBSERVATIONS
    static const uint32_t observations[] PROGMEM = {OBSERVATIONS};
    for (size_t at = 0; at < sizeof observations / 4; at += POLICY_OBS_SIZE) {
        float obs[POLICY_OBS_SIZE];
        uint32_t action[POLICY_ACTION_SIZE] = {0};
        memcpy_P(obs, observations + at, sizeof obs);
#ifdef POLICY_NOISE_SIZE
        float noise[POLICY_NOISE_SIZE];
        uint64_t seed = at;
        policy_draw_noise(&seed, noise);
        print(policy_act(&policy, obs, noise, (void *)action));
#else
        print(policy_act(&policy, obs, (void *)action));
#endif
        for (int i = 0; i < POLICY_ACTION_SIZE; i++) print(action[i]);
    }
#endif

    /* This is how simavr knows to stop. */
    cli();
    sleep_mode();
}
