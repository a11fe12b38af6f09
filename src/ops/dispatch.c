#include "ops/dispatch.h"

#include "base/buffer.h"
#include "base/log.h"
#include "ops/backend.h"
#include "ops/forcing.h"
#include "ops/random.h"

#include <stdlib.h>

enum { DENSELY_PLANNED_ROWS = 1024, PLANNED_ROWS_STEP = 128 };
enum { COUNTER_BYTES = N_OP_COUNTERS * sizeof(int32_t) };

typedef enum { MODE_RUNNING, MODE_PLANNING, MODE_PROFILING } dispatch_mode;

typedef struct {
    const kernel *kernel;
    device_event *start, *end;
} timed_call;

struct dispatcher {
    device *dev;
    op_context context;
    size_t scratch_bytes;
    dispatch_mode mode;
    op_observer *observer;
    void *observer_user;

    candidate_table table;

    struct {
        size_t scratch_bytes;
        uint64_t choices; /* a hash of the kernels chosen, in order */
        bool has_failed;
        error failure; /* the first */
    } plan;

    struct {
        timed_call *calls; /* their events are kept from one profile to the next */
        int32_t n_calls, capacity;
        kernel_time *times;
    } profile;
};

const char *op_name(op_id op)
{
#define OP_NAME(ID, name) #name,
    static const char *const names[N_OPS] = {FOR_EACH_OP(OP_NAME)};
#undef OP_NAME
    return names[op];
}

/* Every operation on rows starts with their count, alone or in its batch. */
static int32_t row_count(op_id op, const void *args)
{
    _Static_assert(offsetof(batch_view, n_rows) == 0, "a batch starts with its row count");
    return op == OP_FILL ? ((const fill_args *)args)->count > 0 : *(const int32_t *)args;
}

static size_t scratch_needed(const dispatcher *d, const kernel *k, const void *args)
{
    return k->scratch_bytes ? k->scratch_bytes(args, &d->context) : 0;
}

/* ---- Choosing ---- */

static int compare_candidates(const void *left, const void *right)
{
    const kernel *a = ((const candidate *)left)->kernel, *b = ((const candidate *)right)->kernel;
    if (a->op != b->op)
        return a->op < b->op ? -1 : 1;
    if (a->priority != b->priority)
        return a->priority > b->priority ? -1 : 1;
    return strcmp(a->name, b->name);
}

dispatcher *dispatcher_create(device *dev, dtype activations)
{
    dispatcher *d = xcalloc(1, sizeof *d);
    d->dev = dev;
    d->context = (op_context){
        .device = device_describe(dev), .stream = device_stream(dev), .activations = activations};

    const kernel *const *kernels = dev->backend->kernels;
    int32_t n_kernels = 0;
    while (kernels[n_kernels])
        n_kernels++;
    d->table.candidates = xcalloc(n_kernels, sizeof *d->table.candidates);
    d->profile.times = xcalloc(n_kernels, sizeof *d->profile.times);
    for (int32_t i = 0; i < n_kernels; i++) {
        d->table.candidates[i].kernel = kernels[i];
        d->table.first[kernels[i]->op + 1]++;
    }
    qsort(d->table.candidates, n_kernels, sizeof *d->table.candidates, compare_candidates);
    for (int op = 0; op < N_OPS; op++)
        d->table.first[op + 1] += d->table.first[op];
    return d;
}

static void free_device_memory(dispatcher *d)
{
    device_free(d->dev, d->context.counters);
    d->context.counters = NULL;
    d->context.scratch = NULL;
    d->scratch_bytes = 0;
}

void dispatcher_free(dispatcher *d)
{
    if (!d)
        return;
    for (int32_t i = 0; i < d->profile.capacity; i++) {
        device_event_free(d->dev, d->profile.calls[i].start);
        device_event_free(d->dev, d->profile.calls[i].end);
    }
    free_device_memory(d);
    free(d->profile.calls);
    free(d->profile.times);
    free(d->table.candidates);
    free(d);
}

device *dispatcher_device(const dispatcher *d)
{
    return d->dev;
}

dtype dispatcher_activations(const dispatcher *d)
{
    return d->context.activations;
}

void dispatcher_set_role(dispatcher *d, row_role role)
{
    d->context.role = role;
}

