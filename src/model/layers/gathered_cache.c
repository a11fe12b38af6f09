#include "model/layers/gathered_cache.h"

#include "model/layers/token_split.h"
#include "ops/communicator.h"

#include <stdlib.h>

/* The largest context arrives in this many parts, which keeps the buffers that receive them small. */
enum { MAX_TILES = 8 };

/* ---- The choice, from the bytes that a rank sends in all of its layers ---- */

static void count_traffic(gathered_cache_buffers *b, const model_config *config, const state_layout *layout)
{
    const checkpoint_config *c = &config->checkpoint;
    int64_t n_peers = config_kv_shard(config).size - 1;
    int64_t tp_size = config->parallel.tp_size;
    int64_t query_and_result_bytes = (int64_t)config_local_heads(config, SPLIT_MLA).count *
                                     (2 * c->mla.kv_rank + c->mla.rope_dim) * dtype_bytes(layout->type);
    int64_t candidate_bytes = c->indexer.top_k / c->indexer.pool * (int64_t)(sizeof(int32_t) + sizeof(float));
    index_range layers = config_local_layers(config);
    for (int32_t layer = layers.first; layer < layers.end; layer++) {
        if (config_layer(config, layer).mixer != MIXER_MLA)
            continue;
        const state_component *components = layout->components[layer];
        b->page_cost += n_peers * (components[STATE_LATENTS].bytes + components[STATE_INDEX_KEYS].bytes);
        /* With the cache gathered, a query still travels, but only to the one rank that takes its token. */
        b->token_saving +=
            n_peers * query_and_result_bytes - query_and_result_bytes * (tp_size - 1) / tp_size;
        b->token_saving += config_layer(config, layer).has_indexer ? n_peers * candidate_bytes : 0;
    }
}

/* The most pages that are worth gathering for so many tokens. */
static int64_t break_even_pages(const gathered_cache_buffers *b, int64_t n_tokens)
{
    return b->page_cost > 0 ? n_tokens * b->token_saving / b->page_cost : 0;
}

static int64_t largest_shard_bytes(const state_layout *layout)
{
    int64_t n_bytes = 0;
    for (int32_t layer = 0; layer < layout->n_layers; layer++) {
        const state_component *components = layout->components[layer];
        n_bytes = MAX(n_bytes, MAX(components[STATE_LATENTS].bytes, components[STATE_INDEX_KEYS].bytes));
    }
    return n_bytes;
}

void gathered_cache_lay_out(gathered_cache_buffers *b, token_allocator *memory, const model_config *config)
{
    int64_t n_shards = config_kv_shard(config).size;
    if (n_shards == 1 || !config->parallel.is_split[SPLIT_MLA] ||
        !splits_tokens(config, (int32_t)memory->n_tokens))
        return;
    state_layout *layout = model_state_layout(config, memory->type);
    size_t shard_bytes = (size_t)largest_shard_bytes(layout);
    count_traffic(b, config, layout);
    free(layout);

    b->max_pages = (int32_t)MIN(break_even_pages(b, memory->n_tokens), config_max_context_pages(config));
    b->tile_pages = CEIL_DIV(b->max_pages, MAX_TILES);
    b->pages = bump_alloc(&memory->memory, n_shards * b->max_pages, shard_bytes);
    b->sent = bump_alloc(&memory->memory, b->tile_pages, shard_bytes);
    b->received = bump_alloc(&memory->memory, n_shards * b->tile_pages, shard_bytes);
    b->checksum = bump_alloc(&memory->memory, 1, sizeof *b->checksum);
}

token_range gathered_cache_tokens(const forward_pass *pass)
{
    const gathered_cache_buffers *b = &pass->buffers->mla.gathered;
    int32_t n_pages = pass->contexts.n_pages;
    int32_t n_prefill_tokens = pass->batch.n_tokens - pass->batch.n_decode_tokens;
    bool gathers = n_pages > 0 && splits_tokens(pass->config, n_prefill_tokens) &&
                   n_pages <= MIN(break_even_pages(b, n_prefill_tokens), b->max_pages);
    int32_t count = gathers ? n_prefill_tokens : 0;
    return (token_range){.first = pass->batch.n_tokens - count, .count = count};
}

batch_view gathered_cache_batch(const forward_pass *pass)
{
    batch_view batch = pass->batch;
    batch.token_info = pass->contexts.token_info;
    batch.pages = pass->contexts.page_tables;
    return batch;
}

