#include "engine/runner.h"

#include "base/log.h"
#include "engine/phases.h"

#include <stdlib.h>

enum {
    N_FLIGHTS = 2, /* the step that is running, and the one queued behind it */
    /* Scoring a prompt wants logits for every row, which would take gigabytes; they are made in tiles. */
    MIN_LOGIT_ROWS = 128,
};

/* A larger round takes so long that the host launches it faster than the device runs it. */
enum { MAX_CAPTURED_ROUND_ROWS = 512 };

typedef struct {
    int32_t n_seqs, round_rows;
    device_graph *phases[MAX_PHASES];
} captured_step;

/* The host's side of one step. */
typedef struct {
    void *block;
    steering_memory steering;
    sample_result *results;
    device_event *done;
    order_header header;
    state_copy *snapshots; /* [max_seqs] */
    batch on_host, on_device;
    const captured_step *graphs; /* null if it runs without */
} flight;

struct runner {
    device *dev;
    state_layout *layout;
    runner_limits limits;
    int32_t max_drafts;

    stage stage;
    void *block;                /* on the device */
    picture_rows *picture_runs; /* [max_rows]; null without a tower */

    state_memory host_tier;
    flight flights[N_FLIGHTS];
    uint64_t n_launched, n_collected;
    int32_t *slot_tokens; /* a copy in host memory, as of `drafted` */
    device_event *drafted;

    captured_step *graphs; /* by rising size */
    int32_t n_graphs;
    bool are_graphs_paused;
};

static int32_t max_round_rows(const runner *r)
{
    return (int32_t)MIN((int64_t)r->limits.max_seqs * (1 + r->max_drafts), r->limits.max_rows);
}

/* ---- Planning ---- */

static void plan_step(runner *r, int32_t n_rows, int32_t n_seqs, int32_t n_generating, int32_t max_length)
{
    if (r->limits.is_deterministic && n_generating > 0 && n_generating < n_rows)
        return;
    /* Every step that drafts is followed by batches like those of a plain one of as many sequences. */
    bool is_plain = n_generating == n_seqs && n_rows == n_seqs;
    int32_t n_phases = MIN(PHASE_FIRST_DRAFT + (is_plain ? 2 : 0), count_phases(r->max_drafts));
    batch_counts counts = {n_rows,
                           n_seqs,
                           n_generating,
                           max_length,
                           MIN(n_rows, r->stage.max_logit_rows),
                           .max_drafts = r->max_drafts};
    for (int32_t phase = 0; phase < n_phases; phase++)
        queue_phase(&r->stage, &(batch){.counts = counts}, phase);
}

/* The extremes of the steps that have this many rows. */
static void plan_steps(void *user, int32_t n_rows)
{
    runner *r = user;
    int32_t n_seqs = MIN(n_rows, r->limits.max_seqs), longest = r->limits.max_length;
    plan_step(r, n_rows, 1, 0, MIN(n_rows, longest));
    plan_step(r, n_rows, 1, 0, longest);
    if (n_seqs > 1) {
        plan_step(r, n_rows, n_seqs, 0, longest);
        plan_step(r, n_rows, n_seqs, 1, longest);
        plan_step(r, n_rows, n_seqs, n_seqs - 1, longest);
    }
    if (n_seqs == n_rows) {
        plan_step(r, n_rows, n_rows, n_rows, MIN(2, longest));
        plan_step(r, n_rows, n_rows, n_rows, longest);
    }
    if (r->max_drafts > 0 && n_rows > 1 && n_rows <= max_round_rows(r)) {
        plan_step(r, n_rows, MIN(n_rows / 2, n_seqs), n_rows, MIN(2, longest));
        plan_step(r, n_rows, MIN(n_rows / 2, n_seqs), n_rows, longest);
    }
}

