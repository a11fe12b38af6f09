#include "cluster/links.h"

#include "base/log.h"
#include "ops/carver.h"
#include "ops/communicator.h"
#include "ops/inbox.h"
#include "ops/random.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* Beyond so many rows, sending all of them to every rank takes longer than NCCL does. */
enum { INBOX_ROWS = 64, N_CHECKS = 3, JOINING_SECONDS = 300, CHECKING_SECONDS = 60 };

typedef struct {
    pthread_t thread;
    int sockets[MAX_RANKS];
    int32_t n_ranks;
} relay;

struct links {
    rank_site site;
    device *dev;
    rank_links view;
    int32_t *is_abandoned;
    memory_handle inbox_handle;
    size_t inbox_bytes;
    relay *relays; /* on the leader, where it is a CPU */
    int32_t n_relays;
};

/* ---- Communicators ---- */

/* Ranks from `first`, `stride` apart. */
typedef struct {
    int32_t first, stride, count, own;
} rank_set;

static rank_set set_of(rank_place p, int32_t rank, line_kind line)
{
    int32_t index = rank % p.group_size, group = rank / p.group_size;
    if (line == LINE_GROUP_RELAY)
        return (rank_set){group * p.group_size, 1, p.group_size, index};
    return (rank_set){index, p.group_size, p.spreads_experts ? p.n_groups : 1, group};
}

static void report_failure(void *user, const char *cause)
{
    cluster_fail_for_want_of_a_cause(user, cause);
}

static void *serve_relay(void *argument)
{
    const relay *r = argument;
    relay_serve(r->sockets, r->n_ranks);
    return NULL;
}

/* Returns the leader's own end. */
static int start_relays(links *l, line_kind line)
{
    cluster *c = l->site.ranks;
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        die("cannot make a pair of sockets");
    for (int32_t rank = 0; rank < cluster_size(c); rank++) {
        rank_set set = set_of(l->site.place, rank, line);
        if (set.own != 0)
            continue;
        relay *r = &l->relays[l->n_relays++];
        for (int32_t member = rank; r->n_ranks < set.count; member += set.stride)
            r->sockets[r->n_ranks++] = member == LEADER ? pair[1] : dup(cluster_socket(c, member, line));
        if (pthread_create(&r->thread, NULL, serve_relay, r) != 0)
            die("cannot start a relay's thread");
    }
    return pair[0];
}

static bool join(links *l, line_kind line, communicator **joined, error *err)
{
    cluster *c = l->site.ranks;
    rank_set set = set_of(l->site.place, cluster_rank(c), line);
    communicator setup = {.rank = set.own, .n_ranks = set.count, .on_failure = report_failure, .user = c};
    device_kind kind = device_describe(l->dev)->kind;
    if (set.count == 1)
        return true;
    if (kind == DEVICE_CPU) {
        *joined = relay_join(setup, cluster_rank(c) == LEADER ? start_relays(l, line)
                                                              : dup(cluster_socket(c, LEADER, line)));
        return true;
    }
    nccl_id own = {{0}}, *ids = xcalloc((size_t)cluster_size(c), sizeof *ids);
    if ((set.own != 0 || nccl_make_id(kind, &own, err)) && cluster_share(c, &own, sizeof own, ids, err))
        *joined = nccl_join(kind, setup, ids[set.first], err);
    free(ids);
    return *joined != NULL;
}

static void abandon(void *user)
{
    links *l = user;
    __atomic_store_n(l->is_abandoned, 1, __ATOMIC_RELAXED);
    communicator *both[] = {l->view.in_group, l->view.across};
    for (size_t i = 0; i < COUNT_OF(both); i++)
        if (both[i])
            both[i]->abandon(both[i]);
}

/* ---- Inboxes ---- */

static void drop_inboxes(links *l)
{
    inbox_view *v = &l->view.inboxes;
    for (int32_t i = 0; i < v->n_ranks; i++)
        device_unshare(l->dev, v->inboxes[i], l->inbox_bytes, i == v->rank ? &l->inbox_handle : NULL);
    *v = (inbox_view){0};
}

