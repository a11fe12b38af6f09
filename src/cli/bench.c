/* `glim bench`: measures the device's limits, then loads each model once and runs its chosen workloads. */
#include "base/log.h"
#include "cli/bench_report.h"
#include "cli/commands.h"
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
    b->chosen = xcalloc(MAX(names.count, n_workloads), sizeof *b->chosen);
    for (size_t i = 0; i < n_workloads && names.count == 0; i++)
        if (workloads[i].is_default)
            b->chosen[b->n_chosen++] = workloads[i];
    for (size_t i = 0; i < names.count; i++)
        if (!workload_parse(&b->chosen[b->n_chosen++], names.words[i], err))
            return false;
    b->report.measurements = xcalloc(b->n_chosen, sizeof *b->report.measurements);
    return true;
}

static bool prepare_device(bench *b, error *err)
{
    b->dev = engine_open_device(b->settings->engine.device, err);
    if (!b->dev)
        return false;
    const device_info *info = device_describe(b->dev);
    bool is_gpu = info->kind != DEVICE_CPU;
    for (size_t i = 0; i < b->n_chosen; i++)
        if (!is_gpu && !b->chosen[i].model->runs_on_cpu)
            return fail(err, "the workload %s needs a GPU; those named toy-... run on the CPU",
                        b->chosen[i].name);
    b->report.device_name = info->name;
    b->report.uses_graphs = is_gpu && !b->settings->engine.enforce_eager;
    b->report.has_limits = is_gpu;
    return !is_gpu || gpu_measure_limits(b->dev, &b->report.limits, err) ||
           error_prefix(err, "measuring the GPU's limits");
}

static bool run_workload(bench *b, glim_engine *engine, size_t index, error *err)
{
    const workload *w = &b->chosen[index];
    log_info("running %s", w->name);
    measurement *m = &b->report.measurements[b->report.n_measurements];
    if (!workload_measure(w, engine, random_bits(b->settings->engine.seed, index), m, err))
        return error_prefix(err, "%s", w->name);
    b->report.n_measurements++;
    bench_log_result(&b->report, m);
    return true;
}

/* A model leaves no room to do this while it is loaded, so it follows the first that needs it. */
static bool measure_host(bench *b, error *err)
{
    bool is_needed = false;
    for (size_t i = 0; i < b->report.n_measurements; i++)
        is_needed |= b->report.measurements[i].work.missed_bytes > 0;
    return !is_needed || b->report.host.read_bytes_per_second > 0 ||
           measure_host_limits(b->dev, &b->report.host, err) ||
           error_prefix(err, "measuring the host's limits");
}

static bool run_model(bench *b, const bench_model *model, error *err)
{
    glim_options options = b->settings->engine;
    options.config_json = model->config_json;
    options.load_format = GLIM_LOAD_DUMMY;
    options.skip_tokenizer = true;
    options.max_num_batched_tokens = model->step_tokens;
    options.num_speculative_tokens = model->n_drafts;
    options.fixed_draft_length = true;
    options.disable_prefix_caching = model->n_drafts > 0; /* whose snapshots cut some rounds short */
    for (size_t i = 0; i < b->n_chosen; i++)
        if (b->chosen[i].model == model)
            workload_reserve(&b->chosen[i], &options);

    glim_engine *engine =
        engine_open_at(b->dev, &options, &(deployment){.site.place.group_size = model->group_size}, err);
    bool ok = engine || error_prefix(err, "%s", model->name);
    for (size_t i = 0; ok && i < b->n_chosen; i++)
        ok = b->chosen[i].model != model || run_workload(b, engine, i, err);
    glim_close(engine);
    return ok && measure_host(b, err);
}

static bool is_first_of_its_model(const bench *b, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (b->chosen[i].model == b->chosen[index].model)
            return false;
    return true;
}

bool run_bench(const settings *s, error *err)
{
    bench b = {.settings = s};
    bool ok = choose_workloads(&b, err) && prepare_device(&b, err);
    for (size_t i = 0; ok && i < b.n_chosen; i++)
        ok = !is_first_of_its_model(&b, i) || run_model(&b, b.chosen[i].model, err);

    /* A late failure does not cost the results before it. */
    if (b.report.n_measurements > 0)
        (s->json ? bench_print_json : bench_print_text)(&b.report, stdout);
    device_close(b.dev);
    free(b.report.measurements);
    free(b.chosen);
    return ok;
}
