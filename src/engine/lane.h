/* One data-parallel group's requests: its scheduler, what its steps' results mean for them, and their
 * handovers. A lane belongs to the thread of its shift, except for its desk. */
#pragma once

#include "engine/crew.h"
#include "engine/request.h"
#include "engine/scheduler.h"

#include <pthread.h>

/* What other threads have sent since the lane last looked. */
typedef struct {
    request *first, *last;
    int32_t n_requests;
    buffer cancelled, notices; /* of glim_request_id, and of rank_notice */
} mail;

/* Where other threads meet a lane. */
typedef struct {
    pthread_mutex_t *lock; /* for the rest; never held during a callback or a device call */
    mail mail;
    glim_stats stats;
} desk;

typedef struct {
    const loaded_model *model;
    int32_t group;
    desk desk;
    scheduler scheduler;
    glim_stats tallies;
    struct {
        double at;
        int32_t n_drafts;
    } latest_results;
    prefix_key latest_picture; /* see order_write() */
    buffer outgoing, answer;
} lane;

void lane_init(lane *l, const loaded_model *model, int32_t group, pthread_mutex_t *lock,
               const glim_options *options);
/* Once no rank can touch its pages any more. Accepts a zeroed lane. */
void lane_destroy(lane *l);

bool mail_is_empty(const mail *m);
/* Acts on mail that was taken from the desk, and frees it. */
void lane_read_mail(lane *l, mail *m);
/* Sends the final event of every request that has not had it. */
void lane_end_all(lane *l, glim_finish finish, const char *cause);
void lane_publish_stats(lane *l);

/* The stages of a step, in order. The next may start before this one finishes. */
void lane_start_step(lane *l, const step *next, step_fit fit);
/* Every earlier token of the step's sequences must have come, if it has masks. */
void lane_choose(lane *l, const step *next);
void lane_finish_step(lane *l, const step *done);

/* For lane_handovers.c. The first keeps a parked request, which has then only a final event behind it. */
void lane_retire(lane *l, request *r);
void lane_offer(lane *l, request *r);
/* Starts fetching the state of as many waiting requests as there is room for. */
void lane_begin_fetches(lane *l);
void lane_take_notice(lane *l, const rank_notice *notice);
