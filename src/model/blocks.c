/* Projections of the same rows go into one operation wherever they can, since on a GPU a decode step pays
 * for every operation that it starts. */
#include "model/blocks.h"

#include <math.h>

/* ---- Projections ---- */

projection dense(matrix weight, const void *x, void *out)
{
    return (projection){
        .weight = weight, .x = x, .out = out, .x_stride = weight.n_in, .out_stride = weight.n_out};
}

projection dense_to_f32(matrix weight, const void *x, float *out)
{
    projection p = dense(weight, x, out);
    p.out_is_f32 = true;
    return p;
}

/* Each head's own block of the weight meets the start of that head in x. */
static projection by_head(matrix weight, const void *x, void *out, int32_t n_heads, int32_t x_head_width)
{
    projection p = dense(weight, x, out);
    p.n_groups = n_heads;
    p.x_group_stride = x_head_width;
    p.x_stride = n_heads * x_head_width;
    return p;
}

static void add_part(linear_args *linear, projection part)
{
    INVARIANT(linear->n_parts < MAX_PROJECTIONS);
    linear->parts[linear->n_parts++] = part;
}

static void project(const forward_pass *pass, projection only)
{
    op_linear(pass->ops, &(linear_args){pass->batch.n_rows, 1, {only}});
}

/* The same rows from a later column on. Buffers are null while planning, and stay so. */
static void *from_column(const forward_pass *pass, void *rows, int64_t column)
{
    return rows ? (uint8_t *)rows + column * dtype_bytes(dispatcher_activations(pass->ops)) : NULL;
}

/* ---- Kimi delta attention ---- */

static void project_kda_inputs(const forward_pass *pass, const kda_weights *w)
{
    const kda_buffers *b = &pass->buffers->kda;
    const void *x = pass->buffers->x;
    const matrix qkv[] = {w->q, w->k, w->v};

    linear_args from_x = {.n_rows = pass->batch.n_rows};
    for (int64_t i = 0; i < 3; i++) {
        projection third = dense(qkv[i], x, from_column(pass, b->qkv, i * w->q.n_out));
        third.out_stride = 3 * w->q.n_out;
        add_part(&from_x, third);
    }
    add_part(&from_x, dense(w->forget_a, x, b->forget_low));
    add_part(&from_x, dense(w->gate_a, x, b->gate_low));
    add_part(&from_x, dense_to_f32(w->beta, x, b->beta));
    op_linear(pass->ops, &from_x);

    linear_args from_low_rank = {.n_rows = pass->batch.n_rows};
    add_part(&from_low_rank, dense(w->forget_b, b->forget_low, b->forget));
    add_part(&from_low_rank, dense(w->gate_b, b->gate_low, b->gate));
    op_linear(pass->ops, &from_low_rank);
}

static void run_paused_recurrence(const forward_pass *pass, int32_t layer, kda_args args)
{
    const recurrence_pause *pause = &pass->pause;
    args.batch.seqs = pause->before;
    op_kda(pass->ops, &args);
    for (int32_t i = 0; i < pause->n_seqs; i++)
        state_copy_layer(dispatcher_device(pass->ops), &pass->state, pause->copies[i], layer);

    int64_t n_skipped_heads = (int64_t)pause->first_row * args.n_heads;
    int64_t skipped_bytes = n_skipped_heads * args.head_dim * dtype_bytes(dispatcher_activations(pass->ops));
    args.batch = (batch_view){.n_rows = pause->n_rows,
                              .n_seqs = pause->n_seqs,
                              .max_length = pass->batch.max_length,
                              .seqs = pause->after};
    args.qkv = (const uint8_t *)args.qkv + 3 * skipped_bytes;
    args.forget = (const uint8_t *)args.forget + skipped_bytes;
    args.gate = (const uint8_t *)args.gate + skipped_bytes;
    args.beta += n_skipped_heads;
    args.out = (uint8_t *)args.out + skipped_bytes;
    op_kda(pass->ops, &args);
}

static kda_args recurrence_of(const forward_pass *pass, int32_t layer, const kda_weights *w)
{
    const kda_config *c = &pass->config->kda;
    const kda_buffers *b = &pass->buffers->kda;
    return (kda_args){
        .batch = pass->batch,
        .qkv = b->qkv,
        .forget = b->forget,
        .gate = b->gate,
        .beta = b->beta,
        .out = b->heads_out,
        .taps = w->taps,
        .a_log = w->a_log,
        .dt_bias = w->dt_bias,
        .norm = w->norm,
        .matrices = state_slot_view(&pass->state, layer, STATE_KDA_MATRICES),
        .history = state_slot_view(&pass->state, layer, STATE_KDA_HISTORY),
        .n_heads = c->n_heads,
        .head_dim = c->head_dim,
        .n_taps = c->n_taps,
        .gate_bound = c->gate_bound,
        .norm_eps = pass->config->norm_eps,
        .is_trial = pass->is_trial,
    };
}

