/* Decides which experts are resident in GPU memory. The GPU counts each expert's uses, and between steps an
 * offloaded expert swaps places with a resident one of its layer that is clearly used less. */
#pragma once

#include "model/weights.h"

typedef struct expert_cache expert_cache;

typedef struct {
    uint64_t n_uses,
        n_misses; /* a use is one token choosing one expert; a miss is a use of an offloaded one */
    uint64_t n_swaps;
} expert_cache_stats;

size_t expert_cache_device_bytes(const model_config *config, const model_weights *weights);
/* Borrows its arguments. The weights must be loaded, and `spare` is device memory with room for any one
 * expert. */
expert_cache *expert_cache_create(const model_config *config, const model_weights *weights, device *dev,
                                  void *spare, error *err);
/* The device must be idle. Accepts null. */
void expert_cache_free(expert_cache *cache);

/* Sets `places` and `uses` for args->layer. */
void expert_cache_bind(const expert_cache *cache, place_args *args);
/* Call this before each step. Every few steps it queues some swaps. */
void expert_cache_rebalance(expert_cache *cache);
/* The counts lag by a few steps. */
expert_cache_stats expert_cache_get_stats(const expert_cache *cache);
