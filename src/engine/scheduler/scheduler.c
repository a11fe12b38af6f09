/* The scheduler's queues, preemption, decoding and the order in which a step is put together. */
#include "base/log.h"
#include "engine/scheduler/scheduler_internal.h"

#include <inttypes.h>
#include <stdlib.h>

/* A GPU needs long chunks to keep its tensor cores busy, and a CPU does not. */
static const double GPU_TARGET_STEP_MS = 80, CPU_TARGET_STEP_MS = 8;
/* On a CPU, each decoding sequence lengthens a step by about as much as the first, so while other requests
 * are running, only so many samples of one request decode at a time. On a GPU they add little. */
enum { MAX_CPU_DECODES_PER_GROUP = 8 };

/* With offloaded experts, a prefill step streams them from host memory however short it is, so shortening
 * steps would only multiply that cost. */
static double settle_target_step_seconds(const glim_model *model, const glim_options *options)
{
    if (options->target_step_ms != 0)
        return MAX(options->target_step_ms, 0) / 1e3;
    return model->host_experts > 0 ? 0 : (model->is_on_gpu ? GPU_TARGET_STEP_MS : CPU_TARGET_STEP_MS) / 1e3;
}

void scheduler_init(scheduler *s, const glim_model *model, const glim_options *options, cache_sizes sizes)
{
    INVARIANT(sizes.n_slots > 0 && model->max_num_batched_tokens >= sizes.n_slots);
    *s = (scheduler){
        .model = model,
        .has_priorities = options->scheduling_policy == GLIM_SCHEDULE_PRIORITY,
        .target_step_seconds = settle_target_step_seconds(model, options),
        .n_stages = MAX(model->pipeline_parallel_size, 1),
        .n_kept_steps = MAX(model->pipeline_parallel_size, 2),
        .prefills = xcalloc((size_t)sizes.n_slots, sizeof *s->prefills),
    };
    draft_length_init(&s->drafting, model->max_model_drafts, options->fixed_draft_length, sizes.n_slots);
    prefix_cache_init(&s->cache, sizes);

    s->steps = xcalloc((size_t)s->n_kept_steps, sizeof *s->steps);
    for (int32_t i = 0; i < s->n_kept_steps; i++)
        s->steps[i].items = xcalloc((size_t)sizes.n_slots, sizeof(scheduled_seq));
}

void scheduler_destroy(scheduler *s)
{
    prefix_cache_destroy(&s->cache);

    draft_length_destroy(&s->drafting);
    for (int32_t i = 0; i < s->n_kept_steps; i++)
        free(s->steps[i].items);
    free(s->steps);
    free(s->prefills);
    buffer_free(&s->candidates);
}

/* ---- Queues ---- */

/* Inserts it before `next`, which is null for the end of the queue. */
static void queue_insert(scheduler *s, sequence_queue *queue, sequence *seq, sequence *next)
{
    seq->next = next;
    seq->previous = next ? next->previous : queue->last;
    *(seq->previous ? &seq->previous->next : &queue->first) = seq;
    *(next ? &next->previous : &queue->last) = seq;
    queue->length++;
    if (queue == &s->running && seq->group)
        seq->group->n_running++;
}

static void queue_remove(scheduler *s, sequence_queue *queue, sequence *seq)
{
    *(seq->previous ? &seq->previous->next : &queue->first) = seq->next;
    *(seq->next ? &seq->next->previous : &queue->last) = seq->previous;
    seq->previous = seq->next = NULL;
    queue->length--;
    if (queue == &s->running && seq->group)
        seq->group->n_running--;
}

static sequence *queue_find(const sequence_queue *queue, uint64_t id)
{
    sequence *seq = queue->first;
    while (seq && seq->id != id)
        seq = seq->next;
    return seq;
}

void scheduler_add(scheduler *s, sequence *seq)
{
    INVARIANT(sequence_max_inputs(seq) > 0 &&
              pages_for(sequence_max_inputs(seq)) <= s->cache.pages.device.size);
    seq->arrival = ++s->n_arrivals;
    if (!s->has_priorities)
        seq->priority = 0;
    if (s->model->is_deterministic)
        seq->prefill_limit = seq->n_prompt;
    queue_insert(s, &s->waiting, seq, NULL);
}

