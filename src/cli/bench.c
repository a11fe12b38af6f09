/* `glim bench`: measures the device's limits, then loads each model once and runs its chosen workloads. */
#include "cli/bench.h"

#include "base/log.h"
#include "cli/bench/agents_report.h"
#include "cli/bench/report.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "engine/engine.h"
#include "ops/random.h"

#include <stdlib.h>

typedef struct {
    const settings *settings;
    workload *chosen;
    size_t n_chosen;
    device *dev;
    bench_report report;
} bench;

static bool choose_workloads(bench *b, error *err)
{
    word_list names = b->settings->workloads;
    b->chosen = xcalloc(MAX(names.count * MAX_SWEEP_SIZES, n_workloads), sizeof *b->chosen);
    for (size_t i = 0; i < n_workloads && names.count == 0; i++)
        if (workloads[i].is_default)
            b->chosen[b->n_chosen++] = workloads[i];
    for (size_t i = 0; i < names.count; i++) {
        size_t n_parsed = workloads_parse(b->chosen + b->n_chosen, names.words[i], err);
        if (n_parsed == 0)
            return false;
        b->n_chosen += n_parsed;
    }
    b->report.measurements = xcalloc(b->n_chosen, sizeof *b->report.measurements);
    return true;
}

static bool prepare_device(bench *b, error *err)
{
    b->dev = engine_open_device(&b->settings->engine, err);
    if (!b->dev)
        return false;
    const device_info *info = device_describe(b->dev);
    bool is_gpu = info->kind != DEVICE_CPU;
    for (size_t i = 0; i < b->n_chosen; i++)
        if (!is_gpu && !b->chosen[i].model->runs_on_cpu)
            return fail(err, "the workload %s needs a GPU; those named toy-... run on the CPU",
                        b->chosen[i].name);
    b->report.device_name = info->name;
    b->report.options = &b->settings->engine;
    b->report.uses_graphs = is_gpu && !b->settings->engine.enforce_eager;
    b->report.has_limits = is_gpu && gpu_measure_limits(b->dev, &b->report.limits, err);
    if (!is_gpu || b->report.has_limits)
        return true;
    /* A card's owner may have no cuBLASLt, and AMD's have none. Their times are still worth reporting. */
    error_prefix(err, "measuring the GPU's limits");
    if (b->settings->report)
        printf("There are no floors, because of an error in %s.\n\n", err->message);
    return b->settings->report;
}

/* Workloads that share an engine need different prompts. Agents must get the same sessions in any position.
 */
static uint64_t workload_seed(const settings *s, const workload *w, size_t index)
{
    return random_bits(s->engine.seed, w->kind == WORKLOAD_AGENTS ? 0 : index);
}

static bool run_workload(bench *b, glim_engine *engine, size_t index, error *err)
{
    const workload *w = &b->chosen[index];
    log_info("running %s", w->name);
    measurement *m = &b->report.measurements[b->report.n_measurements];
    if (!workload_measure(w, engine, workload_seed(b->settings, w, index), m, err))
        return error_prefix(err, "%s", w->name);
    b->report.n_measurements++;
    bench_log_result(&b->report, m);
    return true;
}

/* A loaded model leaves no memory for this measurement, so it is made after the first model that needs it has
 * been unloaded. */
static bool measure_host(bench *b, error *err)
{
    bool is_needed = false;
    for (size_t i = 0; i < b->report.n_measurements; i++)
        is_needed |= b->report.measurements[i].work.missed_bytes > 0;
    return !is_needed || b->report.host.read_bytes_per_second > 0 ||
           measure_host_limits(b->dev, &b->report.host, err) ||
           error_prefix(err, "measuring the host's limits");
}

static bool share_an_engine(const workload *a, const workload *b)
{
    if (a->kind == WORKLOAD_AGENTS ||
        b->kind == WORKLOAD_AGENTS) /* each run starts with an empty prefix cache */
        return a == b;
    return a->model == b->model && a->n_drafts == b->n_drafts;
}

/* Loads a workload's model, and runs every chosen workload that the same engine can serve. */
static bool run_model(bench *b, const workload *first, error *err)
{
    const bench_model *model = first->model;
    glim_options options = b->settings->engine;
    options.config_json = model->config_json;
    options.draft_model = model->draft_config_json;
    options.load_format = GLIM_LOAD_DUMMY;
    options.skip_tokenizer = true;
    options.max_num_batched_tokens = model->step_tokens;
    options.num_speculative_tokens = first->n_drafts;
    /* Random weights' drafts are rejected, so an adaptive length would stop making them. */
    options.fixed_draft_length = true;
    /* The prefix cache's snapshots would cut some verify steps short, but the agents workload measures that
     * cache. */
    options.disable_prefix_caching = first->n_drafts > 0 && first->kind != WORKLOAD_AGENTS;
    for (size_t i = 0; i < b->n_chosen; i++)
        if (share_an_engine(&b->chosen[i], first))
            workload_reserve(&b->chosen[i], &options);

    glim_engine *engine =
        engine_open_at(b->dev, &options, &(deployment){.site.place.tp_size = model->tp_size}, err);
    bool ok = engine || error_prefix(err, "%s", model->name);
    for (size_t i = 0; ok && i < b->n_chosen; i++)
        ok = !share_an_engine(&b->chosen[i], first) || run_workload(b, engine, i, err);
    glim_close(engine);
    return ok && measure_host(b, err);
}

static bool is_first_of_its_model(const bench *b, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (share_an_engine(&b->chosen[i], &b->chosen[index]))
            return false;
    return true;
}

bool bench_chosen_workloads(const settings *s, error *err)
{
    bench b = {.settings = s};
    bool ok = choose_workloads(&b, err) && prepare_device(&b, err);
    for (size_t i = 0; ok && i < b.n_chosen; i++)
        ok = !is_first_of_its_model(&b, i) || run_model(&b, &b.chosen[i], err);

    /* A late failure does not cost the results before it. */
    if (b.report.n_measurements > 0)
        (s->json ? bench_print_json : bench_print_text)(&b.report, stdout);
    device_close(b.dev);
    for (size_t i = 0; i < b.report.n_measurements; i++)
        agents_result_free(&b.report.measurements[i].agents);
    free(b.report.measurements);
    free(b.chosen);
    return ok;
}

static bool print_sessions(const settings *s, error *err)
{
    workload chosen[MAX_SWEEP_SIZES];
    if (s->workloads.count == 1 && workloads_parse(chosen, s->workloads.words[0], err) == 0)
        return false;
    if (s->workloads.count != 1 || chosen->kind != WORKLOAD_AGENTS)
        return fail(err, "--print-sessions takes one agents workload, such as agents@16");
    agents_result plan = agents_plan(chosen, workload_seed(s, chosen, 0));
    agents_print_plan(&plan, stdout);
    agents_result_free(&plan);
    return true;
}

bool run_bench(const settings *s, error *err)
{
    if (s->print_sessions)
        return print_sessions(s, err);
    return (s->report ? run_report : bench_chosen_workloads)(s, err);
}
