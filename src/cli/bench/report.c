#include "cli/bench/report.h"

#include "base/json.h"
#include "base/log.h"
#include "cli/bench/agents_report.h"
#include "commit.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    double median, fastest, slowest; /* seconds */
    double spread;                   /* slowest less fastest, over the median */
    double floor, share;             /* NaN without limits */
    double tokens_per_second;
} summary;

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double floor_seconds(const measurement *m, const gpu_limits *limits, const host_limits *host)
{
    floor_work work = m->work;
    double reading = work.bytes / limits->read_bytes_per_second;
    if (work.missed_bytes > 0)
        reading += work.missed_bytes / fmax(host->read_bytes_per_second, host->upload_bytes_per_second);
    double multiplying =
        work.bf16_flops / limits->bf16_flops_per_second + work.fp8_flops / limits->fp8_flops_per_second;
    return m->workload->is_swept ? fmax(reading, multiplying) : reading + multiplying;
}

static const char *const phase_names[] = {[WORKLOAD_DECODE] = "decode",
                                          [WORKLOAD_PREFILL] = "prefill",
                                          [WORKLOAD_HTTP] = "http",
                                          [WORKLOAD_AGENTS] = "agents"};

static bool is_agents(const measurement *m)
{
    return m->workload->kind == WORKLOAD_AGENTS;
}

/* Over HTTP, only generated tokens count. */
static double tokens_per_run(const measurement *m)
{
    return (double)m->workload->n_streams * (m->workload->kind == WORKLOAD_DECODE ? 1 : m->n_tokens);
}

static summary summarise(const bench_report *report, const measurement *m)
{
    _Static_assert(N_TIMED_RUNS % 2 == 1, "the median is one of the runs");
    double sorted[N_TIMED_RUNS];
    memcpy(sorted, m->seconds, sizeof sorted);
    qsort(sorted, N_TIMED_RUNS, sizeof *sorted, compare_doubles);
    summary s = {
        .median = sorted[N_TIMED_RUNS / 2], .fastest = sorted[0], .slowest = sorted[N_TIMED_RUNS - 1]};
    s.spread = (s.slowest - s.fastest) / s.median;
    s.floor = report->has_limits ? floor_seconds(m, &report->limits, &report->host) : NAN;
    s.share = s.floor / s.median;
    s.tokens_per_second = tokens_per_run(m) / s.median;
    return s;
}

/* ---- Text ---- */

static void print_details(const measurement *m, FILE *out)
{
    const workload *w = m->workload;
    if (is_agents(m)) {
        agents_print_details(w, &m->agents, out);
        return;
    }
    if (w->kind == WORKLOAD_HTTP)
        fprintf(out, "%s: %s, %d clients with %d tokens in and out, broken down for a step of decode",
                w->name, w->model->name, w->n_streams, m->n_tokens);
    else if (w->kind == WORKLOAD_DECODE)
        fprintf(out, "%s: %s, decode of %d x %d tokens; %.2f GB a step", w->name, w->model->name,
                w->n_streams, m->n_tokens, m->work.bytes / 1e9);
    else
        fprintf(out, "%s: %s, prefill of %d tokens; %.2f GFLOP in BF16 and %.2f in FP8 a token", w->name,
                w->model->name, m->n_tokens, m->work.bf16_flops / m->n_tokens / 1e9,
                m->work.fp8_flops / m->n_tokens / 1e9);
    if (w->n_cached_tokens > 0)
        fprintf(out, "; after %d cached tokens", w->n_cached_tokens);
    fprintf(out, "; %.1f of %d experts used\n", m->n_distinct_experts, m->n_experts);
    if (w->model->is_skewed)
        fprintf(out, "  36%% of them are favoured, and take %.1f%% of the uses\n",
                100 * m->hot_expert_fraction);
    if (m->n_offloaded > 0)
        fprintf(
            out,
            "  %d of them are in host memory; %.1f%% of uses hit; the floor has %.2f GB more from there\n",
            m->n_offloaded, 100 * m->hit_rate, m->work.missed_bytes / 1e9);

    double total = 0;
    for (int32_t i = 0; i < m->n_kernels; i++)
        total += m->kernels[i].seconds;
    fprintf(out, "  %-13s %-26s %7s %10s %7s\n", "operation", "kernel", "calls", "ms", "part");
    for (const kernel_cost *k = m->kernels; k < m->kernels + m->n_kernels; k++)
        fprintf(out, "  %-13s %-26s %7.0f %10.3f %6.1f%%\n", op_name(k->kernel->op), k->kernel->name,
                k->n_calls, 1e3 * k->seconds, 100 * k->seconds / total);
    fprintf(out, "  %-48s %10.3f\n\n", "all, timed one by one", 1e3 * total);
}

