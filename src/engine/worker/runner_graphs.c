/* CUDA graphs of decode and verify steps. They are captured at start-up for a range of batch sizes, and a
 * step is padded to the next of those sizes. */
#include "base/log.h"
#include "base/progress.h"
#include "engine/worker/runner_internal.h"

#include <stdlib.h>

/* A larger verify step takes so long that the host launches its kernels faster than the device runs them. */
enum { MAX_GRAPH_VERIFY_TOKENS = 512 };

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

    inflight_step *step = &r->inflight[0];
    scheduler_output empty = {.verify_width = verify_width, .role = runner_role(r, ROLE_DECODE)};
    batch_counts counts = batch_count(&empty, n_seqs, r->max_drafts);
    counts.max_length = r->limits.max_length;
    batch_write(step->block, &empty, counts, pages_for(r->limits.max_length));
    runner_upload_batch(r, step, counts);
    if (!config_is_first_stage(r->config))
        runner_clear_activations(r, counts.n_tokens);
    if (r->has_late_commits)
        model_use_verify_log(r->context.model, log);
    for (int32_t phase = 0; phase < step_phase_count(&counts); phase++) {
        if (!runner_has_phase(r, phase, verify_width))
            continue;
        /* A run on padding alone lets kernels do their first-use work, which a capture would forbid. */
        step_phase_queue(&r->context, &step->on_device, phase);
        if (!device_wait(r->dev, err))
            return false;
        device_graph_begin(r->dev);
        step_phase_queue(&r->context, &step->on_device, phase);
        graphs->phases[phase] = device_graph_end(r->dev, err);
        if (!graphs->phases[phase])
            return false;
    }
    return true;
}

int32_t runner_max_graph_tokens(const runner *r)
{
    return model_max_graph_tokens(r->context.model);
}

bool runner_capture_graphs(runner *r, int32_t max_tokens, error *err)
{
    progress_set("capturing CUDA graphs", 0, 0);
    double start = monotonic_seconds();
    int32_t max_seqs = MIN(r->limits.max_seqs, max_tokens);
    int32_t max_verify_tokens = MIN(MIN(runner_max_verify_tokens(r), max_tokens), MAX_GRAPH_VERIFY_TOKENS);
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
    log_info("captured graphs for batches of up to %d in %.1f s", max_seqs, monotonic_seconds() - start);
    return true;
}

void runner_free_graphs(runner *r)
{
    for (int32_t i = 0; i < r->n_graphs; i++)
        for (int32_t phase = 0; phase < MAX_PHASES; phase++)
            device_graph_free(r->dev, r->graphs[i].phases[phase]);
    free(r->graphs);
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
