#include "engine/lane.h"

#include "base/log.h"

#include <inttypes.h>
#include <stdlib.h>

void lane_publish_stats(lane *l)
{
    const scheduler *s = &l->scheduler;
    glim_stats now = l->tallies;
    now.n_running = s->running.length;
    now.n_waiting = s->waiting.length + s->parked.length - now.n_held_prompts;
    now.n_pages = s->cache.pages.device.size, now.n_free_pages = s->cache.pages.device.n_free;
    now.n_slots = s->slots.size, now.n_free_slots = s->slots.n_free;
    now.n_steps = s->n_steps, now.n_preemptions = s->n_preemptions;
    now.n_prefix_queries = s->n_prefix_queries, now.n_prefix_hits = s->n_prefix_hits;
    pthread_mutex_lock(l->desk.lock);
    now.n_waiting += l->desk.mail.n_requests;
    l->desk.stats = now;
    pthread_mutex_unlock(l->desk.lock);
}

void lane_init(lane *l, const loaded_model *model, int32_t group, pthread_mutex_t *lock,
               const glim_options *options)
{
    const memory_plan *plan = &model->plan;
    *l = (lane){model, group, .desk.lock = lock};
    scheduler_init(&l->scheduler, model->facts.max_num_batched_tokens,
                   (cache_sizes){.n_pages = plan->n_pages,
                                 .n_slots = plan->n_slots,
                                 .n_snapshots = plan->n_snapshots,
                                 .n_host_pages = plan->n_host_pages,
                                 .n_host_snapshots = plan->n_host_snapshots});
    l->scheduler.is_deterministic = model->facts.is_deterministic;
    draft_length_init(&l->scheduler.drafting, options->num_speculative_tokens, options->fixed_draft_length,
                      plan->n_slots);
    lane_publish_stats(l);
}

static void free_mail(mail *m)
{
    buffer_free(&m->cancelled);
    buffer_free(&m->notices);
}

void lane_destroy(lane *l)
{
    for (sequence *seq; (seq = l->scheduler.parked.first); request_free(request_of(seq)))
        scheduler_remove(&l->scheduler, seq);
    scheduler_destroy(&l->scheduler);
    free_mail(&l->desk.mail);
    buffer_free(&l->outgoing);
    buffer_free(&l->answer);
}

/* ---- Beginnings and ends ---- */

static void send_final_event(lane *l, request *r)
{
    lane_publish_stats(l);
    request_send_event(r);
    if (!r->seq.is_parked)
        request_free(r);
}

void lane_retire(lane *l, request *r)
{
    if (!r->seq.is_parked)
        scheduler_remove(&l->scheduler, &r->seq);
    send_final_event(l, r);
}

static void end_early(lane *l, sequence *seq, glim_finish finish, const char *cause)
{
    request *r = request_of(seq);
    if (r->finish)
        return;
    request_end(r, finish, cause);
    lane_retire(l, r);
}

void lane_end_all(lane *l, glim_finish finish, const char *cause)
{
    while (scheduler_oldest(&l->scheduler))
        end_early(l, scheduler_oldest(&l->scheduler), finish, cause);
    for (sequence *seq = l->scheduler.parked.first; seq; seq = seq->next)
        end_early(l, seq, finish, cause);
}

bool mail_is_empty(const mail *m)
{
    return !m->first && m->cancelled.length == 0 && m->notices.length == 0;
}

static int compare_ids(const void *a, const void *b)
{
    glim_request_id first = *(const glim_request_id *)a, second = *(const glim_request_id *)b;
    return (first > second) - (first < second);
}

/* One pass over the queues serves all, since a client that leaves may cancel thousands at the end of a long
 * one. */
static void cancel_all(lane *l, glim_request_id *ids, size_t n_ids)
{
    const sequence_queue *queues[] = {&l->scheduler.running, &l->scheduler.parked, &l->scheduler.waiting};
    qsort(ids, n_ids, sizeof *ids, compare_ids);
    for (size_t i = 0, n_left = n_ids; i < COUNT_OF(queues); i++)
        for (sequence *seq = queues[i]->first, *next; seq && n_left > 0; seq = next) {
            next = seq->next;
            if (!bsearch(&seq->id, ids, n_ids, sizeof *ids, compare_ids))
                continue;
            end_early(l, seq, GLIM_FINISH_CANCELLED, NULL);
            n_left--;
        }
}

void lane_read_mail(lane *l, mail *m)
{
    for (request *r = m->first, *next; r; r = next) {
        next = r->next_submitted;
        if (r->finish)
            send_final_event(l, r);
        else
            scheduler_add(&l->scheduler, &r->seq);
    }
    if (m->cancelled.length > 0)
        cancel_all(l, (glim_request_id *)m->cancelled.data, m->cancelled.length / sizeof(glim_request_id));
    for (size_t i = 0; i < m->notices.length / sizeof(rank_notice); i++)
        lane_take_notice(l, (const rank_notice *)m->notices.data + i);
    free_mail(m);
}

/* ---- Launching ---- */

void lane_start_step(lane *l, const step *next, step_fit fit)
{
    double now = monotonic_seconds();
    order_write(&l->outgoing, next, fit, &l->model->config, &l->latest_picture);
    crew_tell(l->model, l->group, CREW_FORWARD, buffer_span(&l->outgoing));
    for (int32_t i = next->n_generating; i < next->n_items; i++) {
        glim_times *times = &request_of(next->items[i].seq)->times;
        if (times->first_scheduled == 0)
            times->first_scheduled = now;
    }
}

