/* How constants are read. Most AVR chips would copy them to RAM at the start, unless they are marked to stay in
 * flash, where a plain pointer does not reach. Newer ones, such as the ATmega4809, are like any other chip. */
#if defined(__AVR__) && !defined(__AVR_PM_BASE_ADDRESS__)
#include <avr/pgmspace.h>
#define BY_FLASH(apart, plain) apart
#else
#define BY_FLASH(apart, plain) plain
#endif

#define STORED BY_FLASH(PROGMEM, )
#define stored_float(x) BY_FLASH(pgm_read_float(x), (*(x)))
#define stored_half(x) BY_FLASH(pgm_read_word(x), (*(x)))
#define stored_int(x) BY_FLASH(((int32_t)pgm_read_dword(x)), (*(x)))
#define memcpy_stored BY_FLASH(memcpy_P, memcpy)
#define memcmp_stored BY_FLASH(memcmp_P, memcmp)

/* For an argument that may be a constant: the first expression if it must be read as one. */
#define IF_STORED(is_stored, stored, plain) BY_FLASH(((is_stored) ? (stored) : (plain)), ((void)(is_stored), plain))

/* A copy by which a plain pointer reaches a constant. It is on the stack, or else the very constant. */
#define DECLARE_COPY(type, copy, n) BY_FLASH(type copy[n], const type *copy)
#define SET_COPY(copy, constant) BY_FLASH(memcpy_P(copy, constant, sizeof copy), copy = constant)
