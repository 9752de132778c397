// $stamp, which replaces this file when it runs again.
// C++17. $name.h gives the shape and bounds of each argument.

#ifndef REBUILD_${NAME}_HPP
#define REBUILD_${NAME}_HPP

#if defined(__AVR__) && !__has_include(<array>)
#error "$name.hpp needs <array>, which AVR's compiler lacks. Include $name.h and call its C functions."
#endif

#include <array>

#include "$name.h"

namespace rebuild::$namespace {

$types
// Not a bool, which would be true where the C functions give 0. Compare it with Result::ok.
enum class [[nodiscard]] Result {
    ok = 0,
    error_nan = ${NAME}_ERROR_NAN,
    error_index = ${NAME}_ERROR_INDEX,
    error_self_test = -1,
};

// Holds all the memory that the policy writes to. Use one for each thread.
class Policy {
public:
    Policy() noexcept { reset(); }

    // Call this at the start of each episode.
    void reset() noexcept { ::${name}_reset(&memory_); }

    // After an error, the outputs and the state are untouched.
    Result act($parameters) noexcept {
        return static_cast<Result>(::${name}_act(&memory_, $pointers));
    }
$draw_noise
    // Whether the built-in examples give their recorded results. It resets the policy.
    Result self_test() noexcept {
        return ::${name}_self_test(&memory_) == 0 ? Result::ok : Result::error_self_test;
    }

private:
    ::${name}_t memory_{};
};

}  // namespace rebuild::$namespace

#endif