void scheduler_start_running(scheduler *s, sequence *seq)
{
    queue_remove(s, &s->waiting, seq);
    queue_insert(s, &s->running, seq, NULL);
    seq->is_new = true;
    seq->n_drafts = 0;
    seq->n_overtaken = 0;
    seq->disk_read = 0;
}

static void stop_running(scheduler *s, sequence *seq)
{
    kv_cache_release(&s->cache, seq);
    if (seq->slot < s->cache.slots.size)
        block_pool_release(&s->cache.slots, seq->slot);
    else if (s->cache.snapshots.device.size > 0)
        prefix_cache_release_snapshot(&s->cache, seq->slot, false);

    seq->slot = NO_SLOT;
    seq->n_computed = 0;
    seq->n_pending_drafts = 0;
    queue_remove(s, seq->is_waiting_for_remote_kv ? &s->remote_kv_wait : &s->running, seq);
}

static void return_to_waiting(scheduler *s, sequence *seq)
{
    stop_running(s, seq);
    sequence *next = s->waiting.first;
    while (next && next->arrival < seq->arrival)
        next = next->next;
    queue_insert(s, &s->waiting, seq, next);
}

static void erase_from_steps(scheduler *s, const sequence *seq)
{
    for (scheduler_output *step = s->steps; step < s->steps + s->n_kept_steps; step++)
        for (int32_t i = 0; i < step->n_items; i++)
            if (step->items[i].seq == seq)
                step->items[i].seq = NULL;
}

void scheduler_remove(scheduler *s, sequence *seq)
{
    if (seq->slot == NO_SLOT)
        queue_remove(s, &s->waiting, seq);
    else
        stop_running(s, seq);
    erase_from_steps(s, seq);
}

sequence *scheduler_find(const scheduler *s, uint64_t id)
{
    sequence *seq = queue_find(&s->running, id);
    seq = seq ? seq : queue_find(&s->remote_kv_wait, id);
    return seq ? seq : queue_find(&s->waiting, id);
}

sequence *scheduler_oldest(const scheduler *s)
{
    return s->running.first ? s->running.first : s->waiting.first;
}

/* ---- Transfers between prefill and decode servers ---- */

void scheduler_wait_for_remote_kv(scheduler *s, sequence *seq)
{
    queue_remove(s, &s->running, seq);
    queue_insert(s, &s->remote_kv_wait, seq, NULL);
    seq->is_waiting_for_remote_kv = true;
}

bool scheduler_free_running_slot(scheduler *s, sequence *seq, bool slots_hold_state)
{
    int32_t spare = slots_hold_state ? prefix_cache_take_snapshot(&s->cache, false) : s->cache.slots.size;
    if (spare == NO_SLOT)
        return false;
    if (slots_hold_state)
        prefix_cache_list_copy(&s->cache, (state_copy){.to = spare, .from = seq->slot});
    block_pool_release(&s->cache.slots, seq->slot);
    seq->slot = spare;
    return true;
}

/* Those that were just admitted are at the end of the queue. */
static sequence *first_awaiting_fetch(const scheduler *s)
{
    sequence *first = NULL;
    for (sequence *seq = s->remote_kv_wait.last; seq && seq->awaits_fetch; seq = seq->previous)
        first = seq;
    return first;
}

sequence *scheduler_admit_remote(scheduler *s)
{
    sequence *seq = first_awaiting_fetch(s);
    if (seq)
        seq->awaits_fetch = false;
    return seq;
}

void scheduler_finish_fetch(scheduler *s, sequence *seq, bool is_trusted)
{
    queue_remove(s, &s->remote_kv_wait, seq);
    queue_insert(s, &s->running, seq, NULL);
    seq->is_waiting_for_remote_kv = false;
    seq->has_remote_prefill = false;
    seq->n_cached = seq->n_computed = seq->n_reached = seq->n_prompt - 1;
    if (!is_trusted)
        sequence_disable_caching(seq);
}

