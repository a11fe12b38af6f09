#include "ops/cpu/tasks.h"

#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_PIECES = 16 };

/* This is about 100 microseconds of work. One thread finishes less than that before sleeping threads would
 * wake. */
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
    void *piece = bump_alloc(&t->room, count, item_bytes);
    INVARIANT(t->room.n_bytes <= t->room_bytes);
    return piece;
}

static size_t room_bytes(int64_t room_floats)
{
    size_t n_bytes = ROUND_UP(room_floats * sizeof(float), BUMP_ALIGNMENT);
    return n_bytes > 0 ? n_bytes + (size_t)MAX_PIECES * BUMP_ALIGNMENT : 0;
}

size_t tasks_scratch_bytes(int64_t room_floats, const op_context *context)
{
    return room_bytes(room_floats) * context->device->n_threads;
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
    /* Use one thread or all of them. For a smaller team libgomp ends the other threads, and later starts them
     * again. */
    int32_t n_threads = tasks.n_tasks > 1 && tasks.work >= LEAST_SHARED_WORK ? context->device->n_threads : 1;
    if (n_threads == 1) {
        for (int64_t i = 0; i < tasks.n_tasks; i++)
            run_task(&tasks, args, context, i, 0);
        return;
    }
#pragma omp parallel for num_threads(n_threads) schedule(dynamic)
    for (int64_t i = 0; i < tasks.n_tasks; i++)
        run_task(&tasks, args, context, i, omp_get_thread_num());
}

/* Each node has a cursor that passes over all tasks. A thread that draws a task from the cursor of the task's
 * own node runs it. */
void run_tasks_near_memory(task_list tasks, const numa_map *map,
                           const void *(*memory_of)(const void *args, int64_t index), const void *args,
                           const op_context *context)
{
    if (!map || tasks.work < LEAST_SHARED_WORK) {
        run_tasks(tasks, args, context);
        return;
    }
    struct {
        _Alignas(64) atomic_int_fast64_t next; /* on a cache line of its own */
    } cursors[MAX_NUMA_NODES];
    for (int32_t node = 0; node < map->n_nodes; node++)
        atomic_init(&cursors[node].next, 0);
#pragma omp parallel num_threads(context->device->n_threads)
    for (int32_t n_visited = 0, home = numa_current_node(); n_visited < map->n_nodes; n_visited++) {
        int32_t node = (home + n_visited) % map->n_nodes;
        for (int64_t i = cursors[node].next++; i < tasks.n_tasks; i = cursors[node].next++)
            if (numa_node_of(map, memory_of(args, i)) == node)
                run_task(&tasks, args, context, i, omp_get_thread_num());
    }
}
