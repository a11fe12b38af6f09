/* Checks glim's own declarations of a library against that library's header, at compile time. */
#pragma once

#include <type_traits>

/* An int may stand for an enum, void for what a handle points to, and a struct for another of its size. */
template <typename Ours, typename Theirs>
constexpr bool passes_as()
{
    if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
        return passes_as<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    else if constexpr (std::is_enum_v<Theirs>)
        return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
    else if constexpr (std::is_class_v<Ours> && std::is_class_v<Theirs>)
        return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs);
    else
        return std::is_same_v<Ours, Theirs> || (std::is_void_v<Ours> && std::is_class_v<Theirs>);
}

template <typename... Ours>
struct parameters {
    template <typename Result, typename TheirResult, typename... Theirs>
    static constexpr bool agree(TheirResult (*)(Theirs...))
    {
        return passes_as<Result, TheirResult>() && (passes_as<Ours, Theirs>() && ...);
    }
};

template <>
struct parameters<void> : parameters<> {
};

#define CHECK_FUNCTION(result, name, ...) static_assert(parameters<__VA_ARGS__>::agree<result>(name), #name);
#define CHECK_CONSTANT(name, value) static_assert((name) == (value), #name);
