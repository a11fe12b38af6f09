/* What the indexer's two stages share. The first leaves a logit for each key in a workspace, and top-k picks
 * the greatest. A key is a row of the indexer's cache, which stands for a pool of tokens. */
#pragma once

#include "ops/gpu/tile.cuh"

namespace portable
{

constexpr int MAX_KEY_WIDTH = 128;
/* The most blocks that may share the top-k of long contexts, over all tokens. */
constexpr int MAX_SHORTLISTS = 256;

/* Consecutive tokens of a batch, and their workspace. Below, `index` counts from first_row. */
struct select_pass {
    select_args args;
    int32_t first_row, n_tokens;
    int32_t pool_shift; /* log2(args.pool) */
    int32_t page_shift; /* log2(args.cache.rows_per_page) */
    int32_t n_best;     /* keys to select */
    int32_t max_keys;   /* the most that a token may have to score, in whole tiles; 0 if none needs logits */
    float *scores;      /* [n_tokens, max_keys] */
    /* Room for the n_best candidates of each slice of a token's keys. Each token's lists start on 16 bytes.
     */
    float *shortlisted_scores;
    int32_t *shortlisted_keys;

    select_pass part(int32_t skipped, int32_t count) const
    {
        select_pass rows = *this;
        rows.first_row += skipped;
        rows.n_tokens = count;
        rows.scores += (int64_t)skipped * max_keys;
        return rows;
    }

    DEVICE int length(int index) const
    {
        const batch_token &row = args.batch.token_info[first_row + index];
        return row.slot == NO_SLOT ? 0 : row.position + 1;
    }

    /* How many keys need logits: all that the token sees, or none if it selects them all anyway. */
    DEVICE int keys_to_score(int index) const
    {
        int n_keys = length(index) >> pool_shift;
        return n_best > 0 && n_keys > n_best ? n_keys : 0;
    }

    DEVICE float *row_scores(int index) const
    {
        return scores + (int64_t)index * max_keys;
    }

    DEVICE float logit(int index, int key) const
    {
        return row_scores(index)[key];
    }
};

/* Both give the same logits for any tokens. The first suits tokens of different sequences, and the second
 * suits runs of tokens from one. */
void launch_decode_logits(const select_pass &pass, const op_context *context);
void launch_prefill_logits(const select_pass &pass, const op_context *context);

/* Runs top-k, and writes each token's selected positions and their count. */
void list_best(const select_pass &pass, const op_context *context);

} // namespace portable
