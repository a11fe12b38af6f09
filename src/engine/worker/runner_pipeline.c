/* What a runner does as one stage of a pipeline: passing activations on, and committing verify steps late.
 *
 * Only the last stage learns how many drafts a step has accepted. The other stages hear it from the leader,
 * when they have already run later steps for other sequences. So they keep a verify log for each step in
 * flight, and advance their recurrent state then. */
#include "engine/worker/runner_internal.h"
#include "ops/communicator.h"

/* A stage's tensor-parallel ranks all hold the same activations. From this size on, each sends only a slice,
 * and the next stage all-gathers the slices, since the link between stages is usually the slower one. */
enum { MIN_SLICED_BYTES = 64 << 10 };

/* ---- Activations. They are exchanged outside the CUDA graphs, on a communicator that does nothing else.
 * ---- */

void runner_exchange_activations(runner *r, int32_t n_tokens, bool sends)
{
    const parallel_config *place = &r->config->parallel;
    stage_activations all = model_stage_activations(r->context.model, n_tokens);
    collective transfers[COUNT_OF(all.buffers)], gathers[COUNT_OF(all.buffers)];
    int32_t n_transfers = 0, n_gathers = 0;
    for (size_t i = 0; i < COUNT_OF(all.buffers); i++) {
        uint8_t *whole = all.buffers[i].data, *own = whole;
        size_t n_bytes = all.buffers[i].n_bytes;
        if (r->comms.tp && n_bytes >= MIN_SLICED_BYTES && n_bytes % (size_t)place->tp_size == 0) {
            n_bytes /= (size_t)place->tp_size;
            own += (size_t)place->tp_rank * n_bytes;
            gathers[n_gathers++] =
                (collective){.kind = COLLECTIVE_ALL_GATHER, .in = own, .out = whole, .n_bytes = n_bytes};
        }
        if (n_bytes > 0)
            transfers[n_transfers++] =
                (collective){.kind = sends ? COLLECTIVE_SEND_NEXT : COLLECTIVE_RECEIVE_PREVIOUS,
                             .in = own,
                             .out = own,
                             .n_bytes = n_bytes};
    }
    r->comms.pp->run(r->comms.pp, transfers, n_transfers, device_stream(r->dev));
    if (!sends && n_gathers > 0)
        r->comms.tp->run(r->comms.tp, gathers, n_gathers, device_stream(r->dev));
}

void runner_clear_activations(runner *r, int32_t n_tokens)
{
    stage_activations all = model_stage_activations(r->context.model, n_tokens);
    for (size_t i = 0; i < COUNT_OF(all.buffers); i++)
        device_set_bytes(r->dev, all.buffers[i].data, 0, all.buffers[i].n_bytes);
}

/* ---- The stages before the last ---- */

void runner_pass_step_on(runner *r, inflight_step *step)
{
    runner_exchange_activations(r, step->header.counts.n_tokens, true);
    step->awaits_commit = runner_commits_late(r, step->header.counts.verify_width);
    /* A sequence's next prefill chunk may follow at once, so the snapshots of chunks cannot wait. */
    int32_t n_late = step->awaits_commit ? step->header.n_decode_snapshots : 0;
    runner_copy_state(r, step->snapshots + n_late, step->header.n_snapshots - n_late);
}

/* Leaves a batch as op_accept() would. A sequence that keeps no token becomes padding. */
static void keep_accepted_tokens(const batch *b, const int32_t *n_kept, int32_t n_seqs)
{
    for (int32_t i = 0; i < n_seqs; i++) {
        batch_seq *seq = &b->seqs[i];
        for (int32_t token = n_kept[i]; token < seq->n_tokens; token++)
            b->token_info[seq->first_row + token].slot = NO_SLOT;
        if (n_kept[i] > 0)
            seq->n_tokens = n_kept[i];
        else
            *seq = (batch_seq){.first_row = seq->first_row, .n_tokens = 1, .slot = NO_SLOT};
    }
}

void runner_commit_oldest(runner *r, const int32_t *n_kept, int32_t n_seqs)
{
    inflight_step *step = NULL;
    for (int32_t i = 0; i < r->n_inflight && !(step && step->awaits_commit); i++)
        step = &r->inflight[(r->n_launched + (uint64_t)i) % (uint64_t)r->n_inflight];
    if (!step || !step->awaits_commit)
        return; /* this stage has no recurrent state */
    step->awaits_commit = false;

    /* The next launch reuses step->block while this upload may still be queued, so it has its own copy. */
    memcpy(step->commit_block, step->block, step->on_host.n_bytes);
    batch accepted = batch_at(step->commit_block, step->header.counts);
    keep_accepted_tokens(&accepted, n_kept, n_seqs);
    device_upload(r->dev, r->block, step->commit_block, accepted.n_bytes);
    runner_launch_phase(r, step, PHASE_COMMIT);
    runner_copy_state(r, step->snapshots, step->header.n_decode_snapshots);
}