runner *runner_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                      rank_links links, runner_limits limits, error *err)
{
    runner *r = xcalloc(1, sizeof *r);
    r->dev = dispatcher_device(ops);
    r->limits = limits;
    r->max_drafts = config->max_drafts;
    r->layout = model_state_layout(config, dispatcher_activations(ops));
    int32_t max_logit_rows = MIN(MAX(limits.max_seqs, MIN_LOGIT_ROWS), limits.max_rows);
    r->stage = (stage){
        .ops = ops,
        .net = network_create(config, weights, ops, links, limits.max_rows, max_logit_rows),
        .vocab_size = config->vocab_size,
        .max_logit_rows = max_logit_rows,
        .is_deterministic = limits.is_deterministic,
        .state.layout = r->layout,
    };

    dispatcher_begin_planning(ops);
    dispatcher_plan_rows(ops, limits.max_rows, plan_steps, r);
    if (weights->has_tower) {
        r->picture_runs = xcalloc((size_t)limits.max_rows, sizeof *r->picture_runs);
        tower *t = tower_create(&config->tower, &weights->tower, ops,
                                MIN(config->tower.max_tokens, limits.max_length));
        r->stage.pictures = (batch_pictures){t, r->picture_runs, 0};
        dispatcher_set_role(ops, limits.is_deterministic ? ROLE_PROMPT : NO_ROLE);
        tower_plan(t);
    }
    if (!dispatcher_end_planning(ops, err)) {
        runner_free(r);
        return NULL;
    }
    return r;
}

/* ---- Memory ---- */

const state_memory *runner_state(const runner *r)
{
    return &r->stage.state;
}

/* Every sequence may list the same pages, so their number is no bound. */
static size_t block_bytes(const runner *r)
{
    int64_t most_listed = (int64_t)r->limits.max_seqs * pages_for(r->limits.max_length);
    return batch_bytes((batch_counts){.n_rows = r->limits.max_rows,
                                      .n_seqs = r->limits.max_seqs,
                                      .n_outputs = r->limits.max_rows,
                                      .n_pages = (int32_t)MIN(most_listed, INT32_MAX),
                                      .n_pauses = r->limits.max_seqs,
                                      .max_drafts = r->max_drafts});
}

static size_t results_bytes(const runner *r)
{
    return (size_t)r->limits.max_rows * sizeof *r->stage.results;
}

static size_t slot_tokens_bytes(const runner *r)
{
    return (size_t)r->limits.max_seqs * (size_t)(1 + r->max_drafts) * sizeof *r->stage.slot_tokens;
}

static steering_memory steering_at(const runner *r, void *block)
{
    return steering_memory_at(block, r->limits.max_seqs, max_round_rows(r), r->stage.vocab_size);
}

size_t runner_working_bytes(const runner *r)
{
    const tower *t = r->stage.pictures.tower;
    return network_workspace_bytes(r->stage.net) + (t ? tower_bytes(t) : 0) +
           dispatcher_planned_bytes(r->stage.ops) + block_bytes(r) + results_bytes(r) + slot_tokens_bytes(r) +
           steering_at(r, NULL).n_bytes;
}

size_t runner_round_bytes(const runner *r)
{
    return r->max_drafts > 0 ? network_round_bytes(r->stage.net, 1 + r->max_drafts) : 0;
}

