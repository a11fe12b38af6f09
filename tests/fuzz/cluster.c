/* Fuzzes what glim reads from other hosts, ranks and servers. An input is a script as network.h describes it.
 * Where the protocol has two sides, a first byte picks the side that glim plays. */
#include "cluster/handshake_listener.h"
#include "cluster/kv_transfer/kv_connector.h"
#include "cluster/rendezvous.h"
#include "fuzz/network.h"
#include "fuzz/targets.h"

#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

static error err;

/* One part: a challenge of zeros. */
static const char CHALLENGE_ALONE[3 + CHALLENGE_BYTES] = {0, CHALLENGE_BYTES};

/* Runs the client or the server. The first call records the client's real hello, from which the server's
 * inputs are derived. */
static void run_either_side(span input, void (*connect_out)(void), void (*serve)(void), span secret,
                            buffer *hello)
{
    if (hello->length == 0) {
        network_begin((span){CHALLENGE_ALONE, sizeof CHALLENGE_ALONE}, span_of(""), secret);
        connect_out();
        network_read_first(hello);
        network_end();
    }
    if (input.length == 0)
        return;
    network_begin((span){input.data + 1, input.length - 1}, buffer_span(hello), secret);
    (input.data[0] % 2 ? connect_out : serve)();
    network_end();
}

/* ---- Hosts that join ---- */

enum { N_RANKS = 4, N_ON_HOST = 2 };
static const rendezvous_point POINT = {"", 0, N_RANKS, N_ON_HOST};

/* Returns how many were open. */
static int close_channels(const rank_channels *channels, int32_t n_ranks)
{
    int n_open = 0;
    for (int32_t rank = 0; rank < n_ranks; rank++)
        for (channel_kind kind = 0; kind < N_CHANNELS; kind++)
            n_open += close(channels[rank].sockets[kind]) == 0;
    return n_open;
}

static void join_leader(void)
{
    rank_channels channels;
    memset(&channels, -1, sizeof channels);
    rendezvous_join(&POINT, N_ON_HOST, &channels, &err);
    close_channels(&channels, 1);
}

static void await_hosts(void)
{
    rank_channels channels[N_RANKS];
    memset(channels, -1, sizeof channels);
    bool have_all_come = rendezvous_host(&POINT, channels, &err);
    int n_admitted = close_channels(channels, N_RANKS);
    INVARIANT(n_admitted <= network_count_signed());
    INVARIANT(!have_all_come || n_admitted == N_CHANNELS * (N_RANKS - N_ON_HOST));
}

void fuzz_rendezvous(span input)
{
    static buffer hello;
    unsetenv("GLIM_CLUSTER_KEY");
    run_either_side(input, join_leader, await_hosts, span_of(""), &hello);
}

/* ---- A follower's channels, as the leader reads them ---- */

static void check_result(void *user, const transfer_result *result)
{
    (void)user;
    INVARIANT(memchr(result->cause, 0, sizeof result->cause));
    INVARIANT(*(const uint8_t *)&result->has_failed <= 1);
}

void fuzz_rank(span input)
{
    network_begin(input, span_of(""), span_of(""));
    rank_channels channels[2];
    memset(channels, -1, sizeof channels);
    channels[1].sockets[CHANNEL_COMMANDS] = network_open_part();
    channels[1].sockets[CHANNEL_HEARTBEAT] = network_open_part();
    if (channels[1].sockets[CHANNEL_HEARTBEAT] < 0) {
        close_channels(&channels[1], 1);
        network_end();
        return;
    }
    cluster *c = cluster_create(LEADER, 2, channels);
    cluster_on_transfer_result(c, check_result, NULL);
    cluster_require_same(c, "something", "", &err);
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
static const kv_transfer TRANSFER = {.ticket = {.id = 7, .token = "a secret", .n_sources = 2},
                                     .n_pages = N_PAGES};

static void count_result(void *has_ended, const transfer_result *result)
{
    (void)result;
    sem_post(has_ended);
}

/* The rank has the middle two of four heads. Its memory ends with the last byte that is moved, so that the
 * sanitizer catches any overrun. */
static void hand_over(bool is_producer)
{
    const head_range heads = {1, 2, 4};
    const layer_shape shapes[] = {{.kda_heads = 2, .kda_head_dim = 4, .kda_taps = 4, .heads = heads},
                                  {.latent_width = 4, .index_width = 4, .index_pool = 4},
                                  {.kv_width = 16, .heads = heads}};
    state_layout *layout = state_layout_create(DTYPE_F32, CACHE_AS_ACTIVATIONS, shapes, COUNT_OF(shapes));
    state_memory state = {layout, xcalloc(N_PAGES, (size_t)layout->page_bytes),
                          xcalloc(1, (size_t)layout->slot_bytes), N_PAGES, 1};
    sem_t has_ended;
    sem_init(&has_ended, 0, 0);
    rank_context context = {.ranks = cluster_create(LEADER, 1, NULL)};
    cluster_on_transfer_result(context.ranks, count_result, &has_ended);
    device *dev = device_open_spare_cpu();
    kv_connector *c = kv_connector_open(&(handover_options){is_producer, !is_producer, .lease_seconds = 60},
                                        &context, DEVICE_CPU, layout, N_PAGES, &err);
    INVARIANT(c);
    device_event *ready = device_event_create(dev);
    device_event_record(dev, ready);
    network_serve_sessions();
    INVARIANT(kv_connector_start(c, &state, &(block_hash){{0}}, &err));
    (is_producer ? kv_connector_offer : kv_connector_fetch)(c, &TRANSFER, (const int32_t[N_PAGES]){1, 0},
                                                            ready);
    network_begin_accepting();

    while (sem_wait(&has_ended) != 0) /* libFuzzer's timer interrupts it */
        ;
    kv_connector_close(c);
    INVARIANT(sem_trywait(&has_ended) != 0);
    INVARIANT(network_count_bytes_sent() == 0 || network_count_signed() > 0);
    device_close(dev);
    cluster_close(context.ranks);
    sem_destroy(&has_ended);
    free(state.pages);
    free(state.slots);
    free(layout);
}

static void fetch_state(void)
{
    hand_over(false);
}

static void send_state(void)
{
    hand_over(true);
}

void fuzz_handover(span input)
{
    static buffer hello;
    run_either_side(input, fetch_state, send_state,
                    (span){(const char *)TRANSFER.ticket.token, sizeof TRANSFER.ticket.token}, &hello);
}
