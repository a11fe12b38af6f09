#include "cluster/communicators.h"

#include "cluster/link_check.h"
#include "cluster/one_shot.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { JOINING_SECONDS = 300, ONE_SHOT_TRIAL_SECONDS = 30 };
/* Each half of an overlapped step reads every expert. In a smaller step, that could take longer than the
 * all-reduces that it hides. */
enum { SLOW_LINK_OVERLAP_TOKENS = 4096 };

_Static_assert((int)MAX_RANKS <= MAX_GROUP_RANKS, "one communicator may have every rank");

/* A thread of the leader that runs the collectives of one communicator of CPU ranks, or that joins two
 * consecutive stages of a pipeline. */
typedef struct {
    pthread_t thread;
    int sockets[MAX_RANKS];
    int32_t n_ranks;
} relay;

struct communicators {
    rank_context context;
    device *dev;
    rank_comms view;
    int32_t *is_abandoned; /* in pinned memory, where a kernel that spins for another rank can see it */
    one_shot one_shot;
    buffer report;
    relay **relays; /* only on the leader, and only on the CPU */
    int32_t n_relays;
};

/* ---- Communicators ---- */

/* The `count` ranks of a communicator start at `first` and are `stride` apart. `own` is one rank's index in
 * it. */
typedef struct {
    int32_t first, stride, count, own;
} rank_set;

static rank_set communicator_ranks(parallel_config p, int32_t rank, channel_kind channel)
{
    int32_t stride = 1, count = p.tp_size;
    if (channel == CHANNEL_PP_COLLECTIVES) {
        stride = p.tp_size;
        count = MAX(p.pp_size, 1);
    } else if (channel == CHANNEL_DP_COLLECTIVES) {
        stride = parallel_replica_size(&p);
        count = p.expert_parallel ? p.dp_size : 1;
    }
    int32_t own = rank / stride % count;
    return (rank_set){.first = rank - own * stride, .stride = stride, .count = count, .own = own};
}

/* Where the communicator that uses a channel is kept. */
static communicator **communicator_of(communicators *comms, channel_kind channel)
{
    communicator **all[N_CHANNELS] = {[CHANNEL_TP_COLLECTIVES] = &comms->view.tp,
                                      [CHANNEL_PP_COLLECTIVES] = &comms->view.pp,
                                      [CHANNEL_DP_COLLECTIVES] = &comms->view.dp};
    return all[channel];
}

static void report_failure(void *user, const char *cause)
{
    cluster_fail_unless_explained(user, cause);
}

static void *serve_relay(void *argument)
{
    const relay *r = argument;
    cpu_collectives_serve(r->sockets, r->n_ranks);
    return NULL;
}

static void *serve_pipeline_relay(void *argument)
{
    const relay *r = argument;
    cpu_collectives_forward(r->sockets[0], r->sockets[1]);
    return NULL;
}

/* Starts the relays of all communicators on this channel, and returns the leader's socket to its own. */
static int start_relays(communicators *comms, channel_kind channel)
{
    cluster *c = comms->context.ranks;
    bool is_pipeline = channel == CHANNEL_PP_COLLECTIVES;
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        die("cannot make a pair of sockets");
    for (int32_t rank = 0; rank < cluster_size(c); rank++) {
        rank_set set = communicator_ranks(comms->context.place, rank, channel);
        if (is_pipeline ? set.own == set.count - 1 : set.own != 0)
            continue;
        comms->relays = xrealloc(comms->relays, (size_t)comms->n_relays + 1, sizeof(relay *));
        relay *r = comms->relays[comms->n_relays++] = xcalloc(1, sizeof *r);
        for (int32_t member = rank; r->n_ranks < (is_pipeline ? 2 : set.count); member += set.stride)
            r->sockets[r->n_ranks++] = member == LEADER ? pair[1] : dup(cluster_socket(c, member, channel));
        if (pthread_create(&r->thread, NULL, is_pipeline ? serve_pipeline_relay : serve_relay, r) != 0)
            die("cannot start a relay's thread");
    }
    return pair[0];
}

