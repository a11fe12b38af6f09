#include "engine/runner.h"

#include "base/log.h"
#include "engine/batch.h"
#include "engine/steering_memory.h"

#include <stdlib.h>

enum {
    N_FLIGHTS = 2, /* the step that is running, and the one queued behind it */
    /* Scoring a prompt wants logits for every row, which would take gigabytes; they are made in tiles. */
    MIN_LOGIT_ROWS = 128,
};

/* Choosing is a graph of its own, so that the host can prepare for it while the forward pass runs. */
typedef struct {
    int32_t n_rows;
    device_graph *forward, *choose;
} captured_step;

/* The host's side of one step. */
typedef struct {
    void *block;
    steering_memory steering;
    sample_result *results;
    device_event *done;
    batch on_device;
    const captured_step *graphs; /* null if it runs without */
} flight;

struct runner {
    device *dev;
    dispatcher *ops;
    network *net;
    state_layout *layout;
    runner_limits limits;
    int32_t vocab_size, max_logit_rows;

    /* On the device. Its stream orders the steps, so they can all use the same batch and results. */
    state_memory state; /* whose slots are followed by the snapshots */
    void *block;
    sample_result *results;
    int32_t *slot_tokens;
    steering_memory steering;

    state_memory host_tier;
    flight flights[N_FLIGHTS];
    uint64_t n_launched, n_collected;

    captured_step *graphs; /* by rising size */
    int32_t n_graphs;
    bool are_graphs_paused;
};

/* ---- A step's operations ---- */

static void queue_paused_forward(runner *r, const batch *b, recurrence_pause pause)
{
    network_forward(r->net, &(forward_input){batch_view_of(b), b->tokens, r->slot_tokens, r->state, pause});
}

static void queue_forward(runner *r, const batch *b)
{
    queue_paused_forward(r, b, (recurrence_pause){0});
}

static void queue_choice_tile(runner *r, int32_t n_rows, const int32_t *rows, const sample_request *requests,
                              sample_result *results)
{
    op_sample(r->ops, &(sample_args){
                          .n_rows = n_rows,
                          .vocab_size = r->vocab_size,
                          .logits = network_logits(r->net, rows, n_rows),
                          .requests = requests,
                          .results = results,
                          .slot_tokens = r->slot_tokens,
                          .masks = r->steering.masks,
                          .biases = r->steering.biases,
                          .token_counts = r->steering.token_counts,
                      });
}

static void queue_choices(runner *r, const batch *b)
{
    for (int32_t first = 0; first < b->counts.n_outputs; first += r->max_logit_rows)
        queue_choice_tile(r, MIN(b->counts.n_outputs - first, r->max_logit_rows), b->output_rows + first,
                          b->requests + first, r->results + first);
}

/* ---- Planning ---- */

static void plan_forward(runner *r, int32_t n_rows, int32_t n_seqs, int32_t n_generating, int32_t max_length)
{
    batch_counts counts = {
        .n_rows = n_rows, .n_seqs = n_seqs, .n_generating = n_generating, .max_length = max_length};
    queue_forward(r, &(batch){.counts = counts});
}

/* The extremes of the steps that have this many rows. */
static void plan_steps(void *user, int32_t n_rows)
{
    runner *r = user;
    int32_t n_seqs = MIN(n_rows, r->limits.max_seqs), longest = r->limits.max_length;
    plan_forward(r, n_rows, 1, 0, MIN(n_rows, longest));
    plan_forward(r, n_rows, 1, 0, longest);
    if (n_seqs > 1) {
        plan_forward(r, n_rows, n_seqs, 0, longest);
        plan_forward(r, n_rows, n_seqs, 1, longest);
        plan_forward(r, n_rows, n_seqs, n_seqs - 1, longest);
    }
    if (n_seqs == n_rows) {
        plan_forward(r, n_rows, n_rows, n_rows, MIN(2, longest));
        plan_forward(r, n_rows, n_rows, n_rows, longest);
    }
    if (n_rows <= r->max_logit_rows)
        queue_choice_tile(r, n_rows, NULL, NULL, NULL);
}

runner *runner_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                      runner_limits limits, error *err)
{
    runner *r = xcalloc(1, sizeof *r);
    r->dev = dispatcher_device(ops);
    r->ops = ops;
    r->limits = limits;
    r->vocab_size = config->vocab_size;
    r->max_logit_rows = MIN(MAX(limits.max_seqs, MIN_LOGIT_ROWS), limits.max_rows);
    r->layout = model_state_layout(config, dispatcher_activations(ops));
    r->state.layout = r->layout;
    r->net = network_create(config, weights, ops, limits.max_rows, r->max_logit_rows);

    dispatcher_begin_planning(ops);
    dispatcher_plan_rows(ops, limits.max_rows, plan_steps, r);
    if (!dispatcher_end_planning(ops, err)) {
        runner_free(r);
        return NULL;
    }
    return r;
}

/* ---- Memory ---- */

const state_memory *runner_state(const runner *r)
{
    return &r->state;
}

