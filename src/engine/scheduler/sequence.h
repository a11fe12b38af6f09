/* A request as the scheduler sees it: its tokens, how many of them have been scheduled, and what it holds.
 *
 * The model reads the token at position p as an input, and the logits of that input score or sample the token
 * at p + 1. A sequence's last token is therefore never an input. */
#pragma once

#include "engine/scheduler/draft_length.h"
#include "engine/scheduler/prompt_lookup.h"
#include "glim.h"
#include "model/vision/image.h"
#include "ops/ops.h"
#include "state/cache_events.h"

enum { MAX_SEQUENCE_BIASES = 4096, NEVER_MASKED = INT32_MAX };

/* The sequences on one replica that were submitted together, such as the `n` samples of an API request. The
 * scheduler shares slots and prefill fairly among groups. A sequence without one is a group of its own. */
typedef struct {
    int32_t n_members; /* the last to be destroyed frees the group */
    int32_t n_running;
    /* Used within one call of the scheduler. */
    int32_t n_candidates, n_decodes;
    int64_t n_prefill_tokens;
    double mask_overtime_seconds; /* see replica_masks.c */
} sequence_group;

/* Which drafts a sequence verifies (see draft_choice.c). */
typedef struct {
    prompt_lookup *lookup; /* owned; null without prompt lookup */
    int32_t n_chosen;      /* for its next step */
    int32_t match_length;  /* 0 if those are the drafter's, and otherwise they are in `found` */
    int32_t found[MAX_DRAFTS];
    bool is_match_postponed; /* prompt lookup's would be chosen if its latest tokens were known */
    draft_history model_history, lookup_history;
} sequence_drafts;

typedef struct sequence {
    uint64_t id;
    int32_t n_prompt;
    int32_t max_length;      /* of the prompt and the longest output together */
    sample_request sampling; /* for each generated token; the batch fills in what depends on the step */
    int32_t prompt_n_top;    /* NO_LOGPROBS, or how many alternatives the prompt's log-probabilities have */

    /* Owned: sampling.n_biases, and then n_early_biases that replace them at positions before min_length.
     * Last come sampling.n_scored entries, which only name the ids of logprob_token_ids. */
    logit_bias *biases;
    int32_t n_early_biases, min_length;
    int32_t masked_from;      /* the first position whose token needs a mask */
    bool is_waiting_for_mask; /* it is not scheduled until its next mask has been computed */
    bool has_slow_masks;      /* those are computed ahead of its steps, so it takes no drafts */

    int32_t *tokens;  /* [max_length] */
    int32_t n_tokens; /* that the host knows; the device may have sampled more */

    glim_placed_picture *images; /* by rising position; it holds a reference to each */
    int32_t n_images;

    /* The hash of the prefix that ends with each page. Null if the sequence does not use the prefix cache. */
    block_hash *keys;
    buffer salt;         /* the request's cache_salt, for KV events */
    block_hash salt_key; /* the start of the chain: a hash of the salt and the tenant */
    int32_t n_keys;
    /* As model_cache_lookahead() gives it. With 1, a page's key covers the first token of the next page. */
    int32_t lookahead;
    int32_t system_prompt_length; /* the tokens before the first user message, or 0 */
    /* The token that opens a tool call, until the output has had one, or GLIM_NO_TOKEN. */
    int32_t call_start_id;

    int32_t priority; /* lower runs first */
    sequence_group *group;
    /* Sequences of one group that have the same number here, other than 0, have the same prompt. */
    int32_t prompt_number;
    bool has_remote_prefill; /* another server has computed all but the prompt's last token */
    uint64_t remote_source;  /* with that, a number that stands for the other server */
    /* Its slot and its last page are cleared when it is admitted. A transfer sends them whole, so they must
     * hold nothing of the request that had them before. */
    bool needs_clean_state;

    /* ---- The rest is the scheduler's. ---- */

    uint64_t arrival;
    int32_t n_overtaken;   /* later sequences that were admitted while it waited for pages */
    int32_t prefill_limit; /* tokens from this position on are only ever decoded, and are not cached */
    bool is_waiting_for_remote_kv;
    bool awaits_fetch; /* it was admitted for a remote prefill, and its fetch has yet to be started */
    bool is_new;       /* it has a slot, and has not had a step in it */

    /* It has been admitted, and waits for a transfer of its prefix from host memory. */
    bool is_loading;
    uint64_t awaited_load;
    uint64_t disk_read; /* the transfer that has read its prefix from the disk during this wait, or 0 */

    int32_t n_cached;   /* prompt tokens that its first admission found in the prefix cache */
    int32_t n_computed; /* inputs restored or scheduled since it was last admitted */
    int32_t n_reached;  /* inputs ever scheduled; those give no output when they are computed again */
    int32_t n_drafts;   /* that its latest step made, on the device */
    /* The drafts that its latest step verifies, while that has not completed. n_computed and n_reached count
     * them as accepted. */
    int32_t n_pending_drafts;
    sequence_drafts drafts;

    uint64_t latest_step; /* the number of the latest step that it was in, counted from 1 */
    int32_t latest_index; /* of its item there */
    bool sits_out;        /* in a pipeline, it is not this sequence's turn to decode */

    int32_t slot; /* NO_SLOT while it waits for admission */
    int32_t *pages, n_pages;
    int32_t n_published;       /* the leading pages that are in the prefix cache */
    int32_t n_pages_on_device; /* the leading entries of `pages` that the device's page table has too */
    /* Positions at which it takes snapshots: where its prompt leaves the cached pages, and the last page
     * boundary of its prompt. */
    int32_t branch_boundary, prompt_boundary;
    int32_t output_snapshot; /* the latest after those, or NO_SLOT */
    struct sequence *previous, *next;
} sequence;