static bool join(communicators *comms, channel_kind channel, error *err)
{
    communicator **joined = communicator_of(comms, channel);
    cluster *c = comms->context.ranks;
    rank_set set = communicator_ranks(comms->context.place, cluster_rank(c), channel);
    communicator setup = {.rank = set.own, .n_ranks = set.count, .on_failure = report_failure, .user = c};
    device_kind kind = device_describe(comms->dev)->kind;
    if (set.count == 1)
        return true;
    if (kind == DEVICE_CPU) {
        *joined =
            cpu_collectives_join(setup, cluster_rank(c) == LEADER ? start_relays(comms, channel)
                                                                  : dup(cluster_socket(c, LEADER, channel)));
        return true;
    }
    nccl_id own = {{0}}, *ids = xcalloc((size_t)cluster_size(c), sizeof *ids);
    if ((set.own != 0 || nccl_make_id(kind, &own, err)) && cluster_all_gather(c, &own, sizeof own, ids, err))
        *joined = nccl_join(kind, setup, ids[set.first], err);
    free(ids);
    return *joined != NULL;
}

static void abort_collectives(void *user)
{
    communicators *comms = user;
    __atomic_store_n(comms->is_abandoned, 1, __ATOMIC_RELAXED);
    for (channel_kind channel = CHANNEL_TP_COLLECTIVES; channel < N_CHANNELS; channel++) {
        communicator *c = *communicator_of(comms, channel);
        if (c)
            c->abandon(c);
    }
}

/* ---- Opening and closing ---- */

static bool check_links(communicators *comms, error *err)
{
    const checked_link links[] = {{.name = "-tp", .comm = comms->view.tp},
                                  {.name = "-pp", .comm = comms->view.pp, .is_pipeline = true},
                                  {.name = "-ep", .comm = comms->view.dp}};
    for (size_t i = 0; i < COUNT_OF(links); i++)
        if (links[i].comm && !link_check(links[i], &comms->context, comms->dev, &comms->report, err))
            return false;
    return true;
}

static bool open_one_shot(communicators *comms, const model_config *config, dtype activations, error *err)
{
    if (!comms->context.may_use_one_shot || !comms->view.tp || comms->view.tp->n_ranks > MAX_LAMPORT_RANKS)
        return true;
    one_shot_setup setup = {.context = &comms->context,
                            .dev = comms->dev,
                            .tp = comms->view.tp,
                            .width = config->checkpoint.hidden_size,
                            .n_streams = config->checkpoint.residual.n_streams,
                            .activations = activations,
                            .is_abandoned = comms->is_abandoned,
                            .timeout_seconds = ONE_SHOT_TRIAL_SECONDS};
    cluster_set_deadline(comms->context.ranks, JOINING_SECONDS,
                         "the one-shot all-reduce hangs here; turn it off with --disable-custom-all-reduce");
    bool ok = one_shot_open(&comms->one_shot, &setup, &comms->report, err);
    comms->view.lamport_buffers = comms->one_shot.view;
    return ok;
}

static bool agree_on_tp_speed(communicators *comms, error *err)
{
    const rank_context *context = &comms->context;
    double is_slow = MAX(context->n_on_host, 1) % context->place.tp_size != 0;
    for (int32_t i = 0; is_slow == 0 && i < MIN(context->place.tp_size, MAX_LAMPORT_RANKS); i++)
        is_slow = context->peer_gpus[i] != 0 && !device_has_nvlink(comms->dev, context->peer_gpus[i]);
    bool ok = cluster_max(context->ranks, &is_slow, err);
    comms->view.is_tp_slow = is_slow > 0;
    if (context->place.tp_size > 1)
        comms->view.overlap_threshold = context->overlap_threshold > 0 ? context->overlap_threshold
                                        : comms->view.is_tp_slow       ? SLOW_LINK_OVERLAP_TOKENS
                                                                       : 0;
    return ok;
}

/* Ranks of different --node-rank can be on one machine, and then only their UUIDs show that they have one
 * GPU. Without UUIDs, the count within this rank's host stands. */
