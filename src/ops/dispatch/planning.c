/* The dry run at start-up, which finds the kernels that a model needs and the size of their scratch memory.
 */
#include "base/buffer.h"
#include "base/log.h"
#include "ops/dispatch/internal.h"
#include "ops/random.h"

enum { DENSELY_PLANNED_TOKENS = 1024, PLANNED_TOKENS_STEP = 128 };
enum { COUNTER_BYTES = N_OP_COUNTERS * sizeof(int32_t), SCRATCH_ALIGNMENT = 256 };

void dispatcher_begin_planning(dispatcher *d)
{
    INVARIANT(d->mode == MODE_RUNNING);
    d->mode = MODE_PLANNING;
    d->plan.has_failed = false;
}

void dispatch_note_rejections(dispatcher *d, op_id op, const void *args)
{
    for (kernel_candidate *c = d->table.candidates + d->table.first[op];
         c < d->table.candidates + d->table.first[op + 1]; c++) {
        if (c->has_fitted)
            continue;
        const char *rejection_reason =
            c->kernel->unsupported_reason ? c->kernel->unsupported_reason(args, &d->context) : NULL;
        c->has_fitted = !rejection_reason;
        c->rejection_reason = c->rejection_reason ? c->rejection_reason : rejection_reason;
    }
}

void dispatch_plan_call(dispatcher *d, op_id op, const void *args)
{
    int32_t best = dispatch_best_candidate(d, op, args), n_tokens = token_count_of(op, args);
    dispatch_note_rejections(d, op, args);
    if (best < 0) {
        if (!d->plan.has_failed)
            dispatch_explain_no_fit(d, op, args, &d->plan.failure);
        d->plan.has_failed = true;
        return;
    }
    kernel_candidate *c = &d->table.candidates[best];
    size_t scratch_bytes = scratch_needed(d, c->kernel, args);
    c->min_tokens = c->max_tokens > 0 ? MIN(c->min_tokens, n_tokens) : n_tokens;
    c->max_tokens = MAX(c->max_tokens, n_tokens);
    d->plan.scratch_bytes[d->stream] = MAX(d->plan.scratch_bytes[d->stream], scratch_bytes);
    d->plan.choices = random_bits(d->plan.choices, (uint64_t)best);
}

void dispatcher_plan_batch_sizes(dispatcher *d, int32_t max_tokens,
                                 void (*pass)(void *user, int32_t n_tokens), void *user)
{
    INVARIANT(d->mode == MODE_PLANNING);
    uint64_t earlier_choices = 0;
    for (int32_t earlier = 0; earlier < max_tokens && !d->plan.has_failed;) {
        int32_t step = earlier < DENSELY_PLANNED_TOKENS ? 1 : PLANNED_TOKENS_STEP;
        int32_t n_tokens = earlier + MIN(step, max_tokens - earlier);
        d->plan.choices = 0;
        pass(user, n_tokens);
        uint64_t choices = d->plan.choices;
        /* A kernel needs the most scratch just before another takes over. */
        for (int32_t between = earlier + 1; choices != earlier_choices && between < n_tokens; between++)
            pass(user, between);
        earlier = n_tokens;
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
    log_level level = LOG_LEVEL_DEBUG;
    for (int op = 0; op < N_OPS; op++)
        if (d->table.is_forced[op])
            level = LOG_LEVEL_INFO;
    buffer line = {0};
    for (int op = 0; op < N_OPS; op++) {
        buffer_truncate(&line, 0);
        for (int32_t i = d->table.first[op]; i < d->table.first[op + 1]; i++) {
            const kernel_candidate *c = &d->table.candidates[i];
            if (c->max_tokens > 0)
                buffer_printf(&line, "%s%s (%d-%d tokens)", line.length > 0 ? ", " : "", c->kernel->name,
                              c->min_tokens, c->max_tokens);
        }
        if (line.length > 0)
            log_line(level, "kernel for %-12s  %s", op_name(op), line.data);
    }
    buffer_free(&line);
}

const kernel_candidate *dispatcher_candidates(const dispatcher *d, op_id op, int32_t *count)
{
    *count = d->table.first[op + 1] - d->table.first[op];
    return d->table.candidates + d->table.first[op];
}

static size_t side_memory_offset(const size_t scratch_bytes[N_STREAMS])
{
    return COUNTER_BYTES + ROUND_UP(scratch_bytes[MAIN_STREAM], SCRATCH_ALIGNMENT);
}

size_t dispatcher_planned_bytes(const dispatcher *d)
{
    const size_t *scratch_bytes = d->plan.scratch_bytes;
    return d->plan.uses_side_stream
               ? side_memory_offset(scratch_bytes) + COUNTER_BYTES + scratch_bytes[SIDE_STREAM]
               : COUNTER_BYTES + scratch_bytes[MAIN_STREAM];
}

void dispatch_select_memory(dispatcher *d, stream_index stream)
{
    d->stream = stream;
    size_t offset = stream == SIDE_STREAM ? side_memory_offset(d->scratch_bytes) : 0;
    d->context.counters = d->memory ? (int32_t *)(d->memory + offset) : NULL;
    d->context.scratch = d->memory ? d->memory + offset + COUNTER_BYTES : NULL;
}

bool dispatcher_allocate(dispatcher *d, error *err)
{
    _Static_assert(COUNTER_BYTES % SCRATCH_ALIGNMENT == 0, "scratch stays aligned after the counters");
    device_free(d->dev, d->memory);
    d->memory = device_alloc(d->dev, dispatcher_planned_bytes(d), err);
    memcpy(d->scratch_bytes, d->plan.scratch_bytes, sizeof d->scratch_bytes);
    dispatch_select_memory(d, MAIN_STREAM);
    if (!d->memory)
        return error_prefix(err, "the kernels' scratch memory");
    device_set_bytes(d->dev, d->memory, 0, COUNTER_BYTES);
    if (d->plan.uses_side_stream)
        device_set_bytes(d->dev, d->memory + side_memory_offset(d->scratch_bytes), 0, COUNTER_BYTES);
    return true;
}
