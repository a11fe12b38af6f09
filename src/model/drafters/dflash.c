/* Drafting with a DFlash, DFlash2 or DSpark model.
 *
 * The target's hidden states at a few layers (the taps) are projected to one vector for each token. Every
 * layer of the draft model makes its cached keys and values from that vector, so the context never runs
 * through the draft model's layers. Only a block does: the latest token (the anchor), followed by mask
 * tokens. One pass gives the logits of all drafts. DSpark and DFlash2 then correct each draft's logits by the
 * draft before it.
 *
 * Rows are ordered by position in the block, and then by sequence, so each draft's rows are consecutive. */
#include "model/loader/draft_model.h"
#include "model/model_internal.h"

#include <math.h>

/* ---- Sizes and state ---- */

static int32_t block_size_of(const model_config *target)
{
    return draft_block_size(&target->draft.settings, target->options.max_drafts);
}

static int32_t hidden_width(const model_config *target)
{
    return target->draft.settings.n_taps * target->checkpoint.hidden_size;
}

static int32_t describe_state(layer_shape *shapes, const model_config *target)
{
    const model_config config = config_of_draft_model(target);
    for (int32_t layer = 0; layer < config.checkpoint.n_layers; layer++) {
        GQA_BLOCK.describe_state(&shapes[layer], &config, layer);
        shapes[layer].is_of_draft_model = true;
    }
    return config.checkpoint.n_layers;
}

/* A step has at most max_logit_tokens sequences. */
static workspace lay_out_decoder(void *memory, const model_config *target, dtype type,
                                 int32_t max_logit_tokens)
{
    const model_config config = config_of_draft_model(target);
    return workspace_lay_out(memory, &config, type, max_logit_tokens * block_size_of(target),
                             max_logit_tokens);
}

static void lay_out(workspace *w, token_allocator *memory, const model_config *target)
{
    const model_config config = config_of_draft_model(target);
    const draft_settings *s = &target->draft.settings;
    int64_t hidden = config.checkpoint.hidden_size;
    bool has_selector = s->variant == DRAFT_DFLASH2;
    bool changes_logits = s->rank > 0 || config.checkpoint.vocab_size < s->target_vocab_size;
    dflash_buffers *b = &w->dflash;
    b->context = token_alloc(memory, hidden);
    b->context_kv =
        token_alloc(memory, 2LL * config_local_kv_heads(&config).count * config.checkpoint.gqa.head_dim);

    size_t decoder_bytes = lay_out_decoder(NULL, target, memory->type, w->max_logit_tokens).n_bytes;
    b->decoder = bump_alloc(&memory->memory, 1, decoder_bytes);
    memory->n_tokens = has_selector ? (int64_t)w->max_logit_tokens * block_size_of(target) : 0;
    b->convolved = token_alloc(memory, hidden);
    b->deltas = token_alloc(memory, 2 * hidden * s->conv_kernel_size / MAX(s->conv_group_width, 1));

    memory->n_tokens = w->max_logit_tokens;
    b->projected = token_alloc(memory, has_selector ? s->rank : 0);
    b->predecessors = token_alloc(memory, s->rank);
    b->candidates = bump_alloc(&memory->memory, has_selector ? memory->n_tokens : 0, sizeof *b->candidates);
    b->bias = token_alloc_floats(memory, s->rank > 0 && !has_selector ? config.checkpoint.vocab_size : 0);
    b->logits = token_alloc_floats(memory, changes_logits ? s->target_vocab_size : 0);
}

/* ---- The draft model as a model of its own, so that it can use the decoder's blocks ---- */

typedef struct {
    const language_model *target;
    const draft_model *loaded;
    const draft_settings *settings;
    const dflash_buffers *buffers;
    model_config config;
    model_weights weights; /* with the target's embedding and LM head where it has none */
    language_model model;  /* points to the two above */
} draft_view;

static void view_draft_model(draft_view *d, const language_model *target)
{
    d->target = target;
    d->loaded = target->weights->draft_model;
    d->settings = &target->config->draft.settings;
    d->buffers = &target->buffers.dflash;
    d->config = config_of_draft_model(target->config);
    d->weights = *d->loaded->weights;
    if (d->weights.embedding.n_out == 0)
        d->weights.embedding = target->weights->embedding;
    if (!d->loaded->has_lm_head)
        d->weights.lm_head = target->weights->lm_head;
    d->model = (language_model){
        .config = &d->config,
        .weights = &d->weights,
        .ops = target->ops,
        .comms = target->comms,
        .max_tokens = target->max_logit_tokens * block_size_of(target->config),
        .max_logit_tokens = target->max_logit_tokens,
        .buffers = lay_out_decoder(d->buffers->decoder, target->config, dispatcher_activations(target->ops),
                                   target->max_logit_tokens),
    };
}

