/* Runs one operation on both sides. */
#include "ops/backend.h"
#include "ops/dispatch.h"
#include "ops/suite/suite.h"

static bool runs_here(const twin *t, const char *name)
{
    const device_info *gpu = t->context.device;
    if (strncmp(name, "hopper/", strlen("hopper/")) != 0)
        return true;
    return gpu->arch == 90 && !(gpu->is_emulated && strstr(name, "wgmma"));
}

const char *twin_each(twin *t, const char *const *names, int32_t n_names)
{
    const char *chosen = names[0];
    int32_t n_variants = 0;
    for (int32_t i = 0; i < n_names; i++)
        if (runs_here(t, names[i]) && n_variants++ == t->variant)
            chosen = names[i];
    t->result.n_variants = n_variants;
    return chosen;
}

const kernel *find_gpu_kernel(twin *t, op_id op, const char *name)
{
    if (!runs_here(t, name))
        skip_case(t, "for Hopper");
    const kernel *const *k = t->gpu->backend->kernels;
    while (*k && ((*k)->op != op || strcmp((*k)->name, name) != 0))
        k++;
    twin_expect(t, *k, "%s has no kernel named %s", op_name(op), name);
    return *k;
}

/* Turns every aligned word that leads into a tensor into the GPU's pointer to the same place. Counts and
 * seeds do not look like addresses. */
static void relocate(const twin *t, uint8_t *bytes, size_t n_bytes)
{
    for (size_t at = 0; at + sizeof(void *) <= n_bytes; at += sizeof(void *)) {
        const uint8_t *pointer;
        memcpy((void *)&pointer, bytes + at, sizeof pointer);
        const tensor *x = find_tensor(t, pointer);
        if (x) {
            pointer = x->gpu + (pointer - x->host);
            memcpy(bytes + at, (void *)&pointer, sizeof pointer);
        }
    }
}

static void send_tensors(twin *t)
{
    for (tensor *x = t->tensors; x; x = x->next) {
        if (x->is_sent)
            continue;
        uint8_t *values = x->host + x->skipped_bytes;
        if (x->holds == HOLDS_POINTERS) {
            values = memcpy(case_alloc(t, x->n_bytes, 1), values, x->n_bytes);
            relocate(t, values, x->n_bytes);
        }
        device_upload(t->gpu, x->gpu + x->skipped_bytes, values, x->n_bytes);
        x->is_sent = true;
    }
}

void twin_resend(twin *t, const void *values)
{
    tensor *x = find_tensor(t, values);
    INVARIANT(x);
    x->is_sent = false;
}

static bool is_all(const uint8_t *bytes, size_t n_bytes, uint8_t value)
{
    return bytes[0] == value && memcmp(bytes, bytes + 1, n_bytes - 1) == 0;
}

static void check_guards(twin *t)
{
    for (const tensor *x = t->tensors; x; x = x->next) {
        const ptrdiff_t starts[] = {(ptrdiff_t)x->skipped_bytes - GUARD_BYTES,
                                    (ptrdiff_t)(x->skipped_bytes + x->n_bytes)};
        for (int side = 0; side < 2; side++) {
            uint8_t guard[GUARD_BYTES];
            device_download(t->gpu, guard, x->gpu + starts[side], GUARD_BYTES);
            await_gpu(t);
            bool gpu_is_clean = is_all(guard, GUARD_BYTES, POISON);
            twin_expect(t, gpu_is_clean && is_all(x->host + starts[side], GUARD_BYTES, POISON),
                        "the %s wrote %s a tensor or scratch of %zu bytes", gpu_is_clean ? "CPU" : "GPU",
                        side ? "after" : "before", x->n_bytes);
        }
    }
}

static void check_counters(twin *t)
{
    int32_t counters[N_OP_COUNTERS];
    device_download(t->gpu, counters, t->context.counters, sizeof counters);
    await_gpu(t);
    for (int32_t i = 0; i < N_OP_COUNTERS; i++)
        twin_expect(t, counters[i] == 0, "counter %d was left at %d", i, counters[i]);
}

static void run_on_gpu(twin *t)
{
    const kernel *k = t->kernel;
    const char *objection = k->unfit ? k->unfit(t->gpu_args, &t->context) : NULL;
    twin_expect(t, !objection, "%s is unfit: %s", k->name, objection);

    size_t counters_bytes = N_OP_COUNTERS * sizeof(int32_t);
    size_t scratch_bytes = k->scratch_bytes ? k->scratch_bytes(t->gpu_args, &t->context) : 0;
    t->context.scratch = gpu_tensor(t, scratch_bytes)->gpu;
    t->context.counters = (int32_t *)gpu_tensor(t, counters_bytes)->gpu;
    device_set_bytes(t->gpu, t->context.counters, 0, counters_bytes);
    send_tensors(t);
    await_gpu(t);

    k->run(t->gpu_args, &t->context);
    await_gpu(t);
}

static void run_on_cpu(twin *t, op_id op, const void *args)
{
    dispatcher *d = dispatcher_create(t->cpu, t->context.activations);
    error err;
    dispatcher_begin_planning(d);
    dispatcher_run(d, op, args);
    bool is_ready = dispatcher_end_planning(d, &err) && dispatcher_allocate(d, &err);
    if (is_ready)
        dispatcher_run(d, op, args);
    dispatcher_free(d);
    twin_expect(t, is_ready, "%s", err.message);
}

void twin_run(twin *t, op_id op, const char *kernel_name, const void *args, size_t args_bytes)
{
    INVARIANT(args_bytes <= sizeof t->gpu_args);
    t->kernel = find_gpu_kernel(t, op, kernel_name);
    if (t->bench->wants && !t->bench->wants(t->bench->user, t->kernel))
        skip_case(t, "its kernel is not wanted");
    memcpy(t->gpu_args, args, args_bytes);
    relocate(t, t->gpu_args, args_bytes);
    run_on_gpu(t);
    if (t->has_cpu_side)
        run_on_cpu(t, op, args);
    check_guards(t);
    check_counters(t);
}

size_t twin_scratch_bytes(const twin *t, const void *args)
{
    return t->kernel->scratch_bytes(args, &t->context);
}

void twin_set_work(twin *t, double n_bytes, double n_flops)
{
    t->n_bytes = n_bytes;
    t->n_flops = n_flops;
}
