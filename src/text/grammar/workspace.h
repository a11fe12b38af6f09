/* The memory and the work budget of one compilation, and the containers that live in that memory.
 *
 * Everything is freed together. A client's schema or regex can demand any amount of work, so allocation and
 * every loop that the input can multiply are charged to the budget. Once it is spent, functions return early
 * with results that are safe to use but meaningless, and the caller reports one error at the end.
 * The same happens when the thread's work monitor cancels the request. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

typedef struct workspace_block workspace_block;

/* Starts zeroed. */
typedef struct {
    workspace_block *blocks;
    int64_t work_done, next_checkpoint;
} workspace;

void workspace_free(workspace *w);

/* Returns zeroed memory, even when the budget is spent. */
void *workspace_alloc(workspace *w, size_t count, size_t item_bytes);
/* The copy is followed by a NUL. */
void *workspace_copy(workspace *w, const void *bytes, size_t n_bytes);

/* Charges work, in units of a few nanoseconds. Returns false once the budget is spent. */
bool workspace_spend(workspace *w, int64_t n_units);
bool workspace_is_spent(const workspace *w);

/* ---- Lists, which start zeroed. After a list grows, its old items stay readable where they were. ---- */

#define LIST_OF(type)                                                                                        \
    struct {                                                                                                 \
        __typeof__(type) *items;                                                                             \
        int32_t count, capacity;                                                                             \
    }

#define LIST_APPEND(w, list, ...)                                                                            \
    do {                                                                                                     \
        __typeof__(*(list).items) appended_item = __VA_ARGS__;                                               \
        if ((list).count == (list).capacity)                                                                 \
            (list).items = workspace_grow(w, (list).items, &(list).capacity, sizeof appended_item);          \
        (list).items[(list).count++] = appended_item;                                                        \
    } while (0)

void *workspace_grow(workspace *w, const void *items, int32_t *capacity, size_t item_bytes);

typedef LIST_OF(int32_t) int_list;

/* ---- Hash tables with byte strings as keys, which start zeroed ---- */

typedef struct memo_entry memo_entry;

typedef struct {
    memo_entry **buckets;
    size_t n_buckets, n_entries;
} memo;

typedef union {
    void *pointer;
    const void *constant;
    int32_t number;
} memo_value;

/* Adds the key with a zeroed value if it is new. The result never moves. */
memo_value *memo_slot(workspace *w, memo *table, const void *key, size_t n_bytes);
/* Returns a zeroed value if the key is absent. */
memo_value memo_find(workspace *w, const memo *table, const void *key, size_t n_bytes);
