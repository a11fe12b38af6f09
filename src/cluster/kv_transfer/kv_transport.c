#include "cluster/kv_transfer/kv_transport.h"

#include <stdlib.h>

/* On a CPU a chunk stays in the cache between its two copies. A GPU needs larger ones to hide its launches.
 */
enum { CPU_CHUNK_BYTES = 1 << 20, GPU_CHUNK_BYTES = 16 << 20, N_BUFFERS = 2 };

struct kv_transport {
    kv_transport_options options;
    ucx_worker *worker; /* null without UCX, and after a failed transfer until the next one begins */
    device *dev;
    dispatcher *ops;
    uint8_t *host_buffers;   /* [N_BUFFERS] chunks of pinned memory */
    uint8_t *device_buffers; /* the same on the GPU, for UCX; null if UCX uses the host's */
    uint64_t *checksums;     /* on the device, followed by the page numbers and the slot */
    size_t checksum_bytes;
};

int32_t kv_transport_chunk_bytes(device_kind kind)
{
    return kind == DEVICE_CPU ? CPU_CHUNK_BYTES : GPU_CHUNK_BYTES;
}

static bool allocate(kv_transport *t, error *err)
{
    const kv_transport_options *o = &t->options;
    size_t n_bytes = (size_t)N_BUFFERS * (size_t)kv_transport_chunk_bytes(o->kind);
    t->host_buffers = device_alloc_host(t->dev, n_bytes, err);
    if (!t->host_buffers)
        return false;
    if (o->ucx && o->kind != DEVICE_CPU && !o->uses_host_buffers) {
        t->device_buffers = device_alloc(t->dev, n_bytes, err);
        if (!t->device_buffers)
            return false;
    }
    t->checksum_bytes = (size_t)o->n_layers * N_STATE_KINDS * sizeof *t->checksums;
    t->checksums =
        device_alloc(t->dev, t->checksum_bytes + ((size_t)o->max_pages + 1) * sizeof(int32_t), err);
    t->ops = dispatcher_create(t->dev, DTYPE_BF16);
    return t->checksums && dispatcher_allocate(t->ops, err);
}

static bool open_worker(kv_transport *t, error *err)
{
    if (!t->options.ucx || (t->worker && ucx_worker_has_room(t->worker)))
        return true;
    ucx_worker_close(t->worker);
    t->worker = ucx_worker_open(t->options.ucx, err);
    if (!t->worker)
        return false;
    size_t n_bytes = ucx_address(t->worker).length;
    if (n_bytes <= MAX_UCX_ADDRESS_BYTES)
        return true;
    ucx_worker_close(t->worker);
    t->worker = NULL;
    return fail(err,
                "UCX's address takes %zu bytes, which is too many; list fewer devices in UCX_NET_DEVICES",
                n_bytes);
}

kv_transport *kv_transport_open(const kv_transport_options *options, error *err)
{
    kv_transport *t = xcalloc(1, sizeof *t);
    t->options = *options;
    t->dev = device_open(options->kind, err);
    if (t->dev && allocate(t, err) && open_worker(t, err))
        return t;
    kv_transport_close(t);
    return NULL;
}

void kv_transport_close(kv_transport *t)
{
    if (!t)
        return;
    ucx_worker_close(t->worker);
    device_free_host(t->dev, t->host_buffers);
    device_free(t->dev, t->device_buffers);
    device_free(t->dev, t->checksums);
    dispatcher_free(t->ops);
    device_close(t->dev);
    free(t);
}

device *kv_transport_device(const kv_transport *t)
{
    return t->dev;
}

/* ---- What both sides share ---- */

/* A transfer in progress. Chunks alternate between the two buffers, so the device packs or unpacks one chunk
 * while the network carries another. */
typedef struct {
    kv_transport *t;
    int socket;
    bool is_over_ucx;
    kv_pack pack;
    uint64_t first_tag;
    int64_t n_bytes, chunk_bytes, n_chunks;
} chunk_stream;

static bool begin_stream(chunk_stream *s, kv_transport *t, int socket, const kv_region *region,
                         const kv_request *request, error *err)
{
    INVARIANT(region->n_pages <= t->options.max_pages);
    int32_t *items = (int32_t *)((uint8_t *)t->checksums + t->checksum_bytes);
    *s = (chunk_stream){.t = t,
                        .socket = socket,
                        .pack = {.state = region->memory,
                                 .heads = request->wanted,
                                 .n_pages = region->n_pages,
                                 .items = items,
                                 .checksums = t->checksums},
                        .first_tag = request->first_tag,
                        .chunk_bytes = request->chunk_bytes};
    s->n_bytes = kv_pack_bytes(&s->pack);
    s->n_chunks = CEIL_DIV(s->n_bytes, s->chunk_bytes);
    device_upload(t->dev, items, region->pages, (size_t)region->n_pages * sizeof *items);
    device_upload(t->dev, items + region->n_pages, &region->slot, sizeof *items);
    device_set_bytes(t->dev, t->checksums, 0, t->checksum_bytes);
    return device_event_wait(t->dev, region->ready, err) && open_worker(t, err);
}