static void print_summary(const bench_report *report, const measurement *m, FILE *out)
{
    summary s = summarise(report, m);
    fprintf(out, "%-28s %10.3f %6.1f%% %10.0f", m->workload->name, 1e3 * s.median, 100 * s.spread,
            s.tokens_per_second);
    if (!report->has_limits) {
        fprintf(out, " %10s %7s\n", "-", "-");
        return;
    }
    fprintf(out, " %10.3f %6.1f%%", 1e3 * s.floor, 100 * s.share);
    /* A sweep's shares are plotted, with a mark for every 5%. */
    if (m->workload->is_swept)
        fprintf(out, " |%-20.*s|", (int)lround(20 * s.share), "####################");
    fputc('\n', out);
}

void bench_log_result(const bench_report *report, const measurement *m)
{
    if (is_agents(m)) {
        agents_log_result(m->workload->name, &m->agents);
        return;
    }
    summary s = summarise(report, m);
    log_info("%s took %.3f ms, with a spread of %.1f%%", m->workload->name, 1e3 * s.median, 100 * s.spread);
    if (isfinite(s.floor))
        log_info("%s has a floor of %.3f ms", m->workload->name, 1e3 * s.floor);
}

static void print_summaries(const bench_report *report, FILE *out)
{
    fprintf(out, "Median and spread of %d runs, for one step of decode, one prompt or one wave.\n\n",
            N_TIMED_RUNS);
    fprintf(out, "%-28s %10s %7s %10s %10s %7s\n", "workload", "ms", "spread", "tokens/s", "floor ms",
            "share");
    for (size_t i = 0; i < report->n_measurements; i++)
        if (!is_agents(&report->measurements[i]))
            print_summary(report, &report->measurements[i], out);
}

static void print_agent_summaries(const bench_report *report, FILE *out)
{
    agents_print_heading(out);
    for (const measurement *m = report->measurements; m < report->measurements + report->n_measurements; m++)
        if (is_agents(m))
            agents_print_row(m->workload->name, &m->agents, out);
}

void bench_print_text(const bench_report *report, FILE *out)
{
    for (size_t i = 0; i < report->n_measurements; i++)
        print_details(&report->measurements[i], out);

    fprintf(out, "Synthetic: random weights and prompts. %s, commit %s, %s graphs.\n", report->device_name,
            GLIM_COMMIT, report->uses_graphs ? "with" : "without");
    if (report->has_limits)
        fprintf(out, "Limits: reading %.0f GB/s; GEMM %.0f TFLOPS in BF16 and %.0f in block FP8.\n",
                report->limits.read_bytes_per_second / 1e9, report->limits.bf16_flops_per_second / 1e12,
                report->limits.fp8_flops_per_second / 1e12);
    if (report->host.read_bytes_per_second > 0)
        fprintf(out, "Host memory: reading %.1f GB/s; uploading %.1f GB/s.\n",
                report->host.read_bytes_per_second / 1e9, report->host.upload_bytes_per_second / 1e9);
    size_t n_agents = 0;
    for (size_t i = 0; i < report->n_measurements; i++)
        n_agents += is_agents(&report->measurements[i]);
    if (n_agents < report->n_measurements)
        print_summaries(report, out);
    if (n_agents > 0)
        print_agent_summaries(report, out);
}

/* ---- JSON ---- */

static void put_text(json_object *object, const char *key, const char *text)
{
    json_object_object_add(object, key, json_object_new_string(text));
}

static void put_count(json_object *object, const char *key, int32_t count)
{
    json_object_object_add(object, key, json_object_new_int(count));
}

static void put_number(json_object *object, const char *key, double value)
{
    json_object_object_add(object, key, isfinite(value) ? json_object_new_double(value) : NULL);
}

static json_object *put_array(json_object *object, const char *key)
{
    json_object *array = json_object_new_array();
    json_object_object_add(object, key, array);
    return array;
}

