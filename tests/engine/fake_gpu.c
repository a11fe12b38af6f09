#include "fake_gpu.h"

#include "ops/backend.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_ALLOCATIONS = 64, ALIGNMENT = 256 };

#define ARGS_MEMBER(ID, name) name##_args name;
typedef union {
    FOR_EACH_OP(ARGS_MEMBER)
} any_args;

/* A kernel's run, or else a copy. */
typedef struct {
    const kernel *kernel;
    any_args args;
    op_context context;
    void *to;
    const void *from;
    size_t n_bytes;
} command;

struct device_graph {
    command *commands;
    size_t count, capacity;
};

struct device_event {
    device *recorder;
    uint64_t n_commands_before, n_tokens_before;
};

typedef struct {
    uint8_t *start;
    size_t n_bytes;
    bool is_pinned;
} allocation;

typedef struct fake_gpu {
    device base;
    device_graph queue; /* what has not run yet */
    device_graph *capture;
    struct fake_gpu *side; /* Its queue holds the side stream's work until the join. */
    uint64_t n_before_fork;
    fake_side_order side_order;
    uint64_t n_run, n_queued_tokens;
    allocation allocations[MAX_ALLOCATIONS];
    fake_gpu_counts counts;
    bool is_broken;
    pthread_mutex_t
        lock; /* guards the queue, which a sibling runs when it waits for an event of this device */
} fake_gpu;

static fake_gpu *gpu_of(device *d)
{
    return (fake_gpu *)d;
}

/* ---- The stream ---- */

static void enqueue(fake_gpu *gpu, const command *c)
{
    pthread_mutex_lock(&gpu->lock);
    device_graph *list = gpu->capture ? gpu->capture : &gpu->queue;
    if (list->count == list->capacity) {
        list->capacity = MAX(2 * list->capacity, 64);
        list->commands = xrealloc(list->commands, list->capacity, sizeof *c);
    }
    list->commands[list->count++] = *c;
    if (!gpu->capture && c->kernel && c->kernel->op == OP_EMBED)
        gpu->n_queued_tokens += (uint64_t)c->args.embed.batch.n_tokens;
    pthread_mutex_unlock(&gpu->lock);
}

static void run_command(fake_gpu *gpu, const command *c)
{
    if (!c->kernel) {
        memcpy(c->to, c->from, c->n_bytes);
        return;
    }
    c->kernel->run(&c->args, &c->context);
    for (int32_t i = 0; c->kernel->op == OP_EMBED && i < c->args.embed.batch.n_tokens; i++)
        gpu->counts.n_padding_rows += c->args.embed.batch.token_info[i].slot == NO_SLOT;
}

/* Start-up runs a prefill of padding before it captures each size, which would take most of a test's time. */
static bool starts_prefill_of_padding(const command *c)
{
    const batch_view *batch = c->kernel && c->kernel->op == OP_EMBED ? &c->args.embed.batch : NULL;
    bool is_padding = batch && batch->n_decode_tokens < batch->n_tokens;
    for (int32_t i = 0; is_padding && i < batch->n_tokens; i++)
        is_padding = batch->token_info[i].slot == NO_SLOT;
    return is_padding;
}

static void run_first(fake_gpu *gpu, size_t count)
{
    INVARIANT(!gpu->capture);
    if (count == 0)
        return;
    for (size_t i = 0; i < count && !gpu->is_broken && !starts_prefill_of_padding(&gpu->queue.commands[i]);
         i++)
        run_command(gpu, &gpu->queue.commands[i]);
    gpu->queue.count -= count;
    gpu->n_run += count;
    memmove(gpu->queue.commands, gpu->queue.commands + count, gpu->queue.count * sizeof(command));
}

static void run_all(device *d)
{
    pthread_mutex_lock(&gpu_of(d)->lock);
    run_first(gpu_of(d), gpu_of(d)->queue.count);
    pthread_mutex_unlock(&gpu_of(d)->lock);
}

static bool is_sound(device *d, error *err)
{
    return !gpu_of(d)->is_broken || fail(err, "the card fell off the bus");
}

static bool wait_for_all(device *d, error *err)
{
    run_all(d);
    return is_sound(d, err);
}

static device_event *event_create(device *d)
{
    (void)d;
    return xcalloc(1, sizeof(device_event));
}

static void event_free(device *d, device_event *event)
{
    (void)d;
    free(event);
}

static void event_record(device *d, device_event *event)
{
    fake_gpu *gpu = gpu_of(d);
    pthread_mutex_lock(&gpu->lock);
    *event = (device_event){.recorder = d,
                            .n_commands_before = gpu->n_run + gpu->queue.count,
                            .n_tokens_before = gpu->n_queued_tokens};
    pthread_mutex_unlock(&gpu->lock);
}

