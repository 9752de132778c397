// $stamp, which replaces this file when it runs again.
// C++17. $name.h gives the shape and bounds of each argument.

#ifndef REBUILD_${NAME}_HPP
#define REBUILD_${NAME}_HPP

#include <array>

#include "$name.h"

namespace rebuild::$namespace {

$types
// Holds all the memory that the policy writes to. Use one for each thread.
class Policy {
public:
    Policy() noexcept { reset(); }

    // Call this at the start of each episode.
    void reset() noexcept { ::${name}_reset(&memory_); }

    // False on a NaN or an index out of range. The outputs and the state are then untouched.
    [[nodiscard]] bool act($parameters) noexcept {
        return ::${name}_act(&memory_, $pointers) == 0;
    }

    // True if the built-in examples give their recorded results. It resets the policy.
    [[nodiscard]] bool self_test() noexcept { return ::${name}_self_test(&memory_) == 0; }

private:
    ::${name}_t memory_{};
};

}  // namespace rebuild::$namespace

#endif
