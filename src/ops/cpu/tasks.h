/* Spreads an operation over threads as independent tasks. Tasks are cut by the operation's arguments
 * alone and each writes results of its own, so results do not depend on the number of threads. */
#pragma once

#include "ops/bump_allocator.h"
#include "ops/cpu/numa.h"
#include "ops/kernel.h"

typedef struct {
    int64_t index;
    dtype type; /* of activations */
    bump_allocator room;
    size_t room_bytes;
} task;

typedef struct {
    void (*run)(const void *args, task *t);
    int64_t n_tasks;
    int64_t work;        /* of all tasks, roughly, in vectorised multiply-adds */
    int64_t room_floats; /* the most scratch that one task takes, in at most 16 calls of task_take() */
} task_list;

/* What a scalar step, such as an exponential, counts for in `work`. */
enum { SCALAR_WORK = 128 };

/* Returns uninitialised scratch memory that lasts as long as the task. */
void *task_take(task *t, int64_t count, size_t item_bytes);

static inline float *task_floats(task *t, int64_t count)
{
    return task_take(t, count, sizeof(float));
}

/* Tasks use this much from the start of the context's scratch. A multiple of BUMP_ALIGNMENT. */
size_t tasks_scratch_bytes(int64_t room_floats, const op_context *context);

void run_tasks(task_list tasks, const void *args, const op_context *context);

/* The same, but each thread first runs the tasks whose memory is on its own NUMA node, and then helps the
 * other nodes. memory_of() returns an address in `map` that stands for what a task reads. The map may be
 * null. */
void run_tasks_near_memory(task_list tasks, const numa_map *map,
                           const void *(*memory_of)(const void *args, int64_t index), const void *args,
                           const op_context *context);

/* Defines cpu_NAME, the kernel of an operation that is one list: `task_list NAME_tasks(const NAME_args *)`.
 */
#define KERNEL_OF_TASKS(ID, op)                                                                              \
    static size_t op##_scratch_bytes(const void *args, const op_context *context)                            \
    {                                                                                                        \
        return tasks_scratch_bytes(op##_tasks(args).room_floats, context);                                   \
    }                                                                                                        \
    static void op##_run(const void *args, const op_context *context)                                        \
    {                                                                                                        \
        run_tasks(op##_tasks(args), args, context);                                                          \
    }                                                                                                        \
    const kernel cpu_##op = {OP_##ID, "cpu/reference", 0, NULL, op##_scratch_bytes, op##_run}