void scheduler_abandon_fetch(scheduler *s, sequence *seq)
{
    return_to_waiting(s, seq);
    seq->is_waiting_for_remote_kv = false;
    seq->has_remote_prefill = false;
    seq->n_cached = 0;
}

/* ---- Preemption ---- */

static bool is_preempted_before(const sequence *a, const sequence *b)
{
    if (a->priority == b->priority && group_running(a) != group_running(b))
        return group_running(a) > group_running(b);
    return is_more_senior(b, a);
}

sequence *scheduler_preemption_victim(const scheduler *s)
{
    sequence *victim = s->running.first;
    for (sequence *seq = victim; seq; seq = seq->next)
        if (is_preempted_before(seq, victim))
            victim = seq;
    return victim;
}

void scheduler_preempt(scheduler *s, sequence *seq, const char *reason)
{
    log_warning("request %" PRIu64 " is preempted after %d tokens and will resume later, because %s", seq->id,
                seq->n_computed, reason);
    return_to_waiting(s, seq);
    s->n_preemptions++;
    s->latest_victim_step = MAX(s->latest_victim_step, seq->latest_step);
}

void scheduler_preempt_all(scheduler *s, const char *reason)
{
    while (s->running.first)
        scheduler_preempt(s, s->running.first, reason);
}

void scheduler_retract(scheduler *s, const scheduled_seq *item, const char *reason)
{
    sequence *seq = item->seq;
    seq->n_reached = item->position + item->n_tokens - item->n_outputs;
    ((scheduled_seq *)item)->seq = NULL; /* it lies in one of s->steps */
    scheduler_preempt(s, seq, reason);
}

/* Gives decoding sequences a page for their next token. One for which a page will be free as soon as a copy
 * to host memory has finished sits out this step, which costs less than a preemption. So does one that needs
 * the page only if its pending drafts are accepted. */
static void grow_decodes(scheduler *s)
{
    for (sequence *seq = s->running.first; seq;) {
        if (!sequence_is_decoding(seq) || scheduler_is_in_pipeline(s, seq) ||
            kv_cache_grow(&s->cache, seq, seq->n_computed + 1) || seq->n_pending_drafts > 0 ||
            prefix_cache_count_draining(&s->cache, true) > 0) {
            seq = seq->next;
            continue;
        }
        sequence *victim = scheduler_preemption_victim(s);
        if (victim == seq)
            seq = seq->next;
        s->is_short_of_memory = true;
        scheduler_preempt(s, victim, "the KV cache is full");
    }
}

/* ---- Items ---- */

void scheduler_add_item(scheduler *s, scheduler_output *step, scheduled_seq item, int32_t awaited_boundary)
{
    sequence *seq = item.seq;
    item.slot = seq->slot;
    item.position = seq->n_computed;
    item.is_admission = seq->is_new;
    item.match_length = item.kind == SEQ_VERIFY ? seq->drafts.match_length : 0;
    item.is_rewound = seq->n_pending_drafts > 0;
    item.earlier_index = seq->latest_index;
    item.inner_snapshot = item.end_snapshot = NO_SLOT;
    if (!item.is_rewound)
        kv_cache_plan_snapshots(&s->cache, &item, awaited_boundary);

    int32_t end = item.position + item.n_tokens;
    int32_t first_wanted = seq->prompt_n_top == NO_LOGPROBS ? seq->n_prompt - 1 : 0;
    item.is_replay = item.kind == SEQ_DECODE && end <= seq->n_reached;
    item.n_outputs = MAX(end - MAX(first_wanted, seq->n_reached), item.is_replay);
    seq->is_new = false;
    seq->latest_step = s->n_steps + 1;
    seq->latest_index = step->n_items;
    seq->n_pending_drafts = item.kind == SEQ_VERIFY ? item.n_tokens - 1 : 0;
    seq->n_computed = end;
    seq->n_reached = MAX(seq->n_reached, end);

    step->items[step->n_items++] = item;
    if (item.kind == SEQ_PREFILL) {
        step->n_prefill_tokens += item.n_tokens;
        step_work_add_prefill(&step->work, item.position, item.n_tokens);
        step->work.amounts[COST_IMAGE_TOKEN] += sequence_new_image_tokens(seq, item.position, end);
    } else {
        step->n_decodes++;
        step->rewinds |= item.is_rewound;
        step->has_lookup_match |= item.match_length > 0 || seq->drafts.is_match_postponed;
        step->n_earlier_drafts = MAX(step->n_earlier_drafts, seq->n_drafts);
        step_work_add_decode(&step->work, item.position, item.n_tokens);
    }
    if (item.kind == SEQ_VERIFY)
        step->verify_width = MAX(step->verify_width, item.n_tokens);
}

