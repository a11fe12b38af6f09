#include "cluster/launch.h"

#include "base/log.h"
#include "cluster/muster.h"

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

static int32_t count_ranks(const cluster_options *o)
{
    return MAX(o->group_size, 1) * MAX(o->n_groups, 1);
}

static int32_t ranks_on_host(const cluster_options *o)
{
    return count_ranks(o) / MAX(o->n_hosts, 1);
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
    if (count_ranks(o) > MAX_RANKS)
        return fail(err, "-tp times -dp is %d ranks, above the limit of %d", count_ranks(o), MAX_RANKS);
    if (count_ranks(o) % n_hosts != 0)
        return fail(err, "--nnodes %d does not divide the %d ranks of -tp times -dp", n_hosts,
                    count_ranks(o));
    if (o->host >= n_hosts)
        return fail(err, "--node-rank %d is not below --nnodes %d", o->host, n_hosts);
    if (o->is_headless != (o->host > 0))
        return fail(err, "--headless goes with every --node-rank but 0, which serves HTTP");
    return read_devices(o, devices, err);
}

static rank_site site_of(const cluster_options *o, int32_t rank)
{
    int32_t size = MAX(o->group_size, 1), n_on_host = ranks_on_host(o);
    return (rank_site){.place = {size, MAX(o->n_groups, 1), rank % size, rank / size, o->spreads_experts},
                       .may_use_one_shot = !o->disables_one_shot && n_on_host % size == 0,
                       .n_on_host = n_on_host};
}

rank_site cluster_imagine(const cluster_options *options)
{
    return site_of(options, LEADER);
}

/* ---- A rank's GPU ---- */

/* Its own becomes the first, which every thread then uses. The others stay visible, to be mapped. A name that
 * is no GPU's leaves none visible. */
static void put_first(const char *variable, int32_t own, int32_t n_used)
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

static void take_device(const cluster_options *o, int32_t rank, rank_site *site)
{
    int32_t devices[MAX_RANKS] = {0}, own = rank % site->n_on_host, n_used = 0;
    error checked_before;
    read_devices(o, devices, &checked_before);
    for (int32_t i = 0; i < site->n_on_host; i++) {
        n_used = MAX(n_used, devices[i] + 1);
        site->n_on_device += devices[i] == devices[own];
    }
    /* HIP reads either. */
    put_first(getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES", devices[own],
              n_used);
    if (o->n_hosts <= 1)
        setenv("NCCL_SOCKET_IFNAME", "lo", false);
    if (site->n_on_device > 1) { /* which NCCL allows only to ranks that it takes for different hosts */
        char name[32];
        snprintf(name, sizeof name, "glim-rank-%d", rank);
        setenv("NCCL_HOSTID", name, true);
        setenv("NCCL_NET", "Socket", false);
        setenv("NCCL_IB_DISABLE", "1", false);
    }
    omp_set_num_threads(MAX(omp_get_max_threads() / site->n_on_host, 1));
}

/* ---- Forking ---- */

/* A copy of any other descriptor would keep a port bound, or hide that its owner has died. */
static void keep_only(rank_lines *lines)
{
    const int FIRST = STDERR_FILENO + 1;
    for (int i = 0; lines && i < N_LINES; i++)
        lines->sockets[i] = fcntl(lines->sockets[i], F_DUPFD, FIRST + N_LINES);
    for (int i = 0; lines && i < N_LINES; i++)
        lines->sockets[i] = dup3(lines->sockets[i], FIRST + i, O_CLOEXEC);
    closefrom(FIRST + (lines ? N_LINES : 0));
}

/* Signals that reach the whole group of processes are the leader's to act on. */
static void become_child(pid_t parent, rank_lines *lines)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    log_set_level(LOG_LEVEL_ERROR);
    keep_only(lines);
}

/* Returns the rank of the process, or -1. The leader's own host needs no listener. */
static int32_t fork_ranks(const cluster_options *o, rank_lines *lines, error *err)
{
    int32_t first = o->host * ranks_on_host(o);
    pid_t parent = getpid();
    fflush(NULL);
    omp_pause_resource_all(omp_pause_hard);
    for (int32_t rank = first + 1; rank < first + ranks_on_host(o); rank++) {
        rank_lines theirs;
        bool ok = true;
        for (int i = 0; ok && first == LEADER && i < N_LINES; i++) {
            int pair[2] = {-1, -1};
            ok = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0;
            lines[rank].sockets[i] = pair[0], theirs.sockets[i] = pair[1];
        }
        pid_t child = ok ? fork() : -1;
        if (child < 0) {
            fail(err, "cannot start rank %d: %s", rank, strerror(errno));
            return -1;
        }
        if (child == 0) {
            lines[LEADER] = first == LEADER ? theirs : (rank_lines){{0}};
            become_child(parent, first == LEADER ? &lines[LEADER] : NULL);
            return rank;
        }
        for (int i = 0; first == LEADER && i < N_LINES; i++)
            close(theirs.sockets[i]);
    }
    return first;
}

bool cluster_launch(const cluster_options *o, rank_site *site, error *err)
{
    rank_lines lines[MAX_RANKS];
    int32_t n_ranks = count_ranks(o), n_on_host = ranks_on_host(o),
            rank = n_ranks > 1 ? fork_ranks(o, lines, err) : LEADER;
    if (rank < 0)
        return false;
    muster_point point = {o->leader_address, o->leader_port, n_ranks, n_on_host};
    if (n_ranks > 1 && !(rank == LEADER ? muster_ranks(&point, lines, err)
                                        : muster_report(&point, rank, &lines[LEADER], err))) {
        if (rank % n_on_host != 0)
            _exit(EXIT_FAILURE); /* the host's first rank has the same to say */
        return false;
    }
    *site = site_of(o, rank);
    if (n_ranks > 1 || o->devices)
        take_device(o, rank, site);
    site->ranks = cluster_create(rank, n_ranks, lines);
    return true;
}

void cluster_disband(rank_site *site)
{
    error failure;
    bool waits = site->ranks && cluster_size(site->ranks) > 1 && cluster_is_healthy(site->ranks, &failure);
    cluster_close(site->ranks);
    site->ranks = NULL;
    while (waits && wait(NULL) > 0)
        ;
}
