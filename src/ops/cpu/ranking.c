#include "ops/cpu/ranking.h"

#include <math.h>

static bool is_worse(ranked a, ranked b)
{
    return a.score < b.score || (a.score == b.score && a.index > b.index);
}

/* Puts `entry` in place of the top of a heap of `count`. */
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

void ranking_offer(ranking *r, float score, int32_t index)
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

void ranking_sort_best_first(ranking *r)
{
    for (int32_t last = r->count - 1; last > 0; last--) {
        ranked worst = r->entries[0];
        replace_worst(r->entries, last, r->entries[last]);
        r->entries[last] = worst;
    }
}

/* Among equal scores the best is the lowest index. */
void ranking_sort_by_index(ranking *r)
{
    int32_t count = r->count;
    r->count = 0;
    for (int32_t i = 0; i < count; i++)
        ranking_offer(r, 0.0F, r->entries[i].index);
    ranking_sort_best_first(r);
}
