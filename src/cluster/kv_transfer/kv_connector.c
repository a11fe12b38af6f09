#include "cluster/kv_transfer/kv_connector.h"

#include "base/host_limits.h"
#include "base/log.h"
#include "cluster/kv_transfer/kv_reader.h"
#include "cluster/kv_transfer/kv_source.h"
#include "cluster/kv_transfer/lease_keeper.h"

#include <stdlib.h>

/* The source and the reader have separate transports, so two servers that fetch from each other cannot
 * deadlock. */
struct kv_connector {
    local_kv local;
    ucx *ucx;
    kv_source *source;    /* null unless it is a producer */
    kv_reader *reader;    /* null unless it is a consumer */
    lease_keeper *leases; /* likewise */
};

static void open_ucx(kv_connector *c, const handover_options *o, kv_transport_options *transports)
{
    error why;
    c->ucx = ucx_open(socket_is_loopback(o->address.host) && o->allowed.count == 0, &why);
    transports->ucx = c->ucx;
    transports->uses_host_buffers = o->uses_host_buffers;
    if (!c->ucx) {
        log_warning("KV transfers will use TCP, and not RDMA or CUDA IPC, since %s", why.message);
    } else if (!o->uses_host_buffers && !ucx_supports_memory(c->ucx, transports->kind)) {
        log_warning("this UCX cannot access GPU memory, so KV transfers are staged in host memory");
        transports->uses_host_buffers = true;
    }
}

static bool open_sides(kv_connector *c, const handover_options *o, kv_transport_options transports,
                       error *err)
{
    host_raise_soft_limit(RLIMIT_NOFILE);  /* each transfer holds a socket while it is queued */
    host_raise_soft_limit(RLIMIT_MEMLOCK); /* RDMA locks the memory that it registers */
    open_ucx(c, o, &transports);
    if (o->is_producer) {
        socket_address address = o->address;
        address.port += address.port > 0 ? cluster_rank(c->local.ranks) : 0;
        c->source = kv_source_open(&c->local, address, o->lease_seconds, &transports, err);
        if (!c->source)
            return false;
    }
    if (o->is_consumer) {
        c->leases = lease_keeper_create();
        c->reader = kv_reader_open(&c->local, &transports, err);
    }
    return !o->is_consumer || c->reader;
}

kv_connector *kv_connector_open(const handover_options *options, const rank_context *context,
                                device_kind kind, const state_layout *layout, int32_t max_pages, error *err)
{
    kv_connector *c = xcalloc(1, sizeof *c);
    c->local = (local_kv){.ranks = context->ranks,
                          .rank = parallel_rank_in_replica(&context->place),
                          .n_ranks = parallel_replica_size(&context->place),
                          .chunk_bytes = kv_transport_chunk_bytes(kind)};
    kv_transport_options transports = {.kind = kind, .max_pages = max_pages, .n_layers = layout->n_layers};
    if ((c->local.n_ranks <= MAX_SOURCES ||
         fail(err, "KV transfers need -tp times -pp to be at most %d", MAX_SOURCES)) &&
        state_layout_check_movable(layout, err) && open_sides(c, options, transports, err))
        return c;
    kv_connector_close(c);
    return NULL;
}

bool kv_connector_start(kv_connector *c, const state_memory *state, const block_hash *model, error *err)
{
    c->local.state = state;
    c->local.model = *model;
    uint64_t own_id, ids[MAX_RANKS];
    os_random_bytes(&own_id, sizeof own_id);
    if (!cluster_all_gather(c->local.ranks, &own_id, sizeof own_id, ids, err))
        return false;
    c->local.server_id = ids[LEADER];
    return !c->source || kv_source_start(c->source, err);
}

void kv_connector_close(kv_connector *c)
{
    if (!c)
        return;
    kv_reader_close(c->reader);
    lease_keeper_free(c->leases);
    kv_source_close(c->source);
    ucx_close(c->ucx);
    free(c);
}

socket_address kv_connector_address(const kv_connector *c)
{
    return c->source ? kv_source_address(c->source) : (socket_address){0};
}

void kv_connector_offer(kv_connector *c, const kv_transfer *transfer, const int32_t *pages,
                        device_event *ready)
{
    kv_source_offer(c->source, transfer, pages, ready);
}

void kv_connector_fetch(kv_connector *c, const kv_transfer *transfer, const int32_t *pages,
                        device_event *ready)
{
    kv_reader_fetch(c->reader, transfer, pages, ready);
}

void kv_connector_set_pressure(kv_connector *c, kv_pressure pressure)
{
    kv_source_set_pressure(c->source, pressure);
}

void kv_connector_claim(kv_connector *c, const handover_ticket *ticket)
{
    lease_keeper_claim(c->leases, ticket);
}

void kv_connector_end_claim(kv_connector *c, const handover_ticket *ticket, bool releases)
{
    lease_keeper_end_claim(c->leases, ticket, releases);
}
