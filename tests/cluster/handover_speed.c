/* usage: handover_speed cpu|cuda
 * Times the handover of a Flash prompt of 32,768 tokens between two processes, and one plain UCX message of
 * as many bytes between the same two. UCX_TLS chooses the transports. Over TCP, GPU memory needs large
 * segments, such as 2M for UCX_TCP_TX_SEG_SIZE and UCX_TCP_RX_SEG_SIZE. */
#include "cli/bench_workloads.h"
#include "cluster/courier.h"
#include "model/forward.h"

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { N_PAGES = 32768 / PAGE_TOKENS, N_RUNS = 5 };

typedef struct {
    bool gives;
    int line; /* to the other process */
    device *dev;
    courier *courier;
    sem_t has_ended;
    ucx_port *port;
    void *plain;
    size_t n_bytes;
} side;

static error failure;

static void need(bool ok)
{
    if (!ok)
        die("%s", failure.message);
}

static void take_notice(void *user, const rank_notice *notice)
{
    if (notice->has_failed)
        die("%s", notice->cause);
    sem_post(&((side *)user)->has_ended);
}

/* Returns once both have come, with the giver's bytes on both sides. */
static void meet(const side *s, void *bytes, size_t n_bytes)
{
    char mark = 0;
    need(s->gives ? socket_receive(s->line, &mark, 1) && socket_send(s->line, bytes, n_bytes)
                  : socket_send(s->line, &mark, 1) && socket_receive(s->line, bytes, n_bytes));
}

static double time_handover(side *s)
{
    consignment goods = {.ticket.n_sources = 1, .n_pages = N_PAGES};
    int32_t pages[N_PAGES];
    for (int32_t i = 0; i < N_PAGES; i++)
        pages[i] = i * (s->gives ? 37 : 101) % N_PAGES;
    device_event *ready = device_event_create(s->dev);
    device_event_record(s->dev, ready);
    if (s->gives) {
        goods.ticket.sources[0] = courier_address(s->courier);
        courier_offer(s->courier, &goods, pages, ready);
    }
    meet(s, &goods, sizeof goods);
    double start = monotonic_seconds();
    if (!s->gives)
        courier_fetch(s->courier, &goods, pages, ready);
    sem_wait(&s->has_ended);
    return monotonic_seconds() - start;
}

static double time_plain(const side *s)
{
    meet(s, &(char){0}, 1);
    double start = monotonic_seconds();
    ucx_request request =
        s->gives ? ucx_send(s->port, s->plain, s->n_bytes, 1) : ucx_receive(s->port, s->plain, s->n_bytes, 1);
    need(ucx_wait(s->port, &request, s->line, 30, &failure));
    double seconds = monotonic_seconds() - start;
    need(s->gives ? ucx_tend(s->port, s->line, 30) && socket_receive(s->line, &(char){0}, 1)
                  : socket_send(s->line, "", 1));
    return seconds;
}

static void connect_plainly(side *s)
{
    ucx *library = ucx_open(true, &failure);
    need(library && (s->port = ucx_port_open(library, &failure)));
    char address[16 << 10];
    span own = ucx_address(s->port);
    if (!s->gives)
        need(socket_send(s->line, &own.length, sizeof own.length) &&
             socket_send(s->line, own.data, own.length));
    else
        need(socket_receive(s->line, &own.length, sizeof own.length) &&
             socket_receive(s->line, address, own.length) &&
             ucx_connect(s->port, (span){address, own.length}, &failure));
}

static uint8_t *filled(device *dev, size_t n_bytes)
{
    uint8_t *memory = device_alloc(dev, n_bytes, &failure);
    need(memory);
    device_set_bytes(dev, memory, 0x5A, n_bytes);
    need(device_wait(dev, &failure));
    return memory;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    int line[2];
    INVARIANT(argc == 2 && socketpair(AF_UNIX, SOCK_STREAM, 0, line) == 0);
    side s = {.gives = fork() == 0};
    s.line = line[s.gives];
    close(line[!s.gives]);
    sem_init(&s.has_ended, 0, 0);
    device_kind kind = strcmp(argv[1], "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA;
    model_config config;
    need(config_parse(&config, span_of(workload_find("deep", &failure)->model->config_json), &failure) &&
         (s.dev = device_open(kind, &failure)));
    const state_layout *layout = model_state_layout(&config, DTYPE_BF16);
    state_memory state = {layout, filled(s.dev, (size_t)(N_PAGES * layout->page_bytes)),
                          filled(s.dev, (size_t)layout->slot_bytes), N_PAGES, 1};
    s.n_bytes = (size_t)parcel_bytes(&(parcel){&state, layout_heads(layout), .n_pages = N_PAGES});
    s.plain = filled(s.dev, s.n_bytes);

    rank_site site = {.ranks = cluster_create(LEADER, 1, NULL)};
    handover_options options = {s.gives, !s.gives, .address = {"127.0.0.1", 0}, .lease_seconds = 60};
    cluster_listen(site.ranks, take_notice, &s);
    need((s.courier = courier_open(&options, &site, kind, layout, N_PAGES, &failure)) &&
         courier_start(s.courier, &state, &(prefix_key){{0}}, &failure));
    connect_plainly(&s);

    double ours[N_RUNS], plain[N_RUNS];
    for (int run = -3; run < N_RUNS; run++) /* the first connect each pair of porters */
        ours[MAX(run, 0)] = time_handover(&s), plain[MAX(run, 0)] = run >= -1 ? time_plain(&s) : 0;
    qsort(ours, N_RUNS, sizeof *ours, compare);
    qsort(plain, N_RUNS, sizeof *plain, compare);
    if (!s.gives)
        printf("%.0f MB: handed over in %.1f ms, and plainly in %.1f ms: %.0f%%\n", (double)s.n_bytes / 1e6,
               1e3 * ours[N_RUNS / 2], 1e3 * plain[N_RUNS / 2], 100 * plain[N_RUNS / 2] / ours[N_RUNS / 2]);
    fflush(stdout);
    wait(NULL);
    _exit(EXIT_SUCCESS);
}
