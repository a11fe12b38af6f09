/* Decides when a step waits for a sequence's grammar mask, and when the sequence waits instead.
 *
 * A mask depends on the previous token, which arrives only after the next forward pass has been launched.
 * Most masks are quick, so they are computed during that pass, and its sampling waits for them. A sequence
 * whose masks have been slow sits out of the batch after each token, until its next mask has been computed in
 * the background. If a mask turns out to be slow while a step is waiting, the step goes on without that
 * sequence. Its recurrent state has advanced by then, so it is preempted, and resumes once the mask is ready.
 */
#include "engine/loop/replica.h"

#include "base/host_limits.h"

#include <math.h>

/* All of a step's masks together may take about as long as the step. Each one's share is within these bounds.
 */
static const double MIN_SHARE_SECONDS = 0.00025, MAX_SHARE_SECONDS = 0.005;
/* A preemption costs more than a short wait, so a step waits about two steps' time for a mask, within these.
 */
static const double MIN_WAIT_SECONDS = 0.01, MAX_WAIT_SECONDS = 0.05;
/* The weight of the latest mask in a sequence's average. One odd mask should not take it out of the batch. */
static const double LATEST_WEIGHT = 0.25;

/* A mask may take longer than this while a large grammar works out its states, but only by so much over all
 * the choices of a request. Otherwise one request could keep the background threads busy for hours. */
static const double OVERTIME_AFTER_SECONDS = 0.25, MAX_OVERTIME_SECONDS = 3;

/* After its first preemption for a mask, a sequence's masks stay in the background for at least this many
 * tokens. That doubles each time, so that a grammar cannot keep making steps wait. */
enum { FIRST_BACKOFF_TOKENS = 8, MAX_BACKOFF_DOUBLINGS = 20 };

enum { MIN_THREADS = 2, MAX_THREADS = 8 };

static double clamp(double value, double low, double high)
{
    return fmin(fmax(value, low), high);
}

static int32_t count_drafts(const scheduled_seq *item)
{
    return item->kind == SEQ_VERIFY ? item->n_tokens - 1 : 0;
}

/* ---- Masks in the background ---- */

static void wake_engine_loop(void *owner)
{
    request_queue *queue = owner;
    pthread_mutex_lock(queue->lock);
    queue->pending.has_masks = true;
    pthread_cond_broadcast(queue->has_input);
    pthread_mutex_unlock(queue->lock);
}

void replica_open_masks(replica *rep)
{
    int32_t n_threads = (int32_t)clamp(host_usable_cpus() / 2.0, MIN_THREADS, MAX_THREADS);
    rep->masks.pool = mask_pool_open(n_threads, wake_engine_loop, &rep->queue);
    /* The CPU back end needs every processor for the model, and finishes a step before its masks start. */
    rep->masks.n_parallel = rep->worker->model_info.is_on_gpu ? n_threads : 1;
}

void replica_time_step(replica *rep)
{
    /* The estimate may only double with each step, because the interval can include an idle spell. */
    double now = monotonic_seconds(), interval = now - rep->masks.step_started_at;
    rep->masks.step_seconds = fmin(interval, 2 * rep->masks.step_seconds + MIN_WAIT_SECONDS / 2);
    rep->masks.step_started_at = now;
}

static void wait_in_background(replica *rep, request *r)
{
    if (r->grammar.is_awaited)
        return;
    mask_pool_start(rep->masks.pool, r->grammar.job, &r->seq, NULL, 0, true);
    LIST_INSERT_HEAD(&rep->masks.awaited, r, grammar.link);
    r->grammar.is_awaited = true;
}

void replica_start_background_mask(replica *rep, request *r)
{
    if (r->seq.is_waiting_for_mask && !r->finish && !scheduler_is_in_pipeline(&rep->scheduler, &r->seq))
        wait_in_background(rep, r);
}

void replica_collect_background_masks(replica *rep)
{
    for (request *r = LIST_FIRST(&rep->masks.awaited), *next; r; r = next) {
        next = LIST_NEXT(r, grammar.link);
        const mask_result *result = mask_job_result(r->grammar.job);
        if (!result)
            continue;
        LIST_REMOVE(r, grammar.link);
        r->grammar.is_awaited = r->seq.is_waiting_for_mask = false;
        if (!result->masks)
            replica_end_early(rep, r, GLIM_FINISH_ERROR, result->error);
    }
}

/* ---- The masks of a step ---- */

static void set_slow(sequence *seq, bool is_slow)
{
    seq->has_slow_masks = seq->is_waiting_for_mask = is_slow;
    /* A mask in the background is computed before the drafts are known. */
    if (is_slow)
        seq->n_drafts = 0;
}

