/* A request from its submission to its final event: what a step's results mean for it, and when it ends. It
 * is created on the submitting thread, and then belongs to an engine loop's. */
#pragma once

#include "cluster/kv_transfer/handover.h"
#include "engine/request/mask_pool.h"
#include "engine/request/output_text.h"
#include "engine/request/repetition.h"
#include "model/config/config.h"

#include <sys/queue.h>

typedef struct request {
    sequence seq;
    struct request *next_submitted;
    glim_callback *callback;
    void *user;
    glim_event event; /* the latest that the callback was given */

    logits_processor processor; /* zeroed if there is a grammar, whose job has the processor */
    struct {
        mask_job *job; /* null if there is no grammar */
        LIST_ENTRY(request) link;
        bool is_awaited;         /* it is in its replica's list of masks in the background */
        double mean_seconds;     /* of processor time for its recent masks */
        double overtime_seconds; /* counted here if the sequence has no group */
        int32_t n_late;          /* masks that a step gave up waiting for */
        int64_t slow_until;      /* the position up to which its masks stay in the background */
        size_t n_bytes;
    } grammar;
    int32_t *stop_ids;
    size_t n_stop_ids;
    output_text text;
    repetition_detector repetition;

    glim_token *prompt_scores; /* [n_prompt - 1]; null if not wanted, and once sent */
    int32_t n_prompt_scores;
    glim_token token; /* the newest, while has_token says that it has not been sent */
    bool has_token;
    glim_finish finish;
    const char *error; /* borrowed, perhaps from `failure` */
    error failure;
    int32_t stop_token_id;
    glim_times times;

    kv_transfer *transfer; /* owned; null unless its state goes to another server, or comes from one */
    bool hands_over;
    int32_t n_awaited_notices; /* ranks that have yet to report on its KV transfer */
    bool awaits_receipts;      /* its state is on offer, but not every stage of a pipeline knows that yet */
    bool has_lost_state;       /* some rank failed its transfer, and `failure` says why */
    bool has_untrusted_source; /* some rank's fetch came with no proof of GLIM_CLUSTER_KEY */
    handover_verdict verdict;  /* why a source refused the fetch, if one did */
} request;

static inline request *request_of(sequence *seq)
{
    return (request *)((char *)seq - offsetof(request, seq));
}

/* What a request needs to know of the model. It must outlive the request. */
typedef struct {
    const glim_model *model;
    const generation_config *generation;
    int32_t user_token_id; /* which starts a user's message, or GLIM_NO_TOKEN */
    int32_t lookahead;     /* as in `sequence` */
    lookup_options lookup;
    bool has_cluster_key;
} request_context;

/* `asked` must be valid. `same_prompt` is null, or a request with the same prompt, images and salt. The
 * caller sets the id, the callback and any missing seed. A request that needs nothing computed is finished
 * from the start. */
request *request_create(const glim_request *asked, const request_context *context,
                        const request *same_prompt);
/* The memory is freed in the background. */
void request_free(request *r);

/* Takes the result that predicts `position`: a prompt token's score, or a new token. */
void request_accept(request *r, int32_t position, const sample_result *result);
/* `cause` must last until the final event has been sent. */
void request_end(request *r, glim_finish finish, const char *cause);
/* Sends an event if there is a new token, or if the request has finished. */
void request_send_event(request *r);
