#include "ops/cpu/tasks.h"

#include <omp.h>
#include <stdlib.h>

enum { MAX_PIECES = 16 };

/* About 100 microseconds: less is done sooner than sleeping threads wake. */
enum { LEAST_SHARED_WORK = 1 << 22 };

/* By default an idle OpenMP thread spins for milliseconds, on a core that the HTTP thread or another
 * process needs. libgomp offers no call to change that: it reads the environment as it is initialised. */
__attribute__((constructor(101))) static void shorten_spinning(void)
{
    if (!getenv("OMP_WAIT_POLICY"))
        setenv("GOMP_SPINCOUNT", "2000", false);
}

void *task_take(task *t, int64_t count, size_t item_bytes)
{
    void *piece = carve(&t->room, count, item_bytes);
    INVARIANT(t->room.n_bytes <= t->room_bytes);
    return piece;
}

static size_t room_bytes(int64_t room_floats)
{
    size_t n_bytes = ROUND_UP(room_floats * sizeof(float), CARVED_ALIGNMENT);
    return n_bytes > 0 ? n_bytes + (size_t)MAX_PIECES * CARVED_ALIGNMENT : 0;
}

size_t tasks_scratch_bytes(int64_t room_floats, const op_context *context)
{
    return room_bytes(room_floats) * context->device->n_cores;
}

static void run_task(const task_list *tasks, const void *args, const op_context *context, int64_t index,
                     int thread)
{
    task t = {.index = index, .type = context->activations, .room_bytes = room_bytes(tasks->room_floats)};
    if (t.room_bytes > 0)
        t.room.base = (uint8_t *)context->scratch + thread * t.room_bytes;
    tasks->run(args, &t);
}

void run_tasks(task_list tasks, const void *args, const op_context *context)
{
    /* One thread or all: for a smaller team libgomp ends the other threads, and later starts them again. */
    int32_t n_threads = tasks.n_tasks > 1 && tasks.work >= LEAST_SHARED_WORK ? context->device->n_cores : 1;
    if (n_threads == 1) {
        for (int64_t i = 0; i < tasks.n_tasks; i++)
            run_task(&tasks, args, context, i, 0);
        return;
    }
#pragma omp parallel for num_threads(n_threads) schedule(dynamic)
    for (int64_t i = 0; i < tasks.n_tasks; i++)
        run_task(&tasks, args, context, i, omp_get_thread_num());
}
