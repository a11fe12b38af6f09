#include "base/shared_library.h"
#include "ops/nccl_library.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define DEFINE_CONSTANT(name, value) name = (value),
enum { FOR_EACH_NCCL_CONSTANT(DEFINE_CONSTANT) };
#define DEFINE_POINTER(result, name, ...) static result (*name)(__VA_ARGS__);
FOR_EACH_NCCL_FUNCTION(DEFINE_POINTER)

typedef struct {
    communicator base;
    void *handle;
    atomic_bool is_abandoned;
    pthread_mutex_t calling; /* held while collectives are being queued */
    pthread_t aborter;       /* exists once it is abandoned */
} nccl_communicator;

static bool open_library(device_kind kind, error *err)
{
#define ENTRY(result, name, ...) {#name, (void *)&(name)},
    static const library_function functions[] = {FOR_EACH_NCCL_FUNCTION(ENTRY){0}};
    static shared_library nccl = {.name = "NCCL", .files = {"libnccl.so.2"}, .functions = functions};
    static shared_library rccl = {.name = "RCCL", .files = {"librccl.so.1"}, .functions = functions};
    return shared_library_load(kind == DEVICE_ROCM ? &rccl : &nccl, err) ||
           error_prefix(err, "to use several GPUs");
}

/* Some of NCCL's descriptions end with advice to set NCCL_DEBUG. */
static bool check(int status, const char *action, error *err)
{
    if (status == ncclSuccess)
        return true;
    const char *description = ncclGetErrorString(status);
    return fail(err, "NCCL failed to %s: %s%s", action, description,
                strstr(description, "NCCL_DEBUG") ? "" : " (run with NCCL_DEBUG=WARN for details)");
}

/* ncclAlltoAll() takes only equal counts. Sends and receives in one group progress together, and may name the
 * rank itself. */
static int queue_all_to_all(const nccl_communicator *c, const collective *call, void *stream)
{
    int status = ncclSuccess;
    for (int32_t peer = 0; peer < c->base.n_ranks && status == ncclSuccess; peer++) {
        token_range sent = call->sent[peer];
        token_range received = call->received[peer];
        if (sent.count > 0)
            status = ncclSend((const uint8_t *)call->in + (size_t)sent.first * call->n_bytes,
                              (size_t)sent.count * call->n_bytes, ncclUint8, peer, c->handle, stream);
        if (received.count > 0 && status == ncclSuccess)
            status = ncclRecv((uint8_t *)call->out + (size_t)received.first * call->n_bytes,
                              (size_t)received.count * call->n_bytes, ncclUint8, peer, c->handle, stream);
    }
    return status;
}

static int queue(const nccl_communicator *c, const collective *call, void *stream)
{
    void *handle = c->handle;
    if (call->kind == COLLECTIVE_ALL_TO_ALL)
        return queue_all_to_all(c, call, stream);
    if (call->kind == COLLECTIVE_SEND_NEXT)
        return ncclSend(call->in, call->n_bytes, ncclUint8, c->base.rank + 1, handle, stream);
    if (call->kind == COLLECTIVE_RECEIVE_PREVIOUS)
        return ncclRecv(call->out, call->n_bytes, ncclUint8, c->base.rank - 1, handle, stream);
    size_t count = call->n_bytes / (size_t)dtype_bytes(call->type);
    int type = call->type == DTYPE_F32 ? ncclFloat32 : ncclBfloat16;
    if (call->kind == COLLECTIVE_ALL_GATHER)
        return ncclAllGather(call->in, call->out, call->n_bytes, ncclUint8, handle, stream);
    return (call->kind == COLLECTIVE_ALL_REDUCE ? ncclAllReduce : ncclReduceScatter)(
        call->in, call->out, count, type, ncclSum, handle, stream);
}

static int queue_group(const nccl_communicator *c, const collective *calls, int32_t n_calls, void *stream)
{
    int status = ncclGroupStart();
    for (int32_t i = 0; i < n_calls && status == ncclSuccess; i++)
        status = queue(c, &calls[i], stream);
    int ending = ncclGroupEnd();
    return status == ncclSuccess ? ending : status;
}

static void run(communicator *base, const collective *calls, int32_t n_calls, void *stream)
{
    nccl_communicator *c = (nccl_communicator *)base;
    pthread_mutex_lock(&c->calling);
    int status = c->is_abandoned ? ncclSuccess : queue_group(c, calls, n_calls, stream);
    pthread_mutex_unlock(&c->calling);
    error err;
    if (!check(status, "run a collective", &err))
        base->on_failure(base->user, err.message);
}

/* ncclCommAbort() frees the communicator, so a call that is using it gets time to return. One that does not
 * is waiting for another rank, and only the abort can end it. */
static void *abort_communicator(void *argument)
{
    enum { SECONDS_FOR_A_CALL = 2 };
    nccl_communicator *c = argument;
    struct timespec deadline = {.tv_sec = time(NULL) + SECONDS_FOR_A_CALL};
    if (pthread_mutex_timedlock(&c->calling, &deadline) == 0)
        pthread_mutex_unlock(&c->calling);
    ncclCommAbort(c->handle);
    return NULL;
}

/* ncclCommAbort() stops the communicator's kernels at once, but returns only when every CUDA graph that has
 * captured one of its collectives is destroyed. The caller may own those graphs, or have other communicators
 * to abandon before their owner can go on, so the abort gets a thread of its own. */
static void abandon(communicator *base)
{
    nccl_communicator *c = (nccl_communicator *)base;
    if (!atomic_exchange(&c->is_abandoned, true) &&
        pthread_create(&c->aborter, NULL, abort_communicator, c) != 0)
        die("cannot start a thread to close an NCCL communicator");
}

static void release(communicator *base)
{
    nccl_communicator *c = (nccl_communicator *)base;
    pthread_join(c->aborter, NULL);
    pthread_mutex_destroy(&c->calling);
}

bool nccl_make_id(device_kind kind, nccl_id *id, error *err)
{
    return open_library(kind, err) && check(ncclGetUniqueId(id), "start a group", err);
}

communicator *nccl_join(device_kind kind, communicator setup, nccl_id id, error *err)
{
    void *handle = NULL;
    if (!open_library(kind, err) ||
        !check(ncclCommInitRank(&handle, setup.n_ranks, id, setup.rank), "join a group", err))
        return NULL;
    nccl_communicator *c = xcalloc(1, sizeof *c);
    c->base = setup;
    c->base.run = run;
    c->base.abandon = abandon;
    c->base.release = release;
    pthread_mutex_init(&c->calling, NULL);
    c->handle = handle;
    return &c->base;
}

void communicator_free(communicator *c)
{
    if (c)
        c->abandon(c);
    if (c && c->release)
        c->release(c);
    free(c);
}
