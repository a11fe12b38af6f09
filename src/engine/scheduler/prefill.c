/* Chunked prefill: how much prefill goes into a step, and whose.
 *
 * Short prefills go first, since they finish soonest. The most senior one, the first to arrive among those of
 * the highest priority, is sure of a share of every step, so a long prompt is never starved.
 *
 * While any sequence is decoding, and for a moment afterwards, the chunks are sized by their measured cost,
 * so that the step takes about the target time. Otherwise they fill max_num_batched_tokens. */
#include "engine/scheduler/scheduler_internal.h"

#include <math.h>
#include <stdlib.h>

/* The most senior prefill is sure of one part in so many of a step's budget. */
enum { SENIOR_SHARE = 4 };
/* Where steps cannot meet the target, prefill still gets this many times a step's fixed cost, which bounds
 * what cutting it into chunks wastes. */
static const double MIN_WORK_PER_FIXED_COST = 3;
/* A client whose reply has just ended is likely to send its next request, which should not meet a full step.
 */
static const double SHARED_SECONDS = 2;
/* Small steps say little about the cost of a large one, so a step is at most this many times the largest. */
enum { MAX_EXTRAPOLATION = 4 };
/* A shorter chunk would take a device hardly less time. */
enum { MIN_GPU_CHUNK = 256, MIN_CPU_CHUNK = PREFILL_CHUNK_ALIGNMENT };

/* ---- The running prefills ---- */

/* Its length for ranking, if it had so many tokens left. */
static int64_t length_with_group(const sequence *seq, int32_t n_tokens)
{
    return n_tokens + (seq->group && seq->group->n_running > 0 ? seq->group->n_prefill_tokens : 0);
}

void prefill_list(scheduler *s, sequence *seq)
{
    if (seq->group && seq->group->n_running == 1)
        seq->group->n_prefill_tokens = 0;
    int32_t n_left = prefill_tokens_left(seq);
    bool has_prompt_pages_to_come = seq->n_published < MIN(seq->n_keys, seq->prompt_boundary / PAGE_TOKENS);
    if (n_left == 0 && !has_prompt_pages_to_come)
        return;
    int64_t length = length_with_group(seq, n_left);
    s->prefills[s->n_prefills++] = (running_prefill){.seq = seq, .priority = seq->priority, .length = length};
    if (seq->group)
        seq->group->n_prefill_tokens = length;
}

void prefill_list_running(scheduler *s)
{
    s->n_prefills = 0;
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        if (seq->group)
            seq->group->n_prefill_tokens = 0;
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        prefill_list(s, seq);
}

static int compare_ranks(const void *left, const void *right)
{
    const running_prefill *a = left, *b = right;
    if (a->priority != b->priority)
        return a->priority < b->priority ? -1 : 1;
    if (a->length != b->length)
        return a->length < b->length ? -1 : 1;
    return (a->seq->arrival > b->seq->arrival) - (a->seq->arrival < b->seq->arrival);
}

/* Admitting a sequence any earlier would only hold its pages, and evict cached ones, for nothing. */
bool prefill_has_room_for(const scheduler *s, const sequence *seq, int32_t n_tokens)
{
    running_prefill own = {
        .seq = (sequence *)seq, .priority = seq->priority, .length = length_with_group(seq, n_tokens)};
    int64_t n_ahead = 0;
    bool is_most_senior = true;
    for (const running_prefill *p = s->prefills; p < s->prefills + s->n_prefills; p++) {
        int32_t n_left = prefill_tokens_left(p->seq);
        n_ahead += compare_ranks(p, &own) < 0 ? n_left : 0;
        is_most_senior &= n_left == 0 || is_more_senior(seq, p->seq);
    }
    return is_most_senior || n_ahead < s->model->max_num_batched_tokens;
}

/* ---- The budget ---- */

typedef struct {
    int32_t n_tokens;
    double seconds; /* infinite if only tokens count */
} prefill_budget;

static int32_t min_chunk_tokens(const scheduler *s)
{
    return s->model->is_on_gpu ? MIN_GPU_CHUNK : MIN_CPU_CHUNK;
}

static bool is_anyone_decoding(const scheduler *s)
{
    const sequence *seq = s->running.first;
    while (seq && !sequence_is_decoding(seq))
        seq = seq->next;
    return seq != NULL;
}

/* The time that prefill may add to the step, which has its decodes already. It gets no less than they do. */
static double budget_seconds(const scheduler *s, const scheduler_output *step)
{
    double fixed = s->cost.rates[COST_FIXED], decodes = step_cost_seconds(&s->cost, &step->work);
    return MAX(s->target_step_seconds - fixed - decodes, MAX(MIN_WORK_PER_FIXED_COST * fixed, decodes));
}

/* How many of a sequence's next max_tokens fit into that time, with the encoding of their images. */
static int32_t fit_chunk(const scheduler *s, const sequence *seq, int32_t max_tokens, double seconds)
{
    int32_t first = seq->n_computed, n_tokens = step_cost_fit_chunk(&s->cost, first, max_tokens, seconds);
    if (seconds == INFINITY)
        return n_tokens;
    for (int32_t i = sequence_image_from(seq, first);
         i < seq->n_images && seq->images[i].position < first + n_tokens; i++) {
        int32_t n_before = seq->images[i].position - first;
        if (n_before < 0)
            continue;
        seconds -= step_cost_image_seconds(&s->cost, image_grid_tokens(seq->images[i].picture->grid));
        n_tokens = MAX(step_cost_fit_chunk(&s->cost, first, n_tokens, seconds), n_before);
    }
    return n_tokens;
}