/* After a failure, kernels and UCX's requests may still be in flight. Closing the worker cancels the latter.
 */
static bool end_stream(kv_transport *t, bool ok)
{
    if (ok)
        return true;
    device_wait(t->dev, &(error){""});
    ucx_worker_close(t->worker);
    t->worker = NULL;
    return false;
}

static uint8_t *buffer_of(const chunk_stream *s, int64_t chunk)
{
    uint8_t *buffers = s->is_over_ucx && s->t->device_buffers ? s->t->device_buffers : s->t->host_buffers;
    return buffers + chunk % N_BUFFERS * s->chunk_bytes;
}

static size_t length_of(const chunk_stream *s, int64_t chunk)
{
    return (size_t)MIN(s->chunk_bytes, s->n_bytes - chunk * s->chunk_bytes);
}

static void launch_pack(chunk_stream *s, int64_t chunk)
{
    kv_pack_move(&s->pack, s->t->ops, buffer_of(s, chunk), (int64_t)length_of(s, chunk), false);
}

static void launch_unpack(chunk_stream *s, int64_t chunk)
{
    kv_pack_move(&s->pack, s->t->ops, buffer_of(s, chunk), (int64_t)length_of(s, chunk), true);
}

/* Some UCX transports need this side's progress to finish a message that already counts as sent or received.
 */
static bool receive_after_chunks(const chunk_stream *s, void *bytes, size_t n_bytes, error *err)
{
    return kv_check_socket(
        (!s->is_over_ucx || ucx_progress_until_readable(s->t->worker, s->socket, KV_TIMEOUT_SECONDS)) &&
            socket_receive(s->socket, bytes, n_bytes),
        err);
}

/* ---- Sending ---- */

static bool send_over_ucx(chunk_stream *s, error *err)
{
    span address = ucx_address(s->t->worker);
    if (!kv_check_socket(socket_send(s->socket, &(uint32_t){(uint32_t)address.length}, sizeof(uint32_t)) &&
                             socket_send(s->socket, address.data, address.length),
                         err))
        return false;
    ucx_request sent[N_BUFFERS] = {NULL};
    for (int64_t i = 0; i < s->n_chunks + N_BUFFERS; i++) {
        if (!ucx_wait(s->t->worker, &sent[i % N_BUFFERS], s->socket, KV_TIMEOUT_SECONDS, err))
            return false;
        if (i >= s->n_chunks)
            continue;
        launch_pack(s, i);
        if (!device_wait(s->t->dev, err))
            return false;
        sent[i % N_BUFFERS] =
            ucx_send(s->t->worker, buffer_of(s, i), length_of(s, i), s->first_tag + (uint64_t)i);
    }
    return true;
}

static bool send_over_socket(chunk_stream *s, error *err)
{
    if (s->n_chunks > 0)
        launch_pack(s, 0);
    for (int64_t i = 0; i < s->n_chunks; i++) {
        if (!device_wait(s->t->dev, err))
            return false;
        if (i + 1 < s->n_chunks)
            launch_pack(s, i + 1);
        if (!kv_check_socket(socket_send(s->socket, buffer_of(s, i), length_of(s, i)), err))
            return false;
    }
    return true;
}

static bool send_checksums(const chunk_stream *s, error *err)
{
    const kv_transport *t = s->t;
    void *checksums = xmalloc(t->checksum_bytes);
    device_download(t->dev, checksums, t->checksums, t->checksum_bytes);
    bool ok = device_wait(t->dev, err) &&
              kv_check_socket(socket_send(s->socket, checksums, t->checksum_bytes), err);
    free(checksums);
    return ok;
}

