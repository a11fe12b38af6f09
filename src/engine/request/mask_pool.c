#include "engine/request/mask_pool.h"

#include "base/reclaimer.h"
#include "base/threads.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { BACKGROUND_NICENESS = 5 };
/* An urgent thread whose job is moved to the background is replaced, and ends with that job. This limits how
 * many do so at once, because a slow mask may take hundreds of megabytes. */
enum { MAX_DEMOTED_THREADS = 4 };

static const double POLL_SECONDS = 0.002;
/* A step stops waiting when no job has finished for this long. The jobs may be blocked on a lock in a grammar
 * whose holder, at its low priority, gets no processor time. */
static const double STALL_SECONDS = 0.25;

typedef enum { JOB_IDLE, JOB_QUEUED, JOB_RUNNING, JOB_DONE } job_state;
typedef enum { URGENT, BACKGROUND, DEMOTED, N_THREAD_ROLES } thread_role;

typedef struct {
    mask_pool *pool;
    thread_role role;
    pid_t id;
    clockid_t cpu_clock;
} mask_thread;

struct mask_job {
    /* These belong to the thread that is running the job, and otherwise to the engine's. */
    logits_processor processor;
    buffer new_tokens; /* of int32_t, which the processor has yet to accept */
    int32_t drafts[MAX_DRAFTS], n_drafts;
    buffer masks;
    error failure;
    mask_result result;

    /* Only the engine's thread changes these. */
    mask_pool *pool; /* null until the job is first started */
    const grammar *grammar;
    const sequence_group *group; /* this and `grammar` are only compared */
    int32_t n_tokens_given;

    /* The pool's lock guards the rest, though the engine's thread may read `state` without it. */
    _Atomic job_state state;
    TAILQ_ENTRY(mask_job) link;
    bool is_background, is_released;
    uint64_t round;      /* its place in the background queue */
    mask_thread *thread; /* while it is running */
    double cpu_seconds_at_start;
};

typedef TAILQ_HEAD(job_list, mask_job) job_list;

typedef struct {
    job_list jobs;
    int32_t n_unfinished; /* queued or running */
    pthread_cond_t has_job;
} job_queue;

struct mask_pool {
    void (*on_background_done)(void *user);
    void *user;
    int32_t max_threads;

    pthread_mutex_t lock;
    job_queue queues[2]; /* by role: urgent and background */
    job_list running;    /* of both kinds */
    uint64_t current_round;
    int32_t n_threads[N_THREAD_ROLES];
    thread_joiner joiner;
    double last_progress_at;    /* when a step began to wait, or an urgent job last finished */
    pthread_cond_t has_changed; /* the last urgent job has finished, or a thread has ended */
    bool is_closing;
};

