/* Reads and writes the KV cache's latent rows and indexer keys as floats. CPU kernels reach the cache only
 * through these, so that they all agree on its formats. `row`, `pages` and `index` are as for paged_row(),
 * and `type` is the activation type. */
#pragma once

#include "ops/ops.h"

/* A row is kv_rank values and then rope_width. A reader that wants only the former passes a width of 0. */
void load_latent_row(float *to, paged_view cache, const void *row, int32_t kv_rank, int32_t rope_width,
                     dtype type);
void save_latent_row(paged_view cache, void *row, const float *from, int32_t kv_rank, int32_t rope_width,
                     dtype type);

void load_index_key(float *to, paged_view cache, const int32_t *pages, int32_t index, int32_t width,
                    dtype type);
void save_index_key(paged_view cache, const int32_t *pages, int32_t index, const float *from, int32_t width,
                    dtype type);
