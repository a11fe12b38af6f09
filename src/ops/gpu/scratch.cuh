/* The bump allocator with typed results, for dividing an operation's scratch memory. */
#pragma once

#include "ops/bump_allocator.h"

struct scratch_carver : bump_allocator {
    scratch_carver(void *memory = nullptr) : bump_allocator{memory, 0}
    {
    }

    template <typename T>
    T *take(size_t count)
    {
        return static_cast<T *>(bump_alloc(this, (int64_t)count, sizeof(T)));
    }
};