static void move_to_background(replica *rep, request *r)
{
    r->grammar.slow_until = (int64_t)r->seq.n_tokens +
                            ((int64_t)FIRST_BACKOFF_TOKENS << MIN(r->grammar.n_late, MAX_BACKOFF_DOUBLINGS));
    r->grammar.n_late++;
    set_slow(&r->seq, true);
    wait_in_background(rep, r);
}

/* A request's samples that have had no mask yet would each make a step wait in the same way. */
static void move_samples_to_background(replica *rep, const sequence_queue *queue, const sequence_group *group)
{
    for (sequence *seq = queue->first; group && seq; seq = seq->next) {
        request *r = request_of(seq);
        if (seq->group == group && r->grammar.job && !mask_job_has_started(r->grammar.job) &&
            !scheduler_is_in_pipeline(&rep->scheduler, seq))
            move_to_background(rep, r);
    }
}

static void give_up_waiting(replica *rep, const scheduled_seq *item)
{
    request *r = request_of(item->seq);
    scheduler_retract(&rep->scheduler, item, "its grammar was slow to give the next token's mask");
    move_to_background(rep, r);
    move_samples_to_background(rep, &rep->scheduler.running, r->seq.group);
    move_samples_to_background(rep, &rep->scheduler.waiting, r->seq.group);
}

static bool count_overtime(request *r, const mask_result *result)
{
    double *overtime = r->seq.group ? &r->seq.group->mask_overtime_seconds : &r->grammar.overtime_seconds;
    *overtime += fmax(result->cpu_seconds - OVERTIME_AFTER_SECONDS, 0);
    return *overtime <= MAX_OVERTIME_SECONDS;
}

static void use_result(request *r, const mask_result *result, double share_seconds)
{
    r->grammar.n_bytes = result->n_bytes;
    r->grammar.mean_seconds += LATEST_WEIGHT * (result->cpu_seconds - r->grammar.mean_seconds);
    set_slow(&r->seq, r->grammar.mean_seconds > share_seconds || r->seq.n_tokens < r->grammar.slow_until);
}

/* Writes the masks that need no grammar, starts the jobs for the others, and returns how many those are. */
static int32_t start_masks(replica *rep, const scheduler_output *step, const int32_t *slot_tokens,
                           uint32_t *masks)
{
    int32_t n_jobs = 0;
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        if (!item->seq || !item->mask)
            continue;
        request *r = request_of(item->seq);
        int32_t drafts[MAX_DRAFTS] = {0}, n_drafts = count_drafts(item);
        for (int32_t i = 0; i < n_drafts; i++)
            drafts[i] = item->match_length > 0
                            ? r->seq.drafts.found[i]
                            : slot_tokens[(i + 1) * rep->worker->plan.n_slots + item->slot];
        uint32_t *own = masks + (size_t)(item->mask - 1) * mask_words(rep->writer.vocab_size);
        n_jobs += r->grammar.job != NULL;
        if (r->grammar.job)
            mask_pool_start(rep->masks.pool, r->grammar.job, &r->seq, drafts, n_drafts, false);
        else if (!logits_processor_fill_masks(&r->processor, drafts, n_drafts, own, &r->failure))
            replica_end_early(rep, r, GLIM_FINISH_ERROR, r->failure.message);
    }
    return n_jobs;
}

void replica_fill_masks(replica *rep, const scheduler_output *step, const int32_t *slot_tokens,
                        uint32_t *masks)
{
    double step_seconds = rep->masks.step_seconds, start = monotonic_seconds();
    int32_t n_jobs = start_masks(rep, step, slot_tokens, masks);
    if (n_jobs == 0)
        return;
    mask_pool_wait(rep->masks.pool, clamp(2 * step_seconds, MIN_WAIT_SECONDS, MAX_WAIT_SECONDS));
    rep->masks.step_started_at += monotonic_seconds() - start;

    size_t n_words = mask_words(rep->writer.vocab_size);
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        request *r = item->seq && item->mask ? request_of(item->seq) : NULL;
        if (!r || !r->grammar.job)
            continue;
        const mask_result *result = mask_job_result(r->grammar.job);
        if (!result) {
            give_up_waiting(rep, item);
        } else if (!result->masks) {
            replica_end_early(rep, r, GLIM_FINISH_ERROR, result->error);
        } else if (!count_overtime(r, result)) {
            replica_end_early(rep, r, GLIM_FINISH_ERROR,
                              "the grammar is too complex: too many of its masks are slow to compute");
        } else {
            memcpy(masks + (size_t)(item->mask - 1) * n_words, result->masks,
                   (size_t)(1 + count_drafts(item)) * n_words * sizeof *masks);
            use_result(
                r, result,
                clamp(step_seconds * rep->masks.n_parallel / n_jobs, MIN_SHARE_SECONDS, MAX_SHARE_SECONDS));
        }
    }
}