static double seconds_on(clockid_t clock)
{
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* ---- Jobs ---- */

mask_job *mask_job_create(const logits_processor *processor)
{
    mask_job *job = xcalloc(1, sizeof *job);
    job->processor = *processor;
    job->grammar = processor->grammar;
    job->n_tokens_given = processor->position;
    return job;
}

static void free_job(void *object)
{
    mask_job *job = object;
    logits_processor_destroy(&job->processor);
    buffer_free(&job->new_tokens);
    buffer_free(&job->masks);
    free(job);
}

static void compute_masks(mask_job *job)
{
    logits_processor *processor = &job->processor;
    const int32_t *tokens = (const int32_t *)job->new_tokens.data;
    bool ok = true;
    for (size_t i = 0; ok && i < job->new_tokens.length / sizeof *tokens; i++)
        ok = logits_processor_accept(processor, tokens[i], &job->failure);
    buffer_truncate(&job->new_tokens, 0);
    buffer_truncate(&job->masks, 0);
    uint32_t *masks = buffer_extend(&job->masks, (size_t)(1 + job->n_drafts) *
                                                     mask_words(processor->vocab_size) * sizeof *masks);
    ok = ok && logits_processor_fill_masks(processor, job->drafts, job->n_drafts, masks, &job->failure);
    job->result = (mask_result){
        .masks = ok ? masks : NULL,
        .error = ok ? NULL : job->failure.message,
        .cpu_seconds = seconds_on(CLOCK_THREAD_CPUTIME_ID) - job->cpu_seconds_at_start,
        .n_bytes = logits_processor_bytes(processor),
    };
}

bool mask_job_has_started(const mask_job *job)
{
    return job->state != JOB_IDLE;
}

const mask_result *mask_job_result(const mask_job *job)
{
    return job->state == JOB_DONE ? &job->result : NULL;
}

/* ---- Threads. Their functions are called with the lock held. ---- */

static void lower_priority(const mask_thread *thread)
{
    /* On Linux, a priority belongs to one thread and not to the process. */
    setpriority(PRIO_PROCESS, (id_t)thread->id,
                getpriority(PRIO_PROCESS, (id_t)thread->id) + BACKGROUND_NICENESS);
}

static void run_job(mask_thread *self, mask_job *job)
{
    mask_pool *pool = self->pool;
    job->state = JOB_RUNNING;
    job->thread = self;
    job->cpu_seconds_at_start = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    if (job->is_background)
        pool->current_round = job->round;
    TAILQ_INSERT_TAIL(&pool->running, job, link);
    if (!job->is_released) {
        pthread_mutex_unlock(&pool->lock);
        compute_masks(job);
        pthread_mutex_lock(&pool->lock);
    }

    pool->queues[job->is_background].n_unfinished--;
    TAILQ_REMOVE(&pool->running, job, link);
    if (!job->is_background) {
        pool->last_progress_at = monotonic_seconds();
        if (pool->queues[URGENT].n_unfinished == 0)
            pthread_cond_broadcast(&pool->has_changed);
    }
    bool is_released = job->is_released, is_background = job->is_background;
    job->state = JOB_DONE;
    if (!is_released && !is_background)
        return;
    pthread_mutex_unlock(&pool->lock);
    if (is_released)
        free_job(job);
    else
        pool->on_background_done(pool->user);
    pthread_mutex_lock(&pool->lock);
}

static void *run_thread(void *argument)
{
    mask_thread *self = argument;
    mask_pool *pool = self->pool;
    self->id = gettid();
    pthread_setname_np(pthread_self(), "glim-masks");
    pthread_getcpuclockid(pthread_self(), &self->cpu_clock);
    if (self->role == BACKGROUND)
        lower_priority(self);
    job_queue *queue = &pool->queues[self->role];
    pthread_mutex_lock(&pool->lock);
    while (self->role != DEMOTED && !(pool->is_closing && TAILQ_EMPTY(&queue->jobs))) {
        mask_job *job = TAILQ_FIRST(&queue->jobs);
        if (job) {
            TAILQ_REMOVE(&queue->jobs, job, link);
            run_job(self, job);
        } else {
            pthread_cond_wait(&queue->has_job, &pool->lock);
        }
    }
    pool->n_threads[self->role]--;
    free(self);
    pthread_cond_broadcast(&pool->has_changed);
    thread_unlock_and_end(&pool->joiner, &pool->lock);
    return NULL;
}

/* Starts another thread if the queue has more jobs than threads. Returns whether it has any thread. */
static bool provide_thread(mask_pool *pool, thread_role role)
{
    int32_t n_wanted = MIN(MAX(pool->queues[role].n_unfinished, 1), pool->max_threads);
    if (pool->n_threads[role] >= n_wanted)
        return true;
    mask_thread *thread = xmalloc(sizeof *thread);
    *thread = (mask_thread){.pool = pool, .role = role};
    if (thread_start(run_thread, thread) == 0)
        pool->n_threads[role]++;
    else
        free(thread);
    return pool->n_threads[role] > 0;
}

/* ---- Queues. Their functions are called with the lock held. ---- */

/* The choices of one request are advanced a few at a time, so that a grammar that will run out of time does
 * so before every choice has spent nearly as long. The job therefore takes the place of the first choice that
 * is behind it. Returns the job that is left without a place. */
static mask_job *overtake_sibling(job_list *jobs, mask_job *job)
{
    mask_job *behind = job->group ? TAILQ_FIRST(jobs) : NULL;
    while (behind && !(behind->group == job->group && behind->n_tokens_given < job->n_tokens_given))
        behind = TAILQ_NEXT(behind, link);
    if (!behind)
        return job;
    job->round = behind->round;
    TAILQ_INSERT_BEFORE(behind, job, link);
    TAILQ_REMOVE(jobs, behind, link);
    return behind;
}

/* A background job goes one round after the last that has its grammar, and behind the others of that round.
 */
static void insert_in_turn(mask_pool *pool, mask_job *job)
{
    job_list *jobs = &pool->queues[BACKGROUND].jobs;
    job = overtake_sibling(jobs, job);
    job->round = pool->current_round + 1;
    mask_job *later = NULL;
    for (mask_job *other = TAILQ_FIRST(jobs); other; other = TAILQ_NEXT(other, link)) {
        if (other->grammar == job->grammar) {
            job->round = other->round + 1;
            later = NULL;
        } else if (!later && other->round > job->round) {
            later = other;
        }
    }
    if (later)
        TAILQ_INSERT_BEFORE(later, job, link);
    else
        TAILQ_INSERT_TAIL(jobs, job, link);
}

static void enqueue(mask_pool *pool, mask_job *job, bool is_background)
{
    job_queue *queue = &pool->queues[is_background];
    job->is_background = is_background;
    job->state = JOB_QUEUED;
    queue->n_unfinished++;
    if (is_background)
        insert_in_turn(pool, job);
    else
        TAILQ_INSERT_TAIL(&queue->jobs, job, link);
    provide_thread(pool, is_background ? BACKGROUND : URGENT);
    pthread_cond_signal(&queue->has_job);
}

static void dequeue(mask_pool *pool, mask_job *job)
{
    job_queue *queue = &pool->queues[job->is_background];
    TAILQ_REMOVE(&queue->jobs, job, link);
    queue->n_unfinished--;
}

static void demote_running(mask_pool *pool, mask_job *job)
{
    job->is_background = true;
    pool->queues[URGENT].n_unfinished--;
    pool->queues[BACKGROUND].n_unfinished++;
    if (pool->n_threads[DEMOTED] == MAX_DEMOTED_THREADS)
        return;
    /* The last urgent thread stays unless a replacement can be started. */
    pool->n_threads[URGENT]--;
    job->thread->role = provide_thread(pool, URGENT) ? DEMOTED : URGENT;
    pool->n_threads[job->thread->role]++;
    if (job->thread->role == DEMOTED)
        lower_priority(job->thread);
}

/* Moves the urgent jobs that have this grammar to the background, or all of them if it is null. */
static void demote(mask_pool *pool, const grammar *slow)
{
    for (mask_job *job = TAILQ_FIRST(&pool->queues[URGENT].jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!slow || job->grammar == slow) {
            dequeue(pool, job);
            enqueue(pool, job, true);
        }
    }
    for (mask_job *job = TAILQ_FIRST(&pool->running); job; job = TAILQ_NEXT(job, link))
        if (!job->is_background && (!slow || job->grammar == slow))
            demote_running(pool, job);
}

/* A running urgent job that is slow itself, or that shares its grammar with a slow background job. The latter
 * may hold a lock in the grammar, so that the urgent job is blocked and uses no processor time. */
static const mask_job *find_slow_job(const mask_pool *pool, double max_job_seconds)
{
    for (const mask_job *slow = TAILQ_FIRST(&pool->running); slow; slow = TAILQ_NEXT(slow, link)) {
        if (seconds_on(slow->thread->cpu_clock) - slow->cpu_seconds_at_start < max_job_seconds)
            continue;
        for (const mask_job *job = TAILQ_FIRST(&pool->running); job; job = TAILQ_NEXT(job, link))
            if (!job->is_background && job->grammar == slow->grammar)
                return job;
    }
    return NULL;
}

/* Past MAX_DEMOTED_THREADS, an urgent thread stays one, and is of no use until its slow job ends. */
static bool are_urgent_threads_stuck(const mask_pool *pool)
{
    int32_t n_stuck = 0;
    for (const mask_job *job = TAILQ_FIRST(&pool->running); job; job = TAILQ_NEXT(job, link))
        n_stuck += job->is_background && job->thread->role == URGENT;
    return n_stuck == pool->n_threads[URGENT];
}

/* ---- The pool ---- */

mask_pool *mask_pool_open(int32_t max_threads, void (*on_background_done)(void *user), void *user)
{
    mask_pool *pool = xcalloc(1, sizeof *pool);
    pool->on_background_done = on_background_done;
    pool->user = user;
    pool->max_threads = max_threads;
    pthread_mutex_init(&pool->lock, NULL);
    TAILQ_INIT(&pool->running);
    for (size_t i = 0; i < COUNT_OF(pool->queues); i++) {
        TAILQ_INIT(&pool->queues[i].jobs);
        pthread_cond_init(&pool->queues[i].has_job, NULL);
    }
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&pool->has_changed, &attributes);
    pthread_condattr_destroy(&attributes);
    return pool;
}

