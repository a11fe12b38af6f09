#include "server/stats_log.h"

#include "base/buffer.h"
#include "base/common.h"
#include "base/log.h"

enum { MAX_FIGURES = 9 };

typedef struct {
    buffer message;
    log_field fields[MAX_FIGURES];
    size_t n_fields;
} stats_line;

stats_log stats_log_create(glim_engine *engine)
{
    return (stats_log){.engine = engine,
                       .before = glim_read_stats(engine),
                       .before_at = monotonic_seconds(),
                       .was_idle = true};
}

/* The labels are vLLM's, so that what reads its log can read this one. */
static void add_figure(stats_line *line, const char *key, const char *label, double value, int n_decimals,
                       const char *unit)
{
    INVARIANT(line->n_fields < MAX_FIGURES);
    buffer_printf(&line->message, "%s%s: %.*f%s", line->n_fields > 0 ? ", " : "", label, n_decimals, value,
                  unit);
    line->fields[line->n_fields++] = (log_field){key, .number = value};
}

static void add_drafts(stats_line *line, const glim_stats *now, const glim_stats *before)
{
    if (now->n_drafts == before->n_drafts)
        return;
    double n_accepted = 0;
    for (size_t i = 0; i < COUNT_OF(now->n_accepted_drafts); i++)
        n_accepted += (double)(now->n_accepted_drafts[i] - before->n_accepted_drafts[i]);
    add_figure(line, "mean_acceptance_length", "Mean acceptance length",
               1 + n_accepted / (double)MAX(now->n_rounds - before->n_rounds, 1), 2, "");
    add_figure(line, "draft_acceptance_percent", "Avg Draft acceptance rate",
               100 * n_accepted / (double)(now->n_drafts - before->n_drafts), 1, "%");
}

static void write_line(const glim_stats *now, const glim_stats *before, double seconds, bool is_on_gpu)
{
    stats_line line = {0};
    add_figure(&line, "prompt_tokens_per_second", "Avg prompt throughput",
               (double)(now->n_prefill_tokens - before->n_prefill_tokens) / seconds, 1, " tokens/s");
    add_figure(&line, "generation_tokens_per_second", "Avg generation throughput",
               (double)(now->n_generated_tokens - before->n_generated_tokens) / seconds, 1, " tokens/s");
    add_figure(&line, "running", "Running", now->n_running, 0, " reqs");
    add_figure(&line, "waiting", "Waiting", now->n_waiting, 0, " reqs");
    if (now->n_preemptions > before->n_preemptions)
        add_figure(&line, "preemptions", "Preemptions", (double)(now->n_preemptions - before->n_preemptions),
                   0, "");
    add_figure(&line, "kv_cache_percent", is_on_gpu ? "GPU KV cache usage" : "CPU KV cache usage",
               100.0 * (now->n_pages - now->n_free_pages) / MAX(now->n_pages, 1), 1, "%");
    if (now->n_prefix_queries > before->n_prefix_queries)
        add_figure(&line, "prefix_cache_hit_percent", "Prefix cache hit rate",
                   100 * (double)(now->n_prefix_hits - before->n_prefix_hits) /
                       (double)(now->n_prefix_queries - before->n_prefix_queries),
                   1, "%");
    add_drafts(&line, now, before);
    log_info_with_fields(line.fields, line.n_fields, "%s", line.message.data);
    buffer_free(&line.message);
}

void stats_log_write(stats_log *log)
{
    glim_stats now = glim_read_stats(log->engine);
    double now_at = monotonic_seconds();
    bool is_idle = now.n_running == 0 && now.n_waiting == 0 &&
                   now.n_prefill_tokens == log->before.n_prefill_tokens &&
                   now.n_generated_tokens == log->before.n_generated_tokens;
    if (!is_idle || !log->was_idle)
        write_line(&now, &log->before, now_at - log->before_at, glim_describe(log->engine)->is_on_gpu);
    log->before = now;
    log->before_at = now_at;
    log->was_idle = is_idle;
}