/* Drafts are not worth a preemption, so they make do with the pages that are free. Returns how many of the
 * sequence's next n_wanted inputs have pages. */
static int32_t reserve_if_free(scheduler *s, sequence *seq, int32_t n_wanted)
{
    int32_t end = MIN(seq->n_computed + n_wanted, sequence_max_inputs(seq));
    kv_cache_grow(&s->cache, seq, end);
    return MIN(end, seq->n_pages * PAGE_TOKENS) - seq->n_computed;
}

/* The tokens that each of so many decoding sequences may have in a step. Drafts leave half of a step to
 * prefill, if there is any. */
static int32_t max_verify_width(const scheduler *s, int32_t n_decoding)
{
    bool shares_step = s->n_prefills > 0 && !s->model->is_deterministic;
    return MAX(s->model->max_num_batched_tokens / (shares_step ? 2 : 1) / MAX(n_decoding, 1), 1);
}

/* Counts a decode toward its request's share of the step. Returns false if that is used up. */
static bool take_group_share(const scheduler *s, sequence_group *group)
{
    bool is_limited =
        group && group->n_running < s->running.length && s->target_step_seconds > 0 && !s->model->is_on_gpu;
    return !is_limited || group->n_decodes++ < MAX_CPU_DECODES_PER_GROUP;
}

/* A verification ends at a page boundary where a snapshot is due. If the host cannot tell how far off that
 * is, it leaves it to the device to stop there. */
static void schedule_decode(scheduler *s, scheduler_output *step, sequence *seq, int32_t max_width)
{
    scheduled_seq item = {.seq = seq, .n_tokens = MIN(1 + seq->drafts.n_chosen, max_width)};
    int32_t boundary = kv_cache_verify_boundary(&s->cache, seq, seq->n_computed - seq->n_pending_drafts);
    if (seq->n_pending_drafts > 0)
        item.stop_position = boundary;
    else if (boundary > 0)
        item.n_tokens = MIN(item.n_tokens, boundary - seq->n_computed);
    item.n_tokens = reserve_if_free(s, seq, item.n_tokens);
    item.kind = item.n_tokens > 1 ? SEQ_VERIFY : SEQ_DECODE;
    scheduler_add_item(s, step, item, 0);
}

static void schedule_decodes(scheduler *s, scheduler_output *step)
{
    if (s->n_stages > 1)
        pipeline_choose_decodes(s);
    draft_choice_run(s);
    int32_t n_decoding = 0;
    for (const sequence *seq = s->running.first; seq; seq = seq->next) {
        n_decoding += can_decode(seq);
        if (seq->group)
            seq->group->n_decodes = 0;
    }
    int32_t max_width = max_verify_width(s, n_decoding);
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        if (can_decode(seq) && take_group_share(s, seq->group))
            schedule_decode(s, step, seq, max_width);
}

/* ---- What follows from the items ---- */

/* Only a sequence that samples a new token in this step has use for drafts. */
static bool takes_drafts(const scheduled_seq *item)
{
    const sequence *seq = item->seq;
    return !item->is_replay && seq->n_computed >= sequence_known_inputs(seq) &&
           seq->max_length > seq->n_prompt && !seq->has_slow_masks;
}