static void write_masks(lane *l, const step *next)
{
    size_t n_words = mask_words(l->model->config.vocab_size);
    uint32_t *masks = buffer_extend(&l->outgoing, (size_t)next->n_masks * n_words * sizeof *masks);
    if (next->round_rows > 0 && !crew_ask(l->model, l->group, CREW_READ_DRAFTS, &l->answer))
        return;
    for (const step_item *item = next->items; item < next->items + next->n_items; item++) {
        if (!item->seq || !item->mask)
            continue;
        request *r = request_of(item->seq);
        int32_t drafts[MAX_DRAFTS] = {0}, n_drafts = next->round_rows > 0 ? item->n_rows - 1 : 0;
        for (int32_t i = 0; i < n_drafts; i++)
            drafts[i] = ((const int32_t *)l->answer.data)[(i + 1) * l->scheduler.slots.size + item->slot];
        if (!steering_fill_masks(&r->steering, &r->seq, drafts, n_drafts,
                                 masks + (size_t)(item->mask - 1) * n_words, &r->failure))
            end_early(l, &r->seq, GLIM_FINISH_ERROR, r->failure.message);
    }
}

void lane_choose(lane *l, const step *next)
{
    buffer_truncate(&l->outgoing, 0);
    if (next->n_masks > 0)
        write_masks(l, next);
    crew_tell(l->model, l->group, CREW_CHOOSE, buffer_span(&l->outgoing));
}

/* ---- Results ---- */

/* Each token has an event of its own. The last is left unsent, since a final one frees the sequence. */
static void take_results(lane *l, const step_item *item, const sample_result *results, int32_t count)
{
    request *r = request_of(item->seq);
    int32_t position = item->position + item->n_rows - item->n_outputs + 1;
    for (int32_t i = 0; i < count && !r->finish; i++, position++) {
        request_send_event(r);
        request_accept(r, position, &results[i]);
        l->tallies.n_generated_tokens += r->has_token;
        if (position == MIN(r->seq.n_prompt, sequence_max_rows(&r->seq)))
            l->tallies.n_prompt_tokens += (uint64_t)r->seq.n_prompt;
    }
}

static void send_news(lane *l, request *r)
{
    if (r->error)
        log_error("request %" PRIu64 " failed: %s", r->seq.id, r->error);
    if (r->finish)
        lane_retire(l, r);
    else
        request_send_event(r);
}

static int32_t count_results(const step_report *report, const step *done, int32_t item)
{
    return done->round_rows > 0 ? report_count_kept(report, item) : done->items[item].n_outputs;
}

static void weigh_drafts(lane *l, const step *done, const step_report *report)
{
    draft_length *drafting = &l->scheduler.drafting;
    double now = monotonic_seconds();
    if (done->n_generating == done->n_items)
        draft_length_note_step(drafting, done->n_items, l->latest_results.n_drafts,
                               now - l->latest_results.at);
    l->latest_results.at = now;
    l->latest_results.n_drafts = done->n_drafts;
    for (int32_t i = 0; done->round_rows > 0 && i < done->n_items; i++) {
        int32_t n_drafts = done->items[i].n_rows - 1, n_accepted = count_results(report, done, i) - 1;
        draft_length_note_sequence(drafting, n_drafts, n_accepted);
        l->tallies.n_rounds += n_drafts > 0;
        l->tallies.n_drafts += (uint64_t)n_drafts;
        for (int32_t draft = 0; draft < n_accepted; draft++)
            l->tallies.n_accepted_drafts[draft]++;
    }
}

/* Not if it was preempted meanwhile. */
static bool is_ready_to_hand_over(const step_item *item)
{
    sequence *seq = item->seq;
    return request_of(seq)->hands_over && seq->slot != NO_SLOT &&
           item->position + item->n_rows == sequence_max_rows(seq);
}

void lane_finish_step(lane *l, const step *done)
{
    if (!crew_ask(l->model, l->group, CREW_COLLECT, &l->answer))
        return;
    const step_report *report = (const step_report *)l->answer.data;
    const sample_result *results = report_results(report);
    l->tallies.n_encoded_pictures = report->n_encoded_pictures;
    l->tallies.n_expert_uses = report->experts.n_uses;
    l->tallies.n_expert_misses = report->experts.n_misses;
    l->tallies.n_expert_swaps = report->experts.n_swaps;
    if (l->scheduler.drafting.most > 0 && done->n_items > 0)
        weigh_drafts(l, done, report);
    for (int32_t i = 0; i < done->n_items; i++) {
        const step_item *item = &done->items[i];
        if (item->seq && !item->is_replay)
            take_results(l, item, results, count_results(report, done, i));
        results += done->round_rows > 0 ? done->round_rows : item->n_outputs;
    }
    scheduler_complete(&l->scheduler, done);
    for (const step_item *item = done->items; item < done->items + done->n_items; item++) {
        if (item->seq && is_ready_to_hand_over(item))
            lane_offer(l, request_of(item->seq));
        if (item->seq)
            send_news(l, request_of(item->seq));
    }
    lane_publish_stats(l);
}