static paged_view cache_of(const draft_view *d, const forward_input *input, int32_t layer)
{
    return state_paged_view(&input->state, d->target->config->checkpoint.n_layers + layer, STATE_KEYS_VALUES);
}

static rope_view rope_of(const draft_view *d)
{
    return (rope_view){.frequencies = d->weights.rope_frequencies, .width = d->config.checkpoint.rope.width};
}

static void *activation_row(const draft_view *d, const void *rows, int64_t row, int64_t width)
{
    return block_row(rows, row, width * dtype_bytes(dispatcher_activations(d->model.ops)));
}

/* ---- The context ---- */

static void save_hidden(const forward_pass *pass, int32_t layer, residual_view residual, token_range tokens)
{
    const draft_settings *s = &pass->config->draft.settings;
    void *rows =
        block_row(pass->buffers->hidden, tokens.first, block_bytes(pass, hidden_width(pass->config)));
    for (int64_t i = 0; i < s->n_taps; i++)
        if (s->taps[i] == layer)
            op_tap(pass->ops, &(tap_args){.n_tokens = tokens.count,
                                          .residual = residual,
                                          .out = block_column(pass, rows, i * residual.width),
                                          .out_stride = hidden_width(pass->config)});
}

static void commit(const language_model *target, const forward_input *input, const int32_t *all_rows)
{
    (void)all_rows;
    draft_view d;
    view_draft_model(&d, target);
    const checkpoint_config *c = &d.config.checkpoint;
    const forward_pass pass = model_begin_pass(target, input);
    save_hidden(&pass, target->config->checkpoint.n_layers, model_residual(target),
                (token_range){.count = input->batch.n_tokens});

    block_project(&pass, projection_of(d.weights.draft.fc, target->buffers.hidden, d.buffers->context));
    op_mix(pass.ops,
           &(mix_args){.n_tokens = input->batch.n_tokens,
                       .residual = {.streams = d.buffers->context, .n_streams = 1, .width = c->hidden_size},
                       .x = pass.buffers->x,
                       .norm = d.weights.draft.hidden_norm,
                       .norm_eps = c->norm_eps});
    for (int32_t layer = 0; layer < c->n_layers; layer++) {
        const gqa_weights *w = &d.weights.layers[layer].gqa;
        gqa_project_kv(&pass, w, d.buffers->context_kv);
        /* There are no query heads, so `queries` is never read. */
        op_store_kv(pass.ops, &(store_kv_args){.batch = input->batch,
                                               .queries = d.buffers->context_kv,
                                               .kv = d.buffers->context_kv,
                                               .k_norm = w->k_norm,
                                               .cache = cache_of(&d, input, layer),
                                               .rope = rope_of(&d),
                                               .n_kv_heads = config_local_kv_heads(&d.config).count,
                                               .norm_eps = c->norm_eps});
    }
}

/* ---- The block ---- */

/* The mask rows are all alike, so they are embedded as the streams of one token. */
static void embed_block(const draft_view *d, const forward_input *input, int32_t n_rows)
{
    int32_t n_seqs = input->batch.n_tokens;
    void *streams = d->model.buffers.streams;
    model_embed(&d->model, input, streams, 1);
    embed_args masks = {
        .batch = input->batch,
        .streams = activation_row(d, streams, n_seqs, d->config.checkpoint.hidden_size),
        .tokens = d->loaded->mask_token,
        .table = d->loaded->mask_embedding.n_out > 0 ? d->loaded->mask_embedding : d->weights.embedding,
        .n_streams = n_rows - n_seqs,
    };
    masks.batch.n_tokens = 1;
    if (masks.n_streams > 0)
        op_embed(d->model.ops, &masks);
}

