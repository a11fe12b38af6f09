#include "cluster/kv_transfer/kv_transport_pool.h"

#include "base/threads.h"

#include <stdlib.h>
#include <sys/queue.h>

enum { N_TRANSPORTS = 4 };

typedef struct waiter {
    TAILQ_ENTRY(waiter) link;
    uint64_t server_id;
    kv_transport *granted;
    pthread_cond_t is_granted;
} waiter;

typedef struct {
    kv_transport *transport;
    bool is_in_use;
    uint64_t server_id;
} pool_entry;

struct kv_transport_pool {
    pthread_mutex_t lock;
    pool_entry entries[N_TRANSPORTS];
    TAILQ_HEAD(, waiter) waiters;
};

kv_transport_pool *kv_transport_pool_open(const kv_transport_options *options, error *err)
{
    kv_transport_pool *pool = xcalloc(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    TAILQ_INIT(&pool->waiters);
    for (pool_entry *e = pool->entries; e < pool->entries + N_TRANSPORTS; e++) {
        e->transport = kv_transport_open(options, err);
        if (!e->transport) {
            kv_transport_pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

int64_t kv_transport_pool_gpu_bytes(void)
{
    return (int64_t)N_TRANSPORTS * 2 * kv_transport_chunk_bytes(DEVICE_CUDA);
}

void kv_transport_pool_close(kv_transport_pool *pool)
{
    if (!pool)
        return;
    for (pool_entry *e = pool->entries; e < pool->entries + N_TRANSPORTS; e++)
        kv_transport_close(e->transport);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void kv_transport_pool_free_event(kv_transport_pool *pool, device_event *event)
{
    device_event_free(kv_transport_device(pool->entries[0].transport), event);
}

/* A server may take a transport only while more are free than it already holds. So one server gets at most
 * half of them, and it takes three stalled servers at once to delay a fourth. */
static pool_entry *find_entry_for(kv_transport_pool *pool, uint64_t server_id)
{
    pool_entry *first_free = NULL;
    int n_free = 0, n_held = 0;
    for (pool_entry *e = pool->entries; e < pool->entries + N_TRANSPORTS; e++) {
        n_free += !e->is_in_use;
        n_held += e->is_in_use && e->server_id == server_id;
        if (!e->is_in_use && !first_free)
            first_free = e;
    }
    return n_free > n_held ? first_free : NULL;
}

static void grant_to_waiters(kv_transport_pool *pool)
{
    for (waiter *w = TAILQ_FIRST(&pool->waiters); w; w = TAILQ_NEXT(w, link)) {
        pool_entry *e = w->granted ? NULL : find_entry_for(pool, w->server_id);
        if (!e)
            continue;
        e->is_in_use = true;
        e->server_id = w->server_id;
        w->granted = e->transport;
        pthread_cond_signal(&w->is_granted);
    }
}

kv_transport *kv_transport_acquire(kv_transport_pool *pool, uint64_t server_id, int socket, error *err)
{
    waiter self = {.server_id = server_id, .is_granted = PTHREAD_COND_INITIALIZER};
    bool is_peer_alive = true;
    pthread_mutex_lock(&pool->lock);
    TAILQ_INSERT_TAIL(&pool->waiters, &self, link);
    grant_to_waiters(pool);
    while (!self.granted && is_peer_alive) {
        if (cond_wait_seconds(&self.is_granted, &pool->lock, 1))
            continue;
        pthread_mutex_unlock(&pool->lock);
        is_peer_alive = kv_signal_queued(socket, err);
        pthread_mutex_lock(&pool->lock);
    }
    TAILQ_REMOVE(&pool->waiters, &self, link);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_destroy(&self.is_granted);
    if (is_peer_alive)
        return self.granted;
    if (self.granted)
        kv_transport_release(pool, self.granted);
    return NULL;
}

void kv_transport_release(kv_transport_pool *pool, kv_transport *transport)
{
    pthread_mutex_lock(&pool->lock);
    for (pool_entry *e = pool->entries; e < pool->entries + N_TRANSPORTS; e++)
        if (e->transport == transport)
            e->is_in_use = false;
    grant_to_waiters(pool);
    pthread_mutex_unlock(&pool->lock);
}
