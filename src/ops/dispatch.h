/* Runs each operation on the kernel of highest priority that supports its arguments.
 *
 * A dispatcher is planned, then given its memory, then run:
 *
 *     dispatcher_begin_planning(d);
 *     dispatcher_plan_batch_sizes(d, max_tokens, pass, user);
 *     if (!dispatcher_end_planning(d, err) || !dispatcher_allocate(d, err))
 *         ...
 *
 * One thread at a time uses it. */
#pragma once

#include "ops/kernel.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dispatcher dispatcher;

/* Borrows the device, which must outlive it. */
dispatcher *dispatcher_create(device *dev, dtype activations);
void dispatcher_free(dispatcher *d);
device *dispatcher_device(const dispatcher *d);
dtype dispatcher_activations(const dispatcher *d);

/* Sets the role of the operations that follow, whether planned or run. It starts as NO_ROLE. */
void dispatcher_set_role(dispatcher *d, token_role role);

const char *op_name(op_id op);

/* Implements `--kernels`, and must be called before planning. `choices` is a comma-separated list of
 * OPERATION=NAME and of bare NAMEs, where a name is a kernel's or a tier's. A bare name applies to every
 * operation that has such a kernel and no item of its own. On a name that the device's back end lacks, it
 * fails and changes nothing. */
bool dispatcher_force(dispatcher *d, const char *choices, error *err);

/* The choice is a pure function of the arguments' counts and formats. If no kernel supports them, it returns
 * null with each kernel's reason. */
const kernel *dispatcher_choose(const dispatcher *d, op_id op, const void *args, error *err);

/* Whether dispatcher_choose() would find a kernel. */
bool dispatcher_fits(const dispatcher *d, op_id op, const void *args);

/* Queues one operation on the device; one with no tokens does nothing. Outside planning, arguments that no
 * kernel supports, or that need more scratch than was planned, are a broken invariant. */
void dispatcher_run(dispatcher *d, op_id op, const void *args);

/* Runs a fusion if some kernel takes it. If none does, the caller runs its parts. */
bool dispatcher_try(dispatcher *d, op_id op, const void *args);

#define OP_FUNCTION(ID, name)                                                                                \
    static inline void op_##name(dispatcher *d, const name##_args *args)                                     \
    {                                                                                                        \
        dispatcher_run(d, OP_##ID, args);                                                                    \
    }
FOR_EACH_OP(OP_FUNCTION)
#undef OP_FUNCTION

/* ---- A second stream ---- */

/* The operations between these two calls go to the device's side stream, and have scratch memory of their
 * own. They start after all earlier operations, and overlap later ones until dispatcher_join(). */
void dispatcher_begin_side_work(dispatcher *d);
void dispatcher_end_side_work(dispatcher *d);
/* Later operations start after all side work so far. */
void dispatcher_join(dispatcher *d);

/* ---- Planning ---- */

/* Until dispatcher_end_planning(), operations are recorded and not run, so their pointers may be null.
 * Planning again adds to the plan. */
void dispatcher_begin_planning(dispatcher *d);

/* Calls `pass` for enough batch sizes to stand for all from 1 to max_tokens: each size up to 1024, a sample
 * of the larger ones, and every size between two samples whose kernels differ. `pass` must issue the
 * operations of every kind of batch with that many tokens, with the most sequences and the longest context
 * allowed. */
void dispatcher_plan_batch_sizes(dispatcher *d, int32_t max_tokens,
                                 void (*pass)(void *user, int32_t n_tokens), void *user);

/* Fails if some operation had no kernel. */
bool dispatcher_end_planning(dispatcher *d, error *err);

/* Logs a line for each planned operation: its kernels, and the token counts that each one takes. They
 * are debug lines unless a kernel is forced. */
void dispatcher_log_plan(const dispatcher *d);

/* What planning found out about a kernel. */
typedef struct {
    const kernel *kernel;
    int32_t min_tokens, max_tokens; /* of the calls planned on it; 0 if there were none */
    bool has_fitted;                /* it supported some call, whether or not it was chosen */
    const char *rejection_reason;   /* the first reason that it gave, or null */
} kernel_candidate;

/* An operation's kernels by falling priority, without those that dispatcher_force() has excluded. */
const kernel_candidate *dispatcher_candidates(const dispatcher *d, op_id op, int32_t *count);

/* The device memory that dispatcher_allocate() takes for the plan so far. */
size_t dispatcher_planned_bytes(const dispatcher *d);

/* Allocates scratch and counters, in place of any earlier ones. Only fill and reorder work before this. */
bool dispatcher_allocate(dispatcher *d, error *err);

/* ---- Profiling ---- */

typedef struct {
    const kernel *kernel;
    int64_t n_calls;
    double seconds;
} kernel_time;

typedef struct {
    const kernel_time *times; /* of each kernel that ran, slowest first; valid until the next profile */
    int32_t n_times;
} op_profile;

/* Until dispatcher_end_profiling(), each operation runs between two events. Not for use inside a graph. */
void dispatcher_begin_profiling(dispatcher *d);

/* Waits for the device, and reports its failure if there was one. */
bool dispatcher_end_profiling(dispatcher *d, op_profile *profile, error *err);

/* Calls `observer`, until it is replaced by null, after each operation that is queued to run. */
typedef void op_observer(void *user, op_id op, const void *args);
void dispatcher_observe(dispatcher *d, op_observer *observer, void *user);

#ifdef __cplusplus
}
#endif
