/* The runner's memory: how much it needs, and allocating and freeing it. */
#include "engine/worker/runner_internal.h"

#include <stdlib.h>

/* ---- Sizes ---- */

static size_t block_bytes(const runner *r)
{
    return batch_max_bytes(r->limits.max_tokens, r->limits.max_seqs, r->max_verified_drafts,
                           config_max_context_pages(r->config));
}

static size_t page_tables_bytes(const runner *r)
{
    return (size_t)r->limits.max_seqs * (size_t)pages_for(r->limits.max_length) * sizeof *r->page_tables;
}

static size_t results_bytes(const runner *r)
{
    return (size_t)r->limits.max_tokens * sizeof *r->context.results;
}

static size_t earlier_seqs_bytes(const runner *r)
{
    return r->max_verified_drafts > 0 ? (size_t)r->limits.max_seqs * sizeof *r->earlier_seqs : 0;
}

static sampling_buffers sampling_buffers_of(const runner *r, void *block)
{
    if (!r->context.is_last_stage)
        return sampling_buffers_at(block, 0, 1, r->context.vocab_size); /* they are never used */
    return sampling_buffers_at(block, r->limits.max_seqs, runner_max_verify_tokens(r), r->context.vocab_size);
}

static size_t sampling_bytes(const runner *r)
{
    return sampling_buffers_of(r, NULL).n_bytes;
}

const state_memory *runner_state(const runner *r)
{
    return &r->context.state;
}

size_t runner_working_bytes(const runner *r)
{
    const vision_encoder *encoder = r->context.images.encoder;
    return model_workspace_bytes(r->context.model) + (encoder ? vision_encoder_bytes(encoder) : 0) +
           dispatcher_planned_bytes(r->context.ops) + block_bytes(r) + page_tables_bytes(r) +
           results_bytes(r) + runner_slot_tokens_bytes(r) + earlier_seqs_bytes(r) + sampling_bytes(r);
}

size_t runner_verify_bytes(const runner *r)
{
    return r->max_verified_drafts > 0 ? model_verify_bytes(r->context.model, 1 + r->max_verified_drafts) : 0;
}

/* ---- Allocating ---- */

static bool allocate_state(runner *r, const memory_plan *plan, error *err)
{
    state_memory *state = &r->context.state;
    state->n_pages = plan->n_pages;
    state->n_slots = plan->n_slots + plan->n_snapshots;
    state->pages = device_alloc(r->dev, (size_t)(plan->n_pages * r->layout->page_bytes), err);
    if (!state->pages)
        return error_prefix(err, "the KV cache");
    state->slots = device_alloc(r->dev, (size_t)(state->n_slots * r->layout->slot_bytes), err);
    return state->slots || error_prefix(err, "the sequences' recurrent state");
}

/* Each allocation is tried only if the one before it succeeded. */
static bool allocate_step_buffers(runner *r, error *err)
{
    step_context *c = &r->context;
    c->sampling = sampling_buffers_of(r, device_alloc(r->dev, sampling_bytes(r), err));
    c->slot_tokens = c->sampling.masks ? device_alloc(r->dev, runner_slot_tokens_bytes(r), err) : NULL;
    r->block = c->slot_tokens ? device_alloc(r->dev, block_bytes(r), err) : NULL;
    r->page_tables = r->block ? device_alloc(r->dev, page_tables_bytes(r), err) : NULL;
    c->results = r->page_tables ? device_alloc(r->dev, results_bytes(r), err) : NULL;
    if (c->results)
        device_set_bytes(r->dev, r->page_tables, 0, page_tables_bytes(r));
    return c->results != NULL;
}

static bool allocate_inflight_step(runner *r, inflight_step *step, error *err)
{
    step->started = device_event_create(r->dev);
    step->done = device_event_create(r->dev);
    step->snapshots = xcalloc((size_t)r->limits.max_seqs, sizeof *step->snapshots);
    step->sampling = sampling_buffers_of(r, device_alloc_host(r->dev, sampling_bytes(r), err));
    step->block = step->sampling.masks ? device_alloc_host(r->dev, block_bytes(r), err) : NULL;
    step->new_pages = step->block ? device_alloc_host(r->dev, page_tables_bytes(r), err) : NULL;
    step->results = step->new_pages ? device_alloc_host(r->dev, results_bytes(r), err) : NULL;
    if (step->results && r->has_late_commits)
        return (step->commit_block = device_alloc_host(r->dev, block_bytes(r), err)) != NULL;
    return step->results != NULL;
}

static bool allocate_drafting(runner *r, error *err)
{
    r->drafted = device_event_create(r->dev);
    r->slot_tokens = device_alloc_host(r->dev, runner_slot_tokens_bytes(r), err);
    r->earlier_seqs = r->slot_tokens ? device_alloc(r->dev, earlier_seqs_bytes(r), err) : NULL;
    return r->earlier_seqs && model_allocate_verify(r->context.model, runner_max_verify_tokens(r), err);
}

bool runner_allocate(runner *r, const memory_plan *plan, error *err)
{
    INVARIANT(plan->n_slots <= r->limits.max_seqs && plan->max_length <= r->limits.max_length);
    r->limits.max_seqs = plan->n_slots;
    r->limits.max_length = plan->max_length;
    r->context.n_slots = plan->n_slots;
    if (page_tables_bytes(r) / sizeof *r->page_tables > INT32_MAX)
        return fail(err, "%d sequences of up to %d tokens need too large a page table; lower max_num_seqs",
                    plan->n_slots, plan->max_length);
    vision_encoder *encoder = r->context.images.encoder;
    if (!dispatcher_allocate(r->context.ops, err) || !model_allocate(r->context.model, err) ||
        !allocate_state(r, plan, err) || !allocate_step_buffers(r, err) ||
        (encoder && !vision_encoder_allocate(encoder, err)) ||
        (r->max_verified_drafts > 0 && !allocate_drafting(r, err)))
        return false;
    for (inflight_step *step = r->inflight; step < r->inflight + r->n_inflight; step++)
        if (!allocate_inflight_step(r, step, err))
            return false;
    return true;
}

/* ---- Freeing ---- */

static void free_inflight_step(runner *r, inflight_step *step)
{
    device_free_host(r->dev, step->block);
    device_free_host(r->dev, step->commit_block);
    device_free_host(r->dev, step->new_pages);
    device_free_host(r->dev, step->sampling.masks);
    device_free_host(r->dev, step->results);
    device_event_free(r->dev, step->started);
    device_event_free(r->dev, step->done);
    free(step->snapshots);
}

void runner_free(runner *r)
{
    if (!r)
        return;
    error ignored;
    device_wait(r->dev, &ignored);
    runner_free_graphs(r);
    for (inflight_step *step = r->inflight; step < r->inflight + r->n_inflight; step++)
        free_inflight_step(r, step);
    free(r->inflight);
    device_event_free(r->dev, r->drafted);
    device_free_host(r->dev, r->slot_tokens);

    device_free(r->dev, r->context.state.pages);
    device_free(r->dev, r->context.state.slots);
    device_free(r->dev, r->context.slot_tokens);
    device_free(r->dev, r->context.sampling.masks);
    device_free(r->dev, r->context.results);
    device_free(r->dev, r->earlier_seqs);
    device_free(r->dev, r->block);
    device_free(r->dev, r->page_tables);
    model_free(r->context.model);
    vision_encoder_free(r->context.images.encoder);
    free(r->image_runs);
    free(r->layout);
    free(r);
}
