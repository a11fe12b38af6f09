#include "state/layout.h"

#include "base/error.h"

/* What a GPU's widest load needs, and what keeps two pages or slots out of one cache line. */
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

static void split_by_head(state_component *c, head_share heads, int32_t n_runs, int64_t run_bytes)
{
    if (c->bytes > 0 && heads.count > 0)
        c->heads = heads, c->n_runs = n_runs, c->head_bytes = run_bytes / heads.count;
}

static void describe_layer(state_component *of, const layer_shape *shape, dtype type, cache_format cache)
{
    int32_t value_bytes = dtype_bytes(type), pool = MAX(shape->index_pool, 1);
    int32_t kda_channels = shape->kda_heads * shape->kda_head_dim;
    INVARIANT(PAGE_TOKENS % pool == 0);

    if (cache == CACHE_FP8) {
        int32_t latent_bytes =
            fp8_latent_rope_at(shape->latent_width) + shape->rope_width * (int32_t)sizeof(bf16);
        of[STATE_LATENTS] = in_pages(PAGE_TOKENS, latent_bytes, 0, true);
        of[STATE_INDEX_KEYS] = in_pages(PAGE_TOKENS / pool, shape->index_width, sizeof(float), true);
    } else {
        int32_t cached_bytes = cache == CACHE_BF16 ? dtype_bytes(DTYPE_BF16) : value_bytes;
        of[STATE_LATENTS] =
            in_pages(PAGE_TOKENS, (shape->latent_width + shape->rope_width) * cached_bytes, 0, false);
        of[STATE_INDEX_KEYS] = in_pages(PAGE_TOKENS / pool, shape->index_width * cached_bytes, 0, false);
    }
    of[STATE_KEYS_VALUES] = in_pages(PAGE_TOKENS, shape->kv_width * value_bytes, 0, false);
    of[STATE_OPEN_POOL] = in_slots(pool - 1, 2 * shape->index_width * value_bytes);
    of[STATE_KDA_MATRICES] = in_slots(kda_channels, shape->kda_head_dim * dtype_bytes(DTYPE_F32));
    of[STATE_KDA_HISTORY] = in_slots(MAX(shape->kda_taps - 1, 0), 3 * kda_channels * value_bytes);

    for (state_component *c = of; c < of + N_STATE_KINDS; c++)
        split_by_head(c, (head_share){0, 1, 1}, 1, c->bytes);
    state_component *matrices = &of[STATE_KDA_MATRICES], *history = &of[STATE_KDA_HISTORY];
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