static void attend(const draft_view *d, const forward_pass *pass, const forward_input *input, int32_t layer)
{
    const checkpoint_config *c = &d->config.checkpoint;
    const gqa_weights *w = &d->weights.layers[layer].gqa;
    const gqa_buffers *b = &pass->buffers->gqa;
    gqa_project_qkv(pass, w);
    op_block_attend(pass->ops,
                    &(block_attend_args){.batch = input->batch,
                                         .queries = b->queries,
                                         .kv = b->kv,
                                         .out = b->heads_out,
                                         .q_norm = w->q_norm,
                                         .k_norm = w->k_norm,
                                         .cache = cache_of(d, input, layer),
                                         .rope = rope_of(d),
                                         .block_size = block_size_of(d->target->config),
                                         .n_heads = config_local_heads(&d->config, SPLIT_GQA).count,
                                         .n_kv_heads = config_local_kv_heads(&d->config).count,
                                         .window = d->settings->layers[layer].window,
                                         .is_causal = d->settings->layers[layer].is_causal,
                                         .norm_eps = c->norm_eps,
                                         .scale = 1.0F / sqrtf((float)c->gqa.head_dim)});
    block_project(pass, projection_of(w->out, b->heads_out, pass->buffers->output));
}

typedef enum { BEFORE_BLOCK, AFTER_BLOCK } conv_side;

/* The convolution is linear in its input, so under tensor parallelism it may come before the all-reduce. */
static void convolve(const draft_view *d, const forward_pass *pass, const conv_weights *w, conv_side side)
{
    if (d->settings->variant != DRAFT_DFLASH2)
        return;
    const workspace *outer = &d->model.buffers;
    if (side == BEFORE_BLOCK)
        block_project(pass, projection_of(w->projection, outer->x, d->buffers->deltas));
    op_block_conv(pass->ops,
                  &(block_conv_args){.n_tokens = pass->batch.n_tokens,
                                     .n_seqs = pass->batch.n_seqs,
                                     .x = side == BEFORE_BLOCK ? outer->x : pass->buffers->output,
                                     .out = side == BEFORE_BLOCK ? pass->buffers->x : outer->output,
                                     .deltas = d->buffers->deltas,
                                     .base = w->base,
                                     .width = d->config.checkpoint.hidden_size,
                                     .group_width = d->settings->conv_group_width,
                                     .kernel_size = d->settings->conv_kernel_size,
                                     .side = side});
}

/* Leaves the final hidden states in the draft model's `x`. */
static void run_block(const draft_view *d, const forward_input *input)
{
    int32_t n_seqs = input->batch.n_tokens;
    const forward_input rows = {
        .batch = {.n_tokens = n_seqs * block_size_of(d->target->config), .n_seqs = n_seqs}};
    const forward_pass pass = model_begin_pass(&d->model, &rows);

    /* With convolutions, attention and the MLP read `convolved`, and write to the `x` that it was made from.
     */
    workspace inner_buffers = d->model.buffers;
    if (d->settings->variant == DRAFT_DFLASH2) {
        inner_buffers.x = d->buffers->convolved;
        inner_buffers.output = d->model.buffers.x;
    }
    forward_pass inner = pass;
    inner.buffers = &inner_buffers;

    embed_block(d, input, rows.batch.n_tokens);
    const residual_view residual = model_residual(&d->model);
    residual_view embeddings = residual;
    embeddings.output = NULL;
    residual_add_and_norm(&pass, embeddings, &d->weights.layers[0].before_mixer, false);

    const mix_weights final_norm = {.norm = d->weights.final_norm};
    for (int32_t layer = 0, n_layers = d->config.checkpoint.n_layers; layer < n_layers; layer++) {
        const layer_weights *w = &d->weights.layers[layer];
        convolve(d, &inner, &w->mixer_conv, BEFORE_BLOCK);
        attend(d, &inner, input, layer);
        convolve(d, &inner, &w->mixer_conv, AFTER_BLOCK);
        residual_add_and_norm(&pass, residual, &w->before_feed_forward, GQA_BLOCK.is_partial(&d->config));

        convolve(d, &inner, &w->feed_forward_conv, BEFORE_BLOCK);
        MLP_BLOCK.forward(&inner, layer, w);
        convolve(d, &inner, &w->feed_forward_conv, AFTER_BLOCK);
        residual_add_and_norm(&pass, residual, layer + 1 < n_layers ? &w[1].before_mixer : &final_norm,
                              MLP_BLOCK.is_partial(&d->config));
    }
}

/* ---- The drafts ---- */