static bool event_wait(device *d, device_event *event, error *err)
{
    fake_gpu *gpu = gpu_of(event->recorder ? event->recorder : d);
    pthread_mutex_lock(&gpu->lock);
    run_first(gpu, MAX(event->n_commands_before, gpu->n_run) - gpu->n_run);
    gpu->counts.n_idle_waits += gpu == gpu_of(d) && gpu->queue.count == 0;
    pthread_mutex_unlock(&gpu->lock);
    return is_sound(&gpu->base, err);
}

/* Each command takes a microsecond, and so does each token that enters the model. */
static double event_seconds(device *d, device_event *start, device_event *end)
{
    (void)d;
    return 1e-6 * (double)(end->n_commands_before - start->n_commands_before + end->n_tokens_before -
                           start->n_tokens_before);
}

static void *fork_side_stream(device *d)
{
    fake_gpu *gpu = gpu_of(d);
    INVARIANT(!gpu->capture);
    gpu->side = gpu->side ? gpu->side : gpu_of(fake_gpu_open(0));
    gpu->n_before_fork = gpu->n_run + gpu->queue.count;
    return gpu->side;
}

static void join_side_stream(device *d)
{
    fake_gpu *gpu = gpu_of(d);
    size_t n_side = gpu->side ? gpu->side->queue.count : 0;
    if (n_side == 0)
        return;
    const command *side = gpu->side->queue.commands;
    size_t end = gpu->queue.count, fork = MAX(gpu->n_before_fork, gpu->n_run) - gpu->n_run;
    for (size_t i = 0; i < n_side; i++) {
        for (const command *beside = gpu->queue.commands + fork; beside < gpu->queue.commands + end; beside++)
            INVARIANT(beside->context.scratch != side[i].context.scratch &&
                      beside->context.counters != side[i].context.counters);
        gpu->counts.n_overlapped_sums += side[i].kernel->op == OP_SUM && fork < end;
        enqueue(gpu, &side[i]);
    }
    if (gpu->side_order == SIDE_WORK_FIRST) {
        command *first = gpu->queue.commands + fork;
        memmove(first + n_side, first, (end - fork) * sizeof *first);
        memcpy(first, side, n_side * sizeof *first);
    }
    gpu->side->queue.count = 0;
}

void fake_gpu_order_side_stream(device *d, fake_side_order order)
{
    gpu_of(d)->side_order = order;
}

static void graph_begin(device *d)
{
    gpu_of(d)->capture = xcalloc(1, sizeof(device_graph));
}

static device_graph *graph_end(device *d, error *err)
{
    (void)err;
    device_graph *graph = gpu_of(d)->capture;
    gpu_of(d)->capture = NULL;
    return graph;
}

static void graph_launch(device *d, device_graph *graph)
{
    gpu_of(d)->counts.n_graph_launches++;
    for (size_t i = 0; i < graph->count; i++)
        enqueue(gpu_of(d), &graph->commands[i]);
}

static void graph_free(device *d, device_graph *graph)
{
    (void)d;
    free(graph->commands);
    free(graph);
}

/* ---- Memory ---- */

static allocation *allocation_at(fake_gpu *gpu, const void *memory)
{
    for (allocation *a = gpu->allocations; a < gpu->allocations + MAX_ALLOCATIONS; a++)
        if ((uintptr_t)memory - (uintptr_t)a->start < MAX(a->n_bytes, 1))
            return a;
    return NULL;
}

static size_t free_bytes(device *d)
{
    return d->info.total_bytes - (size_t)gpu_of(d)->counts.bytes_in_use;
}

static void *allocate(fake_gpu *gpu, size_t n_bytes, bool is_pinned)
{
    allocation *unused = allocation_at(gpu, NULL);
    void *memory = NULL;
    INVARIANT(unused && !gpu->capture && posix_memalign(&memory, ALIGNMENT, n_bytes) == 0);
    *unused = (allocation){memory, n_bytes, is_pinned};
    gpu->counts.n_allocations++;
    gpu->counts.bytes_in_use += is_pinned ? 0 : (int64_t)n_bytes;
    gpu->counts.peak_bytes = MAX(gpu->counts.peak_bytes, gpu->counts.bytes_in_use);
    return memset(memory, 0xFF, n_bytes);
}

static void *alloc_on_device(device *d, size_t n_bytes, error *err)
{
    if (n_bytes <= free_bytes(d))
        return allocate(gpu_of(d), n_bytes, false);
    fail(err, "out of memory");
    return NULL;
}

static void *alloc_pinned(device *d, size_t n_bytes, error *err)
{
    (void)err;
    return allocate(gpu_of(d), n_bytes, true);
}