void run_kda(const forward_pass *pass, int32_t layer, const kda_weights *w)
{
    kda_args recurrence = recurrence_of(pass, layer, w);
    project_kda_inputs(pass, w);
    if (pass->pause.n_seqs > 0)
        run_paused_recurrence(pass, layer, recurrence);
    else
        op_kda(pass->ops, &recurrence);
    project(pass, dense(w->out, recurrence.out, pass->buffers->output));
}

/* ---- Sparse latent attention ---- */

static rope_view rope_of(const forward_pass *pass, bool interleaved)
{
    return (rope_view){pass->rope_frequencies, pass->config->rope.width, interleaved};
}

static void rotate_heads(const forward_pass *pass, rotate_args heads, bool interleaved)
{
    heads.batch = pass->batch;
    heads.rope = rope_of(pass, interleaved);
    if (heads.rope.width > 0)
        op_rotate(pass->ops, &heads);
}

static void project_latents(const forward_pass *pass, const mla_weights *w, const indexer_weights *indexer)
{
    const mla_buffers *b = &pass->buffers->mla;
    const void *x = pass->buffers->x;
    linear_args from_x = {.n_rows = pass->batch.n_rows};
    add_part(&from_x, dense(w->q_a, x, b->q_latent));
    add_part(&from_x, dense(w->kv_a, x, b->kv));
    if (indexer) {
        add_part(&from_x, dense(indexer->key, x, b->indexer.keys));
        if (pass->config->indexer.pool > 1)
            add_part(&from_x, dense(indexer->pool_gate, x, b->indexer.pool_gates));
        add_part(&from_x, dense_to_f32(indexer->head_weights, x, b->indexer.head_weights));
    }
    op_linear(pass->ops, &from_x);
}

static void store_latents(const forward_pass *pass, int32_t layer, const mla_weights *w)
{
    const mla_config *c = &pass->config->mla;
    store_latent_args latents = {
        .batch = pass->batch,
        .q_latent = pass->buffers->mla.q_latent,
        .kv = pass->buffers->mla.kv,
        .q_norm = w->q_norm,
        .kv_norm = w->kv_norm,
        .cache = state_paged_view(&pass->state, layer, STATE_LATENTS),
        .rope = rope_of(pass, c->rope_interleaved),
        .q_rank = c->q_rank,
        .kv_rank = c->kv_rank,
        .norm_eps = pass->config->norm_eps,
    };
    op_store_latent(pass->ops, &latents);
}

static void store_index_keys(const forward_pass *pass, int32_t layer, const indexer_weights *w)
{
    const indexer_config *c = &pass->config->indexer;
    store_keys_args keys = {
        .batch = pass->batch,
        .keys = pass->buffers->mla.indexer.keys,
        .gates = pass->buffers->mla.indexer.pool_gates,
        .norm = w->norm,
        .norm_bias = w->norm_bias,
        .pool_bias = w->pool_bias,
        .cache = state_paged_view(&pass->state, layer, STATE_INDEX_KEYS),
        .open_pool = state_slot_view(&pass->state, layer, STATE_OPEN_POOL),
        .rope = rope_of(pass, c->rope_interleaved),
        .width = c->head_dim,
        .pool = c->pool,
        .norm_eps = c->norm_eps,
        .is_trial = pass->is_trial,
    };
    op_store_keys(pass->ops, &keys);
}

/* RoPE turns the last channels of an attention head, but the first of an index head. */
static void project_queries(const forward_pass *pass, const mla_weights *w, const indexer_weights *indexer)
{
    const mla_config *c = &pass->config->mla;
    const indexer_config *ic = &pass->config->indexer;
    const mla_buffers *b = &pass->buffers->mla;
    linear_args from_latent = {.n_rows = pass->batch.n_rows};
    add_part(&from_latent, dense(w->q_b, b->q_latent, b->queries));
    if (indexer)
        add_part(&from_latent, dense(indexer->query, b->q_latent, b->indexer.queries));
    op_linear(pass->ops, &from_latent);

    rotate_args heads = {.x = b->queries,
                         .n_heads = c->n_heads,
                         .head_width = c->nope_dim + c->rope_dim,
                         .first_channel = c->nope_dim};
    rotate_args index_heads = {.x = b->indexer.queries, .n_heads = ic->n_heads, .head_width = ic->head_dim};
    rotate_heads(pass, heads, c->rope_interleaved);
    if (indexer)
        rotate_heads(pass, index_heads, ic->rope_interleaved);
}

static void select_positions(const forward_pass *pass, int32_t layer)
{
    const indexer_config *c = &pass->config->indexer;
    const workspace *b = pass->buffers;
    select_args selection = {
        .batch = pass->batch,
        .queries = b->mla.indexer.queries,
        .weights = b->mla.indexer.head_weights,
        .cache = state_paged_view(&pass->state, layer, STATE_INDEX_KEYS),
        .positions = b->selected,
        .counts = b->n_selected,
        .n_heads = c->n_heads,
        .width = c->head_dim,
        .pool = c->pool,
        .top_k = c->top_k,
        .max_selected = b->max_selected,
    };
    op_select(pass->ops, &selection);
}

