/* Turns the words after `glim bench` into workloads: named ones, sweeps and their sizes, and agents. */
#include "base/buffer.h"
#include "cli/bench/workloads.h"
#include "ops/ops.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STREAMS = 4096, SWEEP_CONTEXT = 4096, SWEEP_DRAFTS = 3, AGENT_SESSIONS = 16, AGENT_DRAFTS = 3 };
enum { CHUNK_CONTEXT = 131072, MAX_CHUNK_CONTEXT = 1048576 };

/* Many are not powers of two, so that a kernel which is tuned only for those shows up. */
static const int32_t SWEEP_STREAMS[] = {1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 50, 90, 128, 256};
static const int32_t SWEEP_PROMPTS[] = {8, 12, 40, 100, 250, 600, 1000, 1500, 2500, 4096, 8192};
_Static_assert(COUNT_OF(SWEEP_STREAMS) + 1 + COUNT_OF(SWEEP_PROMPTS) <= MAX_SWEEP_SIZES, "a sweep must fit");

/* The parts of NAME[:MODEL][@COUNT]. Those that are absent are null. */
typedef struct {
    const char *name, *model, *count;
} word_parts;

static char *cut_at(char *text, char separator)
{
    char *at = strchr(text, separator);
    if (at)
        *at++ = 0;
    return at;
}

static int32_t max_streams(const bench_model *model)
{
    return MIN(MAX_STREAMS, model->step_tokens);
}

/* Leaves *count as it is if the word gives none. */
static bool read_count(int32_t *count, const word_parts *word, int32_t max, const char *unit, error *err)
{
    if (!word->count)
        return true;
    char *end;
    long value = strtol(word->count, &end, 10);
    if (*end || value < 1 || value > max)
        return fail(err, "%s takes from 1 to %d %s, not '%.200s'", word->name, max, unit, word->count);
    *count = (int32_t)value;
    return true;
}

static bool parse_named(workload *chosen, const word_parts *word, error *err)
{
    const workload *found = workload_find(word->name, err);
    if (!found)
        return false;
    *chosen = *found;
    if (word->model)
        return fail(err,
                    "%s has a model of its own; sweep, decode, verify, prefill, chunk and agents take one",
                    found->name);
    if (word->count && found->kind == WORKLOAD_PREFILL)
        return fail(err, "%s reads one prompt at a time, and takes no number of streams", found->name);
    if (!read_count(&chosen->n_streams, word, max_streams(found->model), "streams", err))
        return false;
    if (word->count)
        snprintf(chosen->name, sizeof chosen->name, "%.40s@%d", found->name, chosen->n_streams);
    return true;
}

static workload swept_decode(const bench_model *model, int32_t n_streams, int32_t n_drafts)
{
    workload w = {
        .model = model,
        .kind = WORKLOAD_DECODE,
        .n_streams = n_streams,
        .n_tokens = model->runs_on_cpu ? 96 : SWEEP_CONTEXT,
        .steps_per_run = model->runs_on_cpu ? 4 : 12,
        .n_drafts = n_drafts,
        .is_swept = true,
    };
    snprintf(w.name, sizeof w.name, "%s:%s@%d", n_drafts > 0 ? "verify" : "decode", model->name, n_streams);
    return w;
}

static workload swept_prefill(const bench_model *model, int32_t n_tokens)
{
    workload w = {
        .model = model, .kind = WORKLOAD_PREFILL, .n_streams = 1, .n_tokens = n_tokens, .is_swept = true};
    snprintf(w.name, sizeof w.name, "prefill:%s@%d", model->name, n_tokens);
    return w;
}

