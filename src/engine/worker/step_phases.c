#include "engine/worker/step_phases.h"

/* Pointers are null during the dry run, and stay so. */
#define FROM(array, first) ((array) ? (array) + (first) : NULL)

/* Each slot's latest token, or with n_drafts above 0 its draft of that number. */
static int32_t *tokens_after(const step_context *s, int32_t n_drafts)
{
    return FROM(s->slot_tokens, (int64_t)n_drafts * s->n_slots);
}

static forward_input forward_input_of(const step_context *s, const batch *b)
{
    return (forward_input){
        .batch = batch_view_of(b),
        .unverified = batch_unverified_view(b),
        .n_padding_tokens = b->counts.n_padding_tokens,
        .tokens = b->tokens,
        .slot_tokens = s->slot_tokens,
        .state = s->state,
        .snapshot = batch_mid_chunk_snapshot(b),
        .contexts = batch_prefill_contexts(b),
        .images = s->images,
        .n_dp_tokens = b->counts.n_dp_tokens,
        .is_dp_prefill = b->counts.is_dp_prefill,
    };
}

static void queue_feed(const step_context *s, const batch *b)
{
    batch_view view = batch_view_of(b);
    if (is_verify_step(&view) && s->is_last_stage)
        op_feed(s->ops, &(feed_args){.batch = verified_part(&view),
                                     .tokens = b->tokens,
                                     .drafts = tokens_after(s, 1),
                                     .n_slots = s->n_slots});
}

static void queue_forward(const step_context *s, const batch *b)
{
    forward_input input = forward_input_of(s, b);
    queue_feed(s, b);
    model_forward(s->model, &input);
}

void step_phase_queue_pieces(const step_context *s, const batch *b, device_graph *const *pieces)
{
    forward_input input = forward_input_of(s, b);
    dispatcher_set_role(s->ops, b->counts.role);
    queue_feed(s, b);
    for (int32_t piece = 0, n_pieces = model_count_pieces(s->model); piece < n_pieces; piece++) {
        model_run_before_piece(s->model, &input, piece);
        device_graph_launch(dispatcher_device(s->ops), pieces[piece]);
    }
}

static sample_args sampling_of(const step_context *s, int32_t n_tokens, const float *logits,
                               const sample_request *requests)
{
    return (sample_args){
        .n_tokens = n_tokens,
        .vocab_size = s->vocab_size,
        .logits = logits,
        .requests = requests,
        .results = s->results,
        .slot_tokens = s->slot_tokens,
        .masks = s->sampling.masks,
        .biases = s->sampling.biases,
        .token_counts = s->sampling.token_counts,
    };
}

/* Verified tokens lead the batch and each has an output, so a token and its result have the same index. */
static void queue_accept(const step_context *s, const batch *b, batch_view verified)
{
    op_accept(s->ops, &(accept_args){.n_tokens = verified.n_tokens,
                                     .n_seqs = verified.n_seqs,
                                     .seqs = b->seqs,
                                     .token_info = b->token_info,
                                     .tokens = b->tokens,
                                     .results = s->results,
                                     .next_tokens = b->next_tokens,
                                     .slot_tokens = s->slot_tokens,
                                     .steps = b->drafts,
                                     .requests = b->requests,
                                     .token_counts = s->sampling.token_counts,
                                     .vocab_size = s->vocab_size,
                                     .stop_positions = b->stop_positions});
}

static void queue_sampling(const step_context *s, const batch *b)
{
    for (int32_t first = 0; first < b->counts.n_outputs; first += s->max_logit_tokens) {
        int32_t n_tokens = MIN(b->counts.n_outputs - first, s->max_logit_tokens);
        const float *logits = model_logits(s->model, FROM(b->output_rows, first), n_tokens);
        sample_args tile = sampling_of(s, n_tokens, logits, FROM(b->requests, first));
        tile.results = FROM(s->results, first);
        tile.drafts = b->tokens;
        tile.draft_stride = 1;
        model_sample(s->model, &tile);
    }
    batch_view view = batch_view_of(b);
    if (is_verify_step(&view))
        queue_accept(s, b, verified_part(&view));
}

static void queue_commit(const step_context *s, const batch *b)
{
    forward_input input = {.batch = batch_view_of(b),
                           .tokens = b->next_tokens,
                           .slot_tokens = s->slot_tokens,
                           .state = s->state};
    model_commit(s->model, &input, b->all_rows);
}

static void queue_draft(const step_context *s, const batch *b, int32_t draft)
{
    int32_t n_seqs = b->counts.n_seqs;
    forward_input input = {.batch = batch_draft_view(b, draft),
                           .tokens = b->draft_tokens,
                           .slot_tokens = tokens_after(s, draft),
                           .state = s->state,
                           .n_dp_tokens = b->counts.n_dp_seqs};
    draft_origin origin = {.draft = draft, .last_rows = b->drafts.last_rows, .all_rows = b->all_rows};
    const float *logits = model_draft(s->model, &input, origin);
    sample_args guess = sampling_of(s, n_seqs, logits, FROM(b->drafts.requests, (int64_t)draft * n_seqs));
    guess.slot_tokens = tokens_after(s, draft + 1);
    guess.drafts = tokens_after(s, 1);
    guess.draft_stride = s->n_slots;
    model_sample(s->model, &guess);
}

void step_phase_queue(const step_context *s, const batch *b, int32_t phase)
{
    /* Drafts are only guesses, so their rounding shows in no result, even in deterministic mode. */
    dispatcher_set_role(s->ops, phase < PHASE_COMMIT ? b->counts.role : NO_ROLE);
    if (phase == PHASE_FORWARD)
        queue_forward(s, b);
    else if (phase == PHASE_SAMPLE)
        queue_sampling(s, b);
    else if (phase == PHASE_COMMIT)
        queue_commit(s, b);
    else
        queue_draft(s, b, phase - PHASE_FIRST_DRAFT);
}