static void release(device *d, void *memory)
{
    run_all(d);
    allocation *a = allocation_at(gpu_of(d), memory);
    gpu_of(d)->counts.bytes_in_use -= a->is_pinned ? 0 : (int64_t)a->n_bytes;
    *a = (allocation){0};
    free(memory);
}

void fake_gpu_queue_copy(device *d, void *to, const void *from, size_t n_bytes)
{
    enqueue(gpu_of(d), &(command){.to = to, .from = from, .n_bytes = n_bytes});
}

/* Only a copy with pinned memory may be left for later. */
static void copy(device *d, void *to, const void *from, size_t n_bytes)
{
    fake_gpu_queue_copy(d, to, from, n_bytes);
    if (!allocation_at(gpu_of(d), to) || !allocation_at(gpu_of(d), from))
        run_all(d);
}

static void set_bytes(device *d, void *to, uint8_t value, size_t n_bytes)
{
    run_all(d);
    memset(to, value, n_bytes);
}

/* ---- Kernels ---- */

static const kernel *cpu_kernel(op_id op, const void *args, const op_context *context)
{
    const kernel *best = NULL;
    for (const kernel *const *k = cpu_kernels; *k; k++)
        if ((*k)->op == op && !((*k)->unsupported_reason && (*k)->unsupported_reason(args, context)) &&
            (!best || (*k)->priority > best->priority))
            best = *k;
    return best;
}

#define DEFERRING_KERNEL(ID, member)                                                                         \
    static const char *member##_unsupported(const void *args, const op_context *context)                     \
    {                                                                                                        \
        return cpu_kernel(OP_##ID, args, context) ? NULL : "the CPU has no kernel for it";                   \
    }                                                                                                        \
    static size_t member##_scratch(const void *args, const op_context *context)                              \
    {                                                                                                        \
        const kernel *k = cpu_kernel(OP_##ID, args, context);                                                \
        return k->scratch_bytes ? k->scratch_bytes(args, context) : 0;                                       \
    }                                                                                                        \
    static void member##_defer(const void *args, const op_context *context)                                  \
    {                                                                                                        \
        enqueue(context->stream, &(command){.kernel = cpu_kernel(OP_##ID, args, context),                    \
                                            .args.member = *(const member##_args *)args,                     \
                                            .context = *context});                                           \
    }                                                                                                        \
    static const kernel member##_kernel = {.op = OP_##ID,                                                    \
                                           .name = "pretend/cpu",                                            \
                                           .unsupported_reason = member##_unsupported,                       \
                                           .scratch_bytes = member##_scratch,                                \
                                           .run = member##_defer};
FOR_EACH_OP(DEFERRING_KERNEL)

#define KERNEL_ADDRESS(ID, member) &member##_kernel,
static const kernel *const kernels[] = {FOR_EACH_OP(KERNEL_ADDRESS) NULL};

/* ---- The device ---- */

static void close_device(device *d)
{
    device_close((device *)gpu_of(d)->side);
    pthread_mutex_destroy(&gpu_of(d)->lock);
    free(gpu_of(d)->queue.commands);
    free(d);
}

static device *open_sibling(device *d)
{
    return fake_gpu_open(d->info.total_bytes);
}

static const device_backend backend = {
    .kernels = kernels,
    .close = close_device,
    .free_bytes = free_bytes,
    .alloc = alloc_on_device,
    .free = release,
    .alloc_host = alloc_pinned,
    .free_host = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .set_bytes = set_bytes,
    .wait = wait_for_all,
    .event_create = event_create,
    .event_free = event_free,
    .event_record = event_record,
    .event_wait = event_wait,
    .event_seconds = event_seconds,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_free = graph_free,
    .open_sibling = open_sibling,
    .fork = fork_side_stream,
    .join = join_side_stream,
};

device *fake_gpu_open(size_t total_bytes)
{
    device *cpu = cpu_device_open();
    fake_gpu *gpu = xcalloc(1, sizeof *gpu);
    gpu->base = (device){.backend = &backend, .info = cpu->info, .stream = gpu};
    pthread_mutex_init(&gpu->lock, NULL);
    gpu->base.info.kind = DEVICE_CUDA;
    gpu->base.info.total_bytes = total_bytes;
    snprintf(gpu->base.info.name, sizeof gpu->base.info.name, "Fake GPU");
    device_close(cpu);
    return &gpu->base;
}

fake_gpu_counts fake_gpu_read_counts(const device *d)
{
    return ((const fake_gpu *)d)->counts;
}

void fake_gpu_break(device *d)
{
    gpu_of(d)->is_broken = true;
}
