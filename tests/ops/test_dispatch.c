/* Choosing, planning and profiling, over made-up kernels on the CPU. */
#include "base/log.h"
#include "ops/cpu_fixture.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

/* The middle kernel's last count is not one of the sampled sizes, and needs the most scratch. */
enum { FEW_TOKENS = 8, MIDDLE_TOKENS = 1500, MAX_ROWS = 4000, BYTES_A_ROW = 512 };

static int32_t n_runs;

static const char *few_unsupported_reason(const void *args, const op_context *context)
{
    (void)context;
    return ((const mlp_args *)args)->n_tokens > FEW_TOKENS ? "too many tokens" : NULL;
}

static const char *middle_unsupported_reason(const void *args, const op_context *context)
{
    (void)context;
    return ((const mlp_args *)args)->n_tokens > MIDDLE_TOKENS ? "far too many tokens" : NULL;
}

static const char *many_unsupported_reason(const void *args, const op_context *context)
{
    (void)args;
    return context->activations == DTYPE_F32 ? "needs BF16" : NULL;
}

static size_t middle_scratch(const void *args, const op_context *context)
{
    (void)context;
    return (size_t)((const mlp_args *)args)->n_tokens * BYTES_A_ROW;
}

static void count_run(const void *args, const op_context *context)
{
    (void)args, (void)context;
    n_runs++;
}

static void use_scratch(const void *args, const op_context *context)
{
    assert_int_equal((uintptr_t)context->scratch % 256, 0);
    memset(context->scratch, 0xFF, middle_scratch(args, context));
    for (int32_t i = 0; i < N_OP_COUNTERS; i++)
        assert_int_equal(context->counters[i], 0);
    usleep(2000);
    n_runs++;
}

static const kernel few = {OP_MLP, "test/few", 30, few_unsupported_reason, NULL, count_run};
static const kernel middle = {OP_MLP,         "test/middle", 20, middle_unsupported_reason,
                              middle_scratch, use_scratch};
static const kernel many = {OP_MLP, "test/many", 10, many_unsupported_reason, NULL, count_run};
static const kernel filler = {OP_FILL, "test/fill", 99, NULL, NULL, count_run};
static const kernel fusion = {OP_MOE, "fused/row", 0, NULL, NULL, count_run};

static dispatcher *made_up_dispatcher(dtype type)
{
    static const kernel *const kernels[] = {&many, &filler, &few, &middle, &fusion, NULL};
    device_backend *backend = copy_of(fixture.dev->backend, sizeof *backend);
    const device_backend *original = fixture.dev->backend;
    backend->kernels = kernels;
    fixture.dev->backend = backend;
    dispatcher *d = dispatcher_create(fixture.dev, type);
    fixture.dev->backend = original;
    n_runs = 0;
    return d;
}

static void pass(void *d, int32_t n_tokens)
{
    op_mlp(d, &(mlp_args){.n_tokens = n_tokens});
}

static bool plan(dispatcher *d, int32_t max_rows, error *err)
{
    dispatcher_begin_planning(d);
    dispatcher_plan_batch_sizes(d, max_rows, pass, d);
    return dispatcher_end_planning(d, err) && dispatcher_allocate(d, err);
}

/* Runs `body` in a child, and returns what it wrote to standard error. */
static const char *errors_of(void (*body)(dispatcher *d), dispatcher *d, int *status)
{
    enum { MAX_BYTES = 1024 };
    FILE *file = tmpfile();
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        dup2(fileno(file), STDERR_FILENO);
        body(d);
        _exit(0);
    }
    assert_int_equal(waitpid(child, status, 0), child);
    char *text = memset(poisoned(MAX_BYTES), 0, MAX_BYTES);
    assert_true(pread(fileno(file), text, MAX_BYTES - 1, 0) > 0);
    fclose(file);
    return text;
}

TEST(the_highest_priority_that_fits_is_chosen)
{
    error err;
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    assert_ptr_equal(dispatcher_choose(d, OP_MLP, &(mlp_args){.n_tokens = FEW_TOKENS}, &err), &few);
    assert_ptr_equal(dispatcher_choose(d, OP_MLP, &(mlp_args){.n_tokens = FEW_TOKENS + 1}, &err), &middle);
    assert_ptr_equal(dispatcher_choose(d, OP_MLP, &(mlp_args){.n_tokens = MAX_ROWS}, &err), &many);
    assert_null(dispatcher_choose(d, OP_LINEAR, &(linear_args){.n_tokens = 1}, &err));
    assert_non_null(strstr(err.message, "linear on 1 tokens of bfloat16 (the back end has none)"));
    dispatcher_free(d);
}

TEST(a_plan_without_a_kernel_fails_with_every_reason)
{
    error err;
    dispatcher *d = made_up_dispatcher(DTYPE_F32);
    assert_false(plan(d, MAX_ROWS, &err));
    assert_non_null(strstr(err.message, "runs mlp on "));
    assert_non_null(strstr(
        err.message, "test/few: too many tokens; test/middle: far too many tokens; test/many: needs BF16"));
    dispatcher_free(d);
}

static void log_plan(dispatcher *d)
{
    log_set_level(LOG_LEVEL_DEBUG);
    dispatcher_log_plan(d);
}

