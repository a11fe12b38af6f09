#include "engine/loop/replica.h"

#include <stdlib.h>

void replica_publish_stats(replica *rep)
{
    replica_publish_kv_events(rep);
    const scheduler *s = &rep->scheduler;
    glim_stats now = rep->stats;
    now.n_running = s->running.length;
    now.n_waiting = s->waiting.length + s->remote_kv_wait.length - now.n_held_prompts;
    now.n_pages = s->cache.pages.device.size;
    now.n_free_pages = s->cache.pages.device.n_free + prefix_cache_count_draining(&s->cache, true);
    now.n_slots = s->cache.slots.size;
    now.n_free_slots = s->cache.slots.n_free + prefix_cache_count_draining(&s->cache, false);
    now.n_steps = s->n_steps;
    now.n_preemptions = s->n_preemptions;
    now.n_prefix_queries = s->n_prefix_queries;
    now.n_prefix_hits = s->n_prefix_hits;
    now.n_host_hits = s->cache.n_host_hits * PAGE_TOKENS;
    now.n_disk_hits = s->cache.n_disk_hits * PAGE_TOKENS;
    now.n_prefill_tokens = s->n_prefill_tokens;
    pthread_mutex_lock(rep->queue.lock);
    now.n_waiting += rep->queue.pending.n_requests;
    rep->queue.stats = now;
    pthread_mutex_unlock(rep->queue.lock);
}

/* One of the replica's ranks speaks for the others. A block that one of them lacks fails to load, and is
 * computed. */
static void restore_disk_cache(replica *rep)
{
    executor_request(rep->worker, rep->dp_rank, EXECUTOR_REPLY_ONLY, span_of(""), REPLY_DISK_BLOCKS,
                     &rep->answer);
    if (!executor_await(rep->worker, rep->dp_rank, REPLY_DISK_BLOCKS, &rep->answer) ||
        rep->answer.length == 0)
        return;
    prefix_cache *cache = &rep->scheduler.cache;
    prefix_cache_restore_disk(cache, (const transfer_block *)rep->answer.data,
                              rep->answer.length / sizeof(transfer_block));
    buffer_free(&rep->answer);
}

static void take_transfer_result(replica *rep, const transfer_result *result)
{
    if (result->tier_transfer == 0) {
        replica_take_notice(rep, result);
        return;
    }
    /* One rank stands for all where a shard is benchmarked alone. */
    int32_t n_ranks =
        MIN(parallel_replica_size(&rep->worker->config.parallel), cluster_size(rep->worker->site.ranks));
    prefix_cache_report_transfer(&rep->scheduler.cache, result->tier_transfer, result->has_failed, n_ranks);
}

void replica_init(replica *rep, const worker *w, int32_t dp_rank, pthread_mutex_t *lock,
                  pthread_cond_t *has_input, const glim_options *options, kv_event_publisher *publisher)
{
    const memory_plan *plan = &w->plan;
    *rep = (replica){.worker = w, .dp_rank = dp_rank, .queue = {.lock = lock, .has_input = has_input}};
    replica_open_masks(rep);
    if (replica_is_pipelined(rep))
        replica_open_pipeline(rep);
    rep->writer = (step_writer){.vocab_size = w->model_info.vocab_size,
                                .max_drafts = w->model_info.max_model_drafts,
                                .pages_per_slot = pages_for(plan->max_length),
                                .max_context_pages = config_max_context_pages(&w->config)};
    scheduler_init(&rep->scheduler, &w->model_info, options,
                   (cache_sizes){.n_pages = plan->n_pages,
                                 .n_slots = plan->n_slots,
                                 .n_snapshots = plan->n_snapshots,
                                 .n_host_pages = plan->n_host_pages,
                                 .n_host_snapshots = plan->n_host_snapshots,
                                 .n_disk_pages = plan->n_disk_pages,
                                 .n_disk_snapshots = plan->n_disk_snapshots});
    rep->publisher = publisher;
    if (publisher)
        prefix_cache_log_events(&rep->scheduler.cache);
    if (plan->n_disk_pages > 0)
        restore_disk_cache(rep);
    replica_publish_stats(rep);
}

