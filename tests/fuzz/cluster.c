/* What glim reads from other hosts, ranks and servers. An input is a script of network.h, after a byte that
 * picks glim's side where there are two. */
#include "cluster/courier.h"
#include "cluster/muster.h"
#include "fuzz/network.h"
#include "fuzz/targets.h"

#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

static error err;

/* One part: a challenge of zeros. */
static const char CHALLENGE_ALONE[3 + CHALLENGE_BYTES] = {0, CHALLENGE_BYTES};

/* Runs a side that calls, or a side that is called with greetings like the first one's. */
static void converse(span input, void (*call)(void), void (*be_called)(void), span secret, buffer *greeting)
{
    if (greeting->length == 0) {
        network_begin((span){CHALLENGE_ALONE, sizeof CHALLENGE_ALONE}, span_of(""), secret);
        call();
        network_read_first(greeting);
        network_end();
    }
    if (input.length == 0)
        return;
    network_begin((span){input.data + 1, input.length - 1}, buffer_span(greeting), secret);
    (input.data[0] % 2 ? call : be_called)();
    network_end();
}

/* ---- Hosts that join ---- */

enum { N_RANKS = 4, N_ON_HOST = 2 };
static const muster_point POINT = {"", 0, N_RANKS, N_ON_HOST};

/* Returns how many were open. */
static int close_lines(const rank_lines *lines, int32_t n_ranks)
{
    int n_open = 0;
    for (int32_t rank = 0; rank < n_ranks; rank++)
        for (line_kind kind = 0; kind < N_LINES; kind++)
            n_open += close(lines[rank].sockets[kind]) == 0;
    return n_open;
}

static void join_leader(void)
{
    rank_lines lines;
    memset(&lines, -1, sizeof lines);
    muster_report(&POINT, N_ON_HOST, &lines, &err);
    close_lines(&lines, 1);
}

static void await_hosts(void)
{
    rank_lines lines[N_RANKS];
    memset(lines, -1, sizeof lines);
    bool have_all_come = muster_ranks(&POINT, lines, &err);
    int n_admitted = close_lines(lines, N_RANKS);
    INVARIANT(n_admitted <= network_count_signed());
    INVARIANT(!have_all_come || n_admitted == N_LINES * (N_RANKS - N_ON_HOST));
}

void fuzz_muster(span input)
{
    static buffer greeting;
    unsetenv("GLIM_CLUSTER_KEY");
    converse(input, join_leader, await_hosts, span_of(""), &greeting);
}

/* ---- A rank's lines, at the leader ---- */

static void check_notice(void *user, const rank_notice *notice)
{
    (void)user;
    INVARIANT(memchr(notice->cause, 0, sizeof notice->cause));
    INVARIANT(*(const uint8_t *)&notice->has_failed <= 1);
}

void fuzz_rank(span input)
{
    network_begin(input, span_of(""), span_of(""));
    rank_lines lines[2];
    memset(lines, -1, sizeof lines);
    lines[1].sockets[LINE_COMMANDS] = network_open_part();
    lines[1].sockets[LINE_PULSE] = network_open_part();
    if (lines[1].sockets[LINE_PULSE] < 0) {
        close_lines(&lines[1], 1);
        network_end();
        return;
    }
    cluster *c = cluster_create(LEADER, 2, lines);
    cluster_listen(c, check_notice, NULL);
    cluster_compare(c, "something", "", &err);
    buffer payload = {0};
    for (int32_t kind; cluster_receive(c, 1, &kind, &payload);)
        ;
    INVARIANT(!cluster_is_healthy(c, &err));
    buffer_free(&payload);
    cluster_close(c);
    network_end();
}

/* ---- Handovers ---- */

enum { N_PAGES = 2 };
static const consignment GOODS = {.ticket = {.id = 7, .token = "a secret", .n_sources = 2},
                                  .n_pages = N_PAGES};

static void count_notice(void *has_ended, const rank_notice *notice)
{
    (void)notice;
    sem_post(has_ended);
}

/* The rank has the middle two of four heads, and its memory ends with the last of what is moved. */
static void hand_over(bool gives)
{
    const head_share heads = {1, 2, 4};
    const layer_shape shapes[] = {{.kda_heads = 2, .kda_head_dim = 4, .kda_taps = 4, .heads = heads},
                                  {.latent_width = 4, .index_width = 4, .index_pool = 4},
                                  {.kv_width = 16, .heads = heads}};
    state_layout *layout = state_layout_create(DTYPE_F32, CACHE_AS_ACTIVATIONS, shapes, COUNT_OF(shapes));
    state_memory state = {layout, xcalloc(N_PAGES, (size_t)layout->page_bytes),
                          xcalloc(1, (size_t)layout->slot_bytes), N_PAGES, 1};
    sem_t has_ended;
    sem_init(&has_ended, 0, 0);
    rank_site site = {.ranks = cluster_create(LEADER, 1, NULL)};
    cluster_listen(site.ranks, count_notice, &has_ended);
    device *dev = device_open_spare_cpu();
    courier *c = courier_open(&(handover_options){gives, !gives, .lease_seconds = 60}, &site, DEVICE_CPU,
                              layout, N_PAGES, &err);
    INVARIANT(c);
    device_event *ready = device_event_create(dev);
    device_event_record(dev, ready);
    (gives ? courier_offer : courier_fetch)(c, &GOODS, (const int32_t[N_PAGES]){1, 0}, ready);
    INVARIANT(courier_start(c, &state, &(prefix_key){{0}}, &err));

    while (sem_wait(&has_ended) != 0) /* libFuzzer's timer interrupts it */
        ;
    courier_close(c);
    INVARIANT(sem_trywait(&has_ended) != 0);
    INVARIANT(network_count_bytes_sent() == 0 || network_count_signed() > 0);
    device_close(dev);
    cluster_close(site.ranks);
    sem_destroy(&has_ended);
    free(state.pages);
    free(state.slots);
    free(layout);
}

static void fetch_state(void)
{
    hand_over(false);
}

static void give_state(void)
{
    hand_over(true);
}

void fuzz_handover(span input)
{
    static buffer greeting;
    converse(input, fetch_state, give_state,
             (span){(const char *)GOODS.ticket.token, sizeof GOODS.ticket.token}, &greeting);
}