static json_object *json_of_limits(const gpu_limits *limits, const host_limits *host)
{
    json_object *object = json_object_new_object();
    put_number(object, "read_bytes_per_second", limits->read_bytes_per_second);
    put_number(object, "bf16_flops_per_second", limits->bf16_flops_per_second);
    put_number(object, "fp8_flops_per_second", limits->fp8_flops_per_second);
    put_number(object, "host_read_bytes_per_second", host->read_bytes_per_second);
    put_number(object, "upload_bytes_per_second", host->upload_bytes_per_second);
    return object;
}

static json_object *json_of_options(const glim_options *options)
{
    json_object *object = json_object_new_object();
    put_text(object, "kv_cache_dtype", options->cache_dtype == GLIM_CACHE_FP8 ? "fp8" : "auto");
    put_text(object, "quantization", options->quantization == GLIM_QUANTIZE_FP8 ? "fp8" : "auto");
    json_object_object_add(object, "deterministic", json_object_new_boolean(options->deterministic));
    return object;
}

static json_object *json_of_kernel(const kernel_cost *k)
{
    json_object *object = json_object_new_object();
    put_text(object, "operation", op_name(k->kernel->op));
    put_text(object, "kernel", k->kernel->name);
    put_number(object, "calls", k->n_calls);
    put_number(object, "seconds", k->seconds);
    return object;
}

static json_object *json_of_measurement(const bench_report *report, const measurement *m)
{
    json_object *object = json_object_new_object();
    put_text(object, "name", m->workload->name);
    put_text(object, "model", m->workload->model->name);
    put_text(object, "architecture", m->architecture);
    put_count(object, "layers", m->n_layers);
    put_count(object, "tp_size", MAX(m->workload->model->tp_size, 1));
    put_count(object, "drafts", m->workload->n_drafts);
    put_text(object, "phase", phase_names[m->workload->kind]);
    put_count(object, "max_model_len", m->max_model_len);
    if (is_agents(m)) {
        agents_add_json(object, &m->agents);
        return object;
    }
    summary s = summarise(report, m);
    put_count(object, "streams", m->workload->n_streams);
    put_count(object, "tokens", m->n_tokens);
    put_count(object, "cached_tokens", m->workload->n_cached_tokens);
    put_count(object, "experts", m->n_experts);
    put_number(object, "distinct_experts", m->n_distinct_experts);
    put_count(object, "host_experts", m->n_offloaded);
    put_number(object, "hit_rate", m->hit_rate);
    put_number(object, "bytes", m->work.bytes);
    put_number(object, "missed_bytes", m->work.missed_bytes);
    put_number(object, "bf16_flops", m->work.bf16_flops);
    put_number(object, "fp8_flops", m->work.fp8_flops);
    put_number(object, "seconds", s.median);
    put_number(object, "spread", s.spread);
    put_number(object, "tokens_per_second", s.tokens_per_second);
    put_number(object, "floor_seconds", s.floor);
    put_number(object, "share", s.share);
    json_object *runs = put_array(object, "run_seconds"), *breakdown = put_array(object, "breakdown");
    for (int32_t i = 0; i < N_TIMED_RUNS; i++)
        json_object_array_add(runs, json_object_new_double(m->seconds[i]));
    for (int32_t i = 0; i < m->n_kernels; i++)
        json_object_array_add(breakdown, json_of_kernel(&m->kernels[i]));
    return object;
}

void bench_print_json(const bench_report *report, FILE *out)
{
    json_object *root = json_object_new_object();
    json_object_object_add(root, "synthetic", json_object_new_boolean(true));
    put_text(root, "device", report->device_name);
    put_text(root, "commit", GLIM_COMMIT);
    json_object_object_add(root, "graphs", json_object_new_boolean(report->uses_graphs));
    json_object_object_add(root, "options", json_of_options(report->options));
    json_object_object_add(root, "limits",
                           report->has_limits ? json_of_limits(&report->limits, &report->host) : NULL);
    json_object *list = put_array(root, "workloads");
    for (size_t i = 0; i < report->n_measurements; i++)
        json_object_array_add(list, json_of_measurement(report, &report->measurements[i]));

    buffer text = {0};
    json_write(&text, root, &(json_style){.key_separator = ": ", .indent = "  "});
    fprintf(out, "%s\n", text.data);
    buffer_free(&text);
    json_object_put(root);
}
