/* What the indexer's two stages share. The first leaves a sort key for each key's logit in a workspace, and
 * top-k picks the greatest. A key is a row of the indexer's cache, which stands for a pool of tokens. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

constexpr int KEY_WIDTH = 128;
constexpr int CHUNK_KEYS = 32; /* scored together by a warp */

/* A sort key is the ordered_key() of a logit. Past a token's last key, the rest of the chunk holds
 * NO_SORT_KEY, which is below that of any logit. */
constexpr uint32_t NO_SORT_KEY = 0;

/* Consecutive tokens of a batch, and their workspace. */
struct select_pass {
    select_args args;
    int32_t first_row, n_tokens;
    int32_t pool_shift; /* log2(args.pool) */
    int32_t page_shift; /* log2(args.cache.rows_per_page) */
    int32_t n_best;     /* keys to select */
    int32_t max_keys;   /* the most that a token may have to score, in whole chunks; 0 if none needs logits */
    uint32_t *sort_keys; /* [n_tokens, max_keys] */

    select_pass part(int32_t skipped, int32_t count) const
    {
        select_pass rows = *this;
        rows.first_row += skipped;
        rows.n_tokens = count;
        rows.sort_keys += (int64_t)skipped * max_keys;
        return rows;
    }

    /* Below, `index` counts from first_row. */
    DEVICE batch_token row(int index) const
    {
        return args.batch.token_info[first_row + index];
    }

    DEVICE uint32_t *row_sort_keys(int index) const
    {
        return sort_keys + (int64_t)index * max_keys;
    }

    /* The inverse of ordered_key(). */
    DEVICE float logit(int index, int key) const
    {
        uint32_t sort_key = row_sort_keys(index)[key];
        return __uint_as_float(sort_key >> 31 ? sort_key ^ 0x80000000U : ~sort_key);
    }

    /* How many keys need logits: all that the token sees, or none if it selects them all anyway. */
    DEVICE int keys_to_score(const batch_token &of) const
    {
        int n_keys = (of.position + 1) >> pool_shift;
        return of.slot != NO_SLOT && n_best > 0 && n_keys > n_best ? n_keys : 0;
    }
};

/* Either takes any tokens. The first suits tokens of different sequences, and the second suits runs of tokens
 * from one. */
void launch_decode_logits(const select_pass &pass, const op_context *context);
void launch_prefill_logits(const select_pass &pass, const op_context *context);

/* Runs top-k, and writes each token's selected positions and their count. */
void list_best(const select_pass &pass, const op_context *context);
