/* Divides an operation's scratch memory. Run over a null base, the same code measures it. */
#pragma once

#include "base/common.h"

struct scratch_carver {
    void *base = nullptr;
    size_t n_bytes = 0;

    template <typename T>
    T *take(size_t count)
    {
        T *start = base ? reinterpret_cast<T *>(static_cast<char *>(base) + n_bytes) : nullptr;
        n_bytes += ROUND_UP(count * sizeof(T), 256);
        return start;
    }
};
