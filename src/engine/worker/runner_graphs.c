/* CUDA graphs. They are captured at start-up for a range of sizes, and a step is padded to the next of those.
 *
 * A step without prefill has a full graph of each phase. One with prefill can mix its sequences in too many
 * ways for that, and copies snapshots to addresses of its own. Its forward pass therefore has piecewise
 * graphs, which depend only on its number of tokens, and the operations between them are launched eagerly. */
#include "base/log.h"
#include "base/progress.h"
#include "engine/worker/runner_internal.h"

#include <stdlib.h>

/* A larger step that verifies or prefills takes so long that the host launches its kernels faster than the
 * device runs them. */
enum { MAX_GRAPH_TOKENS = 512 };

/* Writes and uploads a batch that is all padding. */
static const batch *upload_padding(runner *r, const scheduler_output *empty, batch_padding padding)
{
    inflight_step *step = &r->inflight[0];
    batch_counts counts = batch_count(empty, padding, r->max_drafts);
    counts.max_length = r->limits.max_length;
    batch_write(step->block, empty, counts, pages_for(r->limits.max_length));
    runner_upload_batch(r, step, counts);
    if (!config_is_first_stage(r->config))
        runner_clear_activations(r, counts.n_tokens);
    return &step->on_device;
}

/* A run on padding alone lets kernels do their first-use work, which a capture would forbid. */
static bool warm_up(runner *r, const batch *padding, int32_t phase, error *err)
{
    step_phase_queue(&r->context, padding, phase);
    return device_wait(r->dev, err);
}

/* ---- Full graphs ---- */

/* 1, 2, 4, 8, then steps of 8, which widen so that there are four sizes to each doubling. */
static int32_t next_graph_size(int32_t n_seqs)
{
    if (n_seqs < 8)
        return MAX(2 * n_seqs, 1);
    int32_t stride = 8;
    while (8 * stride <= n_seqs)
        stride *= 2;
    return n_seqs + stride;
}

static bool capture_step(runner *r, int32_t n_seqs, int32_t verify_width, int32_t log, error *err)
{
    r->graphs = xrealloc(r->graphs, (size_t)r->n_graphs + 1, sizeof *r->graphs);
    captured_step *graphs = &r->graphs[r->n_graphs++];
    *graphs = (captured_step){.n_seqs = n_seqs, .verify_width = verify_width, .log = log};

    scheduler_output empty = {.verify_width = verify_width, .role = runner_role(r, ROLE_DECODE)};
    const batch *padding = upload_padding(r, &empty, (batch_padding){.n_seqs = n_seqs});
    if (r->has_late_commits)
        model_use_verify_log(r->context.model, log);
    for (int32_t phase = 0; phase < step_phase_count(&padding->counts); phase++) {
        if (!runner_has_phase(r, phase, verify_width))
            continue;
        if (!warm_up(r, padding, phase, err))
            return false;
        device_graph_begin(r->dev);
        step_phase_queue(&r->context, padding, phase);
        graphs->phases[phase] = device_graph_end(r->dev, err);
        if (!graphs->phases[phase])
            return false;
    }
    return true;
}

static bool capture_full_graphs(runner *r, int32_t max_seqs, int32_t max_verify_tokens, error *err)
{
    for (int32_t n_seqs = 0; n_seqs < max_seqs;) {
        n_seqs = MIN(next_graph_size(n_seqs), max_seqs);
        int32_t max_width = MIN(1 + r->max_verified_drafts, max_verify_tokens / n_seqs);
        for (int32_t width = 1; width <= MAX(max_width, 1); width++) {
            int32_t verify_width = width > 1 ? width : 0;
            for (int32_t log = 0; log < (runner_commits_late(r, verify_width) ? r->n_inflight : 1); log++)
                if (!capture_step(r, n_seqs, verify_width, log, err))
                    return error_prefix(err, "capturing a step of %d sequences", n_seqs);
        }
    }
    return true;
}

/* ---- Piecewise graphs ---- */

/* 8, 16, then steps of 16, which widen as those of full graphs do. */
static int32_t next_piecewise_size(int32_t n_tokens)
{
    return n_tokens < 8 ? 8 : ROUND_UP(next_graph_size(n_tokens), 16);
}

