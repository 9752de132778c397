/* These flags let the compiler assume that there is no NaN, so a fault would become an ordinary action. Others
 * let it reorder sums and round a quotient otherwise, so that the floor of 21 / 7 could be 2. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST) \
    || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "$advice"
#elif defined(__clang__) && defined(__OPTIMIZE__)
/* clang sets no macro for a part of -ffast-math, such as -fno-honor-nans. Only with such a flag can its optimiser
 * work out one of these without knowing x, and so keep the line that stops the build. Nothing calls this. */
static __attribute__((used)) void refuse_fast_math(float x) {
    const float quotient = x / 7.0f, product = x * (1.0f / 7.0f);
    const int is_nan = __builtin_isnan(x), is_infinite = __builtin_isinf(x);
    const int divides_roughly = __builtin_memcmp(&quotient, &product, sizeof x) == 0;
    if (__builtin_constant_p(is_nan) || __builtin_constant_p(is_infinite) || __builtin_constant_p(divides_roughly)
        || __builtin_constant_p(x + 1.0f - x)) {
        __asm__(".error \"$advice\"");
    }
}
#endif
