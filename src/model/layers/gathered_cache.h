/* Under context parallelism, puts one layer's shards of the KV cache together for a step's prefill chunks.
 *
 * Attending to shards sends every token's queries to every rank, so its traffic grows with the tokens.
 * Gathering sends every cached row to every rank, so its traffic grows with the contexts. A step takes
 * whichever moves fewer bytes. For GLM-5.3 a token's queries are as large as about 200 rows in FP8. */
#pragma once

#include "model/layers/block.h"

/* Leaves `b` empty if no step could gain from gathering. */
void gathered_cache_lay_out(gathered_cache_buffers *b, token_allocator *memory, const model_config *config);

/* The tokens that attend to a gathered cache: all of the step's prefill tokens, which end the batch, or none.
 * They are the same in every layer and on every tensor-parallel rank. */
token_range gathered_cache_tokens(const forward_pass *pass);
/* The batch as those tokens must be described in order to find their pages there. */
batch_view gathered_cache_batch(const forward_pass *pass);

/* These take this rank's shard, and return whole pages, which are valid until the next call of either. */
paged_view gathered_cache_latents(const forward_pass *pass, paged_view own);
paged_view gathered_cache_index_keys(const forward_pass *pass, paged_view own);
