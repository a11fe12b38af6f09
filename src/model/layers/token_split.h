/* Dividing a step's tokens among the tensor-parallel ranks, for work that splitting the heads does not
 * divide: the indexer, sparse attention, mHC and sampling. Megatron-LM calls this sequence parallelism. */
#pragma once

#include "model/config/config.h"

/* In a smaller step, the extra collectives would take about as long as the work that they save. */
enum { MIN_SPLIT_TOKENS = 256 };

static inline bool splits_tokens(const model_config *config, int32_t n_tokens)
{
    return config->parallel.tp_size > 1 && n_tokens >= MIN_SPLIT_TOKENS;
}

/* The most tokens that a rank takes. It is a multiple of 4, so that each rank's rows start on 16 bytes. */
static inline int32_t tokens_per_rank(const model_config *config, int32_t n_tokens)
{
    return ROUND_UP(CEIL_DIV(n_tokens, MAX(config->parallel.tp_size, 1)), 4);
}

/* The last ranks may have fewer tokens than the others, or none. */
static inline token_range tokens_of_rank(const model_config *config, int32_t n_tokens, int32_t tp_rank)
{
    int32_t each = tokens_per_rank(config, n_tokens);
    int32_t first = MIN(tp_rank * each, n_tokens);
    return (token_range){.first = first, .count = MIN(each, n_tokens - first)};
}

/* Some of a batch's tokens, for operations that read only its token_info and its pages. */
static inline batch_view batch_slice(batch_view batch, token_range rows)
{
    return (batch_view){
        .n_tokens = rows.count,
        .n_decode_tokens = MIN(MAX(batch.n_decode_tokens - rows.first, 0), rows.count),
        .max_length = batch.max_length,
        .token_info = batch.token_info ? batch.token_info + rows.first : NULL,
        .pages = batch.pages,
    };
}
