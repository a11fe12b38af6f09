/* Multi-head latent attention (MLA) with DeepSeek sparse attention (DSA). The KV cache holds one compressed
 * latent per token, shared by all heads. An indexer with its own small key cache selects the top-k tokens for
 * each query, and attention reads only those. A layer without an indexer reuses the last selection. */
#include "model/layers/parallel_attention.h"
#include "model/layers/token_split.h"

#include <math.h>

static int32_t local_heads(const model_config *config)
{
    return config_local_heads(config, SPLIT_MLA).count;
}

static bool is_partial(const model_config *config)
{
    return config->parallel.is_split[SPLIT_MLA];
}

/* ---- Tensors, buffers and state ---- */

static void list_indexer_tensors(tensor_scope scope)
{
    const checkpoint_config *model = &scope.config->checkpoint;
    const indexer_config *c = &model->indexer;
    int64_t hidden = model->hidden_size;
    int64_t q_rank = model->mla.q_rank;
    int64_t dim = c->head_dim;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"self_attn.indexer.wq_b.weight",         {c->n_heads * dim, q_rank}, KEEP_MATRIX, IN_LAYER(indexer.query),        REPLICATED, FP8_SOME,  DUMMY_UNIT},
        {"self_attn.indexer.wk.weight",           {dim, hidden},              KEEP_MATRIX, IN_LAYER(indexer.key),          REPLICATED, FP8_SOME,  DUMMY_UNIT},
        {"self_attn.indexer.weights_proj.weight", {c->n_heads, hidden},       KEEP_MATRIX, IN_LAYER(indexer.head_weights), REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"self_attn.indexer.k_norm.weight",       {dim},                      KEEP_FLOATS, IN_LAYER(indexer.norm),         REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"self_attn.indexer.k_norm.bias",         {dim},                      KEEP_FLOATS, IN_LAYER(indexer.norm_bias),    REPLICATED, FP8_NEVER, {0, 0.1F}},
    };
    const tensor_rule pool_rules[] = {
        {"self_attn.indexer.index_kpool_compress_gate", {dim, hidden},  KEEP_MATRIX, IN_LAYER(indexer.pool_gate), REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"self_attn.indexer.index_kpool_compress_ape",  {c->pool, dim}, KEEP_FLOATS, IN_LAYER(indexer.pool_bias), REPLICATED, FP8_NEVER, DUMMY_UNIT},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_NONE, rules, COUNT_OF(rules));
    if (c->has_pool_weights)
        tensors_add(scope, SPLIT_NONE, pool_rules, COUNT_OF(pool_rules));
}

static void list_tensors(tensor_scope scope)
{
    const mla_config *c = &scope.config->checkpoint.mla;
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t latent = c->kv_rank + c->rope_dim;
    int64_t q_all = (int64_t)c->n_heads * (c->nope_dim + c->rope_dim);
    int64_t kv_all = (int64_t)c->n_heads * (c->nope_dim + c->v_dim);
    int64_t v_all = (int64_t)c->n_heads * c->v_dim;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"self_attn.q_a_proj.weight",           {c->q_rank, hidden},  KEEP_MATRIX, IN_LAYER(mla.q_a),     REPLICATED, FP8_ALL,   DUMMY_UNIT},
        {"self_attn.kv_a_proj_with_mqa.weight", {latent, hidden},     KEEP_MATRIX, IN_LAYER(mla.kv_a),    REPLICATED, FP8_ALL,   DUMMY_UNIT},
        {"self_attn.q_a_layernorm.weight",      {c->q_rank},          KEEP_FLOATS, IN_LAYER(mla.q_norm),  REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"self_attn.kv_a_layernorm.weight",     {c->kv_rank},         KEEP_FLOATS, IN_LAYER(mla.kv_norm), REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"self_attn.q_b_proj.weight",           {q_all, c->q_rank},   KEEP_MATRIX, IN_LAYER(mla.q_b),     BY_ROWS,    FP8_ALL,   DUMMY_UNIT},
        {"self_attn.kv_b_proj.weight",          {kv_all, c->kv_rank}, KEEP_K_UP,   IN_LAYER(mla.k_up),    BY_ROWS,    FP8_SOME,  {0, 0.7F}},
        {"self_attn.kv_b_proj.weight",          {kv_all, c->kv_rank}, KEEP_V_UP,   IN_LAYER(mla.v_up),    BY_ROWS,    FP8_SOME,  DUMMY_UNIT},
        {"self_attn.o_proj.weight",             {hidden, v_all},      KEEP_MATRIX, IN_LAYER(mla.out),     BY_COLUMNS, FP8_ALL,   DUMMY_SMALL},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_MLA, rules, COUNT_OF(rules));
    if (config_layer(scope.config, scope.layer).has_indexer)
        list_indexer_tensors(scope);
}

