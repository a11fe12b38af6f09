/* Chooses the cases, and runs them with a line for each. A GPU that has faulted is lost to its process, so
 * cases run in a child, and a new child takes up after one that dies. */
#include "ops/backend.h"
#include "ops/selftest/runner.h"
#include "ops/selftest/timing.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef GLIM_EMULATED
static const bool IS_EMULATED = true;
#else
static const bool IS_EMULATED = false;
#endif

static const char USAGE[] =
    "usage: %s [--time] [--large] [--kernels PREFIX] [--emulate-arch ARCH] [--list] [NAME...]\n"
    "Runs the cases whose names start with a NAME, which may hold * and ?; or else all.\n"
    "  --time     also time each case that is not small, and run those that only time (needs a GPU)\n"
    "  --large    run real shapes in the emulator too, which is slow and lacks some kernels\n"
    "  --kernels  run only the kernels whose names start so\n"
    "  --emulate-arch  lower the GPU's capabilities to those of ARCH, as glim's option does\n"
    "  --list     name the cases without running them\n";

static selftest_case *cases;
static int32_t n_cases;
static bool is_timing, runs_large;
static const char *kernel_prefix = "", *emulated_arch;

/* Shared with the child. */
static struct {
    int32_t n_started, n_passed, n_failed;
} * progress;

static bool has_the_prefix(void *user, const kernel *k)
{
    (void)user;
    return strncmp(k->name, kernel_prefix, strlen(kernel_prefix)) == 0;
}

static void run_variants(const selftest_runner *bench, const selftest_case *c)
{
    for (int32_t variant = 0, n_variants = 1; variant < n_variants; variant++) {
        case_result result = selftest_run_case(bench, c, variant);
        n_variants = result.n_variants;
        if (result.verdict == CASE_SKIPPED)
            continue;
        printf("%s - %s on %s:%s\n", result.verdict == CASE_PASSED ? "ok" : "not ok", c->name,
               result.kernel ? result.kernel->name : "no kernel", result.details);
        if (result.verdict == CASE_LOST_THE_GPU)
            _exit(EXIT_FAILURE);
        progress->n_passed += result.verdict == CASE_PASSED;
        progress->n_failed += result.verdict == CASE_FAILED;
    }
}

static int run_remaining_cases(void)
{
    error err;
    selftest_runner bench = {.wants = has_the_prefix, .epilogue = is_timing ? report_time : NULL};
    bench.gpu = device_open(gpu_kind, &err);
    bool is_ready = bench.gpu && (!emulated_arch || device_emulate_arch(bench.gpu, emulated_arch, &err));
    bench.cpu = is_ready ? device_open(DEVICE_CPU, &err) : NULL;
    if (!bench.cpu) {
        fprintf(stderr, "%s\n", err.message);
        return EXIT_FAILURE;
    }
    printf("# on %s\n", device_describe(bench.gpu)->name);
    while (progress->n_started < n_cases)
        run_variants(&bench, &cases[progress->n_started++]);
    device_close(bench.cpu);
    device_close(bench.gpu);
    return EXIT_SUCCESS;
}

static bool supervise(void)
{
    progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    INVARIANT(progress != MAP_FAILED);
    while (progress->n_started < n_cases) {
        int32_t first = progress->n_started;
        pid_t child = fork();
        if (child == 0)
            exit(run_remaining_cases());
        int status;
        INVARIANT(child > 0 && waitpid(child, &status, 0) == child);
        if (progress->n_started == first)
            return false;
        if (status != 0) {
            progress->n_failed++;
            printf("not ok - %s ended the process: %s\n", cases[progress->n_started - 1].name,
                   WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "see above");
        }
    }
    printf("# %d of %d cases passed\n", progress->n_passed, progress->n_passed + progress->n_failed);
    return progress->n_passed > 0 && progress->n_failed == 0;
}

static bool is_chosen(const selftest_case *c, char *const *names, int n_names)
{
    if (c->size == SELFTEST_TIMED ? !is_timing : c->size != SELFTEST_SMALL && IS_EMULATED && !runs_large)
        return false;
    for (int i = 0; i < n_names; i++) {
        char pattern[256];
        snprintf(pattern, sizeof pattern, "%s*", names[i]);
        if (fnmatch(pattern, c->name, 0) == 0)
            return true;
    }
    return n_names == 0;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool is_listing = false;
    int n_names = 0;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--time") == 0 && !IS_EMULATED) {
            is_timing = true;
        } else if (strcmp(argv[i], "--large") == 0) {
            runs_large = true;
        } else if (strcmp(argv[i], "--kernels") == 0 && i + 1 < argc) {
            kernel_prefix = argv[++i];
        } else if (strcmp(argv[i], "--emulate-arch") == 0 && i + 1 < argc) {
            emulated_arch = argv[++i];
        } else if (strcmp(argv[i], "--list") == 0) {
            is_listing = true;
        } else if (argv[i][0] != '-') {
            argv[++n_names] = argv[i];
        } else {
            fprintf(stderr, USAGE, argv[0]);
            return 2;
        }
    }

    int32_t n_linked;
    const selftest_case *linked = selftest_cases(&n_linked);
    cases = xcalloc((size_t)n_linked, sizeof *cases);
    for (int32_t i = 0; i < n_linked; i++)
        if (is_chosen(&linked[i], argv + 1, n_names))
            cases[n_cases++] = linked[i];
    if (n_cases == 0) {
        fprintf(stderr, "no case of that name runs here\n");
        return EXIT_FAILURE;
    }
    for (int32_t i = 0; i < n_cases && is_listing; i++)
        puts(cases[i].name);
    return is_listing || supervise() ? EXIT_SUCCESS : EXIT_FAILURE;
}
