/* Which experts the device holds. Their uses are counted there, and between steps an absent one changes
 * places with a resident one of its layer that is clearly used less. */
#pragma once

#include "model/weights.h"

typedef struct residency residency;

typedef struct {
    uint64_t n_uses, n_misses; /* a use is one row's of one expert */
    uint64_t n_swaps;
} expert_tallies;

size_t residency_device_bytes(const model_config *config, const model_weights *weights);
/* Borrows all. The weights are loaded, and `spare` is device memory that holds any one expert. */
residency *residency_create(const model_config *config, const model_weights *weights, device *dev,
                            void *spare, error *err);
/* The device must be idle. Accepts null. */
void residency_free(residency *r);

/* Sets `places` and `uses`, for args->layer. */
void residency_point(const residency *r, place_args *args);
/* Call it before each step. Now and then it queues some swaps. */
void residency_review(residency *r);
/* They lag by a few steps. */
expert_tallies residency_tallies(const residency *r);
