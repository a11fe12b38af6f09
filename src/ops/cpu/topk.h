/* An exact top-k over a stream of scores. Ties go to the lowest index, and a NaN ranks last. */
#pragma once

#include "base/common.h"

typedef struct {
    float score;
    int32_t index;
} ranked;

/* Initialise it with `entries` and `capacity` alone. Until sorted, entries are a heap with the worst on top.
 */
typedef struct {
    ranked *entries;
    int32_t capacity, count;
} topk_heap;

void topk_offer(topk_heap *r, float score, int32_t index);

/* After either sort, no more scores may be offered. */
void topk_sort_best_first(topk_heap *r);
void topk_sort_by_index(topk_heap *r);
