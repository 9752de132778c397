/* The self-test on a bare Cortex-M4. Its result leaves through semihosting, as QEMU's exit status. */
#include "policy.h"

extern uint32_t stack_top;
static policy_t policy;

static void leave(int status) {
    const uint32_t request[2] = {0x20026 /* the application has exited */, (uint32_t)status};
    register uint32_t operation __asm__("r0") = 0x20; /* SYS_EXIT_EXTENDED */
    register const uint32_t *argument __asm__("r1") = request;
    for (;;) __asm__ volatile("bkpt 0xab" : : "r"(operation), "r"(argument) : "memory");
}

static void fault(void) {
    leave(100);
}

static void start(void) {
    *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* Switches the floating-point unit on. */
    __asm__ volatile("dsb\n\tisb" : : : "memory");
    leave(policy_self_test(&policy));
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {&stack_top, {start, fault, fault}};