static void plan_drafts(scheduler *s, scheduler_output *step)
{
    int32_t n_decoding = 0; /* in the step after this one */
    for (const sequence *seq = s->running.first; seq; seq = seq->next)
        n_decoding += seq->n_computed >= sequence_prefill_length(seq);
    int32_t limit = s->model->max_num_batched_tokens / MAX(n_decoding, 1) - 1;
    int32_t batch_size = s->n_stages > 1 ? MIN(step->n_items, n_decoding) : n_decoding;
    int32_t n_wanted = n_decoding > 0 ? draft_length_choose(&s->drafting, batch_size, limit) : 0;
    for (scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        /* The first draft comes from the sequence's last input, and each later one takes a position. */
        item->n_drafts =
            n_wanted > 0 && takes_drafts(item) ? 1 + reserve_if_free(s, item->seq, n_wanted - 1) : 0;
        item->seq->n_drafts = item->n_drafts;
        step->n_drafts = MAX(step->n_drafts, item->n_drafts);
    }
}

static void number_masks(scheduler_output *step)
{
    for (scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        if (item->n_outputs == 0 || item->is_replay ||
            item->position + item->n_tokens < item->seq->masked_from)
            continue;
        item->mask = step->n_masks + 1;
        step->n_masks += item->kind == SEQ_VERIFY ? item->n_tokens : 1;
    }
}

/* ---- Steps ---- */

static void schedule_items(scheduler *s, scheduler_output *step, const scheduler_output *latest)
{
    uint64_t n_preemptions = s->n_preemptions;
    s->is_short_of_memory = false;
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        seq->is_loading = seq->is_loading && !prefix_cache_has_loaded(&s->cache, seq->awaited_load);
    grow_decodes(s);
    prefill_list_running(s);
    /* After a preemption nothing is admitted for a step, so the victim's last token has come before it is.
     * In a pipeline that may take several steps. */
    if (s->n_preemptions == n_preemptions &&
        (s->n_stages == 1 || s->latest_victim_step <= s->n_completed_steps))
        admission_run(s);

    if (!s->model->is_deterministic) {
        schedule_decodes(s, step);
        prefill_schedule_chunks(s, step);
        return;
    }
    if (latest->role == ROLE_DECODE)
        prefill_schedule_chunks(s, step);
    if (step->n_items == 0)
        schedule_decodes(s, step);
    if (step->n_items == 0)
        prefill_schedule_chunks(s, step);
    step->role = step->n_decodes > 0 ? ROLE_DECODE : ROLE_PREFILL;
}

const scheduler_output *scheduler_plan(scheduler *s)
{
    uint64_t n_kept = (uint64_t)s->n_kept_steps;
    scheduler_output *step = &s->steps[s->n_steps % n_kept];
    *step = (scheduler_output){.items = step->items};
    schedule_items(s, step, &s->steps[(s->n_steps + n_kept - 1) % n_kept]);
    if (s->running.length == 0)
        s->shared_seconds_left = s->overrun_seconds = 0;
    if (step->n_items == 0)
        return NULL;

    if (s->drafting.max_drafts > 0)
        plan_drafts(s, step);
    number_masks(step);
    for (int32_t i = 0; i < step->n_items; i++)
        kv_cache_list_new_pages(&step->items[i]);
    if (!first_awaiting_fetch(s)) {
        step->copies = s->cache.copies;
        step->n_copies = s->cache.n_copies;
        s->cache.n_copies = 0;
    }
    s->n_steps++;
    s->n_prefill_tokens += (uint64_t)step->n_prefill_tokens;
    return step;
}

void scheduler_complete(scheduler *s, const scheduler_output *done)
{
    s->n_completed_steps += done->n_items > 0;
    for (const scheduled_seq *item = done->items; item < done->items + done->n_items; item++) {
        if (item->kind == SEQ_VERIFY && item->seq)
            pending_drafts_settle(s, item);
        kv_cache_publish(&s->cache, item);
    }
}

/* Steps without prefill replay graphs and read few experts, so they would only mislead the fit. */
void scheduler_record_time(scheduler *s, const scheduler_output *done, double seconds,
                           bool has_encoded_images)
{
    if (done->n_prefill_tokens > 0) {
        step_work work = done->work;
        if (!has_encoded_images)
            work.amounts[COST_IMAGE_TOKEN] = 0;
        step_cost_record(&s->cost, work, seconds);
        s->shared_seconds_left -= seconds;
    } else if (done->n_decodes > 0 && s->model->has_prompt_lookup) {
        draft_choice_record_time(s, done, seconds);
    }
}