static bool allocate_state(runner *r, const memory_plan *plan, error *err)
{
    state_memory *state = &r->stage.state;
    state->n_pages = plan->n_pages;
    state->n_slots = plan->n_slots + plan->n_snapshots;
    state->pages = device_alloc(r->dev, (size_t)(plan->n_pages * r->layout->page_bytes), err);
    if (!state->pages)
        return error_prefix(err, "the cache");
    state->slots = device_alloc(r->dev, (size_t)(state->n_slots * r->layout->slot_bytes), err);
    if (!state->slots)
        return error_prefix(err, "the sequences' slots");
    r->stage.steering = steering_at(r, device_alloc(r->dev, steering_at(r, NULL).n_bytes, err));
    r->stage.slot_tokens = r->stage.steering.masks ? device_alloc(r->dev, slot_tokens_bytes(r), err) : NULL;
    return r->stage.slot_tokens != NULL;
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
    f->snapshots = xcalloc((size_t)r->limits.max_seqs, sizeof *f->snapshots);
    f->steering = steering_at(r, device_alloc_host(r->dev, steering_at(r, NULL).n_bytes, err));
    f->block = f->steering.masks ? device_alloc_host(r->dev, block_bytes(r), err) : NULL;
    f->results = f->block ? device_alloc_host(r->dev, results_bytes(r), err) : NULL;
    return f->results != NULL;
}

static bool allocate_drafting(runner *r, error *err)
{
    r->drafted = device_event_create(r->dev);
    r->slot_tokens = device_alloc_host(r->dev, slot_tokens_bytes(r), err);
    return r->slot_tokens && network_allocate_rounds(r->stage.net, max_round_rows(r), err);
}

bool runner_allocate(runner *r, const memory_plan *plan, error *err)
{
    INVARIANT(plan->n_slots <= r->limits.max_seqs && plan->max_length <= r->limits.max_length);
    r->limits.max_seqs = r->stage.n_slots = plan->n_slots;
    r->limits.max_length = plan->max_length;
    if (!dispatcher_allocate(r->stage.ops, err) || !network_allocate(r->stage.net, err) ||
        !allocate_state(r, plan, err) || !allocate_host_tier(r, plan, err) ||
        (r->stage.pictures.tower && !tower_allocate(r->stage.pictures.tower, err)) ||
        (r->max_drafts > 0 && !allocate_drafting(r, err)))
        return false;
    for (flight *f = r->flights; f < r->flights + N_FLIGHTS; f++)
        if (!allocate_flight(r, f, err))
            return false;
    r->block = device_alloc(r->dev, block_bytes(r), err);
    r->stage.results = r->block ? device_alloc(r->dev, results_bytes(r), err) : NULL;
    return r->stage.results != NULL;
}

void runner_free(runner *r)
{
    if (!r)
        return;
    error ignored;
    device_wait(r->dev, &ignored);
    for (int32_t i = 0; i < r->n_graphs; i++)
        for (int32_t phase = 0; phase < MAX_PHASES; phase++)
            device_graph_free(r->dev, r->graphs[i].phases[phase]);
    device_event_free(r->dev, r->drafted);
    device_free_host(r->dev, r->slot_tokens);
    for (flight *f = r->flights; f < r->flights + N_FLIGHTS; f++) {
        device_free_host(r->dev, f->block);
        device_free_host(r->dev, f->steering.masks);
        device_free_host(r->dev, f->results);
        device_event_free(r->dev, f->done);
        free(f->snapshots);
    }
    device_free_host(r->dev, r->host_tier.pages);
    device_free_host(r->dev, r->host_tier.slots);
    device_free(r->dev, r->stage.state.pages);
    device_free(r->dev, r->stage.state.slots);
    device_free(r->dev, r->stage.slot_tokens);
    device_free(r->dev, r->stage.steering.masks);
    device_free(r->dev, r->block);
    device_free(r->dev, r->stage.results);
    network_free(r->stage.net);
    tower_free(r->stage.pictures.tower);
    free(r->picture_runs);
    free(r->layout);
    free(r->graphs);
    free(r);
}

/* ---- Graphs ---- */

/* 1, 2, 4, 8, then steps of 8, widening so that there are four sizes to each doubling. */
static int32_t next_graph_size(int32_t n_seqs)
{
    if (n_seqs < 8)
        return MAX(2 * n_seqs, 1);
    int32_t stride = 8;
    while (8 * stride <= n_seqs)
        stride *= 2;
    return n_seqs + stride;
}