TEST(planning_runs_nothing_and_finds_where_kernels_change)
{
    error err;
    int status = 0;
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    succeed(plan(d, MAX_ROWS, &err), &err);
    assert_int_equal(n_runs, 0);
    assert_int_equal(dispatcher_planned_bytes(d),
                     N_OP_COUNTERS * sizeof(int32_t) + (size_t)MIDDLE_TOKENS * BYTES_A_ROW);
    assert_non_null(
        strstr(errors_of(log_plan, d, &status),
               "test/few (1-8 tokens), test/middle (9-1500 tokens), test/many (1501-4000 tokens)"));
    pass(d, MIDDLE_TOKENS);
    pass(d, 0);
    assert_int_equal(n_runs, 1);
    dispatcher_free(d);
}

static void overrun(dispatcher *d)
{
    pass(d, 101);
}

TEST(more_scratch_than_was_planned_ends_the_process)
{
    error err;
    int status = 0;
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    succeed(plan(d, 100, &err), &err);
    assert_non_null(
        strstr(errors_of(overrun, d, &status), "mlp on test/middle needs 51712 bytes of scratch"));
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    dispatcher_free(d);
}

TEST(fill_needs_no_plan)
{
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    op_fill(d, &(fill_args){.count = 1LL << 32});
    assert_int_equal(n_runs, 1);
    dispatcher_free(d);
}

TEST(each_profile_sums_its_own_calls_by_kernel)
{
    error err;
    op_profile profile;
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    succeed(plan(d, 100, &err), &err);
    for (int round = 0; round < 2; round++) {
        dispatcher_begin_profiling(d);
        for (int i = 0; i < 305; i++)
            pass(d, i < 300 ? 1 : 100);
        succeed(dispatcher_end_profiling(d, &profile, &err), &err);
        assert_int_equal(profile.n_times, 2);
        assert_true(profile.times[0].seconds >= profile.times[1].seconds);
        for (const kernel_time *t = profile.times; t < profile.times + 2; t++)
            assert_true(t->kernel == &few ? t->n_calls == 300 : t->n_calls == 5 && t->seconds >= 0.01);
    }
    dispatcher_free(d);
}

static const kernel *choice_when_forced(const char *choices, int32_t n_tokens, error *err)
{
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    succeed(dispatcher_force(d, choices, err), err);
    assert_ptr_equal(dispatcher_choose(d, OP_FILL, &(fill_args){.count = 1}, err), &filler);
    const kernel *k = dispatcher_choose(d, OP_MLP, &(mlp_args){.n_tokens = n_tokens}, err);
    dispatcher_free(d);
    return k;
}

TEST(forcing_leaves_an_operation_only_the_kernels_named_for_it)
{
    error err;
    assert_ptr_equal(choice_when_forced("mlp=test/many", 1, &err), &many);
    assert_ptr_equal(choice_when_forced("test/middle", 1, &err), &middle);
    assert_ptr_equal(choice_when_forced("test", 1, &err), &few);
    assert_ptr_equal(choice_when_forced("mlp=test/many,test", 1, &err), &many);
    assert_ptr_equal(choice_when_forced("mlp=test/many,mlp=test/few", 1, &err), &few);
    assert_ptr_equal(choice_when_forced("mlp=test/many,mlp=test/few", FEW_TOKENS + 1, &err), &many);
}

static bool fuses_when_forced(const char *choices)
{
    error err;
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    succeed(dispatcher_force(d, choices, &err), &err);
    bool fuses = dispatcher_fits(d, OP_MOE, &(moe_args){.route.batch.n_tokens = 1});
    dispatcher_free(d);
    return fuses;
}

TEST(a_fusion_gives_way_to_a_part_that_is_named_more_closely)
{
    assert_true(fuses_when_forced("fill=test/fill"));
    assert_true(fuses_when_forced("test,fused"));
    assert_true(fuses_when_forced("mlp=test/few,moe=fused/row"));
    assert_false(fuses_when_forced("test"));
    assert_false(fuses_when_forced("mlp=test/few,fused"));
}

TEST(a_forced_kernel_that_does_not_fit_fails_the_plan_with_its_reason)
{
    error err;
    dispatcher *d = made_up_dispatcher(DTYPE_BF16);
    assert_false(dispatcher_force(d, "mlp=test/few,fill=test/few", &err));
    assert_non_null(strstr(err.message, "no kernel or tier 'test/few'; it has test/fill"));
    succeed(plan(d, MAX_ROWS, &err), &err);
    succeed(dispatcher_force(d, "mlp=test/few", &err), &err);
    assert_false(plan(d, MAX_ROWS, &err));
    assert_non_null(strstr(err.message, "no forced kernel"));
    assert_non_null(strstr(err.message, "(test/few: too many tokens)"));
    dispatcher_free(d);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(the_highest_priority_that_fits_is_chosen),
        WITH_FIXTURE(a_plan_without_a_kernel_fails_with_every_reason),
        WITH_FIXTURE(planning_runs_nothing_and_finds_where_kernels_change),
        WITH_FIXTURE(more_scratch_than_was_planned_ends_the_process),
        WITH_FIXTURE(forcing_leaves_an_operation_only_the_kernels_named_for_it),
        WITH_FIXTURE(a_fusion_gives_way_to_a_part_that_is_named_more_closely),
        WITH_FIXTURE(a_forced_kernel_that_does_not_fit_fails_the_plan_with_its_reason),
        WITH_FIXTURE(fill_needs_no_plan),
        WITH_FIXTURE(each_profile_sums_its_own_calls_by_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
