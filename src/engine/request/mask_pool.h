/* The threads that compute grammar masks, so that the engine's thread never runs a grammar.
 *
 * An urgent job is one that a step is waiting for. It runs at once, at normal priority. A background job is
 * one whose sequence is out of the batch until its mask is ready. Background jobs run at a low priority, and
 * take turns by grammar, so that one request with many choices does not keep the others waiting.
 *
 * Except for mask_job_create() and mask_job_release(), only the replica's engine thread calls these
 * functions. */
#pragma once

#include "engine/request/logits_processor.h"

typedef struct mask_pool mask_pool;
/* The grammar state of one sequence, which is computed on for one position at a time. */
typedef struct mask_job mask_job;

/* Each kind of job gets up to `max_threads`, which start when they are first needed. `on_background_done` is
 * called on one of them, without a lock held. */
mask_pool *mask_pool_open(int32_t max_threads, void (*on_background_done)(void *user), void *user);
/* Every job must have been released. Accepts null. */
void mask_pool_close(mask_pool *pool);

/* Takes over the processor, which has a grammar. */
mask_job *mask_job_create(const logits_processor *processor);
/* A job that is running is freed when it ends. Accepts null. */
void mask_job_release(mask_job *job);

/* Starts computing the masks that follow the sequence's tokens and then each of the drafts. It does nothing
 * if the job has been started for those tokens already, so a job that is under way must not be given others.
 */
void mask_pool_start(mask_pool *pool, mask_job *job, const sequence *seq, const int32_t *drafts,
                     int32_t n_drafts, bool is_background);
/* Waits until every urgent job is done, or has been moved to the background. That happens to a job that has
 * used `max_job_seconds` of processor time, and to all other urgent jobs with its grammar. */
void mask_pool_wait(mask_pool *pool, double max_job_seconds);

typedef struct {
    const uint32_t *masks; /* one, and then one for each draft; null if the grammar has failed */
    const char *error;     /* the cause of that */
    double cpu_seconds;
    size_t n_bytes; /* of host memory that the sequence's grammar state now takes */
} mask_result;

bool mask_job_has_started(const mask_job *job);
/* Null until the job is done. The result is valid until the job is started again or released. */
const mask_result *mask_job_result(const mask_job *job);