/* ---- Gathering. A `tile` is a range of the listed pages. ---- */

static void pack_shards(const forward_pass *pass, paged_view own, token_range tile)
{
    const gathered_cache_buffers *b = &pass->buffers->mla.gathered;
    int32_t page_vectors = (int32_t)(own.page_bytes / 16);
    op_pack(pass->ops, &(pack_args){.n_vectors = tile.count * page_vectors,
                                    .packed = b->sent,
                                    .base = own.base,
                                    .items = block_row(pass->contexts.pages, tile.first, sizeof(int32_t)),
                                    .item_bytes = own.page_bytes,
                                    .item_runs = 1,
                                    .run_vectors = page_vectors,
                                    .checksum = b->checksum});
}

/* An all-gather among the ranks that share a cache. They have no communicator of their own. */
static void exchange_shards(const forward_pass *pass, paged_view own, int32_t n_pages)
{
    const gathered_cache_buffers *b = &pass->buffers->mla.gathered;
    kv_shard part = config_kv_shard(pass->config);
    int32_t first_rank = pass->config->parallel.tp_rank - part.rank;
    token_range sent[MAX_GROUP_RANKS] = {0};
    token_range received[MAX_GROUP_RANKS] = {0};
    for (int32_t i = 0; i < part.size; i++) {
        sent[first_rank + i] = (token_range){.count = n_pages};
        received[first_rank + i] = (token_range){.first = i * n_pages, .count = n_pages};
    }
    op_all_to_all(pass->ops, &(all_to_all_args){.n_tokens = pass->batch.n_tokens,
                                                .n_parts = 1,
                                                .ranks = block_tp_group(pass->config, pass->comms),
                                                .sent = sent,
                                                .received = received,
                                                .parts = {{b->sent, b->received, (int32_t)own.page_bytes}}});
}

/* Puts side by side, in each whole page, the `n_bytes` that start at `offset` in each of its shards. */
static block_copy side_by_side(const forward_pass *pass, paged_view own, token_range tile, int32_t offset,
                               int32_t n_bytes)
{
    const gathered_cache_buffers *b = &pass->buffers->mla.gathered;
    int32_t n_shards = config_kv_shard(pass->config).size;
    int64_t page_bytes = n_shards * own.page_bytes;
    return (block_copy){
        .from = {.base = block_row(b->received, offset, 1),
                 .token_stride = own.page_bytes,
                 .block_stride = tile.count * own.page_bytes},
        .to = {.base = block_row(b->pages, tile.first * page_bytes + (int64_t)n_shards * offset, 1),
               .token_stride = page_bytes,
               .block_stride = n_bytes},
        .n_blocks = n_shards,
        .block_bytes = n_bytes,
    };
}

/* With `has_scales`, each row has a scale after the page's last row. */
static paged_view gather(const forward_pass *pass, paged_view own, bool has_scales)
{
    const gathered_cache_buffers *b = &pass->buffers->mla.gathered;
    int32_t n_pages = pass->contexts.n_pages;
    int32_t rows_bytes = own.rows_per_page * own.row_bytes;
    int32_t scales_bytes = own.rows_per_page * (int32_t)sizeof(float);
    for (int32_t first = 0; first < n_pages; first += b->tile_pages) {
        token_range tile = {.first = first, .count = MIN(b->tile_pages, n_pages - first)};
        pack_shards(pass, own, tile);
        exchange_shards(pass, own, tile.count);
        op_copy_blocks(pass->ops, &(copy_blocks_args){
                                      .n_tokens = tile.count,
                                      .n_parts = has_scales ? 2 : 1,
                                      .parts = {side_by_side(pass, own, tile, 0, rows_bytes),
                                                side_by_side(pass, own, tile, rows_bytes, scales_bytes)}});
    }
    paged_view whole = own;
    whole.base = b->pages;
    whole.page_bytes *= config_kv_shard(pass->config).size;
    whole.rows_per_page *= config_kv_shard(pass->config).size;
    return whole;
}

paged_view gathered_cache_latents(const forward_pass *pass, paged_view own)
{
    return gather(pass, own, false);
}

paged_view gathered_cache_index_keys(const forward_pass *pass, paged_view own)
{
    return gather(pass, own, own.is_fp8);
}
