#include "ops/cpu/topk.h"

#include <math.h>
#include <stdlib.h>

static bool is_worse(ranked a, ranked b)
{
    return a.score < b.score || (a.score == b.score && a.index > b.index);
}

/* Replaces the top of a heap of `count` entries, and sifts the new one down. */
static void replace_worst(ranked *heap, int32_t count, ranked entry)
{
    int32_t at = 0;
    for (int32_t child = 1; child < count; child = 2 * at + 1) {
        if (child + 1 < count && is_worse(heap[child + 1], heap[child]))
            child++;
        if (!is_worse(heap[child], entry))
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = entry;
}

void topk_offer(topk_heap *r, float score, int32_t index)
{
    ranked entry = {isnan(score) ? -INFINITY : score, index};
    if (r->count < r->capacity) {
        int32_t at = r->count++;
        for (; at > 0 && is_worse(entry, r->entries[(at - 1) / 2]); at = (at - 1) / 2)
            r->entries[at] = r->entries[(at - 1) / 2];
        r->entries[at] = entry;
    } else if (r->count > 0 && is_worse(r->entries[0], entry)) {
        replace_worst(r->entries, r->count, entry);
    }
}

void topk_sort_best_first(topk_heap *r)
{
    for (int32_t last = r->count - 1; last > 0; last--) {
        ranked worst = r->entries[0];
        replace_worst(r->entries, last, r->entries[last]);
        r->entries[last] = worst;
    }
}

static int compare_indices(const void *left, const void *right)
{
    return ((const ranked *)left)->index - ((const ranked *)right)->index;
}

void topk_sort_by_index(topk_heap *r)
{
    qsort(r->entries, (size_t)r->count, sizeof *r->entries, compare_indices);
}
