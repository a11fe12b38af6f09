/* A replica is one data-parallel copy of the model, as the leader sees it: its requests, its scheduler and
 * its statistics. It belongs to the thread of its engine loop, except for its request_queue.
 *
 * replica.c starts and ends requests, replica_step.c launches steps and delivers their tokens,
 * replica_masks.c obtains their grammar masks, replica_cache.c publishes KV events and resets the prefix
 * cache, replica_pipeline.c adds what pipeline stages need, and replica_kv_transfer.c moves KV caches between
 * prefill and decode servers. */
#pragma once

#include "engine/engine.h"
#include "engine/request/request.h"
#include "engine/scheduler/scheduler.h"
#include "engine/worker/executor.h"

#include <pthread.h>

/* A request to reset the prefix cache of every replica. The request queues' lock guards it. */
typedef struct {
    cache_reset_options options;
    int32_t n_unanswered; /* replicas */
    bool has_failed;
} cache_reset;

/* What other threads have sent since the engine loop last looked. */
typedef struct {
    request *first, *last;
    int32_t n_requests;
    bool has_masks;            /* a mask has been computed in the background */
    bool has_replies;          /* a rank of a pipeline has replied */
    buffer cancelled, notices; /* of glim_request_id, and of transfer_result */
    cache_reset *reset;
} pending_input;

/* The part of a replica that other threads may use. */
typedef struct {
    pthread_mutex_t *lock; /* guards the rest, and is never held during a callback or a device call */
    pthread_cond_t *has_input;
    pending_input pending;
    glim_stats stats; /* as last published */
} request_queue;

typedef struct {
    const worker *worker; /* the leader's own */
    int32_t dp_rank;
    request_queue queue;
    scheduler scheduler;
    glim_stats stats; /* the counters that the scheduler does not keep */
    struct {
        double at;
        int32_t n_drafts;
    } latest_output;         /* when the latest step finished, and how many drafts it went on to make */
    kv_pressure kv_pressure; /* what the ranks were last told */
    struct {
        mask_pool *pool;
        int32_t n_parallel;           /* how many of a step's masks are computed at once */
        LIST_HEAD(, request) awaited; /* the requests whose masks are being computed in the background */
        double step_seconds;          /* of recent steps, without their waits for masks */
        double step_started_at;
    } masks;
    kv_event_publisher *publisher; /* borrowed; null without KV events */
    cache_reset *reset;            /* null unless one is under way */
    bool has_erased_disk;          /* for that reset */
    step_writer writer;
    executor_reply awaited; /* what the ranks were last asked for, and have not yet been heard on */
    buffer outgoing, answer;
    buffer slot_tokens; /* in a pipeline that drafts, the last stage's as of the latest finished step */
} replica;

static inline bool replica_is_pipelined(const replica *rep)
{
    return rep->worker->config.parallel.pp_size > 1;
}

void replica_init(replica *rep, const worker *w, int32_t dp_rank, pthread_mutex_t *lock,
                  pthread_cond_t *has_input, const glim_options *options, kv_event_publisher *publisher);
/* Call it once no rank can touch the replica's pages any more. Accepts a zeroed replica. */
void replica_destroy(replica *rep);
/* This publishes any new KV events too. */
void replica_publish_stats(replica *rep);

/* ---- Requests ---- */

bool pending_input_is_empty(const pending_input *input);
/* Acts on input that was taken from the queue, and frees it. */
void replica_read_input(replica *rep, pending_input *input);
/* Sends the final event of a request that has finished, and frees it. One whose KV cache is being transferred
 * is kept until the transfer ends. */
void replica_retire(replica *rep, request *r);
/* Finishes and retires a request, unless it has finished already. */
void replica_end_early(replica *rep, request *r, glim_finish finish, const char *cause);
/* Does that to every request. */
void replica_end_all(replica *rep, glim_finish finish, const char *cause);

/* ---- The stages of a step, in order. The next step may be launched before this one finishes. ---- */

/* Null if there is nothing to run. */
const scheduler_output *replica_schedule(replica *rep);
/* With `collects`, the same message asks for the output that replica_finish_step() will need next. */
void replica_launch_step(replica *rep, const scheduler_output *step, step_launch launch, bool collects);
/* For a step that waits for masks. Every earlier step of its sequences that samples must have finished. */
void replica_launch_sampling(replica *rep, const scheduler_output *step, bool collects);
/* For the latest step, if it rewinds. Its sampling must have been launched, with no reply still to come, and
 * the step before it must have finished. */
void replica_take_late_snapshots(replica *rep);
void replica_finish_step(replica *rep, const scheduler_output *step);

/* ---- Pipelines ---- */

void replica_open_pipeline(replica *rep);
/* Writes the drafts into the step message in `outgoing`, since the first stage has not made them. */
void replica_feed_drafts(replica *rep);
/* Keeps the new drafts, and tells the earlier stages what was accepted. It comes before anything else is done
 * with a step's output, which is in `answer`. */
void replica_take_last_stage_output(replica *rep, const scheduler_output *step, const step_output *output);

/* ---- Masks ---- */

void replica_open_masks(replica *rep);
/* Writes the step's masks. `slot_tokens` has each slot's drafts, if the step verifies any. A sequence whose
 * mask fails or is too slow is erased from the step. */
void replica_fill_masks(replica *rep, const scheduler_output *step, const int32_t *slot_tokens,
                        uint32_t *masks);
/* Call this as each step finishes. */
void replica_time_step(replica *rep);
/* Call this once a request has got a step's tokens. If it is to wait for its next mask, this starts that. */
void replica_start_background_mask(replica *rep, request *r);
/* Lets the sequences whose masks are ready be scheduled again. */
void replica_collect_background_masks(replica *rep);

/* ---- The prefix cache ---- */

void replica_publish_kv_events(replica *rep);
/* Takes any reset as far as it can go now. While this returns true, no step may be scheduled. */
bool replica_is_resetting(replica *rep);

/* ---- Transfers between prefill and decode servers ---- */

/* Ends the request with a ticket, except in a pipeline, which leaves that to replica_issue_tickets(). */
void replica_offer_kv(replica *rep, request *r);
/* Ends the requests whose offers every rank has acknowledged. `at_least` is null, or a request to wait for.
 */
void replica_issue_tickets(replica *rep, const request *at_least);
/* Starts fetching the state of the requests that the scheduler has just admitted for that. */
void replica_begin_fetches(replica *rep);
/* After scheduling: if requests are waiting for memory, asks the ranks to evict state that nobody has
 * claimed. */
void replica_report_kv_pressure(replica *rep);
/* Has the ranks run the copies that the prefix cache still lists. */
void replica_send_copies(replica *rep);
void replica_take_notice(replica *rep, const transfer_result *result);