void mask_pool_close(mask_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    for (size_t i = 0; i < COUNT_OF(pool->queues); i++)
        pthread_cond_broadcast(&pool->queues[i].has_job);
    while (pool->n_threads[URGENT] + pool->n_threads[BACKGROUND] + pool->n_threads[DEMOTED] > 0)
        pthread_cond_wait(&pool->has_changed, &pool->lock);
    thread_unlock_and_join_all(&pool->joiner, &pool->lock);
    for (size_t i = 0; i < COUNT_OF(pool->queues); i++)
        pthread_cond_destroy(&pool->queues[i].has_job);
    pthread_cond_destroy(&pool->has_changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void mask_job_release(mask_job *job)
{
    if (!job)
        return;
    mask_pool *pool = job->pool;
    if (!pool) {
        reclaimer_post(free_job, job);
        return;
    }
    /* Freeing a large grammar state takes a while, so a background thread does that too. */
    pthread_mutex_lock(&pool->lock);
    job->is_released = true;
    if (job->state == JOB_IDLE || job->state == JOB_DONE)
        enqueue(pool, job, true);
    pthread_mutex_unlock(&pool->lock);
}

void mask_pool_start(mask_pool *pool, mask_job *job, const sequence *seq, const int32_t *drafts,
                     int32_t n_drafts, bool is_background)
{
    if (job->state != JOB_IDLE && job->n_tokens_given == seq->n_tokens && n_drafts == 0)
        return;
    INVARIANT(job->state == JOB_IDLE || job->state == JOB_DONE);
    buffer_append(&job->new_tokens, seq->tokens + job->n_tokens_given,
                  (size_t)(seq->n_tokens - job->n_tokens_given) * sizeof *seq->tokens);
    job->n_tokens_given = seq->n_tokens;
    job->group = seq->group;
    job->n_drafts = n_drafts;
    for (int32_t i = 0; i < n_drafts; i++)
        job->drafts[i] = drafts[i];

    pthread_mutex_lock(&pool->lock);
    /* Once there is a thread of each role, there always is. */
    if (provide_thread(pool, URGENT) && provide_thread(pool, BACKGROUND)) {
        job->pool = pool;
        enqueue(pool, job, is_background);
    } else {
        job->result = (mask_result){.error = "cannot start a thread for grammar masks"};
        job->state = JOB_DONE;
    }
    pthread_mutex_unlock(&pool->lock);
}

void mask_pool_wait(mask_pool *pool, double max_job_seconds)
{
    pthread_mutex_lock(&pool->lock);
    double started_at = pool->last_progress_at = monotonic_seconds();
    while (pool->queues[URGENT].n_unfinished > 0) {
        double now = monotonic_seconds(), deadline = now + POLL_SECONDS;
        const mask_job *slow = now - started_at >= POLL_SECONDS ? find_slow_job(pool, max_job_seconds) : NULL;
        if (slow || are_urgent_threads_stuck(pool) || now - pool->last_progress_at > STALL_SECONDS) {
            demote(pool, slow ? slow->grammar : NULL);
            continue;
        }
        struct timespec until = {.tv_sec = (time_t)deadline,
                                 .tv_nsec = (long)(1e9 * (deadline - floor(deadline)))};
        pthread_cond_timedwait(&pool->has_changed, &pool->lock, &until);
    }
    pthread_mutex_unlock(&pool->lock);
}
