/* What steers one request's choice of tokens, on the host: its biases, its grammar, and the budget of its
 * reasoning. None of it depends on a slot, so it outlasts preemption. */
#pragma once

#include "engine/sequence.h"
#include "glim.h"
#include "model/config.h"
#include "text/grammar.h"

typedef struct {
    int32_t vocab_size;
    const generation_config *generation;
    grammar_matcher *matcher; /* may be null */
    bool is_reasoning;
    int32_t reasoning_end_id, answer_start_id;
    bool bars_answer_start;      /* which the grammar cannot begin with */
    int64_t forced_end_position; /* where reasoning ends at the latest */
} steering;

/* Also sets the sequence's masked_from. Borrows `generation`. */
void steering_init(steering *s, sequence *seq, const glim_request *asked, int32_t vocab_size,
                   const generation_config *generation);
void steering_destroy(steering *s);

/* Gives the sequence the request's logit_bias, and until min_tokens a ban on the ids that would stop it. */
void steering_set_biases(sequence *seq, const glim_request *asked, const int32_t *stop_ids,
                         size_t n_stop_ids);

/* Writes 1 + n_drafts masks: of the tokens that may follow all that the sequence knows, and then each draft
 * in turn. Fails if the grammar leaves none in the first. */
bool steering_fill_masks(steering *s, const sequence *seq, const int32_t *drafts, int32_t n_drafts,
                         uint32_t *masks, error *err);
/* Follows the token that the sequence has just got. Fails if the mask should have excluded it. */
bool steering_follow(steering *s, sequence *seq, error *err);