static void explain_no_fit(const dispatcher *d, op_id op, const void *args, error *err)
{
    buffer reasons = {0};
    for (int32_t i = d->table.first[op]; i < d->table.first[op + 1]; i++) {
        const kernel *k = d->table.candidates[i].kernel;
        buffer_printf(&reasons, "%s%s: %s", reasons.length > 0 ? "; " : "", k->name,
                      k->unfit(args, &d->context));
    }
    fail(err, "no %skernel for %s runs %s on %d rows of %s (%s)", d->table.is_forced[op] ? "forced " : "",
         d->context.device->name, op_name(op), row_count(op, args),
         d->context.activations == DTYPE_F32 ? "float32" : "bfloat16",
         reasons.length > 0 ? reasons.data : "the back end has none");
    buffer_free(&reasons);
}

/* An index of `candidates`, or -1. */
static int32_t best_fit(const dispatcher *d, op_id op, const void *args)
{
    for (int32_t i = d->table.first[op]; i < d->table.first[op + 1]; i++) {
        const kernel *k = d->table.candidates[i].kernel;
        if (!k->unfit || !k->unfit(args, &d->context))
            return i;
    }
    return -1;
}

bool dispatcher_fits(const dispatcher *d, op_id op, const void *args)
{
    return best_fit(d, op, args) >= 0;
}

const kernel *dispatcher_choose(const dispatcher *d, op_id op, const void *args, error *err)
{
    int32_t best = best_fit(d, op, args);
    if (best >= 0)
        return d->table.candidates[best].kernel;
    explain_no_fit(d, op, args, err);
    return NULL;
}

bool dispatcher_force(dispatcher *d, const char *choices, error *err)
{
    return force_candidates(&d->table, d->context.device->name, choices, err);
}

/* ---- Planning ---- */

void dispatcher_begin_planning(dispatcher *d)
{
    INVARIANT(d->mode == MODE_RUNNING);
    d->mode = MODE_PLANNING;
    d->plan.has_failed = false;
}

static void note_objections(dispatcher *d, op_id op, const void *args)
{
    for (candidate *c = d->table.candidates + d->table.first[op];
         c < d->table.candidates + d->table.first[op + 1]; c++) {
        if (c->has_fitted)
            continue;
        const char *objection = c->kernel->unfit ? c->kernel->unfit(args, &d->context) : NULL;
        c->has_fitted = !objection;
        c->objection = c->objection ? c->objection : objection;
    }
}

static void plan_call(dispatcher *d, op_id op, const void *args)
{
    int32_t best = best_fit(d, op, args), n_rows = row_count(op, args);
    note_objections(d, op, args);
    if (best < 0) {
        if (!d->plan.has_failed)
            explain_no_fit(d, op, args, &d->plan.failure);
        d->plan.has_failed = true;
        return;
    }
    candidate *c = &d->table.candidates[best];
    size_t scratch_bytes = scratch_needed(d, c->kernel, args);
    c->fewest_rows = c->most_rows > 0 ? MIN(c->fewest_rows, n_rows) : n_rows;
    c->most_rows = MAX(c->most_rows, n_rows);
    d->plan.scratch_bytes = MAX(d->plan.scratch_bytes, scratch_bytes);
    d->plan.choices = random_bits(d->plan.choices, (uint64_t)best);
}

void dispatcher_plan_rows(dispatcher *d, int32_t max_rows, void (*pass)(void *user, int32_t n_rows),
                          void *user)
{
    INVARIANT(d->mode == MODE_PLANNING);
    uint64_t earlier_choices = 0;
    for (int32_t earlier = 0; earlier < max_rows && !d->plan.has_failed;) {
        int32_t step = earlier < DENSELY_PLANNED_ROWS ? 1 : PLANNED_ROWS_STEP;
        int32_t n_rows = earlier + MIN(step, max_rows - earlier);
        d->plan.choices = 0;
        pass(user, n_rows);
        uint64_t choices = d->plan.choices;
        /* A kernel needs the most scratch just before another takes over. */
        for (int32_t between = earlier + 1; choices != earlier_choices && between < n_rows; between++)
            pass(user, between);
        earlier = n_rows;
        earlier_choices = choices;
    }
}

bool dispatcher_end_planning(dispatcher *d, error *err)
{
    INVARIANT(d->mode == MODE_PLANNING);
    d->mode = MODE_RUNNING;
    if (d->plan.has_failed)
        *err = d->plan.failure;
    return !d->plan.has_failed;
}

void dispatcher_log_plan(const dispatcher *d)
{
    buffer line = {0};
    for (int op = 0; op < N_OPS; op++) {
        buffer_truncate(&line, 0);
        for (int32_t i = d->table.first[op]; i < d->table.first[op + 1]; i++) {
            const candidate *c = &d->table.candidates[i];
            if (c->most_rows > 0)
                buffer_printf(&line, "%s%s (%d-%d rows)", line.length > 0 ? ", " : "", c->kernel->name,
                              c->fewest_rows, c->most_rows);
        }
        if (line.length > 0)
            log_info("kernel for %-12s  %s", op_name(op), line.data);
    }
    buffer_free(&line);
}