/* Copies the prompt. The caller then sets the id, and how tokens are sampled and scored. */
void sequence_init(sequence *seq, const int32_t *prompt, int32_t n_prompt, int32_t max_tokens);
void sequence_destroy(sequence *seq);

/* Creates *group if that is null. */
void sequence_join_group(sequence *seq, sequence_group **group);
/* After this the sequence shares nothing with the scheduler's others, so any thread may destroy it. */
void sequence_leave_group(sequence *seq);

/* Call it before caching is enabled. */
void sequence_set_images(sequence *seq, const glim_placed_picture *images, int32_t n_images);
/* The first image that has a token at this position or later, or n_images. */
int32_t sequence_image_from(const sequence *seq, int32_t position);
/* The tokens of the images that start at `first` or later, and before `end`. */
int32_t sequence_new_image_tokens(const sequence *seq, int32_t first, int32_t end);

/* Lets it share prefixes with sequences of the same salt and tenant. This hashes the prompt, so call it on
 * the submitting thread. `same_prompt` is null, or a sequence with the same prompt and salt, whose hashes are
 * copied. */
void sequence_enable_caching(sequence *seq, span salt, span tenant, int32_t lookahead,
                             const sequence *same_prompt);
/* From now on it neither reads nor writes the prefix cache. It keeps the cached pages that it holds. */
void sequence_disable_caching(sequence *seq);
/* Its keys, of which at least the first n_pages have been made. Their tokens must be known. */
const block_hash *sequence_keys(sequence *seq, int32_t n_pages);
/* For a page whose key has been made. The caller owns the result. */
page_contents *sequence_describe_page(const sequence *seq, int32_t page);

static inline int32_t sequence_max_inputs(const sequence *seq)
{
    return seq->max_length - 1;
}

/* The inputs that the host knows. */
static inline int32_t sequence_known_inputs(const sequence *seq)
{
    return MIN(seq->n_tokens, sequence_max_inputs(seq));
}

/* Those of them that may be prefilled, or found in the prefix cache. */
static inline int32_t sequence_prefill_length(const sequence *seq)
{
    return MIN(seq->prefill_limit, sequence_known_inputs(seq));
}

/* Whether its next input is the newest generated token, which may still be only on the device, or is one that
 * deterministic mode replays. */
static inline bool sequence_is_decoding(const sequence *seq)
{
    return !seq->is_loading && seq->n_computed >= seq->n_prompt &&
           seq->n_computed < sequence_max_inputs(seq) &&
           (seq->n_computed == seq->n_reached || seq->n_computed >= seq->prefill_limit);
}

/* The pages whose keys can be made. */
static inline int32_t sequence_known_pages(const sequence *seq)
{
    return (seq->n_tokens - seq->lookahead) / PAGE_TOKENS;
}

static inline int32_t pages_for(int32_t n_tokens)
{
    return (int32_t)CEIL_DIV((int64_t)n_tokens, PAGE_TOKENS);
}

static inline size_t mask_words(int32_t vocab_size)
{
    return CEIL_DIV((size_t)vocab_size, 32);
}