static size_t list_sweep(workload *chosen, const bench_model *model, int32_t n_streams)
{
    size_t n_chosen = 0;
    for (size_t i = 0; i < COUNT_OF(SWEEP_STREAMS) && SWEEP_STREAMS[i] <= n_streams; i++)
        chosen[n_chosen++] = swept_decode(model, SWEEP_STREAMS[i], 0);
    for (size_t i = 0; i < COUNT_OF(SWEEP_PROMPTS) && SWEEP_PROMPTS[i] <= model->step_tokens; i++)
        chosen[n_chosen++] = swept_prefill(model, SWEEP_PROMPTS[i]);
    chosen[n_chosen++] = swept_decode(model, 1, SWEEP_DRAFTS);
    return n_chosen;
}

static bool parse_agents(workload *chosen, const word_parts *word, int32_t n_drafts, error *err)
{
    const bench_model *model = bench_model_find(word->model ? word->model : "flash-wide", err);
    if (!model)
        return false;
    *chosen = (workload){
        .model = model, .kind = WORKLOAD_AGENTS, .n_streams = AGENT_SESSIONS, .n_drafts = n_drafts};
    if (!read_count(&chosen->n_streams, word, max_streams(model) / (1 + n_drafts), "sessions", err))
        return false;
    snprintf(chosen->name, sizeof chosen->name, "%s:%s@%d", word->name, model->name, chosen->n_streams);
    return true;
}

static bool parse_chunk(workload *chosen, const word_parts *word, error *err)
{
    const bench_model *model = bench_model_find(word->model ? word->model : "flash-wide", err);
    if (!model)
        return false;
    int32_t context = model->runs_on_cpu ? 2 * PAGE_TOKENS : CHUNK_CONTEXT;
    if (!read_count(&context, word, MAX_CHUNK_CONTEXT - model->step_tokens, "tokens of context", err))
        return false;
    if (context % PAGE_TOKENS != 0)
        return fail(err, "the context of a chunk must be a multiple of %d tokens, which is a page, not %d",
                    PAGE_TOKENS, context);
    *chosen = (workload){.model = model,
                         .kind = WORKLOAD_PREFILL,
                         .n_streams = 1,
                         .n_tokens = model->step_tokens,
                         .n_cached_tokens = context};
    snprintf(chosen->name, sizeof chosen->name, "chunk:%s@%d", model->name, context);
    return true;
}

static size_t parse_parts(workload *chosen, const word_parts *word, error *err)
{
    if (strcmp(word->name, "agents") == 0)
        return parse_agents(chosen, word, 0, err);
    if (strcmp(word->name, "agents-mtp") == 0)
        return parse_agents(chosen, word, AGENT_DRAFTS, err);
    if (strcmp(word->name, "chunk") == 0)
        return parse_chunk(chosen, word, err);
    bool is_sweep = strcmp(word->name, "sweep") == 0, is_prefill = strcmp(word->name, "prefill") == 0;
    bool is_verify = strcmp(word->name, "verify") == 0;
    if (!is_sweep && !is_prefill && !is_verify && strcmp(word->name, "decode") != 0)
        return parse_named(chosen, word, err);

    const bench_model *model = bench_model_find(word->model ? word->model : "flash-wide", err);
    if (!model)
        return 0;
    int32_t max = is_prefill ? model->step_tokens : max_streams(model) / (is_verify ? 1 + SWEEP_DRAFTS : 1);
    int32_t count = is_sweep || is_prefill ? max : 1;
    if (!read_count(&count, word, max, is_prefill ? "tokens" : "streams", err))
        return 0;
    if (is_sweep)
        return list_sweep(chosen, model, count);
    *chosen =
        is_prefill ? swept_prefill(model, count) : swept_decode(model, count, is_verify ? SWEEP_DRAFTS : 0);
    return 1;
}

size_t workloads_parse(workload chosen[MAX_SWEEP_SIZES], const char *word, error *err)
{
    buffer text = {0};
    buffer_printf(&text, "%s", word);
    word_parts parts = {.name = ""};
    if (text.length > 0) {
        parts.name = text.data;
        parts.count = cut_at(text.data, '@');
        parts.model = cut_at(text.data, ':');
    }
    size_t n_chosen = parse_parts(chosen, &parts, err);
    buffer_free(&text);
    return n_chosen;
}
