/* While a request's state is on its way in or out, it is parked. It keeps its slot and pages, even after its
 * final event, until every rank of the group has sent notice that it has done with them. */
#include "base/log.h"
#include "engine/lane.h"

#include <inttypes.h>

static void consign(lane *l, request *r, crew_command command)
{
    const sequence *seq = &r->seq;
    r->goods->subject = seq->id, r->goods->slot = seq->slot, r->goods->n_pages = pages_for(seq->n_prompt - 1);
    r->n_awaited_notices = l->model->config.rank.group_size;
    buffer_truncate(&l->outgoing, 0);
    buffer_append(&l->outgoing, r->goods, sizeof *r->goods);
    buffer_append(&l->outgoing, seq->pages, (size_t)r->goods->n_pages * sizeof *seq->pages);
    crew_tell(l->model, l->group, command, buffer_span(&l->outgoing));
}

void lane_offer(lane *l, request *r)
{
    handover_ticket *ticket = &r->goods->ticket;
    draw_random_bytes(&ticket->id, sizeof ticket->id);
    draw_random_bytes(ticket->token, sizeof ticket->token);
    ticket->n_sources = l->model->config.rank.group_size;
    for (int32_t i = 0; i < ticket->n_sources; i++)
        ticket->sources[i] = l->model->courier_addresses[l->group * ticket->n_sources + i];
    scheduler_park(&l->scheduler, &r->seq);
    consign(l, r, CREW_OFFER);
    l->tallies.n_held_prompts++;
    l->tallies.n_prompt_tokens += (uint64_t)r->seq.n_prompt;
    request_end(r, GLIM_FINISH_LENGTH, NULL);
}

void lane_begin_fetches(lane *l)
{
    prefix_cache *cache = &l->scheduler.cache;
    for (sequence *seq; (seq = scheduler_park_next(&l->scheduler)); cache->n_copies = 0) {
        if (cache->n_copies > 0)
            crew_tell(l->model, l->group, CREW_COPY,
                      (span){(const char *)cache->copies, (size_t)cache->n_copies * sizeof *cache->copies});
        request_of(seq)->times.first_scheduled = monotonic_seconds();
        consign(l, request_of(seq), CREW_FETCH);
    }
}

static void release(lane *l, request *r)
{
    scheduler_remove(&l->scheduler, &r->seq);
    request_free(r);
}

static void end_offer(lane *l, request *r)
{
    if (r->has_lost_state)
        log_warning("the state of request %" PRIu64 " was not handed over: %s", r->seq.id,
                    r->failure.message);
    l->tallies.n_held_prompts--;
    ++*(r->has_lost_state ? &l->tallies.n_unclaimed_prompts : &l->tallies.n_given_prompts);
    release(l, r);
}

static void end_fetch(lane *l, request *r)
{
    ++*(r->has_lost_state ? &l->tallies.n_lost_prompts : &l->tallies.n_fetched_prompts);
    if (r->finish) {
        release(l, r);
        return;
    }
    scheduler_unpark(&l->scheduler, &r->seq, r->has_lost_state ? 0 : r->seq.n_prompt - 1);
    if (!r->has_lost_state)
        return;
    error_prefix(&r->failure, "its prompt's state cannot be fetched");
    bool recomputes = l->model->handovers.recomputes;
    log_warning("request %" PRIu64 " %s, since %s", r->seq.id, recomputes ? "is computed here" : "fails",
                r->failure.message);
    if (!recomputes) {
        request_end(r, GLIM_FINISH_ERROR, r->failure.message);
        lane_retire(l, r);
    }
}

void lane_take_notice(lane *l, const rank_notice *notice)
{
    sequence *seq = scheduler_find(&l->scheduler, notice->subject);
    INVARIANT(seq && seq->is_parked);
    request *r = request_of(seq);
    if (notice->has_failed && !r->has_lost_state)
        fail(&r->failure, "%s", notice->cause);
    r->has_lost_state |= notice->has_failed;
    if (--r->n_awaited_notices == 0)
        (r->hands_over ? end_offer : end_fetch)(l, r);
    lane_publish_stats(l);
}