/* A short prompt whose first token comes from this step is waiting for it, just as a decoding sequence is. */
static bool has_short_prompt(const scheduler *s, const scheduler_output *step, double seconds)
{
    const sequence *first = s->prefills[0].seq;
    int32_t n_left = prefill_tokens_left(first);
    return n_left < s->model->max_num_batched_tokens - step_tokens(step) &&
           fit_chunk(s, first, n_left, seconds) == n_left;
}

static prefill_budget settle_budget(scheduler *s, const scheduler_output *step)
{
    if (step->n_decodes > 0 || is_anyone_decoding(s))
        s->shared_seconds_left = SHARED_SECONDS;
    double seconds = budget_seconds(s, step);
    bool is_timed =
        s->target_step_seconds > 0 && (s->shared_seconds_left > 0 || has_short_prompt(s, step, seconds));
    int32_t n_tokens = s->model->max_num_batched_tokens - step_tokens(step);
    if (is_timed && s->shared_seconds_left > 0 && s->cost.most_prefill_tokens > 0)
        n_tokens = MIN(n_tokens, MAX_EXTRAPOLATION * MAX(s->cost.most_prefill_tokens, min_chunk_tokens(s)));
    return (prefill_budget){.n_tokens = n_tokens, .seconds = is_timed ? seconds : INFINITY};
}

/* ---- Chunks ---- */

/* A chunk that is sure of progress gets the least useful length, even if the time is used up. */
static int32_t size_chunk(const scheduler *s, const running_prefill *p, prefill_budget budget,
                          bool must_progress)
{
    const sequence *seq = p->seq;
    int32_t n_left = p->fork_position > 0 ? p->fork_position - seq->n_computed : prefill_tokens_left(seq);
    n_left = MIN(n_left, prefill_tokens_left(seq));
    int32_t min_chunk = MIN(min_chunk_tokens(s), n_left);

    int32_t n_tokens = fit_chunk(s, seq, n_left, budget.seconds);
    if (n_tokens < min_chunk)
        n_tokens = must_progress ? min_chunk : 0;
    bool is_aligned = s->model->is_deterministic || n_tokens <= budget.n_tokens;
    n_tokens = MIN(n_tokens, budget.n_tokens);
    return n_tokens < n_left && is_aligned ? n_tokens / PREFILL_CHUNK_ALIGNMENT * PREFILL_CHUNK_ALIGNMENT
                                           : n_tokens;
}

/* Drops the entries that have nothing left to prefill or are waiting for a grammar mask, and sorts the
 * others. Returns the most senior. */
static const running_prefill *rank_prefills(scheduler *s)
{
    int32_t count = 0;
    for (int32_t i = 0; i < s->n_prefills; i++)
        if (prefill_tokens_left(s->prefills[i].seq) > 0 && !s->prefills[i].seq->is_waiting_for_mask)
            s->prefills[count++] = s->prefills[i];
    s->n_prefills = count;
    qsort(s->prefills, (size_t)count, sizeof *s->prefills, compare_ranks);
    const running_prefill *senior = s->prefills;
    for (const running_prefill *p = s->prefills; p < s->prefills + count; p++)
        if (is_more_senior(p->seq, senior->seq))
            senior = p;
    return senior;
}

static prefill_budget senior_share_of(const scheduler *s, prefill_budget budget)
{
    int32_t n_tokens = CEIL_DIV(budget.n_tokens, SENIOR_SHARE);
    return (prefill_budget){
        .n_tokens = s->model->is_deterministic ? ROUND_UP(n_tokens, PREFILL_CHUNK_ALIGNMENT) : n_tokens,
        .seconds = isinf(budget.seconds) ? 0 : budget.seconds / SENIOR_SHARE};
}

void prefill_schedule_chunks(scheduler *s, scheduler_output *step)
{
    const running_prefill *senior = rank_prefills(s);
    if (s->n_prefills == 0)
        return;
    prefill_budget left = settle_budget(s, step), reserved = senior_share_of(s, left);
    bool has_tokens_left = false;
    /* The least chunk may exceed the budget, as with an image. Later steps then make up for it. */
    bool may_overrun = s->overrun_seconds <= 0 || step->n_items == 0 || isinf(left.seconds);
    for (const running_prefill *p = s->prefills; p < s->prefills + s->n_prefills; p++) {
        prefill_budget own = left;
        if (p < senior)
            own =
                (prefill_budget){MAX(left.n_tokens - reserved.n_tokens, 0), left.seconds - reserved.seconds};
        int32_t n_tokens = size_chunk(s, p, own, may_overrun && (p == senior || p == s->prefills));
        if (n_tokens > 0) {
            double before = step_cost_seconds(&s->cost, &step->work);
            scheduled_seq chunk = {.seq = p->seq, .kind = SEQ_PREFILL, .n_tokens = n_tokens};
            scheduler_add_item(s, step, chunk, p->awaited_boundary);
            left.n_tokens -= n_tokens;
            left.seconds -= step_cost_seconds(&s->cost, &step->work) - before;
        }
        has_tokens_left |= p->seq->n_computed + PAGE_TOKENS < sequence_prefill_length(p->seq);
    }
    s->overrun_seconds = MAX(s->overrun_seconds - left.seconds, 0);
    step->is_part_of_long_prefill = has_tokens_left && s->target_step_seconds > 0 &&
                                    step_cost_seconds(&s->cost, &step->work) > s->target_step_seconds / 2;
}