typedef struct {
    bool is_ready;
    memory_handle handle;
    error cause;
} inbox_offer;

/* If any rank is not ready, none keeps its inboxes. */
static bool settle(links *l, const inbox_offer *own, inbox_offer *all, error *err)
{
    if (!cluster_share(l->site.ranks, own, sizeof *own, all, err))
        return false;
    for (int32_t rank = 0; rank < cluster_size(l->site.ranks) && l->view.inboxes.n_ranks > 0; rank++) {
        if (!all[rank].is_ready) {
            log_warning("the one-shot all-reduce is off, since rank %d %s", rank, all[rank].cause.message);
            drop_inboxes(l);
        }
    }
    return true;
}

static bool map_inboxes(links *l, int64_t row_bytes, error *err)
{
    rank_place p = l->site.place;
    inbox_view *v = &l->view.inboxes;
    *v = (inbox_view){
        {NULL}, p.index, p.group_size, (int32_t)(INBOX_ROWS * CEIL_DIV(row_bytes, 16)), l->is_abandoned};
    l->inbox_bytes = (size_t)inbox_bytes(v->n_ranks, v->n_vectors);
    inbox_offer own = {0}, *all = xcalloc((size_t)cluster_size(l->site.ranks), sizeof *all);
    uint8_t *inbox = v->inboxes[p.index] =
        device_alloc_shared(l->dev, l->inbox_bytes, &l->inbox_handle, &own.cause);
    device_set_bytes(l->dev, inbox, 0xFF, inbox ? l->inbox_bytes : 0);
    own.handle = l->inbox_handle, own.is_ready = inbox != NULL;
    bool ok = device_wait(l->dev, err) && settle(l, &own, all, err);
    for (int32_t i = 0; ok && own.is_ready && i < v->n_ranks; i++)
        if (i != p.index)
            own.is_ready = (v->inboxes[i] = device_map_shared(
                                l->dev, l->inbox_bytes, &all[p.group * p.group_size + i].handle, &own.cause));
    ok = ok && settle(l, &own, all, err);
    free(all);
    return ok;
}

/* Small whole numbers, whose sums are exact in any order. */
static void draw_terms(void *to, int32_t count, dtype type, uint64_t seed)
{
    for (int32_t i = 0; i < count; i++) {
        float term = (float)(random_bits(seed, (uint64_t)i) % 31) - 15;
        if (type == DTYPE_F32)
            ((float *)to)[i] = term;
        else
            ((bf16 *)to)[i] = bf16_from_float(term);
    }
}

/* Adds the ranks' terms to zeros in one shot, and holds that against the communicator's sum. */
static bool compare_sums(const links *l, dispatcher *ops, sum_mix_args args, sum_args plain, error *err)
{
    size_t n_bytes = (size_t)plain.width * (size_t)dtype_bytes(dispatcher_activations(ops));
    uint8_t *host = xcalloc(2, n_bytes);
    bool ok = true;
    for (uint64_t check = 0; ok && check < N_CHECKS; check++) {
        draw_terms(host, plain.width, dispatcher_activations(ops),
                   check * MAX_RANKS + (uint64_t)cluster_rank(l->site.ranks));
        device_upload(l->dev, plain.x, host, n_bytes);
        device_upload(l->dev, (void *)args.mix.residual.output, host, n_bytes);
        device_set_bytes(l->dev, args.mix.residual.streams, 0, n_bytes);
        op_sum(ops, &plain);
        op_sum_mix(ops, &args);
        device_download(l->dev, host, plain.x, n_bytes);
        device_download(l->dev, host + n_bytes, args.mix.residual.streams, n_bytes);
        ok = device_wait(l->dev, err) && cluster_is_healthy(l->site.ranks, err) &&
             (memcmp(host, host + n_bytes, n_bytes) == 0 ||
              fail(err, "the one-shot all-reduce gives wrong sums here; --disable-custom-all-reduce does "
                        "without it"));
    }
    free(host);
    return ok;
}

