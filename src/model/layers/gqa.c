/* Grouped-query attention (GQA) with RoPE, over a paged KV cache. */
#include "model/layers/block.h"

#include <math.h>

static bool is_partial(const model_config *config)
{
    return config->parallel.is_split[SPLIT_GQA];
}

static void list_tensors(tensor_scope scope)
{
    const gqa_config *c = &scope.config->checkpoint.gqa;
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t q_all = (int64_t)c->n_heads * c->head_dim;
    int64_t kv_all = (int64_t)c->n_kv_heads * c->head_dim;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"self_attn.q_proj.weight", {q_all, hidden},  KEEP_MATRIX, IN_LAYER(gqa.q),      BY_ROWS,     FP8_ALL,   DUMMY_UNIT},
        {"self_attn.k_proj.weight", {kv_all, hidden}, KEEP_MATRIX, IN_LAYER(gqa.k),      BY_KV_HEADS, FP8_ALL,   DUMMY_UNIT},
        {"self_attn.v_proj.weight", {kv_all, hidden}, KEEP_MATRIX, IN_LAYER(gqa.v),      BY_KV_HEADS, FP8_ALL,   DUMMY_UNIT},
        {"self_attn.o_proj.weight", {hidden, q_all},  KEEP_MATRIX, IN_LAYER(gqa.out),    BY_COLUMNS,  FP8_ALL,   DUMMY_SMALL},
    };
    const tensor_rule norm_rules[] = {
        {"self_attn.q_norm.weight", {c->head_dim},    KEEP_FLOATS, IN_LAYER(gqa.q_norm), REPLICATED,  FP8_NEVER, DUMMY_NORM},
        {"self_attn.k_norm.weight", {c->head_dim},    KEEP_FLOATS, IN_LAYER(gqa.k_norm), REPLICATED,  FP8_NEVER, DUMMY_NORM},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_GQA, rules, COUNT_OF(rules));
    if (c->has_norms)
        tensors_add(scope, SPLIT_NONE, norm_rules, COUNT_OF(norm_rules));
}

static void lay_out(workspace *w, token_allocator *memory, const model_config *config)
{
    int64_t head_dim = config->checkpoint.gqa.head_dim;
    int64_t q_width = config_local_heads(config, SPLIT_GQA).count * head_dim;
    w->gqa.queries = token_alloc(memory, q_width);
    w->gqa.heads_out = token_alloc(memory, q_width);
    w->gqa.kv = token_alloc(memory, 2 * head_dim * config_local_kv_heads(config).count);
}

static void describe_state(layer_shape *shape, const model_config *config, int32_t layer)
{
    (void)layer;
    shape->heads = config_local_kv_heads(config);
    shape->kv_width = 2 * shape->heads.count * config->checkpoint.gqa.head_dim;
}

static linear_args project_kv(const forward_pass *pass, const gqa_weights *w, void *kv)
{
    projection keys = projection_of(w->k, pass->buffers->x, kv);
    projection values = projection_of(w->v, pass->buffers->x, block_column(pass, kv, w->k.n_out));
    keys.out_stride = 2 * w->k.n_out;
    values.out_stride = keys.out_stride;
    return (linear_args){.n_tokens = pass->batch.n_tokens, .n_parts = 2, .parts = {keys, values}};
}

void gqa_project_kv(const forward_pass *pass, const gqa_weights *w, void *kv)
{
    const linear_args linear = project_kv(pass, w, kv);
    op_linear(pass->ops, &linear);
}

void gqa_project_qkv(const forward_pass *pass, const gqa_weights *w)
{
    const gqa_buffers *b = &pass->buffers->gqa;
    const linear_args kv = project_kv(pass, w, b->kv);
    op_linear(pass->ops, &(linear_args){.n_tokens = kv.n_tokens,
                                        .n_parts = 3,
                                        .parts = {projection_of(w->q, pass->buffers->x, b->queries),
                                                  kv.parts[0], kv.parts[1]}});
}

static void begin(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    const checkpoint_config *c = &pass->config->checkpoint;
    const gqa_buffers *b = &pass->buffers->gqa;
    store_kv_args heads = {
        .batch = pass->batch,
        .queries = b->queries,
        .kv = b->kv,
        .q_norm = w->gqa.q_norm,
        .k_norm = w->gqa.k_norm,
        .cache = state_paged_view(&pass->state, layer, STATE_KEYS_VALUES),
        .rope = block_rope(pass, false),
        .n_heads = config_local_heads(pass->config, SPLIT_GQA).count,
        .n_kv_heads = config_local_kv_heads(pass->config).count,
        .norm_eps = c->norm_eps,
    };
    gqa_project_qkv(pass, &w->gqa);
    op_store_kv(pass->ops, &heads);
}

static void run_sequences(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    (void)w;
    int32_t head_dim = pass->config->checkpoint.gqa.head_dim;
    gqa_args attention = {
        .batch = pass->batch,
        .queries = pass->buffers->gqa.queries,
        .out = pass->buffers->gqa.heads_out,
        .cache = state_paged_view(&pass->state, layer, STATE_KEYS_VALUES),
        .n_heads = config_local_heads(pass->config, SPLIT_GQA).count,
        .n_kv_heads = config_local_kv_heads(pass->config).count,
        .head_dim = head_dim,
        .scale = 1.0F / sqrtf((float)head_dim),
    };
    op_gqa(pass->ops, &attention);
}

static void end(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    (void)layer;
    block_project(pass, projection_of(w->gqa.out, pass->buffers->gqa.heads_out, pass->buffers->output));
}

const layer_block GQA_BLOCK = {
    .list_tensors = list_tensors,
    .lay_out = lay_out,
    .is_partial = is_partial,
    .begin = begin,
    .run_sequences = run_sequences,
    .end = end,
    .describe_state = describe_state,
};