static bool capture_pieces(runner *r, int32_t n_tokens, error *err)
{
    language_model *model = r->context.model;
    int32_t n_pieces = model_count_pieces(model);
    r->pieces = xrealloc(r->pieces, (size_t)r->n_piecewise_sizes + 1, sizeof *r->pieces);
    device_graph **graphs = xcalloc((size_t)n_pieces, sizeof(device_graph *));
    r->pieces[r->n_piecewise_sizes++] = (captured_pieces){.n_tokens = n_tokens, .graphs = graphs};

    scheduler_output empty = {.role = runner_role(r, ROLE_PREFILL)};
    const batch *padding = upload_padding(r, &empty, (batch_padding){.n_seqs = 1, .n_tokens = n_tokens - 1});
    if (!warm_up(r, padding, PHASE_FORWARD, err))
        return false;
    const piece_input input = {.n_tokens = n_tokens,
                               .max_length = r->limits.max_length,
                               .token_info = padding->token_info,
                               .pages = padding->page_tables,
                               .state = r->context.state};
    dispatcher_set_role(r->context.ops, empty.role);
    for (int32_t piece = 0; piece < n_pieces; piece++) {
        device_graph_begin(r->dev);
        model_run_piece(model, &input, piece);
        graphs[piece] = device_graph_end(r->dev, err);
        if (!graphs[piece])
            return false;
    }
    return true;
}

static bool capture_piecewise_graphs(runner *r, int32_t max_tokens, error *err)
{
    for (int32_t n_tokens = 0; n_tokens < max_tokens;) {
        n_tokens = MIN(next_piecewise_size(n_tokens), max_tokens);
        if (!capture_pieces(r, n_tokens, err))
            return error_prefix(err, "capturing a prefill of %d tokens", n_tokens);
    }
    return true;
}

/* ---- Both kinds ---- */

int32_t runner_max_graph_tokens(const runner *r)
{
    return model_max_graph_tokens(r->context.model);
}

bool runner_capture_graphs(runner *r, int32_t max_tokens, error *err)
{
    progress_set("capturing CUDA graphs", 0, 0);
    double start = monotonic_seconds(), free_before = (double)device_free_bytes(r->dev);
    int32_t max_seqs = MIN(r->limits.max_seqs, max_tokens);
    int32_t max_step_tokens = MIN(MIN(r->limits.max_tokens, max_tokens), MAX_GRAPH_TOKENS);
    int32_t max_prefill_tokens = model_can_run_in_pieces(r->context.model) ? max_step_tokens : 0;
    if (!capture_full_graphs(r, max_seqs, MIN(runner_max_verify_tokens(r), max_step_tokens), err) ||
        !capture_piecewise_graphs(r, max_prefill_tokens, err))
        return false;
    double n_bytes = MAX(free_before - (double)device_free_bytes(r->dev), 0);
    log_info(
        "captured graphs for batches of up to %d, and for prefills of up to %d tokens, in %.1f s and %.0f MB",
        max_seqs, max_prefill_tokens, monotonic_seconds() - start, n_bytes / 1e6);
    return true;
}

void runner_free_graphs(runner *r)
{
    for (int32_t i = 0; i < r->n_graphs; i++)
        for (int32_t phase = 0; phase < MAX_PHASES; phase++)
            device_graph_free(r->dev, r->graphs[i].phases[phase]);
    free(r->graphs);
    for (int32_t i = 0; i < r->n_piecewise_sizes; i++) {
        for (int32_t piece = 0; piece < model_count_pieces(r->context.model); piece++)
            device_graph_free(r->dev, r->pieces[i].graphs[piece]);
        free((void *)r->pieces[i].graphs);
    }
    free(r->pieces);
}

void runner_pause_graphs(runner *r, bool is_paused)
{
    r->are_graphs_paused = is_paused;
}

const captured_step *runner_find_graphs(const runner *r, int32_t n_seqs, int32_t verify_width, int32_t log)
{
    for (int32_t i = 0; i < r->n_graphs; i++)
        if (r->graphs[i].n_seqs >= n_seqs && r->graphs[i].verify_width == verify_width &&
            r->graphs[i].log == log)
            return &r->graphs[i];
    return NULL;
}

int32_t runner_graph_size(const runner *r, int32_t n_seqs, int32_t verify_width)
{
    const captured_step *graphs =
        r->are_graphs_paused ? NULL : runner_find_graphs(r, n_seqs, verify_width, 0);
    return graphs ? graphs->n_seqs : 0;
}

const captured_pieces *runner_find_pieces(const runner *r, int32_t n_tokens)
{
    for (int32_t i = 0; i < r->n_piecewise_sizes; i++)
        if (r->pieces[i].n_tokens >= n_tokens)
            return &r->pieces[i];
    return NULL;
}

int32_t runner_piecewise_size(const runner *r, int32_t n_tokens)
{
    const captured_pieces *pieces = r->are_graphs_paused ? NULL : runner_find_pieces(r, n_tokens);
    return pieces ? pieces->n_tokens : 0;
}
