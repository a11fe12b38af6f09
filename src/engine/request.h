/* A request from its submission to its final event: what a step's results mean for it, and when it ends.
 * It is made on the caller's thread, and then belongs to the engine's. */
#pragma once

#include "cluster/handover.h"
#include "engine/output_text.h"
#include "engine/steering.h"

typedef struct request {
    sequence seq;
    struct request *next_submitted;
    glim_callback *callback;
    void *user;

    steering steering;
    int32_t *stop_ids;
    size_t n_stop_ids;
    output_text text;

    glim_token *prompt_scores; /* [n_prompt - 1]; null if not wanted, and once sent */
    int32_t n_prompt_scores;
    glim_token token; /* the newest, if has_token, which holds until it is sent */
    bool has_token;
    glim_finish finish;
    const char *error; /* borrowed, perhaps from `failure` */
    error failure;
    int32_t stop_token_id;
    glim_times times;

    consignment *goods; /* owned; null unless its state goes to another server, or comes from one */
    bool hands_over;
    int32_t n_awaited_notices; /* while it is parked */
    bool has_lost_state;       /* a notice has said so, and `failure` why */
} request;

static inline request *request_of(sequence *seq)
{
    return (request *)((char *)seq - offsetof(request, seq));
}

/* From one that is valid; the caller sets the id, the callback and any missing seed.
 * A request that needs no row computed is finished from the start. */
request *request_create(const glim_request *asked, const glim_model *model,
                        const generation_config *generation);
void request_free(request *r);

/* Takes the result of the row before `position`: a prompt token's score, or a new token. */
void request_accept(request *r, int32_t position, const sample_result *result);
/* `cause` must last until the final event has been sent. */
void request_end(request *r, glim_finish finish, const char *cause);
/* Sends an event if there is a new token, or if the request has finished. */
void request_send_event(request *r);