/* Runs the LM head on some rows of the block, and for DFlash2 all else that needs no earlier draft. */
static void run_lm_head(const draft_view *d, int32_t first_row, int32_t n_rows)
{
    const checkpoint_config *c = &d->config.checkpoint;
    const void *x = activation_row(d, d->model.buffers.x, first_row, c->hidden_size);
    const float *logits = model_lm_head(&d->model, x, n_rows);
    if (d->settings->variant != DRAFT_DFLASH2)
        return;
    op_linear(d->model.ops, &(linear_args){.n_tokens = n_rows,
                                           .n_parts = 1,
                                           .parts = {projection_of(d->weights.draft.hidden_projection, x,
                                                                   d->buffers->projected)}});
    for (int32_t done = 0; done < n_rows; done += N_CANDIDATE_REQUESTS)
        op_sample(d->model.ops,
                  &(sample_args){.n_tokens = MIN(n_rows - done, N_CANDIDATE_REQUESTS),
                                 .vocab_size = c->vocab_size,
                                 .logits = block_row(logits, done, c->vocab_size * (int64_t)sizeof *logits),
                                 .requests = d->loaded->candidate_requests,
                                 .results = block_row(d->buffers->candidates, done, sizeof(sample_result))});
}

/* The input's tokens are the drafts before this one, or the anchors. */
static void embed_predecessors(const draft_view *d, const forward_input *input)
{
    op_embed(d->model.ops, &(embed_args){.batch = input->batch,
                                         .streams = d->buffers->predecessors,
                                         .tokens = input->tokens,
                                         .slot_tokens = input->slot_tokens,
                                         .table = d->weights.draft.predecessors,
                                         .n_streams = 1});
}

/* `row` is this draft's first among the results of run_lm_head(), here and in the next function. */
static const float *rescore_candidates(const draft_view *d, const forward_input *input, int32_t row)
{
    const dflash_buffers *b = d->buffers;
    embed_predecessors(d, input);
    op_rescore(d->model.ops,
               &(rescore_args){.n_tokens = input->batch.n_tokens,
                               .n_candidates = d->settings->n_candidates,
                               .candidates = block_row(b->candidates, row, sizeof(sample_result)),
                               .hidden = activation_row(d, b->projected, row, d->settings->rank),
                               .predecessors = b->predecessors,
                               .successors = d->weights.draft.successors,
                               .out = b->logits});
    return b->logits;
}

static const float *finish_logits(const draft_view *d, const forward_input *input, int32_t row)
{
    int32_t n_seqs = input->batch.n_tokens, draft_vocab_size = d->config.checkpoint.vocab_size;
    const float *logits =
        block_row(d->model.buffers.lm_head.logits, row, draft_vocab_size * (int64_t)sizeof(float));
    bool has_markov_head = d->settings->rank > 0;
    if (!has_markov_head && draft_vocab_size == d->settings->target_vocab_size)
        return logits;
    const dflash_buffers *b = d->buffers;
    if (has_markov_head) {
        embed_predecessors(d, input);
        op_linear(d->model.ops, &(linear_args){.n_tokens = n_seqs,
                                               .n_parts = 1,
                                               .parts = {projection_to_f32(d->weights.draft.successors,
                                                                           b->predecessors, b->bias)}});
    }
    op_draft_logits(d->model.ops, &(draft_logits_args){.n_tokens = n_seqs,
                                                       .vocab_size = d->settings->target_vocab_size,
                                                       .draft_vocab_size = draft_vocab_size,
                                                       .logits = logits,
                                                       .bias = has_markov_head ? b->bias : NULL,
                                                       .draft_ids = d->loaded->draft_ids,
                                                       .out = b->logits});
    return b->logits;
}

/* The LM head is the largest matrix, so it runs for as many drafts at once as the logits have room for. */
static const float *propose(const language_model *target, const forward_input *input, draft_origin from)
{
    draft_view d;
    view_draft_model(&d, target);
    int32_t n_seqs = input->batch.n_tokens, n_at_once = target->max_logit_tokens / n_seqs;
    if (from.draft == 0)
        run_block(&d, input);
    if (from.draft % n_at_once == 0)
        run_lm_head(&d, (from.draft + !d.settings->samples_from_anchor) * n_seqs,
                    MIN(n_at_once, target->config->options.max_drafts - from.draft) * n_seqs);
    int32_t row = from.draft % n_at_once * n_seqs;
    return d.settings->variant == DRAFT_DFLASH2 ? rescore_candidates(&d, input, row)
                                                : finish_logits(&d, input, row);
}

const drafter DFLASH_DRAFTER = {
    .hidden_width = hidden_width,
    .save_hidden = save_hidden,
    .describe_state = describe_state,
    .lay_out = lay_out,
    .commit = commit,
    .propose = propose,
};
