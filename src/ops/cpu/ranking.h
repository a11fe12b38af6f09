/* The best few of a stream of scores, exactly: ties go to the lowest index, and a NaN ranks last. */
#pragma once

#include "base/common.h"

typedef struct {
    float score;
    int32_t index;
} ranked;

/* Start it with `entries` and `capacity` alone. Until sorted, entries are a heap with the worst on top. */
typedef struct {
    ranked *entries;
    int32_t capacity, count;
} ranking;

void ranking_offer(ranking *r, float score, int32_t index);

/* Either sort ends the offers. */
void ranking_sort_best_first(ranking *r);
void ranking_sort_by_index(ranking *r);
