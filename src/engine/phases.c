#include "engine/phases.h"

/* Pointers are null while planning, and stay so. */
#define FROM(array, first) ((array) ? (array) + (first) : NULL)

static int32_t *tokens_after(const stage *s, int32_t n_drafts)
{
    return FROM(s->slot_tokens, (int64_t)n_drafts * s->n_slots);
}

static void queue_forward(const stage *s, const batch *b)
{
    forward_input input = {
        batch_view_of(b),          b->tokens, s->slot_tokens, s->state, batch_pause_of(b), s->pictures,
        b->counts.n_exchanged_rows};
    if (is_round(&input.batch))
        op_feed(s->ops, &(feed_args){input.batch, b->tokens, tokens_after(s, 1), s->n_slots});
    network_forward(s->net, &input);
}

static sample_args sampling_of(const stage *s, int32_t n_rows, const float *logits,
                               const sample_request *requests)
{
    return (sample_args){
        .n_rows = n_rows,
        .vocab_size = s->vocab_size,
        .logits = logits,
        .requests = requests,
        .results = s->results,
        .slot_tokens = s->slot_tokens,
        .masks = s->steering.masks,
        .biases = s->steering.biases,
        .token_counts = s->steering.token_counts,
    };
}

static void queue_choices(const stage *s, const batch *b)
{
    for (int32_t first = 0; first < b->counts.n_outputs; first += s->max_logit_rows) {
        int32_t n_rows = MIN(b->counts.n_outputs - first, s->max_logit_rows);
        const float *logits = network_logits(s->net, FROM(b->output_rows, first), n_rows);
        sample_args tile = sampling_of(s, n_rows, logits, FROM(b->requests, first));
        tile.results = FROM(s->results, first);
        op_sample(s->ops, &tile);
    }
    batch_view view = batch_view_of(b);
    if (is_round(&view))
        op_accept(s->ops, &(accept_args){view.n_rows, view.n_seqs, b->seqs, b->rows, b->tokens, s->results,
                                         b->next_tokens, s->slot_tokens, b->drafts});
}

static void queue_keep(const stage *s, const batch *b)
{
    network_keep(s->net,
                 &(forward_input){batch_view_of(b), b->next_tokens, s->slot_tokens, .state = s->state},
                 b->all_rows);
}

static void queue_draft(const stage *s, const batch *b, int32_t draft)
{
    int32_t n_seqs = b->counts.n_seqs;
    forward_input input = {batch_draft_view(b, draft), b->draft_tokens, tokens_after(s, draft),
                           .state = s->state, .n_exchanged_rows = b->counts.n_exchanged_seqs};
    const float *logits =
        network_draft(s->net, &input, (draft_origin){draft == 0, b->drafts.last_rows, b->all_rows});
    sample_args guess = sampling_of(s, n_seqs, logits, FROM(b->drafts.requests, (int64_t)draft * n_seqs));
    guess.slot_tokens = tokens_after(s, draft + 1);
    op_sample(s->ops, &guess);
}

void queue_phase(const stage *s, const batch *b, int32_t phase)
{
    /* Drafts are only guesses, so their rounding shows in no result. */
    row_role role = b->counts.n_generating > 0 ? ROLE_GENERATED : ROLE_PROMPT;
    dispatcher_set_role(s->ops, s->is_deterministic && phase < PHASE_KEEP ? role : NO_ROLE);
    if (phase == PHASE_FORWARD)
        queue_forward(s, b);
    else if (phase == PHASE_CHOOSE)
        queue_choices(s, b);
    else if (phase == PHASE_KEEP)
        queue_keep(s, b);
    else
        queue_draft(s, b, phase - PHASE_FIRST_DRAFT);
}
