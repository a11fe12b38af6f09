/* The engine's side of KV transfers. While a request's state is being sent or fetched, its sequence is in the
 * scheduler's remote_kv_wait queue. It keeps its memory, even after its final event, until every rank of the
 * replica has reported a transfer_result, because until then a transfer thread may be using that memory. */
#include "base/log.h"
#include "engine/loop/replica.h"

#include <inttypes.h>

static void start_transfer(replica *rep, request *r, executor_command command)
{
    const sequence *seq = &r->seq;
    r->transfer->request_id = seq->id;
    r->transfer->slot = seq->slot;
    r->transfer->n_pages = pages_for(seq->n_prompt - 1) - r->transfer->n_cached_pages;
    r->n_awaited_notices = parallel_replica_size(&rep->worker->config.parallel);
    buffer_truncate(&rep->outgoing, 0);
    buffer_append(&rep->outgoing, r->transfer, sizeof *r->transfer);
    buffer_append(&rep->outgoing, seq->pages + r->transfer->n_cached_pages,
                  (size_t)r->transfer->n_pages * sizeof *seq->pages);
    executor_send(rep->worker, rep->dp_rank, command, buffer_span(&rep->outgoing));
}

void replica_offer_kv(replica *rep, request *r)
{
    handover_ticket *ticket = &r->transfer->ticket;
    os_random_bytes(&ticket->id, sizeof ticket->id);
    os_random_bytes(ticket->token, sizeof ticket->token);
    ticket->n_sources = parallel_replica_size(&rep->worker->config.parallel);
    for (int32_t i = 0; i < ticket->n_sources; i++)
        ticket->sources[i] = rep->worker->kv_addresses[rep->dp_rank * ticket->n_sources + i];
    scheduler_wait_for_remote_kv(&rep->scheduler, &r->seq);
    bool slots_hold_state = rep->worker->largest_needs.slot_bytes > 0;
    r->transfer->holds_running_slot =
        !scheduler_free_running_slot(&rep->scheduler, &r->seq, slots_hold_state);
    replica_send_copies(rep);
    start_transfer(rep, r, EXECUTOR_OFFER);
    rep->stats.n_held_prompts++;
    rep->stats.n_prompt_tokens += (uint64_t)r->seq.n_prompt;
    /* A pipeline's stages answer only after the steps in flight, and waiting for that would drain it. */
    r->awaits_receipts = replica_is_pipelined(rep);
    if (r->awaits_receipts)
        return;
    executor_await_receipts(rep->worker, rep->dp_rank);
    request_end(r, GLIM_FINISH_LENGTH, NULL);
}

void replica_issue_tickets(replica *rep, const request *at_least)
{
    for (sequence *seq = rep->scheduler.remote_kv_wait.first; seq; seq = seq->next) {
        request *r = request_of(seq);
        if (!r->awaits_receipts)
            continue;
        if (!(at_least && at_least->awaits_receipts) && !executor_has_receipts(rep->worker, rep->dp_rank))
            return;
        executor_await_receipts(rep->worker, rep->dp_rank);
        r->awaits_receipts = false;
        replica_end_early(rep, r, GLIM_FINISH_LENGTH, NULL);
    }
}

void replica_begin_fetches(replica *rep)
{
    for (sequence *seq; (seq = scheduler_admit_remote(&rep->scheduler));) {
        request *r = request_of(seq);
        r->times.first_scheduled = monotonic_seconds();
        r->transfer->uses_prefix_cache = seq->keys != NULL;
        r->transfer->n_cached_pages = seq->n_published;
        start_transfer(rep, r, EXECUTOR_FETCH);
    }
}

static void send_pressure(replica *rep, kv_pressure pressure)
{
    rep->kv_pressure = pressure;
    executor_send(rep->worker, rep->dp_rank, EXECUTOR_KV_PRESSURE,
                  (span){(const char *)&pressure, sizeof pressure});
}

void replica_report_kv_pressure(replica *rep)
{
    const scheduler *s = &rep->scheduler;
    kv_pressure pressure = PRESSURE_NONE;
    if (s->is_short_of_memory && rep->stats.n_held_prompts > 0)
        pressure = s->cache.slots.n_free == 0 ? PRESSURE_SLOTS : PRESSURE_PAGES;
    if (pressure != rep->kv_pressure)
        send_pressure(rep, pressure);
}

static void release(replica *rep, request *r)
{
    scheduler_remove(&rep->scheduler, &r->seq);
    request_free(r);
}

static void end_offer(replica *rep, request *r)
{
    replica_issue_tickets(rep, r);
    if (r->has_lost_state)
        log_warning("the state of request %" PRIu64 " was not handed over: %s", r->seq.id,
                    r->failure.message);
    rep->stats.n_held_prompts--;
    /* The next plan will show whether this has freed enough, and will ask for another eviction if not. */
    if (rep->kv_pressure != PRESSURE_NONE)
        send_pressure(rep, PRESSURE_NONE);
    ++*(r->has_lost_state ? &rep->stats.n_unclaimed_prompts : &rep->stats.n_given_prompts);
    release(rep, r);
}

static void end_fetch(replica *rep, request *r)
{
    ++*(r->has_lost_state ? &rep->stats.n_lost_prompts : &rep->stats.n_fetched_prompts);
    /* A ticket that came with the wrong prompt may still come with the right one. */
    kv_connector_end_claim(rep->worker->kv_connector, &r->transfer->ticket,
                           r->has_lost_state && r->verdict != HANDOVER_OTHER_PROMPT);
    if (r->finish) {
        release(rep, r);
        return;
    }
    if (!r->has_lost_state) {
        scheduler_finish_fetch(&rep->scheduler, &r->seq, !r->has_untrusted_source);
        return;
    }
    scheduler_abandon_fetch(&rep->scheduler, &r->seq);
    error_prefix(&r->failure, "its prompt's state cannot be fetched");
    /* An eviction is the source's form of preemption, so it must not fail the request under either policy. */
    bool recompute_on_failure = rep->worker->handovers.recompute_on_failure || r->verdict == HANDOVER_EVICTED;
    log_warning("request %" PRIu64 " %s, since %s", r->seq.id,
                recompute_on_failure ? "is computed here" : "fails", r->failure.message);
    if (!recompute_on_failure) {
        request_end(r, GLIM_FINISH_ERROR, r->failure.message);
        replica_retire(rep, r);
    }
}

void replica_take_notice(replica *rep, const transfer_result *result)
{
    sequence *seq = scheduler_find(&rep->scheduler, result->request_id);
    INVARIANT(seq && seq->is_waiting_for_remote_kv);
    request *r = request_of(seq);
    if (result->has_failed && !r->has_lost_state)
        fail(&r->failure, "%s", result->cause);
    if (result->verdict != HANDOVER_GRANTED && r->verdict != HANDOVER_EVICTED)
        r->verdict = result->verdict;
    r->has_lost_state |= result->has_failed;
    r->has_untrusted_source |= !result->is_trusted;
    if (--r->n_awaited_notices == 0)
        (r->hands_over ? end_offer : end_fetch)(rep, r);
    replica_publish_stats(rep);
}