static void free_input(pending_input *input)
{
    buffer_free(&input->cancelled);
    buffer_free(&input->notices);
}

void replica_destroy(replica *rep)
{
    for (sequence *seq; (seq = rep->scheduler.remote_kv_wait.first); request_free(request_of(seq)))
        scheduler_remove(&rep->scheduler, seq);
    mask_pool_close(rep->masks.pool);
    scheduler_destroy(&rep->scheduler);
    free_input(&rep->queue.pending);
    buffer_free(&rep->outgoing);
    buffer_free(&rep->slot_tokens);
    buffer_free(&rep->answer);
}

/* ---- Starting and ending requests ---- */

static void send_final_event(replica *rep, request *r)
{
    replica_publish_stats(rep);
    request_send_event(r);
    if (!r->seq.is_waiting_for_remote_kv)
        request_free(r);
}

void replica_retire(replica *rep, request *r)
{
    if (!r->seq.is_waiting_for_remote_kv)
        scheduler_remove(&rep->scheduler, &r->seq);
    send_final_event(rep, r);
}

void replica_end_early(replica *rep, request *r, glim_finish finish, const char *cause)
{
    if (r->finish)
        return;
    request_end(r, finish, cause);
    replica_retire(rep, r);
}

void replica_end_all(replica *rep, glim_finish finish, const char *cause)
{
    while (scheduler_oldest(&rep->scheduler))
        replica_end_early(rep, request_of(scheduler_oldest(&rep->scheduler)), finish, cause);
    for (sequence *seq = rep->scheduler.remote_kv_wait.first; seq; seq = seq->next)
        replica_end_early(rep, request_of(seq), finish, cause);
}

bool pending_input_is_empty(const pending_input *input)
{
    return !input->first && !input->reset && !input->has_masks && !input->has_replies &&
           input->cancelled.length == 0 && input->notices.length == 0;
}

static int compare_ids(const void *a, const void *b)
{
    glim_request_id first = *(const glim_request_id *)a, second = *(const glim_request_id *)b;
    return (first > second) - (first < second);
}

/* A client that leaves may cancel thousands of requests at the end of a long queue, so one pass over the
 * queues serves them all. */
static void cancel_all(replica *rep, glim_request_id *ids, size_t n_ids)
{
    const sequence_queue *queues[] = {&rep->scheduler.running, &rep->scheduler.remote_kv_wait,
                                      &rep->scheduler.waiting};
    qsort(ids, n_ids, sizeof *ids, compare_ids);
    for (size_t i = 0, n_left = n_ids; i < COUNT_OF(queues); i++)
        for (sequence *seq = queues[i]->first, *next; seq && n_left > 0; seq = next) {
            next = seq->next;
            if (!bsearch(&seq->id, ids, n_ids, sizeof *ids, compare_ids))
                continue;
            replica_end_early(rep, request_of(seq), GLIM_FINISH_CANCELLED, NULL);
            n_left--;
        }
}

void replica_read_input(replica *rep, pending_input *input)
{
    /* A final event publishes the queue's length, so all that will wait are added first. */
    for (request *r = input->first; r; r = r->next_submitted)
        if (!r->finish)
            scheduler_add(&rep->scheduler, &r->seq);
    for (request *r = input->first, *next; r; r = next) {
        next = r->next_submitted;
        if (r->finish)
            send_final_event(rep, r);
    }
    if (input->cancelled.length > 0)
        cancel_all(rep, (glim_request_id *)input->cancelled.data,
                   input->cancelled.length / sizeof(glim_request_id));
    for (size_t i = 0; i < input->notices.length / sizeof(transfer_result); i++)
        take_transfer_result(rep, (const transfer_result *)input->notices.data + i);
    if (input->has_replies)
        replica_issue_tickets(rep, NULL);
    if (input->has_masks)
        replica_collect_background_masks(rep);
    if (input->reset)
        rep->reset = input->reset;
    free_input(input);
}
