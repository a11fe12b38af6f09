/* Chooses the cases, and runs them under cmocka with a line for each. A GPU that has faulted is lost to
 * its process, so cases run in a child, and a new child takes up after one that dies. */
#include "ops/random.h"
#include "ops/suite/suite.h"

#include <fnmatch.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#ifdef GLIM_EMULATED
static const bool IS_EMULATED = true;
#else
static const bool IS_EMULATED = false;
#endif

enum { WAIT_LIMIT_SECONDS = 20, LINE_BYTES = 1024 };

static const char USAGE[] =
    "usage: %s [--time] [--large] [--list] [NAME...]\n"
    "Runs the cases whose names start with a NAME, which may hold * and ?; or else all.\n"
    "  --time   also time each case that is not small, and run those that only time (needs a GPU)\n"
    "  --large  run real shapes in the emulator too, which is slow and lacks some kernels\n"
    "  --list   name the cases without running them\n";

typedef struct {
    const char *name;
    twin_size size;
    void (*body)(twin *t);
    char line[LINE_BYTES]; /* what cmocka prints once the case has ended */
} twin_case;

static twin_case *cases;
static int32_t n_cases;
static bool is_timing, runs_large;

/* Shared with the child. */
static struct {
    int32_t n_started, n_passed, n_skipped;
} * progress;

static twin current;

void twin_register(const char *name, twin_size size, void (*body)(twin *t))
{
    cases = xrealloc(cases, (size_t)n_cases + 1, sizeof *cases);
    cases[n_cases++] = (twin_case){.name = name, .size = size, .body = body};
}

static void add_to_line(const char *format, va_list args)
{
    char *line = cases[progress->n_started - 1].line;
    size_t length = strlen(line);
    vsnprintf(line + length, LINE_BYTES - length, format, args);
}

void report(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    add_to_line(format, args);
    va_end(args);
}

void twin_expect(twin *t, bool condition, const char *format, ...)
{
    (void)t;
    if (condition)
        return;
    report(" FAILED: ");
    va_list args;
    va_start(args, format);
    add_to_line(format, args);
    va_end(args);
    fail();
}

void skip_case(const char *reason)
{
    report(" (%s)", reason);
    progress->n_skipped++;
    skip();
}

void await_gpu(twin *t)
{
    error err;
    alarm(WAIT_LIMIT_SECONDS);
    if (!device_wait(t->gpu, &err)) {
        fprintf(stderr, "# %s\n", err.message);
        _exit(EXIT_FAILURE);
    }
    alarm(0);
}

static void run_case(void **state)
{
    const twin_case *c = *state;
    progress->n_started++;
    /* cmocka would carry on after a crash, with the emulator in the middle of a kernel. */
    signal(SIGSEGV, SIG_DFL);

    twin *t = &current;
    t->has_cpu_side = c->size != TWIN_TIMED;
    t->context = (op_context){
        .device = device_describe(t->gpu), .stream = device_stream(t->gpu), .activations = DTYPE_BF16};
    for (const char *letter = c->name; *letter; letter++)
        t->key = random_bits(t->key, (uint64_t)*letter);

    c->body(t);
    twin_expect(t, t->kernel, "the case ran no kernel");
    for (const noted_error *e = t->errors; e; e = e->next)
        report(" %s %.1e", e->label, e->norm_error);
    if (is_timing && c->size != TWIN_SMALL)
        report_time(t);
    progress->n_passed++;
}

static int end_case(void **state)
{
    (void)state;
    free_case_memory(&current);
    current = (twin){.cpu = current.cpu, .gpu = current.gpu};
    return 0;
}

static int run_remaining_cases(void)
{
    error err;
    current.gpu = device_open(DEVICE_CUDA, &err);
    current.cpu = current.gpu ? device_open(DEVICE_CPU, &err) : NULL;
    if (!current.cpu) {
        fprintf(stderr, "%s\n", err.message);
        return EXIT_FAILURE;
    }
    size_t n_tests = (size_t)(n_cases - progress->n_started);
    struct CMUnitTest *tests = xcalloc(n_tests, sizeof *tests);
    for (size_t i = 0; i < n_tests; i++) {
        twin_case *c = &cases[progress->n_started + i];
        snprintf(c->line, sizeof c->line, "%s", c->name);
        tests[i] = (struct CMUnitTest){c->line, run_case, NULL, end_case, c};
    }
    cmocka_set_message_output(CM_OUTPUT_TAP);
    _cmocka_run_group_tests(device_describe(current.gpu)->name, tests, n_tests, NULL, NULL);
    free(tests);
    device_close(current.cpu);
    device_close(current.gpu);
    return EXIT_SUCCESS;
}

static bool supervise(void)
{
    progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    INVARIANT(progress != MAP_FAILED);
    bool has_died = false;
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
            has_died = true;
            printf("not ok - %s ended the process: %s\n", cases[progress->n_started - 1].name,
                   !WIFSIGNALED(status)          ? "see above"
                   : WTERMSIG(status) == SIGALRM ? "the GPU did not answer"
                                                 : strsignal(WTERMSIG(status)));
        }
    }
    int32_t n_run = n_cases - progress->n_skipped;
    printf("# %d of %d cases passed\n", progress->n_passed, n_run);
    return progress->n_passed == n_run && n_run > 0 && !has_died;
}

static bool is_chosen(const twin_case *c, char *const *names, int n_names)
{
    if ((c->size == TWIN_LARGE && IS_EMULATED && !runs_large) || (c->size == TWIN_TIMED && !is_timing))
        return false;
    for (int i = 0; i < n_names; i++) {
        char pattern[LINE_BYTES];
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
        } else if (strcmp(argv[i], "--list") == 0) {
            is_listing = true;
        } else if (argv[i][0] != '-') {
            argv[++n_names] = argv[i];
        } else {
            fprintf(stderr, USAGE, argv[0]);
            return 2;
        }
    }

    int32_t n_chosen = 0;
    for (int32_t i = 0; i < n_cases; i++)
        if (is_chosen(&cases[i], argv + 1, n_names))
            cases[n_chosen++] = cases[i];
    n_cases = n_chosen;
    if (n_cases == 0) {
        fprintf(stderr, "no case of that name runs here\n");
        return EXIT_FAILURE;
    }
    for (int32_t i = 0; i < n_cases && is_listing; i++)
        puts(cases[i].name);
    return is_listing || supervise() ? EXIT_SUCCESS : EXIT_FAILURE;
}
