/* What the stages of selection share. Scoring leaves a merit for each key in a workspace, and listing
 * picks the greatest. "Key" means a row of the cache, which stands for a pool of tokens. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

constexpr int KEY_WIDTH = 128;
constexpr int CHUNK_KEYS = 32; /* scored together by a warp */

/* A merit is its score's ordered_key(). Past a row's last key, the rest of the
 * chunk holds NO_MERIT, which is below that of any score. */
constexpr uint32_t NO_MERIT = 0;

/* Consecutive rows of a batch, and their workspace. */
struct select_pass {
    select_args args;
    int32_t first_row, n_rows;
    int32_t pool_shift; /* log2(args.pool) */
    int32_t page_shift; /* log2(args.cache.rows_per_page) */
    int32_t n_best;     /* keys to select */
    int32_t max_keys;   /* that a row may have to score, in whole chunks; 0 if none needs scores */
    uint32_t *merits;   /* [n_rows, max_keys] */

    select_pass part(int32_t skipped, int32_t count) const
    {
        select_pass rows = *this;
        rows.first_row += skipped;
        rows.n_rows = count;
        rows.merits += (int64_t)skipped * max_keys;
        return rows;
    }

    /* Below, `index` counts from first_row. */
    DEVICE batch_row row(int index) const
    {
        return args.batch.rows[first_row + index];
    }

    DEVICE uint32_t *row_merits(int index) const
    {
        return merits + (int64_t)index * max_keys;
    }

    /* All of the row's keys, or none if there is no choice to make. */
    DEVICE int keys_to_score(const batch_row &of) const
    {
        int n_keys = (of.position + 1) >> pool_shift;
        return of.slot != NO_SLOT && n_best > 0 && n_keys > n_best ? n_keys : 0;
    }
};

/* Either takes any rows. The first suits rows of different sequences, the second
 * runs of rows from one. */
void score_generating_rows(const select_pass &pass, const op_context *context);
void score_prompt_rows(const select_pass &pass, const op_context *context);

/* Writes the rows' positions and counts. */
void list_best(const select_pass &pass, const op_context *context);
