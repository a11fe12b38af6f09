/* What the leader adds to a replica's steps under pipeline parallelism. Activations only flow from the first
 * stage to the last, so whatever must go back (tokens, drafts, and how many drafts were accepted) goes
 * through the leader. */
#include "engine/loop/replica.h"
#include "ops/verify.h"

static void wake_engine_loop(void *owner)
{
    request_queue *queue = owner;
    pthread_mutex_lock(queue->lock);
    queue->pending.has_replies = true;
    pthread_cond_broadcast(queue->has_input);
    pthread_mutex_unlock(queue->lock);
}

void replica_open_pipeline(replica *rep)
{
    executor_expect_replies(rep->worker, rep->dp_rank, wake_engine_loop, &rep->queue);
}

void replica_feed_drafts(replica *rep)
{
    step_message message = step_message_read(buffer_span(&rep->outgoing));
    batch b = batch_at(message.batch_block, message.header.counts);
    batch_view view = batch_view_of(&b);
    if (!is_verify_step(&view) || rep->slot_tokens.length == 0)
        return;
    int32_t n_slots = rep->worker->plan.n_slots;
    feed_args feed = {.batch = verified_part(&view),
                      .tokens = b.tokens,
                      .drafts = (const int32_t *)rep->slot_tokens.data + n_slots,
                      .n_slots = n_slots};
    for (int32_t i = 0; i < feed.batch.n_seqs; i++)
        feed_sequence(&feed, i);
}

/* A sequence that has been removed or preempted keeps nothing, since its slot may be another's by now. */
static void commit_earlier_stages(replica *rep, const scheduler_output *step, const step_output *output)
{
    buffer_truncate(&rep->outgoing, 0);
    for (int32_t i = 0; i < step->n_decodes; i++) {
        const sequence *seq = step->items[i].seq;
        int32_t n_kept = seq && seq->slot != NO_SLOT ? step_output_count_verified(output, i) : 0;
        buffer_append(&rep->outgoing, &n_kept, sizeof n_kept);
    }
    executor_send(rep->worker, rep->dp_rank, EXECUTOR_COMMIT, buffer_span(&rep->outgoing));
}

void replica_take_last_stage_output(replica *rep, const scheduler_output *step, const step_output *output)
{
    buffer_truncate(&rep->slot_tokens, 0);
    buffer_append(&rep->slot_tokens, rep->answer.data + rep->answer.length - output->n_draft_bytes,
                  output->n_draft_bytes);
    if (step->verify_width > 0)
        commit_earlier_stages(rep, step, output);
}