/* Every sequence may list the same pages, so their number is no bound. */
static size_t block_bytes(const runner *r)
{
    int64_t most_listed = (int64_t)r->limits.max_seqs * pages_for(r->limits.max_length);
    return batch_bytes((batch_counts){.n_rows = r->limits.max_rows,
                                      .n_seqs = r->limits.max_seqs,
                                      .n_outputs = r->limits.max_rows,
                                      .n_pages = (int32_t)MIN(most_listed, INT32_MAX),
                                      .n_pauses = r->limits.max_seqs});
}

static size_t results_bytes(const runner *r)
{
    return (size_t)r->limits.max_rows * sizeof *r->results;
}

static size_t slot_tokens_bytes(const runner *r)
{
    return (size_t)r->limits.max_seqs * sizeof *r->slot_tokens;
}

static steering_memory steering_at(const runner *r, void *block)
{
    return steering_memory_at(block, r->limits.max_seqs, r->vocab_size);
}

size_t runner_working_bytes(const runner *r)
{
    return network_workspace_bytes(r->net) + dispatcher_planned_bytes(r->ops) + block_bytes(r) +
           results_bytes(r) + slot_tokens_bytes(r) + steering_at(r, NULL).n_bytes;
}

static bool allocate_state(runner *r, const memory_plan *plan, error *err)
{
    state_memory *state = &r->state;
    state->n_pages = plan->n_pages;
    state->n_slots = plan->n_slots + plan->n_snapshots;
    state->pages = device_alloc(r->dev, (size_t)(plan->n_pages * r->layout->page_bytes), err);
    if (!state->pages)
        return error_prefix(err, "the cache");
    state->slots = device_alloc(r->dev, (size_t)(state->n_slots * r->layout->slot_bytes), err);
    if (!state->slots)
        return error_prefix(err, "the sequences' slots");
    r->steering = steering_at(r, device_alloc(r->dev, steering_at(r, NULL).n_bytes, err));
    r->slot_tokens = r->steering.masks ? device_alloc(r->dev, slot_tokens_bytes(r), err) : NULL;
    return r->slot_tokens != NULL;
}

static bool allocate_host_tier(runner *r, const memory_plan *plan, error *err)
{
    state_memory *tier = &r->host_tier;
    *tier = (state_memory){r->layout, .n_pages = plan->n_host_pages, .n_slots = plan->n_host_snapshots};
    tier->pages = device_alloc_host(r->dev, (size_t)(tier->n_pages * r->layout->page_bytes), err);
    if (tier->pages)
        tier->slots = device_alloc_host(r->dev, (size_t)(tier->n_slots * r->layout->slot_bytes), err);
    return tier->slots || error_prefix(err, "the cache in host memory");
}

static bool allocate_flight(runner *r, flight *f, error *err)
{
    f->done = device_event_create(r->dev);
    f->steering = steering_at(r, device_alloc_host(r->dev, steering_at(r, NULL).n_bytes, err));
    f->block = f->steering.masks ? device_alloc_host(r->dev, block_bytes(r), err) : NULL;
    f->results = f->block ? device_alloc_host(r->dev, results_bytes(r), err) : NULL;
    return f->results != NULL;
}

bool runner_allocate(runner *r, const memory_plan *plan, error *err)
{
    INVARIANT(plan->n_slots <= r->limits.max_seqs && plan->max_length <= r->limits.max_length);
    r->limits.max_seqs = plan->n_slots;
    r->limits.max_length = plan->max_length;
    if (!dispatcher_allocate(r->ops, err) || !network_allocate(r->net, err) ||
        !allocate_state(r, plan, err) || !allocate_host_tier(r, plan, err))
        return false;
    for (flight *f = r->flights; f < r->flights + N_FLIGHTS; f++)
        if (!allocate_flight(r, f, err))
            return false;
    r->block = device_alloc(r->dev, block_bytes(r), err);
    r->results = r->block ? device_alloc(r->dev, results_bytes(r), err) : NULL;
    return r->results != NULL;
}

void runner_free(runner *r)
{
    if (!r)
        return;
    error ignored;
    device_wait(r->dev, &ignored);
    for (int32_t i = 0; i < r->n_graphs; i++) {
        device_graph_free(r->dev, r->graphs[i].forward);
        device_graph_free(r->dev, r->graphs[i].choose);
    }
    for (flight *f = r->flights; f < r->flights + N_FLIGHTS; f++) {
        device_free_host(r->dev, f->block);
        device_free_host(r->dev, f->steering.masks);
        device_free_host(r->dev, f->results);
        device_event_free(r->dev, f->done);
    }
    device_free_host(r->dev, r->host_tier.pages);
    device_free_host(r->dev, r->host_tier.slots);
    device_free(r->dev, r->state.pages);
    device_free(r->dev, r->state.slots);
    device_free(r->dev, r->slot_tokens);
    device_free(r->dev, r->steering.masks);
    device_free(r->dev, r->block);
    device_free(r->dev, r->results);
    network_free(r->net);
    free(r->layout);
    free(r->graphs);
    free(r);
}

/* ---- Graphs ---- */

