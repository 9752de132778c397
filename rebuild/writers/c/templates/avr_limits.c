#ifdef __AVR__
#include <avr/io.h>
#if $largest > 32767
#error "This policy has an array of $largest bytes, and AVR allows 32767. Use smaller layers, or extract with --weights float16."
#elif defined(FLASHEND) && $weights > FLASHEND
#error "This policy has $weights bytes of weights, which this chip's flash cannot hold. Try to extract with --weights float16."
#elif $data > 65535
#error "This policy has $data bytes of constants, and on AVR they must fit the first 64 kB. Try to extract with --weights float16."
#elif defined(RAMEND) && $ram > RAMEND - RAMSTART + 1
#error "With its arguments and its stack this policy needs about $ram bytes of RAM, which this chip does not have."
#endif
#endif
