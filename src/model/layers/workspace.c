#include "model/layers/workspace.h"

#include "model/drafters/drafter.h"
#include "model/layers/token_split.h"

/* GPU kernels read a token's list of selected positions in whole tiles. */
enum { SELECTED_ALIGNMENT = 64 };

static void *alloc_rows(token_allocator *allocator, int64_t width, int32_t value_bytes)
{
    void *rows = bump_alloc(&allocator->memory, allocator->n_tokens * width, value_bytes);
    return block_row(rows, allocator->first_token, width * value_bytes);
}

void *token_alloc(token_allocator *allocator, int64_t width)
{
    return alloc_rows(allocator, width, dtype_bytes(allocator->type));
}

float *token_alloc_floats(token_allocator *allocator, int64_t width)
{
    return alloc_rows(allocator, width, sizeof(float));
}

int32_t *token_alloc_ints(token_allocator *allocator, int64_t width)
{
    return alloc_rows(allocator, width, sizeof(int32_t));
}

/* Each of the next three takes its own copy of the allocator, so that their buffers overlap. */

static void lay_out_block(workspace *w, token_allocator memory, const model_config *config,
                          const layer_block *block)
{
    if (block->lay_out)
        block->lay_out(w, &memory, config);
    w->n_bytes = MAX(w->n_bytes, memory.memory.n_bytes);
}

static void lay_out_lm_head(workspace *w, token_allocator memory, const model_config *config,
                            int32_t n_tokens)
{
    int32_t vocab_size = config->checkpoint.vocab_size;
    lm_head_buffers *b = &w->lm_head;
    memory.n_tokens = n_tokens;
    b->x = token_alloc(&memory, config->checkpoint.hidden_size);
    b->logits = token_alloc_floats(&memory, vocab_size);
    b->own_logits = b->logits;
    if (config->parallel.is_split[SPLIT_LM_HEAD]) {
        b->own_logits = token_alloc_floats(&memory, vocab_size / config->parallel.tp_size);
        memory.n_tokens = tokens_per_rank(config, n_tokens);
        b->received_logits = token_alloc_floats(&memory, vocab_size);
    }
    w->n_bytes = MAX(w->n_bytes, memory.memory.n_bytes);
}

static void lay_out_drafter(workspace *w, token_allocator memory, const model_config *config)
{
    drafter_of(config)->lay_out(w, &memory, config);
    w->n_bytes = MAX(w->n_bytes, memory.memory.n_bytes);
}

workspace workspace_from_token(void *memory, const model_config *config, dtype type, int32_t max_tokens,
                               int32_t max_logit_tokens, int32_t first_token)
{
    const checkpoint_config *c = &config->checkpoint;
    token_allocator allocator = {
        .memory = {.base = memory}, .type = type, .n_tokens = max_tokens, .first_token = first_token};
    /* A reduce-scatter and an all-gather need as many rows from every rank. */
    if (splits_tokens(config, max_tokens))
        allocator.n_tokens = (int64_t)config->parallel.tp_size * tokens_per_rank(config, max_tokens);
    int64_t n_streams = c->residual.n_streams;
    /* The tokens of the last, incomplete pool are always selected, in addition to the top k. */
    workspace w = {.max_selected = ROUND_UP(c->indexer.top_k + c->indexer.pool - 1, SELECTED_ALIGNMENT)};
    w.max_logit_tokens = max_logit_tokens;
    w.streams = token_alloc(&allocator, n_streams * c->hidden_size);
    w.mix = n_streams > 1 ? token_alloc_floats(&allocator, n_streams + n_streams * n_streams) : NULL;
    w.x = token_alloc(&allocator, c->hidden_size);
    w.output = token_alloc(&allocator, c->hidden_size);
    w.selected = token_alloc_ints(&allocator, w.max_selected);
    w.n_selected = token_alloc_ints(&allocator, 1);
    w.hidden = drafter_of(config) ? token_alloc(&allocator, drafter_of(config)->hidden_width(config)) : NULL;
    if (config->parallel.tp_size > 1)
        w.own_results =
            bump_alloc(&allocator.memory, tokens_per_rank(config, max_logit_tokens), sizeof *w.own_results);

    for (size_t i = 0; i < COUNT_OF(MIXERS); i++)
        lay_out_block(&w, allocator, config, MIXERS[i]);
    for (size_t i = 0; i < COUNT_OF(FEED_FORWARDS); i++)
        lay_out_block(&w, allocator, config, FEED_FORWARDS[i]);
    lay_out_lm_head(&w, allocator, config, max_logit_tokens);
    if (drafter_of(config))
        lay_out_drafter(&w, allocator, config);
    return w;
}

workspace workspace_lay_out(void *memory, const model_config *config, dtype type, int32_t max_tokens,
                            int32_t max_logit_tokens)
{
    return workspace_from_token(memory, config, type, max_tokens, max_logit_tokens, 0);
}

void verify_log_lay_out(verify_log *log, void *memory, const model_config *config, dtype type,
                        int32_t max_tokens)
{
    token_allocator allocator = {.memory = {.base = memory}, .type = type, .n_tokens = max_tokens};
    index_range layers = config_local_layers(config);
    memset(log, 0, sizeof *log);
    for (int32_t layer = layers.first; layer < layers.end; layer++) {
        const layer_block *mixer = block_mixer(config, layer);
        if (mixer->lay_out_log)
            mixer->lay_out_log(log, &allocator, config, layer);
    }
    log->n_bytes = allocator.memory.n_bytes;
}
