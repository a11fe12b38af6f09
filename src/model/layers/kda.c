/* Kimi delta attention (KDA), a gated linear attention. It has no KV cache. Each sequence's slot holds one
 * matrix per head, the recurrent state, and the last few inputs of a short causal convolution. */
#include "model/layers/block.h"

static int32_t local_heads(const model_config *config)
{
    return config_local_heads(config, SPLIT_KDA).count;
}

static bool is_partial(const model_config *config)
{
    return config->parallel.is_split[SPLIT_KDA];
}

/* ---- Tensors, buffers and state ---- */

static void list_tensors(tensor_scope scope)
{
    const kda_config *c = &scope.config->checkpoint.kda;
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t dim = c->head_dim;
    int64_t all = c->n_heads * dim;
    int64_t conv = c->conv_kernel_size;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"self_attn.q_proj.weight",   {all, hidden},        KEEP_MATRIX,      IN_LAYER(kda.q),           BY_ROWS,    FP8_ASKED, DUMMY_UNIT},
        {"self_attn.k_proj.weight",   {all, hidden},        KEEP_MATRIX,      IN_LAYER(kda.k),           BY_ROWS,    FP8_ASKED, DUMMY_UNIT},
        {"self_attn.v_proj.weight",   {all, hidden},        KEEP_MATRIX,      IN_LAYER(kda.v),           BY_ROWS,    FP8_ASKED, DUMMY_UNIT},
        {"self_attn.f_a_proj.weight", {dim, hidden},        KEEP_MATRIX,      IN_LAYER(kda.forget_a),    REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"self_attn.g_a_proj.weight", {dim, hidden},        KEEP_MATRIX,      IN_LAYER(kda.gate_a),      REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"self_attn.b_proj.weight",   {c->n_heads, hidden}, KEEP_MATRIX,      IN_LAYER(kda.beta),        BY_ROWS,    FP8_NEVER, DUMMY_UNIT},
        {"self_attn.f_b_proj.weight", {all, dim},           KEEP_MATRIX,      IN_LAYER(kda.forget_b),    BY_ROWS,    FP8_NEVER, DUMMY_UNIT},
        {"self_attn.g_b_proj.weight", {all, dim},           KEEP_MATRIX,      IN_LAYER(kda.gate_b),      BY_ROWS,    FP8_NEVER, DUMMY_UNIT},
        {"self_attn.#_conv1d.weight", {all, 1, conv},       KEEP_CONV_WEIGHT, IN_LAYER(kda.conv_weight), BY_ROWS,    FP8_NEVER, {0, 0.8F}},
        {"self_attn.A_log",           {c->n_heads},         KEEP_FLOATS,      IN_LAYER(kda.a_log),       BY_ROWS,    FP8_NEVER, {0, 0.4F}},
        {"self_attn.dt_bias",         {all},                KEEP_FLOATS,      IN_LAYER(kda.dt_bias),     BY_ROWS,    FP8_NEVER, {-3, 3}},
        {"self_attn.o_norm.weight",   {dim},                KEEP_FLOATS,      IN_LAYER(kda.norm),        REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"self_attn.o_proj.weight",   {hidden, all},        KEEP_MATRIX,      IN_LAYER(kda.out),         BY_COLUMNS, FP8_ASKED, DUMMY_SMALL},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_KDA, rules, COUNT_OF(rules));
}

static void lay_out_inputs(kda_inputs *inputs, token_allocator *memory, const model_config *config)
{
    int64_t n_channels = (int64_t)local_heads(config) * config->checkpoint.kda.head_dim;
    inputs->qkv = token_alloc(memory, 3 * n_channels);
    inputs->forget = token_alloc(memory, n_channels);
    inputs->beta = token_alloc_floats(memory, local_heads(config));
}

static void lay_out(workspace *w, token_allocator *memory, const model_config *config)
{
    int64_t head_dim = config->checkpoint.kda.head_dim;
    lay_out_inputs(&w->kda.inputs, memory, config);
    w->kda.forget_low = token_alloc(memory, head_dim);
    w->kda.gate_low = token_alloc(memory, head_dim);
    w->kda.gate = token_alloc(memory, local_heads(config) * head_dim);
    w->kda.heads_out = token_alloc(memory, local_heads(config) * head_dim);
}

static void lay_out_log(verify_log *log, token_allocator *memory, const model_config *config, int32_t layer)
{
    lay_out_inputs(&log->layers[layer].kda, memory, config);
}

static void describe_state(layer_shape *shape, const model_config *config, int32_t layer)
{
    (void)layer;
    shape->heads = config_local_heads(config, SPLIT_KDA);
    shape->kda_heads = shape->heads.count;
    shape->kda_head_dim = config->checkpoint.kda.head_dim;
    shape->kda_taps = config->checkpoint.kda.conv_kernel_size;
}

/* ---- The forward pass ---- */

static const kda_inputs *inputs_of(const forward_pass *pass, int32_t layer)
{
    return block_works_in_log(pass) ? &pass->log->layers[layer].kda : &pass->buffers->kda.inputs;
}

static void project_inputs(const forward_pass *pass, const kda_inputs *inputs, const kda_weights *w)
{
    const kda_buffers *b = &pass->buffers->kda;
    const void *x = pass->buffers->x;
    const matrix qkv[] = {w->q, w->k, w->v};

    linear_args from_x = {.n_tokens = pass->batch.n_tokens};
    for (int64_t i = 0; i < 3; i++) {
        projection third = projection_of(qkv[i], x, block_column(pass, inputs->qkv, i * w->q.n_out));
        third.out_stride = 3 * w->q.n_out;
        linear_add(&from_x, third);
    }
    linear_add(&from_x, projection_of(w->forget_a, x, b->forget_low));
    linear_add(&from_x, projection_of(w->gate_a, x, b->gate_low));
    linear_add(&from_x, projection_to_f32(w->beta, x, inputs->beta));
    op_linear(pass->ops, &from_x);

    linear_args from_low_rank = {.n_tokens = pass->batch.n_tokens};
    linear_add(&from_low_rank, projection_of(w->forget_b, b->forget_low, inputs->forget));
    linear_add(&from_low_rank, projection_of(w->gate_b, b->gate_low, b->gate));
    op_linear(pass->ops, &from_low_rank);
}

