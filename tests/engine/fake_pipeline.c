#include "fake_pipeline.h"

#include "engine/worker/executor.h"
#include "fake_gpu.h"
#include "ops/communicator.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { MAX_STAGES = 4, MAX_MESSAGES = 64 };

/* What one stage has sent, and the next has not received. */
typedef struct {
    struct {
        void *bytes;
        size_t n_bytes;
        device_event *sent;
    } messages[MAX_MESSAGES];
    uint64_t n_sent, n_received;
    sem_t n_waiting;
} stage_link;

typedef struct {
    fake_pipeline *pipeline;
    deployment where;
    pthread_t thread;
} stage;

struct fake_pipeline {
    glim_options options;
    int32_t n_stages;
    stage stages[MAX_STAGES];
    stage_link links[MAX_STAGES]; /* by sender */
};

static fake_pipeline *current;

/* ---- In place of NCCL ---- */

static void send_next(stage_link *link, const collective *call, device *gpu)
{
    __auto_type message = &link->messages[link->n_sent++ % MAX_MESSAGES];
    INVARIANT(!message->bytes);
    message->bytes = xmalloc(call->n_bytes);
    message->n_bytes = call->n_bytes;
    message->sent = device_event_create(gpu);
    fake_gpu_queue_copy(gpu, message->bytes, call->in, call->n_bytes);
    device_event_record(gpu, message->sent);
    sem_post(&link->n_waiting);
}

static void receive_previous(stage_link *link, const collective *call, device *gpu)
{
    error err;
    while (sem_wait(&link->n_waiting) != 0)
        ;
    __auto_type message = &link->messages[link->n_received++ % MAX_MESSAGES];
    INVARIANT(message->n_bytes == call->n_bytes && device_event_wait(gpu, message->sent, &err));
    device_upload(gpu, call->out, message->bytes, call->n_bytes);
    device_event_free(gpu, message->sent);
    free(message->bytes);
    message->bytes = NULL;
}

/* A fake GPU's stream is the device itself. */
static void run_calls(communicator *c, const collective *calls, int32_t n_calls, void *stream)
{
    for (const collective *call = calls; call < calls + n_calls; call++) {
        INVARIANT(call->kind == COLLECTIVE_SEND_NEXT || call->kind == COLLECTIVE_RECEIVE_PREVIOUS);
        if (call->kind == COLLECTIVE_SEND_NEXT)
            send_next(&current->links[c->rank], call, stream);
        else
            receive_previous(&current->links[c->rank - 1], call, stream);
    }
}

static void abandon(communicator *c)
{
    (void)c;
}

bool fake_make_id(device_kind kind, nccl_id *id, error *err) __asm__("__wrap_nccl_make_id");
communicator *fake_join(device_kind kind, communicator setup, nccl_id id,
                        error *err) __asm__("__wrap_nccl_join");

bool fake_make_id(device_kind kind, nccl_id *id, error *err)
{
    (void)kind, (void)id, (void)err;
    return true;
}

communicator *fake_join(device_kind kind, communicator setup, nccl_id id, error *err)
{
    (void)kind, (void)id, (void)err;
    setup.run = run_calls;
    setup.abandon = abandon;
    return memcpy(xmalloc(sizeof setup), &setup, sizeof setup);
}

/* ---- The stages ---- */

static void *run_stage(void *argument)
{
    stage *s = argument;
    device *gpu = fake_gpu_open((size_t)1 << 30);
    worker *w = xcalloc(1, sizeof *w);
    error err;
    INVARIANT(worker_load(w, gpu, &s->pipeline->options, &s->where, &err));
    executor_follow(w);
    worker_unload(w);
    free(w);
    device_close(gpu);
    cluster_close(s->where.site.ranks);
    return NULL;
}

fake_pipeline *fake_pipeline_start(int32_t n_stages, const glim_options *options, rank_context *first_stage)
{
    INVARIANT(!current && n_stages <= MAX_STAGES);
    fake_pipeline *p = current = xcalloc(1, sizeof *p);
    p->options = *options;
    p->n_stages = n_stages;
    rank_channels to_followers[MAX_STAGES] = {0};
    for (int32_t rank = n_stages - 1; rank >= 0; rank--) {
        rank_channels to_leader;
        for (int kind = 0; rank != LEADER && kind < N_CHANNELS; kind++) {
            int pair[2];
            INVARIANT(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
            to_followers[rank].sockets[kind] = pair[0];
            to_leader.sockets[kind] = pair[1];
        }
        sem_init(&p->links[rank].n_waiting, 0, 0);
        stage *s = &p->stages[rank];
        s->pipeline = p;
        s->where.site = (rank_context){
            .ranks = cluster_create(rank, n_stages, rank == LEADER ? to_followers : &to_leader),
            .place = {.tp_size = 1, .pp_size = n_stages, .dp_size = 1, .pp_rank = rank},
            .n_on_host = n_stages};
    }
    for (stage *s = p->stages + 1; s < p->stages + n_stages; s++)
        INVARIANT(pthread_create(&s->thread, NULL, run_stage, s) == 0);
    *first_stage = p->stages[LEADER].where.site;
    return p;
}

void fake_pipeline_free(fake_pipeline *p)
{
    if (!p)
        return;
    cluster_close(p->stages[LEADER].where.site.ranks);
    for (const stage *s = p->stages + 1; s < p->stages + p->n_stages; s++)
        pthread_join(s->thread, NULL);
    for (stage_link *link = p->links; link < p->links + p->n_stages; link++) {
        INVARIANT(link->n_received == link->n_sent);
        sem_destroy(&link->n_waiting);
    }
    free(p);
    current = NULL;
}
