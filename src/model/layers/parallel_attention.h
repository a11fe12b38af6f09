/* Runs the indexer's top-k and sparse attention on several ranks.
 *
 * Tensor parallelism gives each rank some of the heads, which saves little here: all heads share one
 * selection and read the same KV cache rows, and the kernels take 64 heads at a time. So ranks exchange their
 * queries, and each attends with all heads of its group, in one of two ways.
 *
 *   By token   In a large step, a rank selects and attends for only some of the tokens. Without
 *              NVLink the queries would take too long to move, so it only selects for them.
 *   By shard   Under context parallelism, a rank holds only a shard of the KV cache. It selects and attends
 *              there for every token, and the ranks merge their top-k and then their attention. Where it
 *              moves fewer bytes, prefill chunks gather the shards (gathered_cache.h) and go by token.
 *
 * The sizes of all exchanges follow from the batch's counts, so a CUDA graph can capture them. Callers pass
 * the arguments that a lone rank would. The workspace's selection then means something only to these
 * functions. */
#pragma once

#include "model/layers/block.h"

void parallel_attention_lay_out(mla_buffers *b, token_allocator *memory, const model_config *config);

/* The tokens for which this rank needs the indexer's queries. Their rows start at the first of that buffer.
 */
token_range parallel_attention_indexed_tokens(const forward_pass *pass);

/* It must come before the projection of the indexer's queries, as shard_batch_args explains. */
void parallel_attention_prepare_select(const forward_pass *pass);
void parallel_attention_select(const forward_pass *pass, select_args whole);
void parallel_attention_attend(const forward_pass *pass, attend_args whole);
