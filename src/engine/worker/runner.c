/* Running steps: uploading a step message, queueing its phases, and downloading its results. */
#include "engine/worker/runner_internal.h"
#include "ops/random.h"

static inflight_step *latest_step(runner *r)
{
    return &r->inflight[(r->n_launched - 1) % (uint64_t)r->n_inflight];
}

static size_t verified_seqs_bytes(const inflight_step *step)
{
    batch_view view = batch_view_of(&step->on_host);
    return is_verify_step(&view) ? (size_t)verified_part(&view).n_seqs * sizeof(batch_seq) : 0;
}

void runner_launch_phase(runner *r, const inflight_step *step, int32_t phase)
{
    if (step->graphs) {
        device_graph_launch(r->dev, step->graphs->phases[phase]);
        return;
    }
    if (r->has_late_commits)
        model_use_verify_log(r->context.model, step->log);
    if (step->pieces && phase == PHASE_FORWARD)
        step_phase_queue_pieces(&r->context, &step->on_device, step->pieces->graphs);
    else
        step_phase_queue(&r->context, &step->on_device, phase);
}

void runner_copy_state(runner *r, const state_copy *copies, int32_t n_copies)
{
    for (int32_t i = 0; i < n_copies; i++)
        state_copy_run(r->dev, &r->context.state, copies[i]);
}

/* ---- The forward pass ---- */

void runner_upload_batch(runner *r, inflight_step *step, batch_counts counts)
{
    step->on_host = batch_at(step->block, counts);
    device_upload(r->dev, r->block, step->block, step->on_host.n_bytes);
    step->on_device = batch_at(r->block, counts);
    step->on_device.snapshot_copies = step->on_host.snapshot_copies;
    step->on_device.page_tables = r->page_tables;
}

/* For a step that was planned before the results of the verify step before it were known. Until the upload,
 * the device's block still says how many tokens each sequence kept there. */
static void upload_and_rewind(runner *r, inflight_step *step, batch_counts counts)
{
    const inflight_step *earlier = &r->inflight[(r->n_launched - 2) % (uint64_t)r->n_inflight];
    INVARIANT(batch_has_commit(&counts) && verified_seqs_bytes(earlier) > 0);
    device_copy(r->dev, r->earlier_seqs, earlier->on_device.seqs, verified_seqs_bytes(earlier));
    runner_upload_batch(r, step, counts);
    rewind_args rewinding = batch_rewind_args(&step->on_device, r->earlier_seqs);
    op_rewind(r->context.ops, &rewinding);
    /* Kernels read the batch before their PDL wait, so a copy, which no launch overlaps, must come between.
     */
    device_copy(r->dev, r->earlier_seqs, step->on_device.seqs, sizeof(batch_seq));
}

/* The uploads follow the previous step in the stream, so that step still sees the tables as they were. A
 * decoding sequence has an update once in PAGE_TOKENS tokens. */
static void update_page_tables(runner *r, const inflight_step *step, const step_message *message)
{
    const int32_t *pages = step->new_pages;
    memcpy(step->new_pages, message->new_pages, (size_t)message->header.n_new_pages * sizeof *pages);
    for (int32_t i = 0; i < message->header.n_page_updates; i++) {
        page_table_update update = message->page_updates[i];
        device_upload(r->dev, r->page_tables + update.first_entry, pages,
                      (size_t)update.count * sizeof *pages);
        pages += update.count;
    }
}

static void read_images(runner *r, const step_message *message)
{
    r->context.images.n_runs = message->header.n_image_runs;
    for (int32_t i = 0; i < message->header.n_image_runs; i++) {
        const step_image_run *run = &message->image_runs[i];
        r->image_runs[i] = (image_span){(const vision_image *)(message->bytes + run->image_at),
                                        run->first_token, run->n_tokens, run->first_row};
    }
}

static void find_step_graphs(const runner *r, inflight_step *step)
{
    const batch_counts *counts = &step->header.counts;
    step->graphs = NULL;
    step->pieces = NULL;
    if (step->header.graphs == FULL_GRAPHS) {
        step->graphs = runner_find_graphs(r, counts->n_seqs, counts->verify_width, step->log);
        INVARIANT(step->graphs && step->graphs->n_seqs == counts->n_seqs);
    } else if (step->header.graphs == PIECEWISE_GRAPHS) {
        step->pieces = runner_find_pieces(r, counts->n_tokens);
        INVARIANT(step->pieces && step->pieces->n_tokens == counts->n_tokens);
    }
}

