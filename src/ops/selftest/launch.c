/* Runs one operation on the GPU and on the CPU. */
#include "ops/backend.h"
#include "ops/dispatch.h"
#include "ops/selftest/internal.h"

static bool runs_here(const selftest_context *t, const char *name)
{
    const device_info *gpu = t->context.device;
    if (strncmp(name, "hopper/", strlen("hopper/")) != 0)
        return true;
    return strstr(name, "wgmma") ? gpu->capabilities.has_wgmma : gpu->capabilities.has_mma_sync;
}

const char *selftest_each(selftest_context *t, const char *const *names, int32_t n_names)
{
    const char *chosen = names[0];
    int32_t n_variants = 0;
    for (int32_t i = 0; i < n_names; i++)
        if (runs_here(t, names[i]) && n_variants++ == t->variant)
            chosen = names[i];
    t->result.n_variants = n_variants;
    return chosen;
}

const kernel *find_gpu_kernel(selftest_context *t, op_id op, const char *name)
{
    if (!runs_here(t, name))
        skip_case(t, "for other GPUs");
    const kernel *const *k = t->gpu->backend->kernels;
    while (*k && ((*k)->op != op || strcmp((*k)->name, name) != 0))
        k++;
    selftest_expect(t, *k, "%s has no kernel named %s", op_name(op), name);
    return *k;
}

/* Translates every aligned word that points into a CPU tensor to the GPU's address of the same value. This is
 * safe because counts and seeds do not look like addresses. */
static void relocate(const selftest_context *t, uint8_t *bytes, size_t n_bytes)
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

static void send_tensors(selftest_context *t)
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

void selftest_resend(selftest_context *t, const void *values)
{
    tensor *x = find_tensor(t, values);
    INVARIANT(x);
    x->is_sent = false;
}

static bool is_all(const uint8_t *bytes, size_t n_bytes, uint8_t value)
{
    return bytes[0] == value && memcmp(bytes, bytes + 1, n_bytes - 1) == 0;
}

static void check_guards(selftest_context *t)
{
    for (const tensor *x = t->tensors; x; x = x->next) {
        const ptrdiff_t starts[] = {(ptrdiff_t)x->skipped_bytes - GUARD_BYTES,
                                    (ptrdiff_t)(x->skipped_bytes + x->n_bytes)};
        for (int side = 0; side < 2; side++) {
            uint8_t guard[GUARD_BYTES];
            device_download(t->gpu, guard, x->gpu + starts[side], GUARD_BYTES);
            await_gpu(t);
            bool gpu_is_clean = is_all(guard, GUARD_BYTES, POISON);
            selftest_expect(t, gpu_is_clean && is_all(x->host + starts[side], GUARD_BYTES, POISON),
                            "the %s wrote %s a tensor or scratch of %zu bytes", gpu_is_clean ? "CPU" : "GPU",
                            side ? "after" : "before", x->n_bytes);
        }
    }
}

static void check_counters(selftest_context *t)
{
    int32_t counters[N_OP_COUNTERS];
    device_download(t->gpu, counters, t->context.counters, sizeof counters);
    await_gpu(t);
    for (int32_t i = 0; i < N_OP_COUNTERS; i++)
        selftest_expect(t, counters[i] == 0, "counter %d was left at %d", i, counters[i]);
}

/* Cases are written for Hopper. One that a kernel would take there, but not here, is no failure. */
static bool needs_more_capabilities(const selftest_context *t)
{
    error unused;
    device_info hopper = *t->context.device;
    hopper.capabilities = gpu_architecture_find(span_of("sm_90"), &unused)->capabilities;
    op_context context = t->context;
    context.device = &hopper;
    return !t->kernel->unsupported_reason(t->gpu_args, &context);
}

static void run_on_gpu(selftest_context *t)
{
    const kernel *k = t->kernel;
    const char *rejection_reason =
        k->unsupported_reason ? k->unsupported_reason(t->gpu_args, &t->context) : NULL;
    if (rejection_reason && needs_more_capabilities(t))
        skip_case(t, rejection_reason);
    selftest_expect(t, !rejection_reason, "%s does not support this case: %s", k->name, rejection_reason);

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

static void run_on_cpu(selftest_context *t, op_id op, const void *args)
{
    dispatcher *d = dispatcher_create(t->cpu, t->context.activations);
    error err;
    selftest_expect(t, dispatcher_force(d, "cpu/reference", &err), "%s", err.message);
    dispatcher_begin_planning(d);
    dispatcher_run(d, op, args);
    bool is_ready = dispatcher_end_planning(d, &err) && dispatcher_allocate(d, &err);
    if (is_ready)
        dispatcher_run(d, op, args);
    dispatcher_free(d);
    selftest_expect(t, is_ready, "%s", err.message);
}

void selftest_run(selftest_context *t, op_id op, const char *kernel_name, const void *args, size_t args_bytes)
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

size_t selftest_scratch_bytes(const selftest_context *t, const void *args)
{
    return t->kernel->scratch_bytes(args, &t->context);
}

void selftest_set_role(selftest_context *t, token_role role)
{
    t->context.role = role;
}

void selftest_set_work(selftest_context *t, double n_bytes, double n_flops)
{
    t->n_bytes = n_bytes;
    t->n_flops = n_flops;
}
