#include "engine/worker/kv_offloader.h"

#include "base/log.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct queued_transfer {
    struct queued_transfer *next;
    tier_transfer *transfer;
    device_event *ready;
} queued_transfer;

typedef struct {
    kv_offloader *owner;
    pthread_t thread;
    bool has_thread;
    queued_transfer *first, *last;
} transfer_queue;

enum { QUEUE_DEVICE, QUEUE_DISK_READS, QUEUE_DISK_WRITES, N_QUEUES };

static const int QUEUE_OF_ROUTE[N_TRANSFER_ROUTES] = {
    [DEVICE_TO_HOST] = QUEUE_DEVICE,    [HOST_TO_DEVICE] = QUEUE_DEVICE,  [DISK_TO_HOST] = QUEUE_DISK_READS,
    [HOST_TO_DISK] = QUEUE_DISK_WRITES, [ERASE_DISK] = QUEUE_DISK_WRITES,
};

struct kv_offloader {
    host_cache *host;
    disk_cache *disk;
    cluster *ranks;
    int32_t dp_rank;
    bool is_disk_failing; /* the latest write failed; only the writing thread uses this */

    pthread_mutex_t lock; /* guards the queues and is_closing */
    pthread_cond_t has_work;
    transfer_queue queues[N_QUEUES];
    bool is_closing;
};

/* ---- Running a transfer ---- */

static bool read_from_disk(const kv_offloader *o, const tier_transfer *transfer)
{
    size_t n_blocks = (size_t)transfer->n_blocks;
    void **destinations = xcalloc(n_blocks, sizeof *destinations);
    for (size_t i = 0; i < n_blocks; i++)
        destinations[i] = host_cache_block(o->host, &transfer->blocks[i]);
    error err;
    bool ok = disk_cache_read(o->disk, transfer->blocks, destinations, n_blocks, &err);
    free(destinations);
    if (!ok)
        log_warning("a prefix cannot be read from the disk cache, and is computed again: %s", err.message);
    return ok;
}

static bool write_to_disk(kv_offloader *o, const tier_transfer *transfer)
{
    error err;
    bool ok = true;
    for (const transfer_block *b = transfer->blocks; ok && b < transfer->blocks + transfer->n_blocks; b++)
        ok = disk_cache_write(o->disk, b, host_cache_block(o->host, b), &err);
    if (!ok && !o->is_disk_failing)
        log_warning("new prefixes cannot be written to the disk cache: %s", err.message);
    o->is_disk_failing = !ok;
    return ok;
}

static bool copy_on_device(const kv_offloader *o, const tier_transfer *transfer, device_event *ready)
{
    error err;
    if (host_cache_transfer(o->host, transfer, ready, &err))
        return true;
    error_prefix(&err, "the device has failed");
    cluster_fail(o->ranks, err.message);
    return false;
}

static bool erase_disk(const kv_offloader *o)
{
    error err;
    bool ok = disk_cache_erase(o->disk, &err);
    if (!ok)
        log_warning("the files of the disk cache cannot be emptied: %s", err.message);
    return ok;
}

static bool carry_out(kv_offloader *o, const tier_transfer *transfer, device_event *ready)
{
    switch (transfer->route) {
    case DISK_TO_HOST:
        return read_from_disk(o, transfer);
    case HOST_TO_DISK:
        return write_to_disk(o, transfer);
    case ERASE_DISK:
        return erase_disk(o);
    default:
        return copy_on_device(o, transfer, ready);
    }
}

void kv_offloader_run(kv_offloader *o, const tier_transfer *transfer, device_event *ready)
{
    bool ok = carry_out(o, transfer, ready);
    cluster_report_transfer(o->ranks, &(transfer_result){.request_id = (uint64_t)o->dp_rank,
                                                         .has_failed = !ok,
                                                         .tier_transfer = transfer->id});
}

/* ---- The threads ---- */

/* Returns null once the offloader is closing and the queue is empty. */
static queued_transfer *await_transfer(transfer_queue *queue)
{
    kv_offloader *o = queue->owner;
    pthread_mutex_lock(&o->lock);
    while (!queue->first && !o->is_closing)
        pthread_cond_wait(&o->has_work, &o->lock);
    queued_transfer *next = queue->first;
    if (next)
        queue->first = next->next;
    pthread_mutex_unlock(&o->lock);
    return next;
}

static void *serve_queue(void *argument)
{
    transfer_queue *queue = argument;
    for (queued_transfer *next; (next = await_transfer(queue)); free(next)) {
        kv_offloader_run(queue->owner, next->transfer, next->ready);
        free(next->transfer);
    }
    return NULL;
}

void kv_offloader_submit(kv_offloader *o, const tier_transfer *transfer, device_event *ready)
{
    size_t n_bytes = tier_transfer_bytes(transfer->n_blocks);
    queued_transfer *queued = xmalloc(sizeof *queued);
    *queued = (queued_transfer){.transfer = memcpy(xmalloc(n_bytes), transfer, n_bytes), .ready = ready};
    transfer_queue *queue = &o->queues[QUEUE_OF_ROUTE[transfer->route]];
    pthread_mutex_lock(&o->lock);
    *(queue->first ? &queue->last->next : &queue->first) = queued;
    queue->last = queued;
    pthread_cond_broadcast(&o->has_work);
    pthread_mutex_unlock(&o->lock);
}

kv_offloader *kv_offloader_start(host_cache *host, disk_cache *disk, cluster *ranks, int32_t dp_rank,
                                 error *err)
{
    kv_offloader *o = xmalloc(sizeof *o);
    *o = (kv_offloader){.host = host, .disk = disk, .ranks = ranks, .dp_rank = dp_rank};
    pthread_mutex_init(&o->lock, NULL);
    pthread_cond_init(&o->has_work, NULL);
    for (transfer_queue *queue = o->queues; queue < o->queues + (disk ? N_QUEUES : 1); queue++) {
        queue->owner = o;
        int code = pthread_create(&queue->thread, NULL, serve_queue, queue);
        queue->has_thread = code == 0;
        if (code != 0) {
            fail(err, "cannot start a thread for the prefix cache's transfers: %s", strerror(code));
            kv_offloader_close(o);
            return NULL;
        }
    }
    return o;
}

void kv_offloader_close(kv_offloader *o)
{
    if (!o)
        return;
    pthread_mutex_lock(&o->lock);
    o->is_closing = true;
    pthread_cond_broadcast(&o->has_work);
    pthread_mutex_unlock(&o->lock);
    for (const transfer_queue *queue = o->queues; queue < o->queues + N_QUEUES; queue++)
        if (queue->has_thread)
            pthread_join(queue->thread, NULL);
    pthread_cond_destroy(&o->has_work);
    pthread_mutex_destroy(&o->lock);

    host_cache_free(o->host);
    free(o);
}

void kv_offloader_list_disk(const kv_offloader *o, buffer *blocks)
{
    disk_cache_list(o->disk, blocks);
}
