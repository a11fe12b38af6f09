/* Compiles only if glim's declarations agree with AMD's own header. */
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include "ops/gpu/amd_runtime.h"

#include <type_traits>

/* An int may stand for an enum, and void for what a handle points to. */
template <typename Ours, typename Theirs>
constexpr bool passes_as()
{
    if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
        return passes_as<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    else if constexpr (std::is_enum_v<Theirs>)
        return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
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

#define CHECK_FUNCTION(result, name, ...) static_assert(parameters<__VA_ARGS__>::agree<result>(name), #name);
FOR_EACH_HIP_FUNCTION(CHECK_FUNCTION)
#define CHECK_CONSTANT(name, value) static_assert((name) == (value), #name);
FOR_EACH_HIP_CONSTANT(CHECK_CONSTANT)