/* 1, 2, 4, 8, then steps of 8, widening so that there are four sizes to each doubling. */
static int32_t next_graph_size(int32_t n_rows)
{
    if (n_rows < 8)
        return MAX(2 * n_rows, 1);
    int32_t stride = 8;
    while (8 * stride <= n_rows)
        stride *= 2;
    return n_rows + stride;
}

static batch upload_step(runner *r, void *host_block, const step *planned, int32_t n_padding)
{
    batch written = batch_write(host_block, planned, n_padding);
    device_upload(r->dev, r->block, host_block, written.n_bytes);
    return batch_at(r->block, written.counts);
}

static device_graph *capture(runner *r, void (*queue)(runner *, const batch *), const batch *b, error *err)
{
    device_graph_begin(r->dev);
    queue(r, b);
    return device_graph_end(r->dev, err);
}

static bool capture_step(runner *r, captured_step *graphs, error *err)
{
    batch b = upload_step(r, r->flights[0].block, &(step){0}, graphs->n_rows);
    b.counts.max_length = r->limits.max_length;
    /* A run on padding alone lets kernels do their first-use work, which a capture would forbid. */
    queue_forward(r, &b);
    queue_choices(r, &b);
    if (!device_wait(r->dev, err))
        return false;
    graphs->forward = capture(r, queue_forward, &b, err);
    graphs->choose = graphs->forward ? capture(r, queue_choices, &b, err) : NULL;
    return graphs->choose != NULL;
}

bool runner_capture_graphs(runner *r, error *err)
{
    double start = monotonic_seconds();
    for (int32_t n_rows = 0; n_rows < r->limits.max_seqs;) {
        n_rows = MIN(next_graph_size(n_rows), r->limits.max_seqs);
        r->graphs = xrealloc(r->graphs, (size_t)r->n_graphs + 1, sizeof *r->graphs);
        captured_step *graphs = &r->graphs[r->n_graphs++];
        *graphs = (captured_step){.n_rows = n_rows};
        if (!capture_step(r, graphs, err))
            return error_prefix(err, "capturing a step of %d sequences", n_rows);
    }
    log_info("captured graphs for batches of up to %d in %.1f s", r->limits.max_seqs,
             monotonic_seconds() - start);
    return true;
}

void runner_pause_graphs(runner *r, bool is_paused)
{
    r->are_graphs_paused = is_paused;
}

static const captured_step *graphs_for(const runner *r, const step *planned)
{
    if (r->are_graphs_paused || planned->n_generating < planned->n_items)
        return NULL;
    for (int32_t i = 0; i < r->n_graphs; i++)
        if (r->graphs[i].n_rows >= planned->n_rows)
            return &r->graphs[i];
    return NULL;
}

/* ---- Steps ---- */

static void queue_end_snapshots(runner *r, const step *planned)
{
    for (const step_item *item = planned->items; item < planned->items + planned->n_items; item++)
        if (item->end_snapshot != NO_SLOT)
            state_copy_run(r->dev, &r->state, NULL,
                           (state_copy){.to = item->end_snapshot, .from = item->slot});
}

static flight *latest_flight(runner *r)
{
    return &r->flights[(r->n_launched - 1) % N_FLIGHTS];
}

void runner_launch_forward(runner *r, const step *planned)
{
    INVARIANT(r->n_launched - r->n_collected < N_FLIGHTS);
    r->n_launched++;
    flight *f = latest_flight(r);
    for (int32_t i = 0; i < planned->n_copies; i++)
        state_copy_run(r->dev, &r->state, &r->host_tier, planned->copies[i]);
    for (int32_t i = planned->n_generating; i < planned->n_items; i++)
        if (planned->items[i].is_admission)
            steering_memory_admit(r->dev, &r->steering, &f->steering, planned->items[i].seq);

    f->graphs = graphs_for(r, planned);
    f->on_device = upload_step(r, f->block, planned, f->graphs ? f->graphs->n_rows - planned->n_rows : 0);
    if (f->graphs) {
        device_graph_launch(r->dev, f->graphs->forward);
    } else {
        batch on_host = batch_at(f->block, f->on_device.counts);
        queue_paused_forward(r, &f->on_device, batch_pause_of(&f->on_device, &on_host));
    }
}

uint32_t *runner_mask(runner *r, int32_t mask)
{
    return latest_flight(r)->steering.masks + (size_t)(mask - 1) * mask_words(r->vocab_size);
}

void runner_launch_choices(runner *r, const step *planned)
{
    const flight *f = latest_flight(r);
    device_upload(r->dev, r->steering.masks, f->steering.masks,
                  (size_t)planned->n_masks * mask_words(r->vocab_size) * sizeof *r->steering.masks);
    if (f->graphs)
        device_graph_launch(r->dev, f->graphs->choose);
    else
        queue_choices(r, &f->on_device);
    queue_end_snapshots(r, planned);
    device_download(r->dev, f->results, r->results, (size_t)planned->n_outputs * sizeof *r->results);
    device_event_record(r->dev, f->done);
}

const sample_result *runner_collect(runner *r, error *err)
{
    INVARIANT(r->n_collected < r->n_launched);
    flight *f = &r->flights[r->n_collected++ % N_FLIGHTS];
    return device_event_wait(r->dev, f->done, err) ? f->results : NULL;
}