static void upload_batch(runner *r, flight *f, batch_counts counts)
{
    f->on_host = batch_at(f->block, counts);
    device_upload(r->dev, r->block, f->block, f->on_host.n_bytes);
    f->on_device = batch_at(r->block, f->on_host.counts);
    f->on_device.pause_copies = f->on_host.pause_copies;
}

static bool capture_step(runner *r, int32_t n_seqs, int32_t round_rows, error *err)
{
    r->graphs = xrealloc(r->graphs, (size_t)r->n_graphs + 1, sizeof *r->graphs);
    captured_step *graphs = &r->graphs[r->n_graphs++];
    *graphs = (captured_step){n_seqs, round_rows, {NULL}};
    batch *b = &r->flights[0].on_device;
    step padding = {.round_rows = round_rows};
    upload_batch(
        r, &r->flights[0],
        batch_write(r->flights[0].block, &padding, batch_count(&padding, n_seqs, r->max_drafts)).counts);
    b->counts.max_length = r->limits.max_length;
    for (int32_t phase = 0; phase < count_phases(r->max_drafts); phase++) {
        /* A run on padding alone lets kernels do their first-use work, which a capture would forbid. */
        queue_phase(&r->stage, b, phase);
        if (!device_wait(r->dev, err))
            return false;
        device_graph_begin(r->dev);
        queue_phase(&r->stage, b, phase);
        graphs->phases[phase] = device_graph_end(r->dev, err);
        if (!graphs->phases[phase])
            return false;
    }
    return true;
}

int32_t runner_most_captured_rows(const runner *r)
{
    return network_most_captured_rows(r->stage.net);
}

bool runner_capture_graphs(runner *r, int32_t most_rows, error *err)
{
    double start = monotonic_seconds();
    int32_t most_seqs = MIN(r->limits.max_seqs, most_rows);
    for (int32_t n_seqs = 0; n_seqs < most_seqs;) {
        n_seqs = MIN(next_graph_size(n_seqs), most_seqs);
        int32_t widest =
            MIN(1 + r->max_drafts, MIN(MIN(max_round_rows(r), most_rows), MAX_CAPTURED_ROUND_ROWS) / n_seqs);
        for (int32_t width = 1; width <= MAX(widest, 1); width++)
            if (!capture_step(r, n_seqs, width > 1 ? width : 0, err))
                return error_prefix(err, "capturing a step of %d sequences", n_seqs);
    }
    log_info("captured graphs for batches of up to %d in %.1f s", most_seqs, monotonic_seconds() - start);
    return true;
}

void runner_pause_graphs(runner *r, bool is_paused)
{
    r->are_graphs_paused = is_paused;
}

static const captured_step *graphs_for(const runner *r, int32_t n_seqs, int32_t round_rows)
{
    for (int32_t i = 0; i < r->n_graphs; i++)
        if (r->graphs[i].n_seqs >= n_seqs && r->graphs[i].round_rows == round_rows)
            return &r->graphs[i];
    return NULL;
}

int32_t runner_graph_size(const runner *r, int32_t n_seqs, int32_t round_rows)
{
    const captured_step *graphs = r->are_graphs_paused ? NULL : graphs_for(r, n_seqs, round_rows);
    return graphs ? graphs->n_seqs : 0;
}

/* ---- Steps ---- */

static void launch_phase(runner *r, const flight *f, int32_t phase)
{
    if (f->graphs)
        device_graph_launch(r->dev, f->graphs->phases[phase]);
    else
        queue_phase(&r->stage, &f->on_device, phase);
}

void runner_copy_state(runner *r, const state_copy *copies, int32_t n_copies)
{
    for (int32_t i = 0; i < n_copies; i++)
        state_copy_run(r->dev, &r->stage.state, &r->host_tier, copies[i]);
}

static flight *latest_flight(runner *r)
{
    return &r->flights[(r->n_launched - 1) % N_FLIGHTS];
}