static void lay_out_index_inputs(indexer_inputs *inputs, token_allocator *memory, const indexer_config *c)
{
    inputs->keys = token_alloc(memory, c->head_dim);
    inputs->pool_gates = c->pool > 1 ? token_alloc(memory, c->head_dim) : NULL;
}

static void lay_out(workspace *w, token_allocator *memory, const model_config *config)
{
    const mla_config *c = &config->checkpoint.mla;
    const indexer_config *indexer = &config->checkpoint.indexer;
    int64_t n_heads = local_heads(config);
    mla_buffers *b = &w->mla;
    b->q_latent = token_alloc(memory, c->q_rank);
    b->kv = token_alloc(memory, c->kv_rank + c->rope_dim);
    b->queries = token_alloc(memory, n_heads * (c->nope_dim + c->rope_dim));
    token_allocator same_memory = *memory;
    b->heads_out = token_alloc(&same_memory, n_heads * c->v_dim);
    b->absorbed = token_alloc(memory, n_heads * MAX(c->kv_rank, c->v_dim));
    b->attended = token_alloc(memory, n_heads * c->kv_rank);
    lay_out_index_inputs(&b->index_inputs, memory, indexer);
    b->index_weights = token_alloc_floats(memory, indexer->n_heads);
    b->index_queries = token_alloc(memory, (int64_t)indexer->n_heads * indexer->head_dim);
    parallel_attention_lay_out(b, memory, config);
}

/* The only state in a slot is the incomplete pool of keys. Rejected tokens in the KV cache need no undoing,
 * because later tokens overwrite them. */
static void lay_out_log(verify_log *log, token_allocator *memory, const model_config *config, int32_t layer)
{
    if (config_has_pools(config, layer))
        lay_out_index_inputs(&log->layers[layer].indexer, memory, &config->checkpoint.indexer);
}

static void describe_state(layer_shape *shape, const model_config *config, int32_t layer)
{
    const checkpoint_config *c = &config->checkpoint;
    shape->latent_width = c->mla.kv_rank;
    shape->rope_width = c->mla.rope_dim;
    shape->shard = config_kv_shard(config);
    if (config_layer(config, layer).has_indexer) {
        shape->index_width = c->indexer.head_dim;
        shape->index_pool = c->indexer.pool;
    }
}

/* ---- Filling the KV cache. `indexer` is null where the layer does not run one. ---- */

static const indexer_inputs *index_inputs_of(const forward_pass *pass, int32_t layer)
{
    bool is_logged = block_works_in_log(pass) && config_has_pools(pass->config, layer);
    return is_logged ? &pass->log->layers[layer].indexer : &pass->buffers->mla.index_inputs;
}

static void project_latents(const forward_pass *pass, int32_t layer, const mla_weights *w,
                            const indexer_weights *indexer)
{
    const mla_buffers *b = &pass->buffers->mla;
    const void *x = pass->buffers->x;
    linear_args from_x = {.n_tokens = pass->batch.n_tokens};
    linear_add(&from_x, projection_of(w->q_a, x, b->q_latent));
    linear_add(&from_x, projection_of(w->kv_a, x, b->kv));
    if (indexer) {
        const indexer_inputs *inputs = index_inputs_of(pass, layer);
        linear_add(&from_x, projection_of(indexer->key, x, inputs->keys));
        if (pass->config->checkpoint.indexer.pool > 1)
            linear_add(&from_x, projection_of(indexer->pool_gate, x, inputs->pool_gates));
        linear_add(&from_x, projection_to_f32(indexer->head_weights, x, b->index_weights));
    }
    op_linear(pass->ops, &from_x);
}

/* Normalises both latents, and writes that of the keys and values to the KV cache. */
static void store_latents(const forward_pass *pass, int32_t layer, const mla_weights *w)
{
    const mla_config *c = &pass->config->checkpoint.mla;
    store_latent_args latents = {
        .batch = pass->batch,
        .q_latent = pass->buffers->mla.q_latent,
        .kv = pass->buffers->mla.kv,
        .q_norm = w->q_norm,
        .kv_norm = w->kv_norm,
        .cache = state_paged_view(&pass->state, layer, STATE_LATENTS),
        .rope = block_rope(pass, c->rope_interleaved),
        .q_rank = c->q_rank,
        .kv_rank = c->kv_rank,
        .norm_eps = pass->config->checkpoint.norm_eps,
        .shard = config_kv_shard(pass->config),
    };
    op_store_latent(pass->ops, &latents);
}

