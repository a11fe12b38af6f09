/* The list of cases, and how one begins and ends. */
#include "ops/random.h"
#include "ops/selftest/internal.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WAIT_LIMIT_SECONDS = 20 };

static selftest_case *cases;
static int32_t n_cases;

void selftest_register(const char *name, selftest_size size, void (*body)(selftest_context *t))
{
    cases = xrealloc(cases, (size_t)n_cases + 1, sizeof *cases);
    cases[n_cases++] = (selftest_case){name, size, body};
}

const selftest_case *selftest_cases(int32_t *count)
{
    *count = n_cases;
    return cases;
}

static void add_details(selftest_context *t, const char *format, va_list args)
{
    size_t length = strlen(t->result.details);
    vsnprintf(t->result.details + length, sizeof t->result.details - length, format, args);
}

void case_note(selftest_context *t, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    add_details(t, format, args);
    va_end(args);
}

static _Noreturn void end_case(selftest_context *t, case_verdict verdict)
{
    t->result.verdict = verdict;
    longjmp(t->end, 1);
}

void selftest_expect(selftest_context *t, bool condition, const char *format, ...)
{
    if (condition)
        return;
    case_note(t, " FAILED: ");
    va_list args;
    va_start(args, format);
    add_details(t, format, args);
    va_end(args);
    end_case(t, CASE_FAILED);
}

void skip_case(selftest_context *t, const char *reason)
{
    case_note(t, " (%s)", reason);
    end_case(t, CASE_SKIPPED);
}

static char last_words[256];

static void give_up_waiting(int signal_number)
{
    (void)signal_number;
    ssize_t n_written = write(STDERR_FILENO, last_words, strlen(last_words));
    (void)n_written;
    _exit(EXIT_FAILURE);
}

/* Nothing interrupts a wait for a kernel that hangs. */
void await_gpu(selftest_context *t)
{
    snprintf(last_words, sizeof last_words, "the GPU did not answer for %d s in the case %s, on %s\n",
             WAIT_LIMIT_SECONDS, t->name, t->kernel ? t->kernel->name : "no kernel");
    struct sigaction earlier;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = give_up_waiting}, &earlier);
    alarm(WAIT_LIMIT_SECONDS);
    error err;
    bool is_healthy = device_wait(t->gpu, &err);
    alarm(0);
    sigaction(SIGALRM, &earlier, NULL);
    if (!is_healthy) {
        case_note(t, " FAILED: %s", err.message);
        end_case(t, CASE_LOST_THE_GPU);
    }
}

static void run_to_its_end(selftest_context *t, const selftest_case *c)
{
    if (setjmp(t->end) != 0)
        return;
    c->body(t);
    selftest_expect(t, t->kernel, "the case ran no kernel");
    for (const noted_error *e = t->errors; e; e = e->next)
        case_note(t, " %s %.1e", e->label, e->norm_error);
    if (t->bench->epilogue)
        t->bench->epilogue(t, c->size);
}

case_result selftest_run_case(const selftest_runner *bench, const selftest_case *c, int32_t variant)
{
    selftest_context t = {
        .bench = bench,
        .name = c->name,
        .variant = variant,
        .result = {.verdict = CASE_PASSED, .n_variants = 1},
        .cpu = bench->cpu,
        .gpu = bench->gpu,
        .has_cpu_side = c->size != SELFTEST_TIMED,
        .context = {.device = device_describe(bench->gpu),
                    .stream = device_stream(bench->gpu),
                    .activations = DTYPE_BF16},
    };
    for (const char *letter = c->name; *letter; letter++)
        t.key = random_bits(t.key, (uint64_t)*letter);
    run_to_its_end(&t, c);
    t.result.kernel = t.kernel;
    for (const noted_error *e = t.errors; e; e = e->next)
        t.result.worst_error = MAX(t.result.worst_error, e->norm_error);
    free_case_memory(&t);
    return t.result;
}