/* Keys and values are never expanded: a query moves into the latent space, and its result out of it. */
static void attend_absorbed(const forward_pass *pass, int32_t layer, const mla_weights *w)
{
    const mla_config *c = &pass->config->mla;
    const mla_buffers *b = &pass->buffers->mla;
    int32_t head_width = c->nope_dim + c->rope_dim;
    attend_args attention = {
        .batch = pass->batch,
        .q_latent = b->absorbed,
        .q_rope = from_column(pass, b->queries, c->nope_dim),
        .out = b->attended,
        .cache = state_paged_view(&pass->state, layer, STATE_LATENTS),
        .positions = pass->buffers->selected,
        .counts = pass->buffers->n_selected,
        .max_selected = pass->buffers->max_selected,
        .n_heads = c->n_heads,
        .kv_rank = c->kv_rank,
        .rope_width = c->rope_dim,
        .q_rope_stride = head_width,
        .scale = 1.0F / sqrtf((float)head_width),
    };
    project(pass, by_head(w->k_up, b->queries, b->absorbed, c->n_heads, head_width));
    op_attend(pass->ops, &attention);
    project(pass, by_head(w->v_up, b->attended, b->heads_out, c->n_heads, c->kv_rank));
}

static void attend_from_latents(const forward_pass *pass, int32_t layer, const mla_weights *w,
                                const indexer_weights *indexer)
{
    project_queries(pass, w, indexer);
    if (indexer)
        select_positions(pass, layer);
    attend_absorbed(pass, layer, w);
    project(pass, dense(w->out, pass->buffers->mla.heads_out, pass->buffers->output));
}

void run_sparse_mla(const forward_pass *pass, int32_t layer, const mla_weights *w,
                    const indexer_weights *indexer)
{
    project_latents(pass, w, indexer);
    store_latents(pass, layer, w);
    if (indexer)
        store_index_keys(pass, layer, indexer);
    attend_from_latents(pass, layer, w, indexer);
}

void cache_sparse_mla(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    project_latents(pass, &w->mla, &w->indexer);
    store_latents(pass, layer, &w->mla);
    store_index_keys(pass, layer, &w->indexer);
}

/* Storing a latent again does no harm, and is what normalises the query's. A key would join its pool twice.
 */
void attend_sparse_mla(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    project_latents(pass, &w->mla, &w->indexer);
    store_latents(pass, layer, &w->mla);
    attend_from_latents(pass, layer, &w->mla, &w->indexer);
}

void replay_mixer(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    if (pass->config->layers[layer].mixer == MIXER_KDA) {
        kda_args recurrence = recurrence_of(pass, layer, &w->kda);
        recurrence.out = NULL;
        op_kda(pass->ops, &recurrence);
    } else if (config_has_pools(pass->config, layer)) {
        store_index_keys(pass, layer, &w->indexer);
    }
}

/* ---- Grouped-query attention ---- */

static void project_gqa_inputs(const forward_pass *pass, const gqa_weights *w)
{
    const gqa_buffers *b = &pass->buffers->gqa;
    const void *x = pass->buffers->x;
    projection keys = dense(w->k, x, b->kv), values = dense(w->v, x, from_column(pass, b->kv, w->k.n_out));
    keys.out_stride = values.out_stride = 2 * w->k.n_out;
    op_linear(pass->ops, &(linear_args){pass->batch.n_rows, 3, {dense(w->q, x, b->queries), keys, values}});
}

void run_gqa(const forward_pass *pass, int32_t layer, const gqa_weights *w)
{
    const gqa_config *c = &pass->config->gqa;
    const gqa_buffers *b = &pass->buffers->gqa;
    store_kv_args heads = {
        .batch = pass->batch,
        .queries = b->queries,
        .kv = b->kv,
        .q_norm = w->q_norm,
        .k_norm = w->k_norm,
        .cache = state_paged_view(&pass->state, layer, STATE_KEYS_VALUES),
        .rope = rope_of(pass, false),
        .n_heads = c->n_heads,
        .n_kv_heads = c->n_kv_heads,
        .norm_eps = pass->config->norm_eps,
    };
    gqa_args attention = {
        .batch = pass->batch,
        .queries = b->queries,
        .out = b->heads_out,
        .cache = heads.cache,
        .n_heads = c->n_heads,
        .n_kv_heads = c->n_kv_heads,
        .head_dim = c->head_dim,
        .scale = 1.0F / sqrtf((float)c->head_dim),
    };
    project_gqa_inputs(pass, w);
    op_store_kv(pass->ops, &heads);
    op_gqa(pass->ops, &attention);
    project(pass, dense(w->out, b->heads_out, pass->buffers->output));
}

/* ---- Feed-forward ---- */

void run_mlp(const forward_pass *pass, const mlp_weights *w)
{
    mlp_args mlp = {
        .n_rows = pass->batch.n_rows,
        .x = pass->buffers->x,
        .out = pass->buffers->output,
        .gate = w->gate,
        .up = w->up,
        .down = w->down,
        .limit = pass->config->swiglu_limit,
    };
    op_mlp(pass->ops, &mlp);
}
