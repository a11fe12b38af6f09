#include "cli/options/derived.h"

#include "base/log.h"
#include "base/sockets.h"
#include "ops/ops.h"

#include <stdlib.h>
#include <string.h>

/* The engine takes a negative size for none, since 0 is its default. */
static int64_t bytes_or_none(double gib)
{
    return gib > 1e-9 ? (int64_t)(gib * (1 << 30)) : -1;
}

/* vLLM's sizes are for one data-parallel replica, on all its hosts, and the engine's is for this host. */
static void size_host_cache(settings *s)
{
    int64_t n_on_host = cluster_dry_run_context(&s->cluster).n_on_host;
    int64_t n_in_replica = (int64_t)s->cluster.tp_size * s->cluster.pp_size;
    int64_t *n_bytes = &s->engine.host_cache_bytes;
    if (s->kv_offloading_gib >= 0)
        *n_bytes = bytes_or_none(s->kv_offloading_gib);
    else if (s->host_cache_bytes_per_rank > 0)
        *n_bytes = s->host_cache_bytes_per_rank * n_in_replica;
    if (*n_bytes > 0)
        *n_bytes = CEIL_DIV(*n_bytes, n_in_replica) * n_on_host;
}

/* --block-size is ignored, but these two features count in blocks. */
static void warn_of_block_size(const settings *s)
{
    if (s->block_size == 0 || s->block_size == PAGE_TOKENS)
        return;
    if (s->kv_events.is_enabled)
        log_warning(
            "KV events are for blocks of %d tokens, and not for --block-size %d. Give the router that "
            "size, or it will find no cached prefix",
            PAGE_TOKENS, s->block_size);
    if (s->engine.num_pages > 0)
        log_warning("--num-gpu-blocks-override counts blocks of %d tokens, and not of --block-size %d",
                    PAGE_TOKENS, s->block_size);
}

bool settings_derive(settings *s, error *err)
{
    /* This is vLLM's other spelling of --headless. */
    s->cluster.is_headless |= s->api_server_count && strcmp(s->api_server_count, "0") == 0;
    if (!data_parallel_resolve(s->data_parallel, s->port, &s->cluster, &s->endpoints, err) ||
        !cluster_check_options(&s->cluster, err))
        return false;
    size_host_cache(s);
    warn_of_block_size(s);
    if (s->offload_gib >= 0)
        s->engine.offload_bytes = bytes_or_none(s->offload_gib);
    if (s->hub_token)
        setenv("HF_TOKEN", s->hub_token, true);
    return true;
}

static bool is_elsewhere(const char *host)
{
    return *host && strcmp(host, "localhost") != 0 && !socket_is_loopback(host);
}

void settings_warn_if_unreachable(const settings *s)
{
    bool spans_hosts = s->cluster.n_hosts > 1 && is_elsewhere(s->cluster.leader_address);
    const char *address = s->data_parallel.address;
    if (s->endpoints.count > 0 &&
        (spans_hosts || (address && is_elsewhere(address)) || is_elsewhere(s->handovers.address.host)))
        log_warning("this command is for several machines, but glim, unlike vLLM, listens only on %s by "
                    "default. Routers, probes and clients elsewhere need --host 0.0.0.0 or GLIM_HOST=0.0.0.0",
                    s->host);
}
