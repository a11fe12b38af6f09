/* Creating a runner. A dry run of every shape of step, which touches no device memory, chooses the kernels
 * and finds the scratch memory that they need. */
#include "engine/worker/runner_internal.h"

/* Prompt log-probabilities need every token's logits, which would take gigabytes, so they are made in tiles
 * of at least this many tokens. */
enum { MIN_LOGIT_TOKENS = 128 };

static void dry_run_step(runner *r, batch_counts counts)
{
    bool has_prefill = counts.n_decode_tokens < counts.n_tokens;
    if (r->config->options.is_deterministic && has_prefill && counts.n_decode_tokens > 0)
        return;
    counts.role = runner_role(r, has_prefill ? ROLE_PREFILL : ROLE_DECODE);
    counts.n_outputs = MIN(counts.n_tokens, r->context.max_logit_tokens);
    counts.is_dp_prefill = has_prefill;
    counts.max_drafts = r->max_drafts;
    if (r->max_drafts > 0) {
        rewind_args rewinding = batch_rewind_args(&(batch){.counts = counts}, NULL);
        op_rewind(r->context.ops, &rewinding);
    }
    /* The draft phases depend only on the number of sequences, so decode steps cover them. */
    int32_t end = !has_prefill && counts.verify_width == 0 ? MAX_PHASES : PHASE_FIRST_DRAFT;
    for (int32_t phase = 0; phase < MIN(end, step_phase_count(&counts)); phase++)
        if (runner_has_phase(r, phase, counts.verify_width))
            step_phase_queue(&r->context, &(batch){.counts = counts}, phase);
    /* Under context parallelism, prefill chunks whose contexts are short enough take other operations. */
    counts.n_context_pages = 1;
    if (has_prefill && config_max_context_pages(r->config) > 0)
        step_phase_queue(&r->context, &(batch){.counts = counts}, PHASE_FORWARD);
}

/* Runs a shape at the shortest context that it can have, and at the longest. */
static void dry_run_contexts(runner *r, batch_counts counts, int32_t min_length)
{
    counts.max_length = MIN(min_length, r->limits.max_length);
    if (counts.max_length < r->limits.max_length)
        dry_run_step(r, counts);
    counts.max_length = r->limits.max_length;
    dry_run_step(r, counts);
}

/* The extremes of the steps that have this many tokens. A step that both verifies and prefills needs no run
 * of its own: each of its operations has the shape of one in a verify step or in a step with decodes. */
static void dry_run_steps(void *user, int32_t n_tokens)
{
    runner *r = user;
    int32_t n_seqs = MIN(n_tokens, r->limits.max_seqs);
    dry_run_contexts(r, (batch_counts){.n_tokens = n_tokens, .n_seqs = 1}, n_tokens);

    const int32_t n_decodes[] = {0, 1, n_seqs - 1};
    for (size_t i = 0; n_seqs > 1 && i < COUNT_OF(n_decodes); i++)
        dry_run_step(r, (batch_counts){.n_tokens = n_tokens,
                                       .n_seqs = n_seqs,
                                       .n_decode_tokens = n_decodes[i],
                                       .max_length = r->limits.max_length});

    batch_counts decode = {.n_tokens = n_tokens, .n_seqs = n_tokens, .n_decode_tokens = n_tokens};
    if (n_seqs == n_tokens)
        dry_run_contexts(r, decode, 2);
    if (r->max_verified_drafts > 0 && n_tokens > 1 && n_tokens <= runner_max_verify_tokens(r)) {
        batch_counts verify = decode;
        verify.n_seqs = MIN(n_tokens / 2, n_seqs);
        verify.verify_width = n_tokens / verify.n_seqs;
        dry_run_contexts(r, verify, 2);
    }
}

static void dry_run_vision(runner *r, const model_config *config, const model_weights *weights)
{
    vision_encoder *encoder =
        vision_encoder_create(&config->checkpoint.vision, &weights->vision, r->context.ops,
                              MIN(config->checkpoint.vision.max_tokens, r->limits.max_length));
    r->image_runs = xcalloc((size_t)r->limits.max_tokens, sizeof *r->image_runs);
    r->context.images = (batch_images){.encoder = encoder, .runs = r->image_runs};
    dispatcher_set_role(r->context.ops, runner_role(r, ROLE_PREFILL));
    vision_encoder_plan(encoder);
}

runner *runner_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                      rank_comms comms, runner_limits limits, error *err)
{
    runner *r = xcalloc(1, sizeof *r);
    r->dev = dispatcher_device(ops);
    r->limits = limits;
    r->config = config;
    r->max_drafts = config->options.max_drafts;
    r->max_verified_drafts = config_max_verified_drafts(config);
    r->layout = model_state_layout(config, dispatcher_activations(ops));
    r->comms = comms;
    bool is_last_stage = config_is_last_stage(config);
    r->n_inflight = is_last_stage ? 2 : config->parallel.pp_size;
    r->inflight = xcalloc((size_t)r->n_inflight, sizeof *r->inflight);
    int32_t max_logit_tokens =
        is_last_stage ? MIN(MAX(limits.max_seqs, MIN_LOGIT_TOKENS), limits.max_tokens) : 1;
    r->context = (step_context){
        .ops = ops,
        .model = model_create(config, weights, ops, comms, limits.max_tokens, max_logit_tokens),
        .is_last_stage = is_last_stage,
        .vocab_size = config->checkpoint.vocab_size,
        .max_logit_tokens = max_logit_tokens,
        .state.layout = r->layout,
    };
    r->has_late_commits = !is_last_stage && runner_verify_bytes(r) > 0;

    dispatcher_begin_planning(ops);
    dispatcher_plan_batch_sizes(ops, limits.max_tokens, dry_run_steps, r);
    if (weights->has_vision)
        dry_run_vision(r, config, weights);
    if (!dispatcher_end_planning(ops, err)) {
        runner_free(r);
        return NULL;
    }
    return r;
}
