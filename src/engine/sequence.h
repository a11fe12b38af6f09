/* A request as the scheduler sees it: its tokens, how far they have been planned, and what it holds.
 *
 * The row at position p reads token p, and its logits score or choose token p + 1. The last token is
 * therefore never read, and a sequence has at most max_length - 1 rows. */
#pragma once

#include "glim.h"
#include "model/picture.h"
#include "ops/ops.h"

enum { MAX_SEQUENCE_BIASES = 4096, NEVER_MASKED = INT32_MAX };

typedef struct sequence {
    uint64_t id;
    int32_t n_prompt;
    int32_t max_length;      /* the prompt and the longest output */
    sample_request sampling; /* for each generated token; the batch fills in what depends on the step */
    int32_t prompt_n_top;    /* NO_LOGPROBS, or the prompt is scored, with so many alternatives */

    /* Owned: sampling.n_biases, and then n_early_biases that replace them at positions before min_length. */
    logit_bias *biases;
    int32_t n_early_biases, min_length;
    int32_t masked_from; /* the first position whose token needs a mask */

    int32_t *tokens; /* [max_length] */
    int32_t n_known; /* tokens that the host has; the device may have chosen more */

    glim_placed_picture *pictures; /* by rising position; it holds a reference to each */
    int32_t n_pictures;

    prefix_key *keys; /* of the prefixes that end with each page; null if the sequence is not cached */
    prefix_key salt_key;
    int32_t n_keys;
    /* 1 where the draft layer runs, since its rows also read the token after their own: a page's key then
     * covers the next page's first token. */
    int32_t lookahead;

    bool is_deterministic; /* its generated rows are then never computed as a prompt's, nor taken for one's */
    bool awaits_state;     /* another server has computed all but its prompt's last row */

    /* The scheduler's own. */
    bool is_parked, is_new; /* the second from getting a slot until its first step */
    int32_t n_cached;       /* rows that its first admission found in the cache */
    int32_t n_computed;     /* rows resumed or planned since it was last admitted */
    int32_t n_reached;      /* rows ever planned: those below it yield nothing when computed again */
    int32_t n_drafts;       /* that its latest step made, on the device */
    int32_t slot;           /* NO_SLOT while waiting */
    int32_t *pages, n_pages, n_published;
    int32_t fork_boundary, prompt_boundary; /* positions at which snapshots are wanted */
    int32_t turn_snapshot;                  /* the latest after those, or NO_SLOT */
    struct sequence *previous, *next;
} sequence;

/* Copies the prompt. The caller then sets the id, and how tokens are chosen and scored. */
void sequence_init(sequence *seq, const int32_t *prompt, int32_t n_prompt, int32_t max_tokens);
void sequence_destroy(sequence *seq);

/* Before caching is enabled. */
void sequence_set_pictures(sequence *seq, const glim_placed_picture *pictures, int32_t n_pictures);
/* The first that has a token at this position or later; or n_pictures. */
int32_t sequence_picture_from(const sequence *seq, int32_t position);

/* Lets it share prefixes with sequences of the same salt. Hashes the prompt, on the caller's thread. */
void sequence_enable_caching(sequence *seq, span salt, int32_t lookahead);
/* Its keys, of which at least the first n_pages have been made. Their tokens must be known. */
const prefix_key *sequence_keys(sequence *seq, int32_t n_pages);

static inline int32_t sequence_max_rows(const sequence *seq)
{
    return seq->max_length - 1;
}

/* Rows whose tokens the host has. */
static inline int32_t sequence_known_rows(const sequence *seq)
{
    return MIN(seq->n_known, sequence_max_rows(seq));
}

/* Those of them that may be computed in pieces, or found in the cache. */
static inline int32_t sequence_piece_rows(const sequence *seq)
{
    return seq->is_deterministic ? MIN(seq->n_prompt, sequence_max_rows(seq)) : sequence_known_rows(seq);
}

/* Pages whose keys can be made. */
static inline int32_t sequence_known_pages(const sequence *seq)
{
    return (seq->n_known - seq->lookahead) / PAGE_TOKENS;
}

static inline int32_t pages_for(int32_t n_rows)
{
    return (int32_t)CEIL_DIV((int64_t)n_rows, PAGE_TOKENS);
}

static inline size_t mask_words(int32_t vocab_size)
{
    return CEIL_DIV((size_t)vocab_size, 32);
}
