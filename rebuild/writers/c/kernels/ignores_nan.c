/* For a compiler that assumes that there is no NaN, and does not say so by a macro as gcc always does. */
#if defined(__GNUC__) && !defined(__clang__)
#define ignores_nan() 0
#else
static int ignores_nan(void) {
    const volatile uint32_t hidden = 0x7fc00000u;
    const uint32_t bits = hidden;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x <= x;
}
#endif
