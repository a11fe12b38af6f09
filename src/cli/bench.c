/* `glim bench`: measures the device's limits, then loads each model once and runs its chosen workloads. */
#include "base/log.h"
#include "cli/bench_report.h"
#include "cli/commands.h"
#include "engine/engine.h"
#include "ops/random.h"

#include <stdlib.h>

typedef struct {
    const settings *settings;
    bool *is_chosen; /* [n_workloads] */
    device *dev;
    bench_report report;
} bench;

static bool choose_workloads(bench *b, error *err)
{
    word_list names = b->settings->workloads;
    for (size_t i = 0; i < n_workloads; i++)
        b->is_chosen[i] = names.count == 0 && workloads[i].is_default;
    for (size_t i = 0; i < names.count; i++) {
        const workload *w = workload_find(names.words[i], err);
        if (!w)
            return false;
        b->is_chosen[w - workloads] = true;
    }
    return true;
}

static bool prepare_device(bench *b, error *err)
{
    b->dev = engine_open_device(b->settings->engine.device, err);
    if (!b->dev)
        return false;
    const device_info *info = device_describe(b->dev);
    bool is_gpu = info->kind != DEVICE_CPU;
    for (size_t i = 0; i < n_workloads; i++)
        if (b->is_chosen[i] && !is_gpu && !workloads[i].model->runs_on_cpu)
            return fail(err, "the workload %s needs a GPU; toy-decode and toy-prefill run on the CPU",
                        workloads[i].name);
    b->report.device_name = info->name;
    b->report.uses_graphs = is_gpu && !b->settings->engine.enforce_eager;
    b->report.has_limits = is_gpu;
    return !is_gpu || gpu_measure_limits(b->dev, &b->report.limits, err) ||
           error_prefix(err, "measuring the GPU's limits");
}

static bool run_workload(bench *b, glim_engine *engine, size_t index, error *err)
{
    const workload *w = &workloads[index];
    log_info("running %s", w->name);
    measurement *m = &b->report.measurements[b->report.n_measurements];
    if (!workload_measure(w, engine, random_bits(b->settings->engine.seed, index), m, err))
        return error_prefix(err, "%s", w->name);
    b->report.n_measurements++;
    return true;
}

/* The workloads from `first` up to `end` share a model. */
static bool run_model(bench *b, size_t first, size_t end, error *err)
{
    const bench_model *model = workloads[first].model;
    glim_options options = b->settings->engine;
    options.config_json = model->config_json;
    options.load_format = GLIM_LOAD_DUMMY;
    options.skip_tokenizer = true;
    options.max_num_batched_tokens = model->step_tokens;
    for (size_t i = first; i < end; i++)
        if (b->is_chosen[i])
            workload_reserve(&workloads[i], &options);
    if (options.max_num_seqs == 0)
        return true;

    glim_engine *engine = engine_open(b->dev, &options, err);
    bool ok = engine || error_prefix(err, "%s", model->name);
    for (size_t i = first; ok && i < end; i++)
        ok = !b->is_chosen[i] || run_workload(b, engine, i, err);
    glim_close(engine);
    return ok;
}

bool run_bench(const settings *s, error *err)
{
    bench b = {
        .settings = s,
        .is_chosen = xcalloc(n_workloads, sizeof *b.is_chosen),
        .report.measurements = xcalloc(n_workloads, sizeof *b.report.measurements),
    };
    bool ok = choose_workloads(&b, err) && prepare_device(&b, err);
    for (size_t first = 0, end = 0; ok && first < n_workloads; first = end) {
        while (end < n_workloads && workloads[end].model == workloads[first].model)
            end++;
        ok = run_model(&b, first, end, err);
    }

    /* A late failure does not cost the results before it. */
    if (b.report.n_measurements > 0)
        (s->json ? bench_print_json : bench_print_text)(&b.report, stdout);
    device_close(b.dev);
    free(b.report.measurements);
    free(b.is_chosen);
    return ok;
}
