#include "state/layout.h"

#include "base/error.h"

/* Rows are aligned for a GPU's widest load. Pages and slots are aligned so that no two share a cache line. */
enum { ROW_ALIGNMENT = 16, PAGE_ALIGNMENT = 64, SLOT_ALIGNMENT = 256 };

/* The page has `trailing_bytes` more for each row, after all the rows. */
static state_component in_pages(int32_t n_rows, int32_t row_bytes, int32_t trailing_bytes, bool is_fp8)
{
    state_component c = {true, is_fp8, n_rows, .row_bytes = ROUND_UP(row_bytes, ROW_ALIGNMENT)};
    c.bytes = row_bytes > 0 ? ROUND_UP((int64_t)n_rows * (c.row_bytes + trailing_bytes), PAGE_ALIGNMENT) : 0;
    return c;
}

static state_component in_slots(int32_t n_rows, int32_t row_bytes)
{
    return (state_component){.n_rows = n_rows,
                             .row_bytes = row_bytes,
                             .bytes = ROUND_UP((int64_t)n_rows * row_bytes, SLOT_ALIGNMENT)};
}

static void split_by_head(state_component *c, head_range heads, int32_t n_runs, int64_t run_bytes)
{
    if (c->bytes > 0 && heads.count > 0)
        c->heads = heads, c->n_runs = n_runs, c->head_bytes = run_bytes / heads.count;
}

/* Each rows_per_head rows of the whole page count as a head, unless the rank has fewer than that. */
static void split_by_row(state_component *c, kv_shard part, int32_t rows_per_head, int32_t trailing_bytes)
{
    if (c->bytes == 0 || (part.size <= 1 && c->n_rows < rows_per_head))
        return;
    rows_per_head = MIN(rows_per_head, c->n_rows);
    int32_t count = c->n_rows / rows_per_head;
    c->heads = (head_range){.first = part.rank * count, .count = count, .n_whole = MAX(part.size, 1) * count};
    c->head_bytes = (int64_t)rows_per_head * c->row_bytes;
    c->tail_bytes = (int64_t)rows_per_head * trailing_bytes;
}

static void describe_layer(state_component *of, const layer_shape *shape, dtype type, cache_format cache)
{
    int32_t value_bytes = dtype_bytes(type), pool = MAX(shape->index_pool, 1);
    int32_t kda_channels = shape->kda_heads * shape->kda_head_dim;
    int32_t n_latents = PAGE_TOKENS / MAX(shape->shard.size, 1);
    INVARIANT(n_latents % pool == 0);

    if (cache == CACHE_FP8) {
        int32_t latent_bytes =
            fp8_latent_rope_at(shape->latent_width) + shape->rope_width * (int32_t)sizeof(bf16);
        of[STATE_LATENTS] = in_pages(n_latents, latent_bytes, 0, true);
        of[STATE_INDEX_KEYS] = in_pages(n_latents / pool, shape->index_width, sizeof(float), true);
    } else {
        int32_t cached_bytes = cache == CACHE_BF16 ? dtype_bytes(DTYPE_BF16) : value_bytes;
        of[STATE_LATENTS] =
            in_pages(n_latents, (shape->latent_width + shape->rope_width) * cached_bytes, 0, false);
        of[STATE_INDEX_KEYS] = in_pages(n_latents / pool, shape->index_width * cached_bytes, 0, false);
    }
    of[STATE_KEYS_VALUES] = in_pages(PAGE_TOKENS, shape->kv_width * value_bytes, 0, false);
    of[STATE_KPOOL_TAIL] = in_slots(pool - 1, 2 * shape->index_width * value_bytes);
    of[STATE_KDA_RECURRENT] = in_slots(kda_channels, shape->kda_head_dim * dtype_bytes(DTYPE_F32));
    of[STATE_KDA_CONV] = in_slots(MAX(shape->kda_taps - 1, 0), 3 * kda_channels * value_bytes);

    for (state_component *c = of; c < of + N_STATE_KINDS; c++)
        split_by_head(c, (head_range){0, 1, 1}, 1, c->bytes);
    split_by_row(&of[STATE_LATENTS], shape->shard, 1, 0);
    if (cache == CACHE_FP8)
        split_by_row(&of[STATE_INDEX_KEYS], shape->shard, ROW_ALIGNMENT / sizeof(float), sizeof(float));
    else
        split_by_row(&of[STATE_INDEX_KEYS], shape->shard, 1, 0);
    state_component *matrices = &of[STATE_KDA_RECURRENT], *history = &of[STATE_KDA_CONV];
    split_by_head(&of[STATE_KEYS_VALUES], shape->heads, 2 * PAGE_TOKENS, shape->kv_width / 2 * value_bytes);
    split_by_head(matrices, shape->heads, 1, (int64_t)matrices->n_rows * matrices->row_bytes);
    split_by_head(history, shape->heads, 3 * history->n_rows, history->row_bytes / 3);
}

state_layout *state_layout_create(dtype type, cache_format cache, const layer_shape *layers, int32_t n_layers)
{
    state_layout *layout = xcalloc(1, sizeof *layout + n_layers * sizeof layout->components[0]);
    layout->type = type;
    layout->cache = cache == CACHE_BF16 && type == DTYPE_BF16 ? CACHE_AS_ACTIVATIONS : cache;
    layout->n_layers = n_layers;
    for (int32_t layer = 0; layer < n_layers; layer++) {
        describe_layer(layout->components[layer], &layers[layer], type, cache);
        for (int kind = 0; kind < N_STATE_KINDS; kind++) {
            state_component *c = &layout->components[layer][kind];
            int64_t *total = c->is_paged ? &layout->page_bytes : &layout->slot_bytes;
            c->head_set =
                kind == STATE_KEYS_VALUES && layers[layer].is_of_draft_model ? DRAFT_MODEL_HEADS : kind;
            c->offset = *total;
            *total += c->bytes;
        }
    }
    return layout;
}

paged_view state_paged_view(const state_memory *memory, int32_t layer, state_kind kind)
{
    const state_component *c = &memory->layout->components[layer][kind];
    INVARIANT(c->is_paged);
    return (paged_view){
        .base = memory->pages ? memory->pages + c->offset * memory->n_pages : NULL,
        .page_bytes = c->bytes,
        .row_bytes = c->row_bytes,
        .rows_per_page = c->n_rows,
        .is_fp8 = c->is_fp8,
        .is_bf16 = memory->layout->cache == CACHE_BF16,
    };
}

slot_view state_slot_view(const state_memory *memory, int32_t layer, state_kind kind)
{
    const state_component *c = &memory->layout->components[layer][kind];
    INVARIANT(!c->is_paged);
    return (slot_view){
        .base = memory->slots ? memory->slots + c->offset * memory->n_slots : NULL,
        .slot_bytes = c->bytes,
    };
}
