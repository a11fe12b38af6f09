/* Chooses a kernel for each operation, and runs it. */
#include "base/buffer.h"
#include "ops/backend.h"
#include "ops/dispatch/internal.h"

#include <stdlib.h>

const char *op_name(op_id op)
{
#define OP_NAME(ID, name) #name,
    static const char *const names[N_OPS] = {FOR_EACH_OP(OP_NAME)};
#undef OP_NAME
    return names[op];
}

/* ---- Choosing ---- */

static int compare_candidates(const void *left, const void *right)
{
    const kernel *a = ((const kernel_candidate *)left)->kernel,
                 *b = ((const kernel_candidate *)right)->kernel;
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
    for (int32_t i = 0; i < n_kernels; i++) {
        d->table.candidates[i].kernel = kernels[i];
        d->table.first[kernels[i]->op + 1]++;
    }
    qsort(d->table.candidates, n_kernels, sizeof *d->table.candidates, compare_candidates);
    for (int op = 0; op < N_OPS; op++)
        d->table.first[op + 1] += d->table.first[op];
    return d;
}

void dispatcher_free(dispatcher *d)
{
    if (!d)
        return;
    dispatch_free_profile(d);
    device_free(d->dev, d->memory);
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

void dispatcher_set_role(dispatcher *d, token_role role)
{
    d->context.role = role;
}

void dispatch_explain_no_fit(const dispatcher *d, op_id op, const void *args, error *err)
{
    buffer reasons = {0};
    for (int32_t i = d->table.first[op]; i < d->table.first[op + 1]; i++) {
        const kernel *k = d->table.candidates[i].kernel;
        buffer_printf(&reasons, "%s%s: %s", reasons.length > 0 ? "; " : "", k->name,
                      k->unsupported_reason(args, &d->context));
    }
    fail(err, "no %skernel for %s runs %s on %d tokens of %s (%s)", d->table.is_forced[op] ? "forced " : "",
         d->context.device->name, op_name(op), token_count_of(op, args),
         d->context.activations == DTYPE_F32 ? "float32" : "bfloat16",
         reasons.length > 0 ? reasons.data : "the back end has none");
    buffer_free(&reasons);
}

int32_t dispatch_best_candidate(const dispatcher *d, op_id op, const void *args)
{
    for (int32_t i = d->table.first[op]; i < d->table.first[op + 1]; i++) {
        const kernel *k = d->table.candidates[i].kernel;
        if (!k->unsupported_reason || !k->unsupported_reason(args, &d->context))
            return i;
    }
    return -1;
}

bool dispatcher_fits(const dispatcher *d, op_id op, const void *args)
{
    return dispatch_best_candidate(d, op, args) >= 0;
}

const kernel *dispatcher_choose(const dispatcher *d, op_id op, const void *args, error *err)
{
    int32_t best = dispatch_best_candidate(d, op, args);
    if (best >= 0)
        return d->table.candidates[best].kernel;
    dispatch_explain_no_fit(d, op, args, err);
    return NULL;
}

void dispatcher_observe(dispatcher *d, op_observer *observer, void *user)
{
    d->observer = observer;
    d->observer_user = user;
}

/* ---- Running ---- */

void dispatcher_run(dispatcher *d, op_id op, const void *args)
{
    if (token_count_of(op, args) == 0)
        return;
    if (d->mode == MODE_PLANNING) {
        dispatch_plan_call(d, op, args);
        return;
    }

    error err;
    const kernel *k = dispatcher_choose(d, op, args, &err);
    if (!k)
        die("%s", err.message);
    INVARIANT(op == OP_FILL || op == OP_REORDER || d->context.counters);
    size_t scratch_bytes = scratch_needed(d, k, args);
    if (scratch_bytes > d->scratch_bytes[d->stream])
        die("%s on %s needs %zu bytes of scratch for %d tokens, but %zu were planned", op_name(op), k->name,
            scratch_bytes, token_count_of(op, args), d->scratch_bytes[d->stream]);

    if (d->mode == MODE_PROFILING)
        dispatch_run_timed(d, k, args);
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
        dispatch_note_rejections(d, op, args);
    return fits;
}

/* ---- A second stream. A profile times operations one by one, so it keeps them all in the main stream. ----
 */

void dispatcher_begin_side_work(dispatcher *d)
{
    INVARIANT(d->stream == MAIN_STREAM && (d->mode == MODE_PLANNING || d->plan.uses_side_stream));
    d->plan.uses_side_stream = true;
    dispatch_select_memory(d, SIDE_STREAM);
    if (d->mode == MODE_RUNNING)
        d->context.stream = device_fork_side_stream(d->dev);
}

void dispatcher_end_side_work(dispatcher *d)
{
    dispatch_select_memory(d, MAIN_STREAM);
    d->context.stream = device_stream(d->dev);
}

void dispatcher_join(dispatcher *d)
{
    if (d->mode == MODE_RUNNING)
        device_join_side_stream(d->dev);
}