void runner_launch_step(runner *r, const step_message *message)
{
    /* An earlier stage collects nothing. The leader launches a step only once the last stage has finished the
     * one whose place in the ring it takes. */
    INVARIANT(!r->context.is_last_stage || r->n_launched - r->n_collected < (uint64_t)r->n_inflight);
    r->n_launched++;
    inflight_step *step = latest_step(r);
    const step_header *header = &message->header;
    batch_counts counts = header->counts;
    INVARIANT(!step->awaits_commit);
    step->header = *header;
    step->log = runner_commits_late(r, counts.verify_width) ? (int32_t)(step - r->inflight) : 0;
    find_step_graphs(r, step);
    memcpy(step->snapshots, message->snapshots, (size_t)header->n_snapshots * sizeof *step->snapshots);
    memcpy(step->block, message->batch_block, batch_bytes(counts));
    if (config_is_first_stage(r->config))
        read_images(r, message);

    if (model_expert_cache(r->context.model))
        expert_cache_rebalance(model_expert_cache(r->context.model));
    runner_copy_state(r, message->copies, header->n_copies);
    if (r->context.is_last_stage)
        sampling_buffers_admit(r->dev, &r->context.sampling, &step->sampling, message);
    update_page_tables(r, step, message);
    /* A stage's first kernel reads the received streams before its PDL wait. No launch overlaps a copy, so
     * the upload goes between the two. */
    if (!config_is_first_stage(r->config))
        runner_exchange_activations(r, counts.n_tokens, false);
    if (header->rewinds)
        upload_and_rewind(r, step, counts);
    else
        runner_upload_batch(r, step, counts);
    device_event_record(r->dev, step->started);
    runner_launch_phase(r, step, PHASE_FORWARD);
    if (!r->context.is_last_stage)
        runner_pass_step_on(r, step);
    else if (!header->waits_for_masks)
        runner_launch_sampling(r, span_of(""));
}

/* ---- Sampling and drafting ---- */

static void queue_drafting(runner *r, const inflight_step *step)
{
    for (int32_t draft = 0; draft < step->header.n_drafts; draft++)
        runner_launch_phase(r, step, PHASE_FIRST_DRAFT + draft);
    device_download(r->dev, r->slot_tokens, r->context.slot_tokens, runner_slot_tokens_bytes(r));
    device_event_record(r->dev, r->drafted);
}

void runner_launch_sampling(runner *r, span masks)
{
    const inflight_step *step = latest_step(r);
    memcpy(step->sampling.masks, masks.data, masks.length);
    device_upload(r->dev, r->context.sampling.masks, step->sampling.masks, masks.length);
    runner_launch_phase(r, step, PHASE_SAMPLE);
    bool commits = batch_has_commit(&step->header.counts);
    if (!commits)
        runner_copy_state(r, step->snapshots, step->header.n_snapshots);
    /* The results are downloaded before drafting, so that requests get their tokens sooner. */
    device_download(r->dev, step->results, r->context.results,
                    (size_t)step->header.counts.n_outputs * sizeof *step->results);
    device_download(r->dev, step->on_host.seqs, step->on_device.seqs, verified_seqs_bytes(step));
    device_event_record(r->dev, step->done);
    if (commits) {
        runner_launch_phase(r, step, PHASE_COMMIT);
        runner_copy_state(r, step->snapshots, step->header.n_snapshots);
    }
    if (r->max_drafts > 0)
        queue_drafting(r, step);
}

/* ---- Results ---- */

bool runner_read_drafts(runner *r, buffer *out, error *err)
{
    if (!device_event_wait(r->dev, r->drafted, err))
        return false;
    buffer_append(out, r->slot_tokens, runner_slot_tokens_bytes(r));
    return true;
}

/* It leaves out padding, whose logits may come from memory that was never written. */
static uint64_t digest_of(const inflight_step *step)
{
    const batch *b = &step->on_host;
    uint64_t digest = 0;
    for (int32_t i = 0; i < b->counts.n_outputs; i++)
        if (b->requests[i].slot != NO_SLOT)
            digest = random_bits(digest, (uint32_t)step->results[i].token);
    return digest;
}

step_output runner_read_stats(const runner *r)
{
    const expert_cache *experts = model_expert_cache(r->context.model);
    const vision_encoder *encoder = r->context.images.encoder;
    return (step_output){.experts = experts ? expert_cache_get_stats(experts) : (expert_cache_stats){0},
                         .n_encoded_images = encoder ? vision_encoder_count_encoded(encoder) : 0};
}

bool runner_collect(runner *r, buffer *out, error *err)
{
    INVARIANT(r->n_collected < r->n_launched);
    const inflight_step *step = &r->inflight[r->n_collected++ % (uint64_t)r->n_inflight];
    if (!device_event_wait(r->dev, step->done, err))
        return false;
    step_output output = runner_read_stats(r);
    output.seconds = device_event_seconds(r->dev, step->started, step->done);
    output.digest = r->comms.tp ? digest_of(step) : 0;
    output.n_results = step->header.counts.n_outputs;
    output.n_draft_bytes = r->comms.pp && r->max_drafts > 0 ? runner_slot_tokens_bytes(r) : 0;
    buffer_append(out, &output, sizeof output);
    buffer_append(out, step->results, (size_t)output.n_results * sizeof *step->results);
    buffer_append(out, step->on_host.seqs, verified_seqs_bytes(step));
    return output.n_draft_bytes == 0 || runner_read_drafts(r, out, err);
}
