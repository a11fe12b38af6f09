/* What restricts one sequence's next token, on the host: its logit biases, its grammar, its allowed tokens
 * and its thinking budget. None of this depends on a slot, so it survives preemption.
 *
 * A processor with a grammar runs on the threads of mask_pool.h, and may outlive its request for a moment. It
 * must therefore borrow nothing from the request. */
#pragma once

#include "engine/request/call_tracker.h"
#include "engine/scheduler/sequence.h"
#include "glim.h"
#include "model/config/config.h"
#include "text/grammar.h"

typedef struct {
    int32_t vocab_size;
    const generation_config *generation;
    int32_t position;         /* of the token that is chosen next */
    grammar *grammar;         /* a reference, or null */
    grammar_matcher *matcher; /* made from the grammar when it is first needed, since that may be slow */
    uint32_t *allowed;        /* the mask of allowed_token_ids, or null */
    bool is_reasoning;
    int32_t reasoning_end_id, answer_start_id;
    bool bars_answer_start;      /* answer_start_id may not end the reasoning */
    int64_t forced_end_position; /* where reasoning ends at the latest */
    call_tracker calls;          /* on only with a budget and no grammar; then answer_start_id ends nothing */
    /* With a grammar, min_tokens is enforced in the masks, where it can give way if the output must end. */
    int32_t *stop_ids;
    size_t n_stop_ids;
    int32_t min_length;
} logits_processor;

/* Borrows `generation` and the model's tokenizer. */
void logits_processor_init(logits_processor *s, const glim_request *asked, const glim_model *model,
                           const generation_config *generation);
void logits_processor_destroy(logits_processor *s);

/* Gives the sequence the request's logit_bias, and until min_tokens a ban on the ids that would stop it. */
void logits_processor_set_biases(logits_processor *s, sequence *seq, const glim_request *asked,
                                 const int32_t *stop_ids, size_t n_stop_ids);

/* The first position whose token needs a mask, or NEVER_MASKED. It changes only if there is no grammar. */
int32_t logits_processor_masked_from(const logits_processor *s);
/* Writes 1 + n_drafts masks: of the tokens that may come next, and then of those that may follow each draft
 * in turn. Fails if the grammar allows no token in the first. */
bool logits_processor_fill_masks(logits_processor *s, const int32_t *drafts, int32_t n_drafts,
                                 uint32_t *masks, error *err);
/* Advances past a token that was chosen. Fails if its mask should have excluded it. */
bool logits_processor_accept(logits_processor *s, int32_t id, error *err);
/* The host memory of the grammar's state, which grows with the output. */
size_t logits_processor_bytes(const logits_processor *s);