static bool count_ranks_on_gpu(rank_context *context, device *dev, error *err)
{
    device_uuid own = {{0}}, *all = xcalloc((size_t)cluster_size(context->ranks), sizeof *all);
    bool has_uuid = device_read_uuid(dev, &own);
    bool ok = cluster_all_gather(context->ranks, &own, sizeof own, all, err);
    int32_t count = 0;
    for (int32_t rank = 0; ok && has_uuid && rank < cluster_size(context->ranks); rank++)
        count += memcmp(&own, &all[rank], sizeof own) == 0;
    context->n_on_device = MAX(context->n_on_device, count);
    free(all);
    return ok;
}

/* If any ranks share a GPU, all must use NCCL's sockets. */
static bool allow_shared_gpus(const rank_context *context, error *err)
{
    double most_on_a_gpu = context->n_on_device;
    bool ok = cluster_max(context->ranks, &most_on_a_gpu, err);
    if (ok && most_on_a_gpu > 1)
        cluster_allow_shared_gpu(cluster_rank(context->ranks));
    return ok;
}

static bool connect_all(communicators *comms, const model_config *config, dtype activations, error *err)
{
    comms->is_abandoned = device_alloc_host(comms->dev, sizeof *comms->is_abandoned, err);
    if (!comms->is_abandoned)
        return false;
    *comms->is_abandoned = 0;
    if (!allow_shared_gpus(&comms->context, err))
        return false;
    cluster_set_deadline(comms->context.ranks, JOINING_SECONDS,
                         "NCCL cannot connect the ranks; run with NCCL_DEBUG=WARN to see why");
    for (channel_kind channel = CHANNEL_TP_COLLECTIVES; channel < N_CHANNELS; channel++)
        if (!join(comms, channel, err))
            return false;
    cluster_on_failure(comms->context.ranks, abort_collectives, comms);
    return agree_on_tp_speed(comms, err) && check_links(comms, err) &&
           open_one_shot(comms, config, activations, err);
}

communicators *communicators_open(rank_context *context, device *dev, const model_config *config,
                                  dtype activations, error *err)
{
    if (!count_ranks_on_gpu(context, dev, err))
        return NULL;
    communicators *comms = xmalloc(sizeof *comms);
    *comms = (communicators){.context = *context, .dev = dev};
    if (connect_all(comms, config, activations, err)) {
        cluster_set_deadline(context->ranks, 0, NULL);
        return comms;
    }
    cluster_fail(context->ranks, err->message);
    communicators_close(comms);
    return NULL;
}

void communicators_close(communicators *comms)
{
    if (!comms)
        return;
    cluster_on_failure(comms->context.ranks, NULL, NULL);
    for (channel_kind channel = CHANNEL_TP_COLLECTIVES; channel < N_CHANNELS; channel++)
        communicator_free(*communicator_of(comms, channel));
    for (int32_t index = 0; index < comms->n_relays; index++) {
        relay *r = comms->relays[index];
        for (int32_t i = 0; i < r->n_ranks; i++)
            shutdown(r->sockets[i], SHUT_RDWR);
        pthread_join(r->thread, NULL);
        for (int32_t i = 0; i < r->n_ranks; i++)
            close(r->sockets[i]);
        free(r);
    }
    one_shot_close(&comms->one_shot, comms->dev);
    buffer_free(&comms->report);
    device_free_host(comms->dev, comms->is_abandoned);
    free(comms->relays);
    free(comms);
}

rank_comms communicators_view(const communicators *comms)
{
    return comms ? comms->view : (rank_comms){0};
}

const char *communicators_report(const communicators *comms)
{
    return buffer_span(&comms->report).data;
}

/* NCCL gives each connection about 10 MB, and has several connections on each of up to 32 channels. A
 * pipeline uses few of them. */
int64_t communicators_estimate_bytes(const parallel_config *p)
{
    const int64_t GROUP_BYTES = (int64_t)1 << 30, PIPELINE_BYTES = (int64_t)256 << 20;
    return (p->tp_size > 1 ? GROUP_BYTES : 0) + (p->pp_size > 1 ? PIPELINE_BYTES : 0) +
           (p->expert_parallel && p->dp_size > 1 ? GROUP_BYTES : 0);
}