/* Verified tokens must leave the incomplete pool in the slot alone, while prefill chunks update it. */
static void store_keys_of_verify_step(const forward_pass *pass, int32_t layer, store_keys_args args)
{
    args.batch = pass->verified;
    args.skips_state_update = true;
    op_store_keys(pass->ops, &args);
    if (pass->updating.n_tokens == 0)
        return;

    const indexer_inputs *log = &pass->log->layers[layer].indexer;
    int64_t token_bytes = (int64_t)args.width * dtype_bytes(dispatcher_activations(pass->ops));
    block_save_to_log(pass, log->keys, args.keys, token_bytes);
    block_save_to_log(pass, log->pool_gates, args.gates, token_bytes);
    args.batch = pass->updating;
    args.skips_state_update = false;
    args.keys = (const uint8_t *)args.keys + pass->verified.n_tokens * token_bytes;
    args.gates = (const uint8_t *)args.gates + pass->verified.n_tokens * token_bytes;
    op_store_keys(pass->ops, &args);
}

static void store_index_keys(const forward_pass *pass, int32_t layer, const indexer_weights *w)
{
    const indexer_config *c = &pass->config->checkpoint.indexer;
    const indexer_inputs *inputs = index_inputs_of(pass, layer);
    store_keys_args keys = {
        .batch = pass->batch,
        .keys = inputs->keys,
        .gates = inputs->pool_gates,
        .norm = w->norm,
        .norm_bias = w->norm_bias,
        .pool_bias = w->pool_bias,
        .cache = state_paged_view(&pass->state, layer, STATE_INDEX_KEYS),
        .kpool_tail = state_slot_view(&pass->state, layer, STATE_KPOOL_TAIL),
        .rope = block_rope(pass, c->rope_interleaved),
        .width = c->head_dim,
        .pool = c->pool,
        .norm_eps = c->norm_eps,
        .shard = config_kv_shard(pass->config),
    };
    if (pass->verified.n_tokens > 0 && config_has_pools(pass->config, layer))
        store_keys_of_verify_step(pass, layer, keys);
    else
        op_store_keys(pass->ops, &keys);
}

/* ---- Attention ---- */

static void apply_rope(const forward_pass *pass, rotate_args heads, bool interleaved)
{
    heads.rope = block_rope(pass, interleaved);
    if (heads.rope.width > 0)
        op_rotate(pass->ops, &heads);
}

/* RoPE applies to the last channels of an attention head, but to the first channels of an indexer head. */
static void project_queries(const forward_pass *pass, const mla_weights *w, const indexer_weights *indexer)
{
    const mla_config *c = &pass->config->checkpoint.mla;
    const indexer_config *ic = &pass->config->checkpoint.indexer;
    const mla_buffers *b = &pass->buffers->mla;
    token_range indexed = parallel_attention_indexed_tokens(pass);
    bool indexes_all = indexed.count == pass->batch.n_tokens;
    linear_args from_latent = {.n_tokens = pass->batch.n_tokens};
    linear_add(&from_latent, projection_of(w->q_b, b->q_latent, b->queries));
    if (indexer && indexes_all)
        linear_add(&from_latent, projection_of(indexer->query, b->q_latent, b->index_queries));
    op_linear(pass->ops, &from_latent);
    if (indexer && !indexes_all) {
        const void *latents = block_row(b->q_latent, indexed.first, block_bytes(pass, c->q_rank));
        op_linear(pass->ops,
                  &(linear_args){.n_tokens = indexed.count,
                                 .n_parts = 1,
                                 .parts = {projection_of(indexer->query, latents, b->index_queries)}});
    }

    rotate_args heads = {.batch = pass->batch,
                         .x = b->queries,
                         .n_heads = local_heads(pass->config),
                         .head_width = c->nope_dim + c->rope_dim,
                         .first_channel = c->nope_dim};
    rotate_args index_heads = {.batch = indexes_all ? pass->batch : batch_slice(pass->batch, indexed),
                               .x = b->index_queries,
                               .n_heads = ic->n_heads,
                               .head_width = ic->head_dim};
    apply_rope(pass, heads, c->rope_interleaved);
    if (indexer)
        apply_rope(pass, index_heads, ic->rope_interleaved);
}

/* The `select` operation computes the indexer's logits and their top k. */
static void select_top_k(const forward_pass *pass, int32_t layer)
{
    const indexer_config *c = &pass->config->checkpoint.indexer;
    const workspace *b = pass->buffers;
    select_args selection = {
        .batch = pass->batch,
        .queries = b->mla.index_queries,
        .weights = b->mla.index_weights,
        .cache = state_paged_view(&pass->state, layer, STATE_INDEX_KEYS),
        .positions = b->selected,
        .counts = b->n_selected,
        .n_heads = c->n_heads,
        .width = c->head_dim,
        .pool = c->pool,
        .top_k = c->top_k,
        .max_selected = b->max_selected,
    };
    parallel_attention_select(pass, selection);
}

