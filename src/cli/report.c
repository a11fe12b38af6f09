/* `glim selftest --report` and `glim bench --report`: the build, the machine, the self-test and a benchmark,
 * as one piece of Markdown for an issue. It holds no host name, path or environment variable. */
#include "cli/report.h"

#include "base/host_limits.h"
#include "base/log.h"
#include "cli/bench.h"
#include "cli/selftest.h"
#include "cli/version.h"
#include "engine/engine.h"

#include <sys/utsname.h>

static void begin_section(const char *title)
{
    printf("\n#### %s\n\n```text\n", title);
}

static void end_section(void)
{
    puts("```");
    fflush(stdout); /* so that a crash in the next section does not lose this one */
}

static void print_machine(const device_info *info, const glim_options *options)
{
    struct utsname system = {0};
    uname(&system);
    printf("host: %s %s on %s, %d cores, %.1f GiB\n", system.sysname, system.release, system.machine,
           host_usable_cpus(), (double)host_limits_read().memory_bytes / (1 << 30));
    buffer driver = {0};
    error absent;
    if (info->kind == DEVICE_CUDA && buffer_read_file(&driver, "/sys/module/nvidia/version", 256, &absent))
        printf("driver: %s", buffer_span(&driver).data);
    buffer_free(&driver);
    if (options->kernels)
        printf("forced kernels: %s\n", options->kernels);
}

/* A GPU's workloads fit 16 GB, so that every card's report has the same ones. */
static word_list default_workloads(const device_info *info)
{
    static const char *on_gpu[] = {"decode:flash-small@1",     "decode:flash-small@32",
                                   "prefill:flash-small@4096", "decode:flash-small-q4@1",
                                   "decode:flash-small-q4@32", "prefill:flash-small-q4@4096"};
    static const char *on_cpu[] = {"toy-decode", "toy-prefill"};
    return info->kind == DEVICE_CPU || info->is_emulated ? (word_list){on_cpu, COUNT_OF(on_cpu)}
                                                         : (word_list){on_gpu, COUNT_OF(on_gpu)};
}

/* A failure goes into the report too. */
static bool run_part(const char *title, bool (*run)(const settings *, error *), const settings *s, error *err)
{
    begin_section(title);
    bool ok = run(s, err);
    if (!ok)
        printf("error: %s\n", err->message);
    end_section();
    return ok;
}

bool run_report(const settings *s, error *err)
{
    if (s->json)
        return fail(err, "--report is Markdown, so it cannot go with --json");
    device *dev = engine_open_device(&s->engine, err);
    if (!dev)
        return false;
    device_info info = *device_describe(dev);
    device_close(dev);

    log_set_level(LOG_LEVEL_WARNING); /* so that a terminal shows the report alone */
    printf("### glim on %s\n", info.name);
    begin_section("Build and machine");
    print_version();
    print_machine(&info, &s->engine);
    end_section();

    settings chosen = *s;
    if (s->workloads.count == 0)
        chosen.workloads = default_workloads(&info);
    error later;
    bool ok = info.kind == DEVICE_CPU || run_part("Self-test", selftest_all_kernels, s, err);
    return run_part("Benchmark", bench_chosen_workloads, &chosen, ok ? err : &later) && ok;
}
