/* The online softmax of FlashAttention: one query's softmax over the keys so far, which come a tile at a
 * time. */
#pragma once

#include "ops/cpu/rows.h"

/* Its weights are exp(score - greatest), and add up to mass. It starts as {-INFINITY, 0}. */
typedef struct {
    float greatest, mass;
} online_softmax;

/* Turns a tile's scores into weights, and rescales what earlier tiles added to `out`. */
static inline void weigh_scores(online_softmax *s, float *scores, int32_t count, float *out, int32_t width)
{
    float greatest = s->greatest;
    for (int32_t i = 0; i < count; i++)
        greatest = MAX(greatest, scores[i]);
    float kept = expf(s->greatest - greatest);
    *s = (online_softmax){greatest, s->mass * kept};
    scale_floats(out, kept, width);
    for (int32_t i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - greatest);
        s->mass += scores[i];
    }
}