static kda_args recurrence_of(const forward_pass *pass, int32_t layer, const kda_weights *w)
{
    const kda_config *c = &pass->config->checkpoint.kda;
    const kda_inputs *inputs = inputs_of(pass, layer);
    return (kda_args){
        .batch = pass->updating,
        .qkv = inputs->qkv,
        .forget = inputs->forget,
        .gate = pass->buffers->kda.gate,
        .beta = inputs->beta,
        .out = pass->buffers->kda.heads_out,
        .conv_weight = w->conv_weight,
        .a_log = w->a_log,
        .dt_bias = w->dt_bias,
        .norm = w->norm,
        .recurrent_state = state_slot_view(&pass->state, layer, STATE_KDA_RECURRENT),
        .conv_state = state_slot_view(&pass->state, layer, STATE_KDA_CONV),
        .n_heads = local_heads(pass->config),
        .head_dim = c->head_dim,
        .conv_kernel_size = c->conv_kernel_size,
        .gate_bound = c->gate_bound,
        .norm_eps = pass->config->checkpoint.norm_eps,

    };
}

/* The same arguments for a batch that starts at a later token. Pointers are null only in the dry run, which
 * has no such batch. */
static kda_args skip_tokens(const forward_pass *pass, kda_args args, int32_t n_tokens)
{
    int64_t n_skipped_heads = (int64_t)n_tokens * args.n_heads;
    int64_t skipped_bytes = n_skipped_heads * args.head_dim * dtype_bytes(dispatcher_activations(pass->ops));
    args.qkv = (const uint8_t *)args.qkv + 3 * skipped_bytes;
    args.forget = (const uint8_t *)args.forget + skipped_bytes;
    args.gate = (const uint8_t *)args.gate + skipped_bytes;
    args.beta += n_skipped_heads;
    args.out = (uint8_t *)args.out + skipped_bytes;
    return args;
}

static void save_to_log(const forward_pass *pass, int32_t layer, const kda_args *args)
{
    const kda_inputs *log = &pass->log->layers[layer].kda;
    int64_t channel_bytes =
        (int64_t)args->n_heads * args->head_dim * dtype_bytes(dispatcher_activations(pass->ops));
    block_save_to_log(pass, log->qkv, args->qkv, 3 * channel_bytes);
    block_save_to_log(pass, log->forget, args->forget, channel_bytes);
    block_save_to_log(pass, log->beta, args->beta, args->n_heads * (int64_t)sizeof *args->beta);
}

/* Runs the recurrence up to the snapshot points, copies the state for the prefix cache, and runs the rest. */
static void run_with_snapshots(const forward_pass *pass, int32_t layer, kda_args args)
{
    const mid_chunk_snapshot *snapshot = &pass->snapshot;
    args.batch.seqs = snapshot->before;
    op_kda(pass->ops, &args);
    for (int32_t i = 0; i < snapshot->n_seqs; i++)
        state_copy_layer(dispatcher_device(pass->ops), &pass->state, snapshot->copies[i], layer);

    args = skip_tokens(pass, args, snapshot->first_row);
    args.batch = (batch_view){.n_tokens = snapshot->n_tokens,
                              .n_seqs = snapshot->n_seqs,
                              .max_length = pass->batch.max_length,
                              .seqs = snapshot->after};
    op_kda(pass->ops, &args);
}

static void run_recurrence(const forward_pass *pass, int32_t layer, kda_args args)
{
    if (pass->verified.n_tokens > 0) {
        kda_args verification = args;
        verification.batch = pass->verified;
        verification.skips_state_update = true;
        op_kda(pass->ops, &verification);
        if (pass->updating.n_tokens == 0)
            return;
        save_to_log(pass, layer, &args);
        args = skip_tokens(pass, args, pass->verified.n_tokens);
    }
    if (pass->snapshot.n_seqs > 0)
        run_with_snapshots(pass, layer, args);
    else
        op_kda(pass->ops, &args);
}

static void begin(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    project_inputs(pass, inputs_of(pass, layer), &w->kda);
}

static void run_sequences(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    kda_args recurrence = recurrence_of(pass, layer, &w->kda);
    /* The recurrence does not write the rows that belong to no sequence, and padding must stay finite. */
    token_range padding = {.first = pass->batch.n_tokens - pass->n_padding_tokens,
                           .count = pass->n_padding_tokens};
    if (padding.count > 0)
        block_fill_rows(pass, recurrence.out, padding, block_bytes(pass, w->kda.out.n_in), 0);
    run_recurrence(pass, layer, recurrence);
}

static void end(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    (void)layer;
    block_project(pass, projection_of(w->kda.out, pass->buffers->kda.heads_out, pass->buffers->output));
}

static void commit(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    kda_args recurrence = recurrence_of(pass, layer, &w->kda);
    recurrence.out = NULL;
    op_kda(pass->ops, &recurrence);
}

const layer_block KDA_BLOCK = {
    .list_tensors = list_tensors,
    .lay_out = lay_out,
    .is_partial = is_partial,
    .begin = begin,
    .run_sequences = run_sequences,
    .end = end,
    .describe_state = describe_state,
    .lay_out_log = lay_out_log,
    .commit = commit,
};