bool kv_transport_send(kv_transport *t, int socket, const kv_region *region, const kv_request *request,
                       span ucx_address, error *why_not_ucx, error *err)
{
    chunk_stream s;
    if (!begin_stream(&s, t, socket, region, request, err))
        return end_stream(t, false);
    if (t->worker && ucx_address.length > 0)
        s.is_over_ucx = ucx_connect(t->worker, ucx_address, why_not_ucx);
    else
        fail(why_not_ucx, "%s server does not use UCX", t->worker ? "that" : "this");
    bool ok = kv_send_signal(socket, s.is_over_ucx ? SIGNAL_OVER_UCX : SIGNAL_OVER_SOCKET, err) &&
              (s.is_over_ucx ? send_over_ucx(&s, err) : send_over_socket(&s, err)) &&
              send_checksums(&s, err) && receive_after_chunks(&s, &(char){0}, 1, err);
    return end_stream(t, ok);
}

/* ---- Receiving ---- */

static bool connect_to_source(const chunk_stream *s, error *err)
{
    uint32_t n_bytes = 0;
    char address[MAX_UCX_ADDRESS_BYTES];
    if (!kv_check_socket(socket_receive(s->socket, &n_bytes, sizeof n_bytes), err))
        return false;
    if (n_bytes == 0 || n_bytes > sizeof address)
        return fail(err, "it does not answer as glim does");
    return kv_check_socket(socket_receive(s->socket, address, n_bytes), err) &&
           ucx_connect(s->t->worker, (span){address, n_bytes}, err);
}

static bool receive_over_ucx(chunk_stream *s, error *err)
{
    if (!connect_to_source(s, err))
        return false;
    ucx_request awaited[N_BUFFERS] = {NULL};
    for (int64_t i = -N_BUFFERS; i < s->n_chunks; i++) {
        if (i >= 0) {
            if (!ucx_wait(s->t->worker, &awaited[i % N_BUFFERS], s->socket, KV_TIMEOUT_SECONDS, err))
                return false;
            launch_unpack(s, i);
            if (!device_wait(s->t->dev, err))
                return false;
        }
        int64_t next = i + N_BUFFERS;
        if (next < s->n_chunks)
            awaited[next % N_BUFFERS] = ucx_receive(s->t->worker, buffer_of(s, next), length_of(s, next),
                                                    s->first_tag + (uint64_t)next);
    }
    return true;
}

/* The wait for the previous chunk's kernel frees the buffer that the next chunk will arrive in. */
static bool receive_over_socket(chunk_stream *s, error *err)
{
    for (int64_t i = 0; i < s->n_chunks; i++) {
        if (!kv_check_socket(socket_receive(s->socket, buffer_of(s, i), length_of(s, i)), err) ||
            !device_wait(s->t->dev, err))
            return false;
        launch_unpack(s, i);
    }
    return true;
}

static bool compare_checksums(const chunk_stream *s, error *err)
{
    const kv_transport *t = s->t;
    size_t count = t->checksum_bytes / sizeof *t->checksums;
    uint64_t *ours = xcalloc(2 * count, sizeof *ours), *theirs = ours + count;
    device_download(t->dev, ours, t->checksums, t->checksum_bytes);
    bool ok = device_wait(t->dev, err) && receive_after_chunks(s, theirs, t->checksum_bytes, err);
    for (size_t i = 0; ok && i < count; i++)
        if (ours[i] != theirs[i])
            ok = fail(err, "the state of layer %zu was damaged on its way", i / N_STATE_KINDS);
    free(ours);
    return ok;
}

static bool send_request(chunk_stream *s, kv_request *request, error *err)
{
    span address = s->t->worker ? ucx_address(s->t->worker) : span_of("");
    request->address_bytes = (int32_t)address.length;
    uint8_t answer = 0;
    if (!kv_send_signal(s->socket, SIGNAL_REQUEST, err) ||
        !kv_check_socket(socket_send(s->socket, request, sizeof *request) &&
                             socket_send(s->socket, address.data, address.length),
                         err) ||
        !kv_receive_signal(s->socket, &answer, err))
        return false;
    s->is_over_ucx = answer == SIGNAL_OVER_UCX && s->t->worker;
    return s->is_over_ucx || answer == SIGNAL_OVER_SOCKET || fail(err, "it does not answer as glim does");
}

bool kv_transport_receive(kv_transport *t, int socket, const kv_region *region, kv_request request,
                          error *err)
{
    /* A random tag keeps any other peer's message, or a late one, from matching this transfer's receives. */
    os_random_bytes(&request.first_tag, sizeof request.first_tag);
    chunk_stream s;
    bool ok = begin_stream(&s, t, socket, region, &request, err) && send_request(&s, &request, err) &&
              (s.is_over_ucx ? receive_over_ucx(&s, err) : receive_over_socket(&s, err)) &&
              compare_checksums(&s, err);
    if (ok)
        socket_send(socket, "", 1);
    return end_stream(t, ok);
}
