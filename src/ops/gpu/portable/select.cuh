/* What the stages of selection share. Scoring leaves a score for each key in a workspace, and listing picks
 * the greatest. "Key" means a row of the cache, which stands for a pool of tokens. */
#pragma once

#include "ops/gpu/tile.cuh"

namespace portable
{

constexpr int MAX_KEY_WIDTH = 128;
/* Blocks that may share the listing of long rows, in all. */
constexpr int MAX_SHORTLISTS = 256;

/* Consecutive rows of a batch, and their workspace. Below, `index` counts from first_row. */
struct select_pass {
    select_args args;
    int32_t first_row, n_rows;
    int32_t pool_shift; /* log2(args.pool) */
    int32_t page_shift; /* log2(args.cache.rows_per_page) */
    int32_t n_best;     /* keys to select */
    int32_t max_keys;   /* that a row may have to score, in whole tiles; 0 if none needs scores */
    float *scores;      /* [n_rows, max_keys] */
    /* Room for a list of n_best from each slice of a row; each row's start on 16 bytes. */
    float *shortlisted_scores;
    int32_t *shortlisted_keys;

    select_pass part(int32_t skipped, int32_t count) const
    {
        select_pass rows = *this;
        rows.first_row += skipped;
        rows.n_rows = count;
        rows.scores += (int64_t)skipped * max_keys;
        return rows;
    }

    DEVICE int length(int index) const
    {
        const batch_row &row = args.batch.rows[first_row + index];
        return row.slot == NO_SLOT ? 0 : row.position + 1;
    }

    /* All of the row's keys, or none if there is no choice to make. */
    DEVICE int keys_to_score(int index) const
    {
        int n_keys = length(index) >> pool_shift;
        return n_best > 0 && n_keys > n_best ? n_keys : 0;
    }

    DEVICE float *row_scores(int index) const
    {
        return scores + (int64_t)index * max_keys;
    }
};

/* Both give the same scores, for any rows. The first suits rows of different sequences, the second runs of
 * rows from one. */
void score_generating_rows(const select_pass &pass, const op_context *context);
void score_prompt_rows(const select_pass &pass, const op_context *context);

/* Writes the rows' positions and counts. */
void list_best(const select_pass &pass, const op_context *context);

} // namespace portable
