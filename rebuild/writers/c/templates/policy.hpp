// $stamp, which replaces this file when it runs again.
// C++17. $name.h gives the shape and bounds of each argument.

#include "$name.h"

#if !defined(${NAME}_EXPORT_ID) || ${NAME}_EXPORT_ID != 0x$export_id
#error "$name.hpp and $name.h come from different exports. Copy all the files of one export together."
#endif

#ifndef REBUILD_${NAME}_HPP
#define REBUILD_${NAME}_HPP

#if defined(__AVR__) && !__has_include(<array>)
#error "$name.hpp needs <array>, which AVR's compiler lacks. Include $name.h and call its C functions."
#endif

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

namespace rebuild::$namespace {
// So that the linker never takes another export's class for this one.
inline namespace export_$export_id {

$argument
// Each argument has a type of its own, which is derived from std::array.
$types
${robot}// Not a bool, which would be true where the C functions give 0. Compare it with Result::ok.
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

    // $accepted
    // After an error, the outputs and the state are untouched.
    template <$template_parameters>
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

$batch
}  // namespace export_$export_id
}  // namespace rebuild::$namespace

// For structured bindings and std::apply, as with std::array.
namespace std {
template <class Tag, class Number, size_t Size, class Indices>
struct tuple_size<::rebuild::$namespace::rebuild_detail::Argument<Tag, Number, Size, Indices>>
    : tuple_size<array<Number, Size>> {};

template <size_t Index, class Tag, class Number, size_t Size, class Indices>
struct tuple_element<Index, ::rebuild::$namespace::rebuild_detail::Argument<Tag, Number, Size, Indices>>
    : tuple_element<Index, array<Number, Size>> {};
}  // namespace std

#endif
