#include "cli/options/data_parallel.h"

#include "base/common.h"

#include <string.h>

/* As in vLLM, a rank implies external load balancing, and a start rank on a host that serves HTTP hybrid. */
static bool settle_mode(data_parallel_options *o, bool is_headless, error *err)
{
    o->is_external |= o->rank != RANK_NOT_GIVEN;
    o->is_hybrid |= o->start_rank != RANK_NOT_GIVEN && !o->is_multi_port && !is_headless;
    if (o->is_external + o->is_hybrid + o->is_multi_port > 1)
        return fail(err, "choose one of --data-parallel-external-lb (which --data-parallel-rank implies), "
                         "--data-parallel-hybrid-lb (which --data-parallel-start-rank implies) and "
                         "--data-parallel-multi-port-external-lb");
    if (is_headless && (o->is_hybrid || o->is_multi_port))
        return fail(err,
                    "--headless serves no HTTP, so it cannot go with hybrid or multi-port load balancing");
    if (o->is_external && o->size_local > 1)
        return fail(err,
                    "an external data-parallel rank is one replica, but --data-parallel-size-local is %d",
                    o->size_local);
    if (o->is_external) {
        o->size_local = 1;
        o->start_rank = o->rank;
    }
    return true;
}

/* With --nnodes the hosts are already numbered, and the data-parallel flags must agree with that. */
static bool place_by_nodes(data_parallel_options *o, cluster_options *c, error *err)
{
    int32_t size_local = MAX(c->dp_size / c->n_hosts, 1), start_rank = c->host * c->dp_size / c->n_hosts;
    bool serves_own = o->is_external || o->is_hybrid || o->is_multi_port;
    if (serves_own && c->dp_size % c->n_hosts != 0 && c->n_hosts % c->dp_size != 0)
        return fail(err, "%d replicas cannot be divided evenly among the ports of --nnodes %d", c->dp_size,
                    c->n_hosts);
    if (o->size_local > 0 && o->size_local != size_local)
        return fail(err, "-dp %d over --nnodes %d gives each host %d of the replicas, not %d", c->dp_size,
                    c->n_hosts, size_local, o->size_local);
    if (o->start_rank != RANK_NOT_GIVEN && o->start_rank != start_rank)
        return fail(err, "--node-rank %d starts at data-parallel rank %d, not %d", c->host, start_rank,
                    o->start_rank);
    o->size_local = size_local;
    o->start_rank = start_rank;
    if (o->address && strcmp(c->leader_address, "127.0.0.1") == 0)
        c->leader_address = o->address;
    return true;
}

static bool place_by_ranks(data_parallel_options *o, cluster_options *c, error *err)
{
    if (o->is_external && o->rank == RANK_NOT_GIVEN && c->dp_size > 1)
        return fail(err,
                    "--data-parallel-external-lb needs --data-parallel-rank, or --nnodes and --node-rank");
    if (o->size_local == 0)
        o->size_local = c->dp_size;
    if (c->dp_size % o->size_local != 0)
        return fail(err,
                    "every host must run the same number of replicas, but --data-parallel-size-local %d "
                    "does not divide -dp %d",
                    o->size_local, c->dp_size);
    if (o->start_rank == RANK_NOT_GIVEN && o->size_local == c->dp_size)
        return true;
    if (o->start_rank == RANK_NOT_GIVEN)
        o->start_rank = c->host * o->size_local;
    if (o->start_rank % o->size_local != 0 || o->start_rank >= c->dp_size)
        return fail(err, "a host's first data-parallel rank must be a multiple of %d below -dp %d, not %d",
                    o->size_local, c->dp_size, o->start_rank);
    c->n_hosts = c->dp_size / o->size_local;
    c->host = o->start_rank / o->size_local;
    c->leader_address = o->address ? o->address : c->leader_address;
    c->leader_port = o->rpc_port;
    return true;
}

static bool list_ports(const data_parallel_options *o, int32_t port, endpoint_list *list, error *err)
{
    int32_t first = MAX(o->start_rank, 0), last_port = port + o->size_local - 1;
    if (!o->is_multi_port) {
        list->items[list->count++] =
            (endpoint){.port = port, .first_replica = first, .n_replicas = o->size_local};
        return true;
    }
    if (last_port > UINT16_MAX)
        return fail(err, "%d ports from --port %d go beyond %d", o->size_local, port, UINT16_MAX);
    if (port > 0 && o->supervisor_port >= port && o->supervisor_port <= last_port)
        return fail(err, "--data-parallel-supervisor-port %d is among the replicas' ports, %d to %d",
                    o->supervisor_port, port, last_port);
    for (int32_t i = 0; i < o->size_local; i++)
        list->items[list->count++] =
            (endpoint){.port = port > 0 ? port + i : 0, .first_replica = first + i, .n_replicas = 1};
    list->items[list->count++] = (endpoint){.port = o->supervisor_port,
                                            .first_replica = first,
                                            .n_replicas = o->size_local,
                                            .is_supervisor = true};
    return true;
}

bool data_parallel_resolve(data_parallel_options given, int32_t port, cluster_options *layout,
                           endpoint_list *endpoints, error *err)
{
    endpoints->count = 0;
    if (!settle_mode(&given, layout->is_headless, err) ||
        !(layout->n_hosts > 1 ? place_by_nodes : place_by_ranks)(&given, layout, err))
        return false;
    if (layout->is_headless)
        return true;
    if (!given.is_external && !given.is_hybrid && !given.is_multi_port) {
        endpoints->items[endpoints->count++] = (endpoint){.port = port};
        return true;
    }
    layout->is_headless = layout->host > 0;
    return list_ports(&given, port, endpoints, err);
}