const candidate *dispatcher_candidates(const dispatcher *d, op_id op, int32_t *count)
{
    *count = d->table.first[op + 1] - d->table.first[op];
    return d->table.candidates + d->table.first[op];
}

size_t dispatcher_planned_bytes(const dispatcher *d)
{
    return COUNTER_BYTES + d->plan.scratch_bytes;
}

bool dispatcher_allocate(dispatcher *d, error *err)
{
    _Static_assert(COUNTER_BYTES % 256 == 0, "scratch stays aligned after the counters");
    free_device_memory(d);
    d->context.counters = device_alloc(d->dev, dispatcher_planned_bytes(d), err);
    if (!d->context.counters)
        return error_prefix(err, "the kernels' scratch memory");
    device_set_bytes(d->dev, d->context.counters, 0, COUNTER_BYTES);
    d->context.scratch = d->context.counters + N_OP_COUNTERS;
    d->scratch_bytes = d->plan.scratch_bytes;
    return true;
}

/* ---- Profiling ---- */

void dispatcher_begin_profiling(dispatcher *d)
{
    INVARIANT(d->mode == MODE_RUNNING);
    d->mode = MODE_PROFILING;
    d->profile.n_calls = 0;
}

static void run_timed(dispatcher *d, const kernel *k, const void *args)
{
    if (d->profile.n_calls == d->profile.capacity) {
        int32_t capacity = MAX(2 * d->profile.capacity, 256);
        d->profile.calls = xrealloc(d->profile.calls, capacity, sizeof *d->profile.calls);
        while (d->profile.capacity < capacity)
            d->profile.calls[d->profile.capacity++] =
                (timed_call){.start = device_event_create(d->dev), .end = device_event_create(d->dev)};
    }
    timed_call *call = &d->profile.calls[d->profile.n_calls++];
    call->kernel = k;
    device_event_record(d->dev, call->start);
    k->run(args, &d->context);
    device_event_record(d->dev, call->end);
}

static int slowest_first(const void *left, const void *right)
{
    double a = ((const kernel_time *)left)->seconds, b = ((const kernel_time *)right)->seconds;
    return (a < b) - (a > b);
}

bool dispatcher_end_profiling(dispatcher *d, op_profile *profile, error *err)
{
    INVARIANT(d->mode == MODE_PROFILING);
    d->mode = MODE_RUNNING;
    if (!device_wait(d->dev, err))
        return false;

    kernel_time *times = d->profile.times;
    int32_t n_times = 0;
    for (int32_t i = 0; i < d->profile.n_calls; i++) {
        const timed_call *call = &d->profile.calls[i];
        int32_t at = 0;
        while (at < n_times && times[at].kernel != call->kernel)
            at++;
        if (at == n_times)
            times[n_times++] = (kernel_time){.kernel = call->kernel};
        times[at].n_calls++;
        times[at].seconds += device_event_seconds(d->dev, call->start, call->end);
    }
    qsort(times, n_times, sizeof *times, slowest_first);
    *profile = (op_profile){times, n_times};
    return true;
}

void dispatcher_observe(dispatcher *d, op_observer *observer, void *user)
{
    d->observer = observer;
    d->observer_user = user;
}

/* ---- Running ---- */

void dispatcher_run(dispatcher *d, op_id op, const void *args)
{
    if (row_count(op, args) == 0)
        return;
    if (d->mode == MODE_PLANNING) {
        plan_call(d, op, args);
        return;
    }

    error err;
    const kernel *k = dispatcher_choose(d, op, args, &err);
    if (!k)
        die("%s", err.message);
    INVARIANT(op == OP_FILL || op == OP_REORDER || d->context.counters);
    size_t scratch_bytes = scratch_needed(d, k, args);
    if (scratch_bytes > d->scratch_bytes)
        die("%s on %s needs %zu bytes of scratch for %d rows, but %zu were planned", op_name(op), k->name,
            scratch_bytes, row_count(op, args), d->scratch_bytes);

    if (d->mode == MODE_PROFILING)
        run_timed(d, k, args);
    else
        k->run(args, &d->context);
    if (d->observer)
        d->observer(d->observer_user, op, args);
}

bool dispatcher_try(dispatcher *d, op_id op, const void *args)
{
    bool fits = dispatcher_fits(d, op, args);
    if (fits)
        dispatcher_run(d, op, args);
    else if (d->mode == MODE_PLANNING)
        note_objections(d, op, args);
    return fits;
}
