/* Sorts a step's (token, expert) pairs by expert, and adds their results back to the tokens. A pair's
 * position in that order is its "place". */
#pragma once

#include "ops/gpu/math.cuh"
#include "ops/gpu/scratch.cuh"

constexpr int MAX_GROUPED_EXPERTS = 1024;
constexpr int NO_PLACE = -1;

/* Consecutive places that all go to one expert. */
struct expert_tile {
    int32_t expert, first_place, n_places;
};

/* The order within an expert varies from run to run. No result depends on it, since a matrix product
 * treats every row alike. */
struct expert_groups {
    int tile_places, max_tiles;
    int32_t *n_tiles;
    expert_tile *tiles; /* [max_tiles] */
    int32_t *places;    /* [n_tokens, top_k], or NO_PLACE */
    int32_t *rows;      /* [place]: its token; null if the caller does not need it */
    bf16 *results;      /* [place, down.n_out] */
    /* If it is above zero, an expert's tiles are about equal, in multiples of so many places. Otherwise all
     * but the last are full. */
    int even_step;
};

expert_groups carve_expert_groups(scratch_carver &scratch, const experts_args &args, int tile_places);
void group_by_expert(const experts_args &args, const expert_groups &groups, const op_context *context);
/* Without `places`, a pair's result is in the place of its own number. */
void combine_experts(const experts_args &args, const expert_groups &groups, const op_context *context);

inline const char *unsupported_grouping(const experts_args &args)
{
    return args.n_experts > MAX_GROUPED_EXPERTS ? "it takes up to 1,024 experts" : nullptr;
}
