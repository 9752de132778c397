namespace rebuild_detail {

namespace tags {
$tags}  // namespace tags

template <class Given, class = void>
inline constexpr bool is_argument = false;

template <class Given>
inline constexpr bool is_argument<Given, std::void_t<typename Given::rebuild_tag>> = true;

// A plain std::array can stand for an argument. Another argument cannot, though it is a std::array too.
template <class Given, class Wanted>
using IfFits = std::enable_if_t<
    std::is_same_v<std::remove_const_t<Given>, Wanted> ||
        (!is_argument<Given> && std::is_convertible_v<Given &, const typename Wanted::rebuild_array &>),
    int>;

template <class Number, std::size_t>
using Element = Number;

struct EmptyList {};

// A std::array whose list must be whole or empty, where C++ would fill the rest of a short one with zeros.
template <class Tag, class Number, std::size_t Size, class = std::make_index_sequence<(Size < 256 ? Size : 256)>>
struct Argument;

template <class Tag, class Number, std::size_t Size, std::size_t... Index>
struct Argument<Tag, Number, Size, std::index_sequence<Index...>> : std::array<Number, Size> {
    using rebuild_tag = Tag;
    using rebuild_array = std::array<Number, Size>;

    Argument() = default;

    // {a, b, c}. A typed parameter refuses a number that does not fit. Only the first 256 have one, since one
    // for each pixel of an image would slow down every build.
    template <class... Rest, std::enable_if_t<sizeof...(Index) + sizeof...(Rest) == Size, int> = 0>
    constexpr Argument(Element<Number, Index>... first, Rest... rest) noexcept
        : rebuild_array{{first..., static_cast<Number>(rest)...}} {}

    // {{}}
    constexpr Argument(EmptyList) noexcept : rebuild_array{} {}

    // {{a, b, c}}
    template <std::size_t Length, std::enable_if_t<Length == Size && (Size > 1), int> = 0>
    constexpr Argument(const Number (&list)[Length]) noexcept : rebuild_array{} {
        for (std::size_t i = 0; i < Size; i++) (*this)[i] = list[i];
    }

    template <class Given, IfFits<Given, Argument> = 0>
    constexpr Argument(const Given &given) noexcept : rebuild_array(static_cast<const rebuild_array &>(given)) {}
};

// The address of an output that the caller may do without.
template <class Wanted>
struct Optional {
    Optional(std::nullptr_t = nullptr) noexcept {}

    template <class Given, IfFits<Given, Wanted> = 0>
    Optional(Given *given) noexcept : data(given ? given->data() : nullptr) {}

    typename Wanted::value_type *data = nullptr;
};

// The elements of an input, which is not copied.
template <class Wanted>
const typename Wanted::value_type *elements(const typename Wanted::rebuild_array &given) noexcept {
    return given.data();
}

// The elements of an array of arguments, from one row on.
template <class Row>
auto from_row(Row *rows, std::size_t first) noexcept {
    static_assert(sizeof(Row) == sizeof(typename Row::value_type) * std::tuple_size_v<typename Row::rebuild_array>);
    return rows ? rows[first].data() : nullptr;
}

}  // namespace rebuild_detail
