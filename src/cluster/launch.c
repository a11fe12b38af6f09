#include "cluster/launch.h"

#include "base/host_limits.h"
#include "base/log.h"
#include "cluster/rendezvous.h"

#include <errno.h>
#include <fcntl.h>
#include <omp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

int32_t cluster_count_ranks(const cluster_options *o)
{
    return MAX(o->tp_size, 1) * MAX(o->pp_size, 1) * MAX(o->dp_size, 1);
}

static int32_t ranks_on_host(const cluster_options *o)
{
    return cluster_count_ranks(o) / MAX(o->n_hosts, 1);
}

static bool read_devices(const cluster_options *o, int32_t devices[MAX_RANKS], error *err)
{
    const char *rest = o->devices;
    for (int32_t i = 0, n = ranks_on_host(o); i < n; i++) {
        char *end = NULL;
        long index = rest ? strtol(rest, &end, 10) : i;
        if (rest && (end == rest || index < 0 || index >= MAX_RANKS || *end != (i + 1 < n ? ',' : '\0')))
            return fail(
                err, "--rank-devices must list a GPU's number for each of this host's %d ranks, with commas",
                n);
        devices[i] = (int32_t)index;
        rest = rest ? end + 1 : NULL;
    }
    return true;
}

bool cluster_check_options(const cluster_options *o, error *err)
{
    int32_t n_hosts = MAX(o->n_hosts, 1), devices[MAX_RANKS];
    if (cluster_count_ranks(o) > MAX_RANKS)
        return fail(err, "-tp, -pp and -dp make %d ranks, above the limit of %d", cluster_count_ranks(o),
                    MAX_RANKS);
    if (cluster_count_ranks(o) % n_hosts != 0)
        return fail(err, "--nnodes %d does not divide the %d ranks of -tp, -pp and -dp", n_hosts,
                    cluster_count_ranks(o));
    if (o->host >= n_hosts)
        return fail(err, "--node-rank %d is not below --nnodes %d", o->host, n_hosts);
    if (o->is_headless != (o->host > 0))
        return fail(err,
                    "--headless goes with every --node-rank except 0, which is the host that serves HTTP");
    return read_devices(o, devices, err);
}

bool cluster_check_address(const cluster_options *o, error *err)
{
    return o->n_hosts <= 1 || rendezvous_check_address(o->leader_address, err);
}

static rank_context context_of(const cluster_options *o, int32_t rank)
{
    int32_t size = MAX(o->tp_size, 1), n_stages = MAX(o->pp_size, 1), n_on_host = ranks_on_host(o);
    return (rank_context){.place = {.tp_size = size,
                                    .pp_size = n_stages,
                                    .dp_size = MAX(o->dp_size, 1),
                                    .tp_rank = rank % size,
                                    .pp_rank = rank / size % n_stages,
                                    .dp_rank = rank / size / n_stages,
                                    .dcp_size = o->dcp_size,
                                    .expert_parallel = o->expert_parallel},
                          .may_use_one_shot = !o->disables_one_shot && n_on_host % size == 0,
                          .overlap_threshold = o->overlap_threshold,
                          .n_on_host = n_on_host};
}

rank_context cluster_dry_run_context(const cluster_options *options)
{
    return context_of(options, LEADER);
}

/* ---- A rank's GPU ---- */

/* Reorders CUDA_VISIBLE_DEVICES so that the rank's GPU is device 0, which every thread uses by default. The
 * other GPUs stay visible, so that their memory can be mapped. If there is no such GPU, none is left visible.
 */
static void put_device_first(const char *variable, int32_t own, int32_t n_used)
{
    const char *given = getenv(variable);
    char *names = xstrdup(given ? given : ""), *rest = names;
    buffer first = {0}, others = {0};
    for (int32_t i = 0; given ? rest != NULL : i < n_used; i++) {
        buffer *list = i == own ? &first : &others;
        buffer_append_text(list, i == own ? "" : ",");
        if (given)
            buffer_append_text(list, strsep(&rest, ","));
        else
            buffer_printf(list, "%d", i);
    }
    buffer_printf(&first, "%s%s", first.length > 0 ? "" : "-1", buffer_span(&others).data);
    setenv(variable, first.data, true);
    buffer_free(&first);
    buffer_free(&others);
    free(names);
}

void cluster_allow_shared_gpu(int32_t rank)
{
    char name[32];
    snprintf(name, sizeof name, "glim-rank-%d", rank);
    setenv("NCCL_HOSTID", name, true);
    setenv("NCCL_NET", "Socket", false);
    setenv("NCCL_IB_DISABLE", "1", false);
}