/* A batched GEMM: each head's block of the weight multiplies the first channels of that head in x. */
static projection per_head(matrix weight, const void *x, void *out, int32_t n_heads, int32_t x_head_width)
{
    projection p = projection_of(weight, x, out);
    p.n_groups = n_heads;
    p.x_group_stride = x_head_width;
    p.x_stride = n_heads * x_head_width;
    return p;
}

/* Keys and values are never expanded. kv_b_proj is absorbed: its key half moves each query into the latent
 * space, and its value half moves the result back out. */
static void attend_absorbed(const forward_pass *pass, int32_t layer, const mla_weights *w)
{
    const mla_config *c = &pass->config->checkpoint.mla;
    const mla_buffers *b = &pass->buffers->mla;
    int32_t n_heads = local_heads(pass->config);
    int32_t head_width = c->nope_dim + c->rope_dim;
    attend_args attention = {
        .batch = pass->batch,
        .q_latent = b->absorbed,
        .q_rope = block_column(pass, b->queries, c->nope_dim),
        .out = b->attended,
        .cache = state_paged_view(&pass->state, layer, STATE_LATENTS),
        .positions = pass->buffers->selected,
        .counts = pass->buffers->n_selected,
        .max_selected = pass->buffers->max_selected,
        .n_heads = n_heads,
        .kv_rank = c->kv_rank,
        .rope_width = c->rope_dim,
        .q_rope_stride = head_width,
        .scale = 1.0F / sqrtf((float)head_width),
    };
    block_project(pass, per_head(w->k_up, b->queries, b->absorbed, n_heads, head_width));
    parallel_attention_attend(pass, attention);
    block_project(pass, per_head(w->v_up, b->attended, b->heads_out, n_heads, c->kv_rank));
}

static void project_and_select(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    parallel_attention_prepare_select(pass);
    project_queries(pass, &w->mla, &w->indexer);
    select_top_k(pass, layer);
}

/* ---- The forward pass. Attention reads each token's selection, so only the indexer needs the sequences.
 * ---- */

static bool has_indexer(const model_config *config, int32_t layer)
{
    return config_layer(config, layer).has_indexer;
}

static void begin_without_indexer(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    project_latents(pass, layer, &w->mla, NULL);
    store_latents(pass, layer, &w->mla);
    project_queries(pass, &w->mla, NULL);
}

static void begin_with_indexer(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    project_latents(pass, layer, &w->mla, &w->indexer);
    store_latents(pass, layer, &w->mla);
}

static void begin(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    (has_indexer(pass->config, layer) ? begin_with_indexer : begin_without_indexer)(pass, layer, w);
}

static void run_sequences(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    store_index_keys(pass, layer, &w->indexer);
    project_and_select(pass, layer, w);
}

static void attend(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    attend_absorbed(pass, layer, &w->mla);
}

static void end(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    (void)layer;
    block_project(pass, projection_of(w->mla.out, pass->buffers->mla.heads_out, pass->buffers->output));
}

static void commit(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    if (config_has_pools(pass->config, layer))
        store_index_keys(pass, layer, &w->indexer);
}

/* ---- The MTP layer, which always has an indexer ---- */

void mla_forward(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    begin_with_indexer(pass, layer, w);
    run_sequences(pass, layer, w);
    attend(pass, layer, w);
    end(pass, layer, w);
}

void mla_store(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    begin_with_indexer(pass, layer, w);
    store_index_keys(pass, layer, &w->indexer);
}

/* The latent is stored again, which is harmless and also normalises the query's latent. The indexer's key is
 * not, because it would be added to its pool twice. */
void mla_attend_stored(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    begin_with_indexer(pass, layer, w);
    project_and_select(pass, layer, w);
    attend(pass, layer, w);
    end(pass, layer, w);
}

void mla_reuse_selection(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    begin_without_indexer(pass, layer, w);
    attend(pass, layer, w);
    end(pass, layer, w);
}

const layer_block MLA_BLOCK = {
    .list_tensors = list_tensors,
    .lay_out = lay_out,
    .is_partial = is_partial,
    .begin = begin,
    .run_sequences = run_sequences,
    .attend = attend,
    .end = end,
    .reads_sequences = has_indexer,
    .describe_state = describe_state,
    .lay_out_log = lay_out_log,
    .commit = commit,
};