void runner_launch_forward(runner *r, const order *o)
{
    INVARIANT(r->n_launched - r->n_collected < N_FLIGHTS);
    r->n_launched++;
    flight *f = latest_flight(r);
    const order_header *h = &o->header;
    f->header = *h;
    memcpy(f->snapshots, o->snapshots, (size_t)h->n_snapshots * sizeof *f->snapshots);
    if (network_residency(r->stage.net))
        residency_review(network_residency(r->stage.net));
    runner_copy_state(r, o->copies, h->n_copies);
    steering_memory_admit(r->dev, &r->stage.steering, &f->steering, o);

    r->stage.pictures.n_runs = h->n_picture_runs;
    for (int32_t i = 0; i < h->n_picture_runs; i++) {
        const ordered_picture *run = &o->picture_runs[i];
        r->picture_runs[i] = (picture_rows){(const picture *)(o->bytes + run->picture_at), run->first_token,
                                            run->n_tokens, run->first_row};
    }
    f->graphs = h->uses_graphs ? graphs_for(r, h->counts.n_seqs, h->round_rows) : NULL;
    INVARIANT(!h->uses_graphs || (f->graphs && f->graphs->n_seqs == h->counts.n_seqs));
    memcpy(f->block, o->batch_block, batch_bytes(h->counts));
    upload_batch(r, f, h->counts);
    launch_phase(r, f, PHASE_FORWARD);
}

bool runner_read_drafts(runner *r, buffer *out, error *err)
{
    if (!device_event_wait(r->dev, r->drafted, err))
        return false;
    buffer_append(out, r->slot_tokens, slot_tokens_bytes(r));
    return true;
}

static size_t kept_bytes(const flight *f)
{
    return f->header.round_rows > 0 ? (size_t)f->header.n_items * sizeof(batch_seq) : 0;
}

/* The results leave first, so that the host reads them and plans the next step while these run. */
static void queue_drafting(runner *r, const flight *f)
{
    launch_phase(r, f, PHASE_KEEP);
    runner_copy_state(r, f->snapshots, f->header.n_snapshots);
    for (int32_t draft = 0; draft < f->header.n_drafts; draft++)
        launch_phase(r, f, PHASE_FIRST_DRAFT + draft);
    device_download(r->dev, r->slot_tokens, r->stage.slot_tokens, slot_tokens_bytes(r));
    device_event_record(r->dev, r->drafted);
}

void runner_launch_choices(runner *r, span masks)
{
    const flight *f = latest_flight(r);
    device_upload(r->dev, r->stage.steering.masks, memcpy(f->steering.masks, masks.data, masks.length),
                  masks.length);
    launch_phase(r, f, PHASE_CHOOSE);
    if (r->max_drafts == 0)
        runner_copy_state(r, f->snapshots, f->header.n_snapshots);
    device_download(r->dev, f->results, r->stage.results, (size_t)f->header.n_results * sizeof *f->results);
    device_download(r->dev, f->on_host.seqs, f->on_device.seqs, kept_bytes(f));
    device_event_record(r->dev, f->done);
    if (r->max_drafts > 0)
        queue_drafting(r, f);
}

bool runner_collect(runner *r, buffer *out, error *err)
{
    INVARIANT(r->n_collected < r->n_launched);
    const flight *f = &r->flights[r->n_collected++ % N_FLIGHTS];
    if (!device_event_wait(r->dev, f->done, err))
        return false;
    const residency *places = network_residency(r->stage.net);
    const tower *t = r->stage.pictures.tower;
    step_report report = {places ? residency_tallies(places) : (expert_tallies){0},
                          t ? tower_count_encoded(t) : 0, f->header.n_results};
    buffer_append(out, &report, sizeof report);
    buffer_append(out, f->results, (size_t)report.n_results * sizeof *f->results);
    buffer_append(out, f->on_host.seqs, kept_bytes(f));
    return true;
}