static void select_gpu(const cluster_options *o, int32_t rank, rank_context *context)
{
    int32_t devices[MAX_RANKS] = {0}, own = rank % context->n_on_host, n_used = 0;
    error already_checked;
    read_devices(o, devices, &already_checked);
    for (int32_t i = 0; i < context->n_on_host; i++) {
        n_used = MAX(n_used, devices[i] + 1);
        context->n_on_device += devices[i] == devices[own];
    }
    bool is_group_on_host = context->n_on_host % context->place.tp_size == 0;
    for (int32_t i = 0; is_group_on_host && i < MIN(context->place.tp_size, MAX_LAMPORT_RANKS); i++) {
        int32_t gpu = devices[own - context->place.tp_rank + i];
        context->peer_gpus[i] = gpu == devices[own] ? 0 : gpu + (gpu < devices[own]);
    }
    /* HIP reads either variable. */
    put_device_first(getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES",
                     devices[own], n_used);
    /* NCCL would otherwise connect each algorithm, and allocate its buffers, when a step first needs it. */
    setenv("NCCL_RUNTIME_CONNECT", "0", false);
    if (o->n_hosts <= 1)
        setenv("NCCL_SOCKET_IFNAME", "lo", false);
    if (context->n_on_device > 1)
        cluster_allow_shared_gpu(rank);
}

/* ---- Forking ---- */

/* Closes every descriptor but the standard three and the rank's own channels. An inherited copy of any other
 * would keep a port bound, or hide from a peer that the descriptor's owner has died. */
static void close_other_descriptors(rank_channels *channels)
{
    const int FIRST = STDERR_FILENO + 1;
    for (int i = 0; channels && i < N_CHANNELS; i++)
        channels->sockets[i] = fcntl(channels->sockets[i], F_DUPFD, FIRST + N_CHANNELS);
    for (int i = 0; channels && i < N_CHANNELS; i++)
        channels->sockets[i] = dup3(channels->sockets[i], FIRST + i, O_CLOEXEC);
    closefrom(FIRST + (channels ? N_CHANNELS : 0));
}

/* Ctrl-C and service managers signal the whole process group. Only the leader acts on that, so that it can
 * finish its requests first. */
static void become_child(pid_t parent, rank_channels *channels)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    log_set_level(LOG_LEVEL_ERROR);
    close_other_descriptors(channels);
}

/* Returns, in each process, that process's rank, or -1 on failure. Ranks on the leader's host get socket
 * pairs as their channels, so one host needs no listening port. */
static int32_t fork_ranks(const cluster_options *o, rank_channels *channels, error *err)
{
    int32_t first = o->host * ranks_on_host(o);
    pid_t parent = getpid();
    fflush(NULL);
    omp_pause_resource_all(omp_pause_hard);
    for (int32_t rank = first + 1; rank < first + ranks_on_host(o); rank++) {
        rank_channels theirs;
        bool ok = true;
        for (int i = 0; ok && first == LEADER && i < N_CHANNELS; i++) {
            int pair[2] = {-1, -1};
            ok = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0;
            channels[rank].sockets[i] = pair[0];
            theirs.sockets[i] = pair[1];
        }
        pid_t child = ok ? fork() : -1;
        if (child < 0) {
            fail(err, "cannot start rank %d: %s", rank, strerror(errno));
            return -1;
        }
        if (child == 0) {
            channels[LEADER] = first == LEADER ? theirs : (rank_channels){{0}};
            become_child(parent, first == LEADER ? &channels[LEADER] : NULL);
            return rank;
        }
        for (int i = 0; first == LEADER && i < N_CHANNELS; i++)
            close(theirs.sockets[i]);
    }
    return first;
}

bool cluster_launch(const cluster_options *o, rank_context *context, error *err)
{
    rank_channels channels[MAX_RANKS];
    int32_t n_ranks = cluster_count_ranks(o), n_on_host = ranks_on_host(o);
    /* The host's ranks share its cores and its CPU quota. */
    int32_t n_cpus = host_limits_read().n_cpus;
    int32_t n_threads = MAX(MIN(omp_get_max_threads(), n_cpus) / n_on_host, 1);
    int32_t rank = n_ranks > 1 ? fork_ranks(o, channels, err) : LEADER;
    if (rank < 0)
        return false;
    rendezvous_point point = {
        .address = o->leader_address, .port = o->leader_port, .n_ranks = n_ranks, .n_on_host = n_on_host};
    if (n_ranks > 1 && !(rank == LEADER ? rendezvous_host(&point, channels, err)
                                        : rendezvous_join(&point, rank, &channels[LEADER], err))) {
        if (rank % n_on_host != 0)
            _exit(EXIT_FAILURE); /* The host's first rank reports the same error. */
        return false;
    }
    *context = context_of(o, rank);
    if (o->n_hosts > 1)
        host_raise_soft_limit(RLIMIT_MEMLOCK); /* for NCCL over RDMA */
    if (n_ranks > 1 || o->devices)
        select_gpu(o, rank, context);
    omp_set_num_threads(n_threads);
    context->ranks = cluster_create(rank, n_ranks, channels);
    return true;
}

void cluster_shutdown(rank_context *context)
{
    error failure;
    bool waits =
        context->ranks && cluster_size(context->ranks) > 1 && cluster_is_healthy(context->ranks, &failure);
    cluster_close(context->ranks);
    context->ranks = NULL;
    while (waits && wait(NULL) > 0)
        ;
}
