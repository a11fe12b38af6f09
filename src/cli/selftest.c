/* `glim selftest`: the kernel tests of ops/selftest, on the kernels that this GPU may be given. */
#include "cli/selftest.h"

#include "base/log.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "commit.h"
#include "engine/engine.h"
#include "ops/selftest/runner.h"

#include <stdlib.h>

enum { MAX_KERNELS = 128 };

typedef struct {
    const kernel *kernel;
    int32_t n_passed, n_failed;
    double worst_error;
} kernel_record;

typedef struct {
    dispatcher *ops;
    kernel_record records[MAX_KERNELS];
    int32_t n_records, n_failed;
    bool stops_at_a_failure;
    buffer failures; /* a line each */
} selftest;

static kernel_record *record_of(selftest *t, const kernel *k)
{
    for (int32_t i = 0; i < t->n_records; i++)
        if (t->records[i].kernel == k)
            return &t->records[i];
    return NULL;
}

static bool is_offered(void *user, const kernel *k)
{
    return record_of(user, k) != NULL;
}

/* Returns false if the remaining cases should be skipped. */
static bool run_case(selftest *t, const selftest_runner *bench, const selftest_case *c)
{
    for (int32_t variant = 0, n_variants = 1; variant < n_variants; variant++) {
        case_result result = selftest_run_case(bench, c, variant);
        n_variants = result.n_variants;
        if (result.verdict == CASE_SKIPPED)
            continue;
        kernel_record unknown = {0}, *record = record_of(t, result.kernel);
        record = record ? record : &unknown;
        record->worst_error = MAX(record->worst_error, result.worst_error);
        record->n_passed += result.verdict == CASE_PASSED;
        if (result.verdict == CASE_PASSED)
            continue;
        record->n_failed++;
        t->n_failed++;
        buffer_printf(&t->failures, "%s on %s:%s\n", c->name,
                      result.kernel ? result.kernel->name : "no kernel", result.details);
        if (result.verdict == CASE_LOST_THE_GPU || t->stops_at_a_failure)
            return false;
    }
    return true;
}

static bool run_cases(selftest *t, device *gpu, const char *forced, selftest_size largest, error *err)
{
    t->ops = dispatcher_create(gpu, DTYPE_BF16);
    if (forced && !dispatcher_force(t->ops, forced, err))
        return false;
    for (op_id op = 0; op < N_OPS; op++) {
        int32_t count = 0;
        const kernel_candidate *candidates = dispatcher_candidates(t->ops, op, &count);
        INVARIANT(t->n_records + count <= MAX_KERNELS);
        for (int32_t i = 0; i < count; i++)
            t->records[t->n_records++].kernel = candidates[i].kernel;
    }
    selftest_runner bench = {.gpu = gpu, .cpu = device_open(DEVICE_CPU, err), .wants = is_offered, .user = t};
    int32_t n_cases = 0;
    const selftest_case *cases = selftest_cases(&n_cases);
    for (int32_t i = 0; i < n_cases && (cases[i].size > largest || run_case(t, &bench, &cases[i])); i++)
        ;
    device_close(bench.cpu);
    return true;
}

static void selftest_destroy(selftest *t)
{
    dispatcher_free(t->ops);
    buffer_free(&t->failures);
}

static void print_report(const selftest *t, const device_info *gpu, double seconds)
{
    printf("glim %s, commit %s\n%s: %s%d, %d multiprocessors, %.1f GB\n\n", glim_version(), GLIM_COMMIT,
           gpu->name, gpu->kind == DEVICE_ROCM ? "gfx" : "sm_", gpu->arch, gpu->n_sms,
           (double)gpu->total_bytes / 1e9);
    printf("%-13s %-22s %6s %6s  %s\n", "operation", "kernel", "passed", "failed", "worst error");
    for (const kernel_record *r = t->records; r < t->records + t->n_records; r++)
        if (r->n_passed + r->n_failed > 0)
            printf("%-13s %-22s %6d %6d  %.1e\n", op_name(r->kernel->op), r->kernel->name, r->n_passed,
                   r->n_failed, r->worst_error);
    printf("\n%s%s in %.1f s\n", buffer_span(&t->failures).data, t->n_failed > 0 ? "FAILED" : "Passed",
           seconds);
}

bool selftest_all_kernels(const settings *s, error *err)
{
    double start = monotonic_seconds();
    device *gpu = engine_open_device(&s->engine, err);
    if (!gpu)
        return false;
    const device_info *info = device_describe(gpu);
    selftest t = {0};
    bool ok = info->kind != DEVICE_CPU ||
              fail(err, "there is no GPU to test; the self-test compares a GPU's kernels with the CPU's");
    ok = ok && run_cases(&t, gpu, s->engine.kernels, info->is_emulated ? SELFTEST_SMALL : SELFTEST_REAL, err);
    if (ok)
        print_report(&t, info, monotonic_seconds() - start);
    ok = ok &&
         (t.n_failed == 0 ||
          fail(err, "%d cases failed on %s; --kernels portable may avoid the kernels that are listed above",
               t.n_failed, info->name));
    selftest_destroy(&t);
    device_close(gpu);
    return ok;
}

bool run_selftest(const settings *s, error *err)
{
    if (cluster_count_ranks(&s->cluster) == 1)
        return (s->report ? run_report : selftest_all_kernels)(s, err);
    return s->report ? fail(err, "--report tests one GPU; leave it out to test a layout of several")
                     : selftest_layout(s, err);
}

/* These are the whole H100 SXM and H200. Other Hopper cards and MIG slices have fewer SMs. */
static bool has_run_glim(const device_info *gpu)
{
    bool is_known = gpu->is_emulated || strstr(gpu->name, " H100") || strstr(gpu->name, " H200");
    return is_known && gpu->arch == 90 && gpu->n_sms == 132;
}

bool selftest_at_startup(const glim_options *options, error *err)
{
    device *dev = engine_open_device(options, err);
    if (!dev)
        return false;
    const device_info *info = device_describe(dev);
    selftest t = {.stops_at_a_failure = true};
    bool ok = true;
    if (info->kind != DEVICE_CPU && !has_run_glim(info)) {
        log_info("glim has never run on a GPU like %s, so it tests its kernels first", info->name);
        ok = run_cases(&t, dev, options->kernels, SELFTEST_SMALL, err);
    }
    if (t.n_failed > 0)
        ok =
            fail(err, "glim's kernels give wrong results on %s; `glim selftest` prints a report. First: %.*s",
                 info->name, (int)strcspn(t.failures.data, "\n"), t.failures.data);
    selftest_destroy(&t);
    device_close(dev);
    return ok;
}
