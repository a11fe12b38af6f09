/* The end of the model: the final norm, the LM head and sampling, which run only on the tokens that need
 * logits.
 *
 * Under tensor parallelism each rank computes a slice of the vocabulary. For a few tokens, the ranks
 * all-gather the slices and all sample. For more, each samples only some of the tokens: an all-to-all brings
 * it their slices, which is 1 / tp_size of the traffic, and another shares the results. */
#include "model/layers/token_split.h"
#include "model/model_internal.h"
#include "ops/communicator.h"

enum { MIN_SPLIT_SAMPLES = 16 };

void model_final_norm(const language_model *model, residual_view residual, const float *norm,
                      const int32_t *rows, int32_t n_tokens, void *x)
{
    op_read_out(model->ops,
                &(read_out_args){n_tokens, rows, residual, x, norm, model->config->checkpoint.norm_eps});
}

/* Returns the bytes of this rank's slice of one token's logits. */
static int32_t project_own_slice(const language_model *model, const void *x, int32_t n_tokens)
{
    INVARIANT(n_tokens <= model->max_logit_tokens);
    const lm_head_buffers *b = &model->buffers.lm_head;
    matrix weight = model->weights->lm_head;
    op_linear(model->ops, &(linear_args){.n_tokens = n_tokens,
                                         .n_parts = 1,
                                         .parts = {projection_to_f32(weight, x, b->own_logits)}});
    return weight.n_out * (int32_t)sizeof(float);
}

const float *model_lm_head(const language_model *model, const void *x, int32_t n_tokens)
{
    const lm_head_buffers *b = &model->buffers.lm_head;
    int32_t slice_bytes = project_own_slice(model, x, n_tokens);
    if (model->config->parallel.is_split[SPLIT_LM_HEAD]) {
        rank_group group = block_tp_group(model->config, &model->comms);
        op_gather(model->ops,
                  &(gather_args){n_tokens, 1, group, {{b->own_logits, b->logits, slice_bytes}}, true});
    }
    return b->logits;
}

/* ---- Sampling ---- */

static bool splits_sampling(const model_config *config, int32_t n_tokens)
{
    return config->parallel.is_split[SPLIT_LM_HEAD] && n_tokens >= MIN_SPLIT_SAMPLES;
}

static void exchange_rows(const language_model *model, all_to_all_args args, const void *from, void *to,
                          int32_t row_bytes)
{
    args.n_parts = 1;
    args.ranks = block_tp_group(model->config, &model->comms);
    args.parts->from = from;
    args.parts->to = to;
    args.parts->row_bytes = row_bytes;
    op_all_to_all(model->ops, &args);
}

const float *model_lm_head_for_sampling(const language_model *model, const void *x, int32_t n_tokens)
{
    const model_config *config = model->config;
    if (!splits_sampling(config, n_tokens))
        return model_lm_head(model, x, n_tokens);
    const lm_head_buffers *b = &model->buffers.lm_head;
    int32_t n_ranks = config->parallel.tp_size;
    token_range own = tokens_of_rank(config, n_tokens, config->parallel.tp_rank);
    token_range sent[MAX_GROUP_RANKS];
    token_range received[MAX_GROUP_RANKS];
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        sent[rank] = tokens_of_rank(config, n_tokens, rank);
        received[rank] = (token_range){.first = rank * own.count, .count = own.count};
    }
    int32_t slice_bytes = project_own_slice(model, x, n_tokens);
    exchange_rows(model, (all_to_all_args){.n_tokens = n_tokens, .sent = sent, .received = received},
                  b->own_logits, b->received_logits, slice_bytes);

    int64_t row_bytes = (int64_t)n_ranks * slice_bytes;
    block_copy side_by_side = {.from = {b->received_logits, slice_bytes, (int64_t)own.count * slice_bytes},
                               .to = {block_row(b->logits, own.first, row_bytes), row_bytes, slice_bytes},
                               .n_blocks = n_ranks,
                               .block_bytes = slice_bytes};
    op_copy_blocks(model->ops,
                   &(copy_blocks_args){.n_tokens = own.count, .n_parts = 1, .parts = {side_by_side}});
    return b->logits;
}

void model_sample(const language_model *model, const sample_args *args)
{
    const model_config *config = model->config;
    if (!splits_sampling(config, args->n_tokens)) {
        op_sample(model->ops, args);
        return;
    }
    token_range own = tokens_of_rank(config, args->n_tokens, config->parallel.tp_rank);
    sample_args part = *args;
    part.n_tokens = own.count;
    part.logits = block_row(args->logits, own.first, args->vocab_size * (int64_t)sizeof(float));
    part.requests = block_row(args->requests, own.first, sizeof *args->requests);
    part.results = model->buffers.own_results;
    op_sample(model->ops, &part);

    token_range sent[MAX_GROUP_RANKS];
    token_range received[MAX_GROUP_RANKS];
    for (int32_t rank = 0; rank < config->parallel.tp_size; rank++) {
        sent[rank] = (token_range){.count = own.count};
        received[rank] = tokens_of_rank(config, args->n_tokens, rank);
    }
    exchange_rows(model, (all_to_all_args){.n_tokens = args->n_tokens, .sent = sent, .received = received},
                  part.results, args->results, sizeof *args->results);
    op_record(model->ops, &(record_args){.all = *args, .first_own = own.first, .n_own = own.count});
}

const float *model_logits(language_model *model, const int32_t *rows, int32_t n_tokens)
{
    INVARIANT(config_is_last_stage(model->config));
    void *x = model->buffers.lm_head.x;
    model_final_norm(model, model_residual(model), model->weights->final_norm, rows, n_tokens, x);
    return model_lm_head_for_sampling(model, x, n_tokens);
}
