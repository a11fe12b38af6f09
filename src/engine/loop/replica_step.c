/* A replica's side of a step: sending it to the ranks, and turning its output into requests' events. */
#include "base/log.h"
#include "engine/loop/replica.h"

#include <inttypes.h>

static void send_command(replica *rep, executor_command command, executor_reply reply)
{
    rep->awaited = reply;
    executor_request(rep->worker, rep->dp_rank, command, buffer_span(&rep->outgoing), reply, &rep->answer);
}

/* Leaves the reply in rep->answer. It takes a message of its own only if the last one did not ask for it. In
 * a pipeline, every step has asked for its output. */
static bool await_reply(replica *rep, executor_reply reply)
{
    INVARIANT(rep->awaited == reply || rep->awaited == REPLY_NONE);
    if (rep->awaited == REPLY_NONE && !replica_is_pipelined(rep))
        executor_request(rep->worker, rep->dp_rank, EXECUTOR_REPLY_ONLY, span_of(""), reply, &rep->answer);
    rep->awaited = REPLY_NONE;
    return executor_await(rep->worker, rep->dp_rank, reply, &rep->answer);
}

/* ---- Launching ---- */

/* Copies go with the step, unless there is none or a fetch must come after them. */
void replica_send_copies(replica *rep)
{
    prefix_cache *cache = &rep->scheduler.cache;
    if (cache->n_copies > 0)
        executor_send(rep->worker, rep->dp_rank, EXECUTOR_COPY,
                      (span){(const char *)cache->copies, (size_t)cache->n_copies * sizeof *cache->copies});
    cache->n_copies = 0;
}

/* Each starts once the steps that have been launched so far have run. */
static void start_tier_transfers(replica *rep)
{
    for (const tier_transfer *transfer; (transfer = prefix_cache_start_transfer(&rep->scheduler.cache));)
        executor_send(rep->worker, rep->dp_rank, EXECUTOR_TIER_TRANSFER,
                      (span){(const char *)transfer, tier_transfer_bytes(transfer->n_blocks)});
}

const scheduler_output *replica_schedule(replica *rep)
{
    const scheduler_output *step = replica_is_resetting(rep) ? NULL : scheduler_plan(&rep->scheduler);
    replica_send_copies(rep);

    start_tier_transfers(rep);
    replica_begin_fetches(rep);
    replica_report_kv_pressure(rep);
    replica_publish_stats(rep);
    return step;
}

/* The mask for the token after a draft depends on that draft, and a drafter leaves its drafts on the device.
 * Only in a pipeline do they come with each step's output. */
static bool masks_need_drafts(const replica *rep, const scheduler_output *step)
{
    return step->n_masks > 0 && step->verify_width > 0 && rep->writer.max_drafts > 0 &&
           !replica_is_pipelined(rep);
}

void replica_launch_step(replica *rep, const scheduler_output *step, step_launch launch, bool collects)
{
    double now = monotonic_seconds();
    for (int32_t i = step->n_decodes; i < step->n_items; i++) {
        glim_times *times = &request_of(step->items[i].seq)->times;
        if (times->first_scheduled == 0)
            times->first_scheduled = now;
    }
    step_message_write(&rep->writer, &rep->outgoing, step, launch);
    if (replica_is_pipelined(rep))
        replica_feed_drafts(rep);
    executor_reply otherwise = masks_need_drafts(rep, step) ? REPLY_DRAFTS : REPLY_NONE;
    send_command(rep, EXECUTOR_STEP, collects ? REPLY_STEP_OUTPUT : otherwise);
}

static void write_masks(replica *rep, const scheduler_output *step)
{
    size_t n_words = mask_words(rep->writer.vocab_size);
    uint32_t *masks = buffer_extend(&rep->outgoing, (size_t)step->n_masks * n_words * sizeof *masks);
    if (masks_need_drafts(rep, step) && !await_reply(rep, REPLY_DRAFTS))
        return;
    const buffer *slot_tokens = replica_is_pipelined(rep) ? &rep->slot_tokens : &rep->answer;
    replica_fill_masks(rep, step, (const int32_t *)slot_tokens->data, masks);
}

void replica_launch_sampling(replica *rep, const scheduler_output *step, bool collects)
{
    buffer_truncate(&rep->outgoing, 0);
    if (step->n_masks > 0)
        write_masks(rep, step);
    send_command(rep, EXECUTOR_SAMPLE, collects ? REPLY_STEP_OUTPUT : REPLY_NONE);
}

void replica_take_late_snapshots(replica *rep)
{
    scheduler_take_late_snapshots(&rep->scheduler);
    replica_send_copies(rep);
}

/* ---- Finishing ---- */

static int32_t count_results(const step_output *output, const scheduler_output *step, int32_t index)
{
    const scheduled_seq *item = &step->items[index];
    return item->kind == SEQ_VERIFY ? step_output_count_verified(output, index) : item->n_outputs;
}

/* Each token gets an event of its own. The last event is left unsent, because a final event frees the
 * sequence, and the scheduler must first publish its pages. */
