/* usage: handover_speed cpu|cuda
 *
 * Times the handover of a Flash prompt of 32,768 tokens between two processes. As a baseline, it times one
 * plain message of as many bytes between the same two. UCX_TLS chooses UCX's transports. With UCX_TLS=tcp,
 * both go over a TCP socket instead, and the plain message is from host memory to host memory. */
#include "cli/bench/workloads.h"
#include "cluster/kv_transfer/kv_connector.h"
#include "cluster/kv_transfer/ucx.h"
#include "model/model.h"
#include "state/kv_pack.h"

#include <poll.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { N_PAGES = 32768 / PAGE_TOKENS, N_RUNS = 5 };

typedef struct {
    bool is_producer;
    int socket; /* to the other process */
    device *dev;
    kv_connector *kv_connector;
    sem_t has_ended;
    ucx_worker *worker;
    void *plain;
    size_t n_bytes;
} side;

static error failure;

static void need(bool ok)
{
    if (!ok)
        die("%s", failure.message);
}

static void on_result(void *user, const transfer_result *result)
{
    if (result->has_failed)
        die("%s", result->cause);
    sem_post(&((side *)user)->has_ended);
}

/* A barrier for the two processes, which also copies the producer's bytes to the consumer. */
static void meet(const side *s, void *bytes, size_t n_bytes)
{
    char mark = 0;
    need(s->is_producer ? socket_receive(s->socket, &mark, 1) && socket_send(s->socket, bytes, n_bytes)
                        : socket_send(s->socket, &mark, 1) && socket_receive(s->socket, bytes, n_bytes));
}

static double time_handover(side *s)
{
    kv_transfer transfer = {.ticket.n_sources = 1, .n_pages = N_PAGES};
    int32_t pages[N_PAGES];
    for (int32_t i = 0; i < N_PAGES; i++)
        pages[i] = i * (s->is_producer ? 37 : 101) % N_PAGES;
    device_event *ready = device_event_create(s->dev);
    device_event_record(s->dev, ready);
    if (s->is_producer) {
        transfer.ticket.sources[0] = kv_connector_address(s->kv_connector);
        kv_connector_offer(s->kv_connector, &transfer, pages, ready);
    }
    meet(s, &transfer, sizeof transfer);
    double start = monotonic_seconds();
    if (!s->is_producer)
        kv_connector_fetch(s->kv_connector, &transfer, pages, ready);
    sem_wait(&s->has_ended);
    return monotonic_seconds() - start;
}

static double time_plain(const side *s)
{
    meet(s, &(char){0}, 1);
    double start = monotonic_seconds();
    if (!s->worker) {
        need(s->is_producer ? socket_send(s->socket, s->plain, s->n_bytes)
                            : socket_receive(s->socket, s->plain, s->n_bytes));
        return monotonic_seconds() - start;
    }
    ucx_request request = s->is_producer ? ucx_send(s->worker, s->plain, s->n_bytes, 1)
                                         : ucx_receive(s->worker, s->plain, s->n_bytes, 1);
    need(ucx_wait(s->worker, &request, s->socket, 30, &failure));
    double seconds = monotonic_seconds() - start;
    need(s->is_producer ? ucx_progress_until_readable(s->worker, s->socket, 30) &&
                              socket_receive(s->socket, &(char){0}, 1)
                        : socket_send(s->socket, "", 1));
    return seconds;
}

static uint8_t *filled(device *dev, size_t n_bytes)
{
    uint8_t *memory = device_alloc(dev, n_bytes, &failure);
    need(memory);
    device_set_bytes(dev, memory, 0x5A, n_bytes);
    need(device_wait(dev, &failure));
    return memory;
}

static void connect_plainly(side *s)
{
    ucx *library = ucx_open(true, &failure);
    s->plain = library ? filled(s->dev, s->n_bytes) : memset(xmalloc(s->n_bytes), 0x5A, s->n_bytes);
    if (!library)
        return;
    need((s->worker = ucx_worker_open(library, &failure)));
    char address[16 << 10];
    span own = ucx_address(s->worker);
    span theirs = {.data = address};
    need(socket_send(s->socket, &own.length, sizeof own.length) &&
         socket_send(s->socket, own.data, own.length) &&
         socket_receive(s->socket, &theirs.length, sizeof theirs.length) &&
         socket_receive(s->socket, address, theirs.length) && ucx_connect(s->worker, theirs, &failure));
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    INVARIANT(argc == 2);
    int listener = socket_listen("127.0.0.1", 0, &failure);
    need(listener >= 0);
    int consumer_end = socket_connect("127.0.0.1", socket_own_address(listener).port, 0, &failure);
    need(consumer_end >= 0 && poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, -1) == 1);
    int ends[2] = {consumer_end, accept(listener, NULL, NULL)};
    side s = {.is_producer = fork() == 0};
    s.socket = ends[s.is_producer];
    close(ends[!s.is_producer]);
    sem_init(&s.has_ended, 0, 0);
    device_kind kind = strcmp(argv[1], "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA;
    model_config config;
    need(config_parse(&config, span_of(workload_find("deep", &failure)->model->config_json), &failure) &&
         (s.dev = device_open(kind, &failure)));
    const state_layout *layout = model_state_layout(&config, DTYPE_BF16);
    state_memory state = {layout, filled(s.dev, (size_t)(N_PAGES * layout->page_bytes)),
                          filled(s.dev, (size_t)layout->slot_bytes), N_PAGES, 1};
    s.n_bytes = (size_t)kv_pack_bytes(&(kv_pack){&state, state_layout_heads(layout), .n_pages = N_PAGES});

    rank_context context = {.ranks = cluster_create(LEADER, 1, NULL)};
    handover_options options = {s.is_producer, !s.is_producer, .address = {"127.0.0.1", 0},
                                .lease_seconds = 60};
    cluster_on_transfer_result(context.ranks, on_result, &s);
    need((s.kv_connector = kv_connector_open(&options, &context, kind, layout, N_PAGES, &failure)) &&
         kv_connector_start(s.kv_connector, &state, &(block_hash){{0}}, &failure));
    connect_plainly(&s);

    double ours[N_RUNS], plain[N_RUNS];
    for (int run = -3; run < N_RUNS; run++) /* the first runs only warm up */
        ours[MAX(run, 0)] = time_handover(&s), plain[MAX(run, 0)] = run >= -1 ? time_plain(&s) : 0;
    qsort(ours, N_RUNS, sizeof *ours, compare);
    qsort(plain, N_RUNS, sizeof *plain, compare);
    if (!s.is_producer)
        printf("%.0f MB: handed over in %.1f ms, and plainly in %.1f ms: %.0f%%\n", (double)s.n_bytes / 1e6,
               1e3 * ours[N_RUNS / 2], 1e3 * plain[N_RUNS / 2], 100 * plain[N_RUNS / 2] / ours[N_RUNS / 2]);
    fflush(stdout);
    wait(NULL);
    _exit(EXIT_SUCCESS);
}
