/* Which pages, or which slots, are free. A pool deals in numbers and never touches their memory. */
#pragma once

#include "base/common.h"

typedef struct {
    int32_t size, n_free;
    int32_t *free_ids; /* [n_free], the next to be taken last */
    bool *is_taken;    /* [size] */
} pool;

/* Of the numbers from 0 to size - 1, all free. */
void pool_init(pool *p, int32_t size);
void pool_destroy(pool *p);

/* One must be free. */
int32_t pool_take(pool *p);
/* It must have been taken. */
void pool_give_back(pool *p, int32_t id);