static void take_results(replica *rep, const scheduled_seq *item, const sample_result *results, int32_t count)
{
    request *r = request_of(item->seq);
    int32_t position = item->position + item->n_tokens - item->n_outputs + 1;
    for (int32_t i = 0; i < count && !r->finish; i++, position++) {
        request_send_event(r);
        request_accept(r, position, &results[i]);
        rep->stats.n_generated_tokens += r->has_token;
        if (position == MIN(r->seq.n_prompt, sequence_max_inputs(&r->seq)))
            rep->stats.n_prompt_tokens += (uint64_t)r->seq.n_prompt;
    }
}

static void send_last_event(replica *rep, request *r)
{
    if (r->error)
        log_error("request %" PRIu64 " failed: %s", r->seq.id, r->error);
    if (r->finish)
        replica_retire(rep, r);
    else
        request_send_event(r);
}

/* Returns whether any of the drafts were prompt lookup's. */
static bool record_verifications(replica *rep, const scheduler_output *step, const step_output *output)
{
    glim_stats *stats = &rep->stats;
    uint64_t n_earlier_lookups = stats->n_lookup_rounds;
    for (int32_t i = 0; step->verify_width > 0 && i < step->n_decodes; i++) {
        const scheduled_seq *item = &step->items[i];
        /* The position of an item whose sequence has gone may never have been corrected. */
        if (scheduled_drafts(item) == 0 || (item->is_rewound && !item->seq))
            continue;
        int32_t n_drafts = scheduled_drafts(item), n_accepted = count_results(output, step, i) - 1;
        scheduler_record_verification(&rep->scheduler, item, n_accepted);
        stats->n_rounds++;
        stats->n_drafts += (uint64_t)n_drafts;
        for (int32_t draft = 0; draft < n_accepted; draft++)
            stats->n_accepted_drafts[draft]++;
        if (item->match_length > 0) {
            stats->n_lookup_rounds++;
            stats->n_lookup_drafts += (uint64_t)n_drafts;
            stats->n_accepted_lookup_drafts += (uint64_t)n_accepted;
        }
    }
    return stats->n_lookup_rounds > n_earlier_lookups;
}

/* A step that prompt lookup may have widened says nothing about what the drafter's drafts cost. */
static void time_drafter(replica *rep, const scheduler_output *step, bool has_lookups)
{
    draft_length *drafting = &rep->scheduler.drafting;
    double now = monotonic_seconds();
    /* A pipeline's steps overlap, so there a step is timed from its launch. */
    bool is_telling = step->n_prefill_tokens == 0 && !has_lookups;
    if (is_telling && replica_is_pipelined(rep))
        draft_length_note_step(drafting, step->n_items, step->n_earlier_drafts, now - step->launched_at);
    else if (is_telling)
        draft_length_note_step(drafting, step->n_items, rep->latest_output.n_drafts,
                               now - rep->latest_output.at);
    rep->latest_output.at = now;
    rep->latest_output.n_drafts = step->n_drafts;
}

static void record_stats(replica *rep, const scheduler_output *step, const step_output *output)
{
    scheduler_record_time(&rep->scheduler, step, output->seconds,
                          output->n_encoded_images > rep->stats.n_encoded_pictures);
    rep->stats.n_encoded_pictures = output->n_encoded_images;
    rep->stats.n_expert_uses = output->experts.n_uses;
    rep->stats.n_expert_misses = output->experts.n_misses;
    rep->stats.n_expert_swaps = output->experts.n_swaps;
    bool has_lookups = record_verifications(rep, step, output);
    if (rep->scheduler.drafting.max_drafts > 0 && step->n_items > 0)
        time_drafter(rep, step, has_lookups);
}

/* A sequence that was preempted after this step was scheduled has lost its state, and is not ready. */
static bool is_ready_to_hand_over(const scheduled_seq *item)
{
    sequence *seq = item->seq;
    return request_of(seq)->hands_over && seq->slot != NO_SLOT &&
           item->position + item->n_tokens == sequence_max_inputs(seq);
}

void replica_finish_step(replica *rep, const scheduler_output *step)
{
    if (!await_reply(rep, REPLY_STEP_OUTPUT))
        return;
    const step_output *output = (const step_output *)rep->answer.data;
    if (replica_is_pipelined(rep))
        replica_take_last_stage_output(rep, step, output);
    record_stats(rep, step, output);
    replica_time_step(rep);
    const sample_result *results = step_output_results(output);
    for (int32_t i = 0; i < step->n_items; i++) {
        const scheduled_seq *item = &step->items[i];
        if (item->seq && !item->is_replay)
            take_results(rep, item, results, count_results(output, step, i));
        results += item->kind == SEQ_PREFILL ? item->n_outputs : step_decode_width(step);
    }
    scheduler_complete(&rep->scheduler, step);
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        if (item->seq && is_ready_to_hand_over(item))
            replica_offer_kv(rep, request_of(item->seq));
        if (item->seq) {
            replica_start_background_mask(rep, request_of(item->seq));
            send_last_event(rep, request_of(item->seq));
        }
    }
    replica_publish_stats(rep);
}