static bool check_inboxes(const links *l, int32_t width, dtype activations, error *err)
{
    const inbox_view *v = &l->view.inboxes;
    size_t stride = ROUND_UP((size_t)width * sizeof(float), CARVED_ALIGNMENT);
    uint8_t *rows = device_alloc(l->dev, 5 * stride, err);
    if (!rows)
        return false;
    device_set_bytes(l->dev, rows, 0, 5 * stride);
    sum_mix_args args = {{1,
                          {rows, .output = rows + stride, .n_streams = 1, .width = width},
                          rows + 2 * stride,
                          (const float *)(rows + 3 * stride),
                          .norm_eps = 1},
                         *v};
    sum_args plain = {1, width, {l->view.in_group, v->rank, v->n_ranks}, .x = rows + 4 * stride};
    dispatcher *ops = dispatcher_create(l->dev, activations);
    bool ok = true;
    if (dispatcher_fits(ops, OP_SUM_MIX, &args)) {
        dispatcher_begin_planning(ops);
        op_sum_mix(ops, &args);
        cluster_set_deadline(
            l->site.ranks, CHECKING_SECONDS,
            "the one-shot all-reduce hangs here; --disable-custom-all-reduce does without it");
        ok = dispatcher_end_planning(ops, err) && dispatcher_allocate(ops, err) &&
             compare_sums(l, ops, args, plain, err);
    }
    dispatcher_free(ops);
    device_free(l->dev, rows);
    return ok;
}

/* ---- Opening and closing ---- */

static bool connect_all(links *l, const model_config *config, dtype activations, error *err)
{
    l->is_abandoned = device_alloc_host(l->dev, sizeof *l->is_abandoned, err);
    if (!l->is_abandoned)
        return false;
    *l->is_abandoned = 0;
    cluster_set_deadline(l->site.ranks, JOINING_SECONDS,
                         "NCCL cannot connect the ranks; NCCL_DEBUG=WARN says more");
    if (!join(l, LINE_GROUP_RELAY, &l->view.in_group, err) ||
        !join(l, LINE_ACROSS_RELAY, &l->view.across, err))
        return false;
    cluster_on_failure(l->site.ranks, abandon, l);
    int32_t size = l->site.place.group_size;
    return !l->site.may_use_one_shot || size == 1 || size > MAX_INBOXES ||
           (map_inboxes(l, (int64_t)config->hidden_size * dtype_bytes(activations), err) &&
            check_inboxes(l, config->hidden_size, activations, err));
}

links *links_open(const rank_site *site, device *dev, const model_config *config, dtype activations,
                  error *err)
{
    links *l = xmalloc(sizeof *l);
    *l = (links){
        *site, dev,
        .relays = xcalloc((size_t)site->place.group_size + (size_t)site->place.n_groups, sizeof *l->relays)};
    if (connect_all(l, config, activations, err)) {
        cluster_set_deadline(site->ranks, 0, NULL);
        return l;
    }
    cluster_fail(site->ranks, err->message);
    links_close(l);
    return NULL;
}

void links_close(links *l)
{
    if (!l)
        return;
    cluster_on_failure(l->site.ranks, NULL, NULL);
    communicator_free(l->view.in_group);
    communicator_free(l->view.across);
    for (relay *r = l->relays; r < l->relays + l->n_relays; r++) {
        for (int32_t i = 0; i < r->n_ranks; i++)
            shutdown(r->sockets[i], SHUT_RDWR);
        pthread_join(r->thread, NULL);
        for (int32_t i = 0; i < r->n_ranks; i++)
            close(r->sockets[i]);
    }
    drop_inboxes(l);
    device_free_host(l->dev, l->is_abandoned);
    free(l->relays);
    free(l);
}

rank_links links_view(const links *l)
{
    return l ? l->view : (rank_links){0};
}
