#include "state/pool.h"

#include "base/error.h"

#include <stdlib.h>

void pool_init(pool *p, int32_t size)
{
    *p = (pool){
        .size = size,
        .n_free = size,
        .free_ids = xcalloc((size_t)size, sizeof *p->free_ids),
        .is_taken = xcalloc((size_t)size, sizeof *p->is_taken),
    };
    for (int32_t i = 0; i < size; i++)
        p->free_ids[i] = size - 1 - i;
}

void pool_destroy(pool *p)
{
    free(p->free_ids);
    free(p->is_taken);
}

int32_t pool_take(pool *p)
{
    INVARIANT(p->n_free > 0);
    int32_t id = p->free_ids[--p->n_free];
    p->is_taken[id] = true;
    return id;
}

void pool_give_back(pool *p, int32_t id)
{
    INVARIANT(id >= 0 && id < p->size && p->is_taken[id]);
    p->is_taken[id] = false;
    p->free_ids[p->n_free++] = id;
}
