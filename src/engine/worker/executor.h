/* The executor carries the leader's commands to the ranks of a replica, and runs them on each
 * rank. Ranks keep nothing about requests.
 *
 * A step takes one broadcast, which also says what the ranks are to reply. Only a step with grammar masks
 * takes a second one.
 *
 * The leader's own rank runs a command during the call that sends it, and may wait for other ranks meanwhile.
 * It is therefore told last. Whoever commands several replicas at once must take them by falling dp_rank. */
#pragma once

#include "engine/worker/worker.h"

typedef enum {
    EXECUTOR_STEP,          /* with a step message */
    EXECUTOR_SAMPLE,        /* with the masks that the latest step waits for */
    EXECUTOR_COMMIT,        /* for a pipeline's earlier stages, with what runner_commit_oldest() takes */
    EXECUTOR_REPLY_ONLY,    /* when there is no command for the request to go with */
    EXECUTOR_COPY,          /* with state_copy entries */
    EXECUTOR_TIER_TRANSFER, /* with a tier_transfer */
    EXECUTOR_OFFER,         /* these two come with a kv_transfer, and then its pages */
    EXECUTOR_FETCH,
    EXECUTOR_KV_PRESSURE, /* with a kv_pressure */
    EXECUTOR_SHUT_DOWN,
} executor_command;

/* What the ranks wait for once they have run a command. The first rank of the last stage sends it to the
 * leader. */
typedef enum {
    REPLY_NONE,
    REPLY_STEP_OUTPUT, /* as runner_collect() gives it */
    REPLY_DRAFTS,      /* as runner_read_drafts() gives them */
    REPLY_DISK_BLOCKS, /* as disk_cache_list() gives them */
} executor_reply;

/* Sends a command that has no reply. A failure shows in the cluster's health. */
void executor_send(const worker *w, int32_t dp_rank, executor_command command, span payload);

/* Sends a command. Unless `reply` is REPLY_NONE, executor_await() must come next for this replica, with the
 * same buffer, and the reply then replaces what that holds. A pipeline may be sent more commands first, and
 * its replies come in order. */
void executor_request(const worker *w, int32_t dp_rank, executor_command command, span payload,
                      executor_reply reply, buffer *answer);
/* Returns false if the cluster has failed, in which case the answer must not be read. It fails the cluster if
 * the ranks have sampled different tokens. */
bool executor_await(const worker *w, int32_t dp_rank, executor_reply reply, buffer *answer);

/* For a pipeline, before any command. Replies are then read as they come, and another thread calls `on_reply`
 * after each, after each receipt, and when the cluster fails. */
void executor_expect_replies(const worker *w, int32_t dp_rank, void (*on_reply)(void *user), void *user);
/* Whether a pipeline's oldest reply has come, or never will. */
bool executor_has_reply(const worker *w, int32_t dp_rank);

/* A decode server may connect to any rank as soon as a ticket is out, so each rank acknowledges
 * EXECUTOR_OFFER. This takes the receipts of the oldest offer. Unless the replica is a pipeline, it must come
 * right after the command. */
void executor_await_receipts(const worker *w, int32_t dp_rank);
/* For a pipeline: whether they have all come. */
bool executor_has_receipts(const worker *w, int32_t dp_rank);

/* Returns once no rank's device has work left, so that all may unload. */
void executor_shut_down(const worker *w);

/* Runs the leader's commands until it shuts down. This is all that any other rank does. */
void executor_follow(const worker *w);
