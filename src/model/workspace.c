#include "model/workspace.h"

#include "ops/carver.h"

/* GPU kernels read a row's list of positions in whole tiles. */
enum { SELECTED_ALIGNMENT = 64 };

typedef struct {
    carver memory;
    dtype type;
    int64_t n_rows;
} row_carver;

static void *activations(row_carver *c, int64_t width)
{
    return carve(&c->memory, c->n_rows * width, dtype_bytes(c->type));
}

static float *floats(row_carver *c, int64_t width)
{
    return carve(&c->memory, c->n_rows * width, sizeof(float));
}

static int32_t *integers(row_carver *c, int64_t width)
{
    return carve(&c->memory, c->n_rows * width, sizeof(int32_t));
}

/* Each block takes its own copy of the carver, and returns where its buffers end. */

static size_t lay_out_kda(kda_buffers *b, row_carver c, const kda_config *kda)
{
    int64_t n_channels = (int64_t)kda->n_heads * kda->head_dim;
    b->qkv = activations(&c, 3 * n_channels);
    b->forget_low = activations(&c, kda->head_dim);
    b->gate_low = activations(&c, kda->head_dim);
    b->beta = floats(&c, kda->n_heads);
    b->forget = activations(&c, n_channels);
    b->gate = activations(&c, n_channels);
    b->heads_out = activations(&c, n_channels);
    return c.memory.n_bytes;
}

static size_t lay_out_mla(mla_buffers *b, row_carver c, const mla_config *mla, const indexer_config *indexer)
{
    int64_t n_heads = mla->n_heads;
    b->q_latent = activations(&c, mla->q_rank);
    b->kv = activations(&c, mla->kv_rank + mla->rope_dim);
    b->queries = activations(&c, n_heads * (mla->nope_dim + mla->rope_dim));
    b->absorbed = b->heads_out = activations(&c, n_heads * MAX(mla->kv_rank, mla->v_dim));
    b->attended = activations(&c, n_heads * mla->kv_rank);
    b->indexer.keys = activations(&c, indexer->head_dim);
    b->indexer.pool_gates = indexer->pool > 1 ? activations(&c, indexer->head_dim) : NULL;
    b->indexer.head_weights = floats(&c, indexer->n_heads);
    b->indexer.queries = activations(&c, (int64_t)indexer->n_heads * indexer->head_dim);
    return c.memory.n_bytes;
}

static size_t lay_out_gqa(gqa_buffers *b, row_carver c, const gqa_config *gqa)
{
    int64_t width = gqa->head_dim;
    b->queries = activations(&c, gqa->n_heads * width);
    b->heads_out = activations(&c, gqa->n_heads * width);
    b->kv = activations(&c, 2 * width * gqa->n_kv_heads);
    return c.memory.n_bytes;
}

static size_t lay_out_router(router_buffers *b, row_carver c, const model_config *config)
{
    const moe_config *moe = &config->moe;
    b->logits = floats(&c, moe->n_experts);
    b->ids = integers(&c, moe->top_k);
    b->shares = floats(&c, moe->top_k);
    if (config_exchanges_rows(config)) {
        c.n_rows *= config->rank.n_groups;
        b->all_x = activations(&c, config->hidden_size);
        b->all_out = activations(&c, config->hidden_size);
        b->all_ids = integers(&c, moe->top_k);
        b->all_shares = floats(&c, moe->top_k);
    }
    b->resident_ids = integers(&c, moe->top_k);
    b->absent_ids = integers(&c, moe->top_k);
    return c.memory.n_bytes;
}

static size_t lay_out_head(head_buffers *b, row_carver c, const model_config *config, int32_t n_rows)
{
    c.n_rows = n_rows;
    b->x = activations(&c, config->hidden_size);
    b->logits = floats(&c, config->vocab_size);
    b->own_logits =
        config->is_split[SPLIT_HEAD] ? floats(&c, config->vocab_size / config->rank.group_size) : b->logits;
    return c.memory.n_bytes;
}

static size_t lay_out_joined(void **joined, row_carver c, const model_config *config)
{
    *joined = config->max_drafts > 0 ? activations(&c, 2 * (int64_t)config->hidden_size) : NULL;
    return c.memory.n_bytes;
}

workspace workspace_lay_out(void *memory, const model_config *config, dtype type, int32_t max_rows,
                            int32_t max_logit_rows)
{
    row_carver c = {{.base = memory}, type, max_rows};
    int64_t n_streams = config->residual.n_streams;
    workspace w = {.max_selected =
                       ROUND_UP(config->indexer.top_k + config->indexer.pool - 1, SELECTED_ALIGNMENT)};
    w.streams = activations(&c, n_streams * config->hidden_size);
    w.mix = n_streams > 1 ? floats(&c, n_streams + n_streams * n_streams) : NULL;
    w.x = activations(&c, config->hidden_size);
    w.output = activations(&c, config->hidden_size);
    w.selected = integers(&c, w.max_selected);
    w.n_selected = integers(&c, 1);
    w.hidden = config->max_drafts > 0 ? activations(&c, config->hidden_size) : NULL;

    size_t ends[] = {
        lay_out_kda(&w.kda, c, &config->kda),
        lay_out_mla(&w.mla, c, &config->mla, &config->indexer),
        lay_out_gqa(&w.gqa, c, &config->gqa),
        lay_out_router(&w.router, c, config),
        lay_out_head(&w.head, c, config, max_logit_rows),
        lay_out_joined(&w.joined, c, config),
    };
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        w.n_bytes = MAX(w.n_bytes, ends[i]);
    return w;
}

void round_log_lay_out(round_log *log, void *memory, const model_config *config, dtype type, int32_t max_rows)
{
    row_carver c = {{.base = memory}, type, max_rows};
    int64_t n_channels = (int64_t)config->kda.n_heads * config->kda.head_dim;
    memset(log, 0, sizeof *log);
    for (int32_t i = 0; i < config->n_layers; i++) {
        if (config->layers[i].mixer == MIXER_KDA) {
            log->layers[i].qkv = activations(&c, 3 * n_channels);
            log->layers[i].forget = activations(&c, n_channels);
            log->layers[i].beta = floats(&c, config->kda.n_heads);
        } else if (config_has_pools(config, i)) {
            log->layers[i].keys = activations(&c, config->indexer.head_dim);
            log->layers[i].pool_gates = activations(&c, config->indexer.head_dim);
        }
    }
    log->n_bytes = c.memory.n_bytes;
}

workspace workspace_with_log(const workspace *w, const round_log *log, int32_t layer)
{
    workspace logging = *w;
    if (log->layers[layer].qkv) {
        logging.kda.qkv = log->layers[layer].qkv;
        logging.kda.forget = log->layers[layer].forget;
        logging.kda.beta = log->layers[layer].beta;
    }
    if (log->layers[layer].keys) {
        logging.mla.indexer.keys = log->layers[layer].keys;
        logging.mla.indexer.pool_gates = log->layers[layer].pool_gates;
    }
    return logging;
}
