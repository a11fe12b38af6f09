/* Tickets that name the same sources share a thread, which lives while it has claims. So a prefill server
 * that is frozen delays only the messages to itself. */
#include "cluster/kv_transfer/lease_keeper.h"

#include "base/threads.h"
#include "cluster/kv_transfer/kv_protocol.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

/* Most tickets are fetched sooner than this, and then cost no message. */
static const double FIRST_CLAIM_SECONDS = 0.25;
static const double MIN_RENEWAL_SECONDS = 0.03;
enum { MAX_DESTINATIONS = 256, RENEWALS_PER_LEASE = 3 };

typedef struct claim {
    TAILQ_ENTRY(claim) link;
    uint64_t ticket_id;
    uint8_t token[TICKET_TOKEN_BYTES];
    double due; /* when its next message is to be sent */
    bool is_ended, releases;
} claim;

/* Only its own thread removes a destination or its claims. */
typedef struct destination {
    LIST_ENTRY(destination) link;
    lease_keeper *keeper;
    int32_t n_sources;
    socket_address sources[MAX_SOURCES];
    TAILQ_HEAD(, claim) claims;
    pthread_cond_t has_news;
    int socket; /* -1 between messages */
} destination;

struct lease_keeper {
    pthread_mutex_t lock;
    pthread_cond_t has_no_destinations;
    LIST_HEAD(, destination) destinations;
    int32_t n_destinations;
    thread_joiner joiner;
    bool is_closing;
};

/* ---- A destination's thread, which holds the lock except while it uses the network ---- */

static bool send_to_source(destination *d, const socket_address *source, const claim *c, kv_purpose purpose,
                           kv_reply *reply)
{
    lease_keeper *k = d->keeper;
    error ignored;
    pthread_mutex_unlock(&k->lock);
    int socket = socket_connect(source->host, source->port, KV_TIMEOUT_SECONDS, &ignored);
    pthread_mutex_lock(&k->lock);
    if (socket < 0)
        return false;
    d->socket = socket;
    bool ok = !k->is_closing;
    pthread_mutex_unlock(&k->lock);
    ok = ok && kv_exchange_hello(socket, c->token, (kv_hello){.ticket_id = c->ticket_id, .purpose = purpose},
                                 reply, &ignored);
    pthread_mutex_lock(&k->lock);
    d->socket = -1;
    close(socket);
    return ok;
}

static void remove_claim(destination *d, claim *c)
{
    TAILQ_REMOVE(&d->claims, c, link);
    free(c);
}

/* Returns false if a source cannot be reached. */
static bool send_to_all_sources(destination *d, claim *c)
{
    kv_purpose purpose = c->is_ended ? PURPOSE_RELEASE : PURPOSE_CLAIM;
    double lease_seconds = 0; /* stays 0 if no source holds the state any more */
    for (int32_t i = 0; i < d->n_sources; i++) {
        kv_reply reply;
        if (!send_to_source(d, &d->sources[i], c, purpose, &reply))
            return false;
        lease_seconds = MAX(lease_seconds, 1e-3 * reply.lease_milliseconds);
    }
    if (purpose == PURPOSE_RELEASE || lease_seconds == 0)
        remove_claim(d, c);
    else if (!c->is_ended)
        c->due = monotonic_seconds() + MAX(lease_seconds / RENEWALS_PER_LEASE, MIN_RENEWAL_SECONDS);
    return true;
}

/* Drops the claims that have ended without a release, and returns the one that is due first, if any. */
static claim *next_claim(destination *d)
{
    claim *first = NULL;
    for (claim *c = TAILQ_FIRST(&d->claims), *next; c; c = next) {
        next = TAILQ_NEXT(c, link);
        if (c->is_ended && !c->releases)
            remove_claim(d, c);
        else if (!first || c->due < first->due)
            first = c;
    }
    return first;
}

static void remove_destination(destination *d)
{
    lease_keeper *k = d->keeper;
    for (claim *c = TAILQ_FIRST(&d->claims), *next; c; c = next) {
        next = TAILQ_NEXT(c, link);
        free(c);
    }
    LIST_REMOVE(d, link);
    pthread_cond_destroy(&d->has_news);
    free(d);
    if (--k->n_destinations == 0)
        pthread_cond_signal(&k->has_no_destinations);
}

static void *run_destination(void *argument)
{
    destination *d = argument;
    lease_keeper *k = d->keeper;
    pthread_mutex_lock(&k->lock);
    for (claim *c; !k->is_closing && (c = next_claim(d));) {
        double seconds = c->due - monotonic_seconds();
        if (seconds > 0)
            cond_wait_seconds(&d->has_news, &k->lock, seconds);
        else if (!send_to_all_sources(d, c))
            break;
    }
    remove_destination(d);
    thread_unlock_and_end(&k->joiner, &k->lock);
    return NULL;
}

/* ---- Any thread ---- */

static bool has_same_sources(const destination *d, const handover_ticket *ticket)
{
    bool is_same = d->n_sources == ticket->n_sources;
    for (int32_t i = 0; is_same && i < d->n_sources; i++)
        is_same = d->sources[i].port == ticket->sources[i].port &&
                  strcmp(d->sources[i].host, ticket->sources[i].host) == 0;
    return is_same;
}

static destination *find_destination(lease_keeper *k, const handover_ticket *ticket)
{
    destination *d = LIST_FIRST(&k->destinations);
    while (d && !has_same_sources(d, ticket))
        d = LIST_NEXT(d, link);
    return d;
}

static destination *add_destination(lease_keeper *k, const handover_ticket *ticket)
{
    destination *d = xcalloc(1, sizeof *d);
    d->keeper = k;
    d->socket = -1;
    d->n_sources = ticket->n_sources;
    memcpy(d->sources, ticket->sources, sizeof d->sources);
    TAILQ_INIT(&d->claims);
    pthread_cond_init(&d->has_news, NULL);
    LIST_INSERT_HEAD(&k->destinations, d, link);
    if (++k->n_destinations <= MAX_DESTINATIONS && thread_start(run_destination, d) == 0)
        return d;
    remove_destination(d);
    return NULL;
}

void lease_keeper_claim(lease_keeper *k, const handover_ticket *ticket)
{
    pthread_mutex_lock(&k->lock);
    destination *d = find_destination(k, ticket);
    if (!d)
        d = add_destination(k, ticket);
    if (d) {
        claim *c = xcalloc(1, sizeof *c);
        c->ticket_id = ticket->id;
        memcpy(c->token, ticket->token, sizeof c->token);
        c->due = monotonic_seconds() + FIRST_CLAIM_SECONDS;
        TAILQ_INSERT_TAIL(&d->claims, c, link);
        pthread_cond_signal(&d->has_news);
    }
    pthread_mutex_unlock(&k->lock);
}

void lease_keeper_end_claim(lease_keeper *k, const handover_ticket *ticket, bool releases)
{
    pthread_mutex_lock(&k->lock);
    destination *d = find_destination(k, ticket);
    claim *c = d ? TAILQ_FIRST(&d->claims) : NULL;
    while (c && (c->is_ended || c->ticket_id != ticket->id ||
                 memcmp(c->token, ticket->token, sizeof c->token) != 0))
        c = TAILQ_NEXT(c, link);
    if (c) {
        c->is_ended = true;
        c->releases = releases;
        c->due = 0;
        pthread_cond_signal(&d->has_news);
    }
    pthread_mutex_unlock(&k->lock);
}

lease_keeper *lease_keeper_create(void)
{
    lease_keeper *k = xcalloc(1, sizeof *k);
    pthread_mutex_init(&k->lock, NULL);
    pthread_cond_init(&k->has_no_destinations, NULL);
    return k;
}

void lease_keeper_free(lease_keeper *k)
{
    if (!k)
        return;
    pthread_mutex_lock(&k->lock);
    if (k->n_destinations > 0)
        cond_wait_seconds(&k->has_no_destinations, &k->lock, 1);
    k->is_closing = true;
    for (destination *d = LIST_FIRST(&k->destinations); d; d = LIST_NEXT(d, link)) {
        if (d->socket >= 0)
            shutdown(d->socket, SHUT_RDWR);
        pthread_cond_signal(&d->has_news);
    }
    while (k->n_destinations > 0)
        pthread_cond_wait(&k->has_no_destinations, &k->lock);
    thread_unlock_and_join_all(&k->joiner, &k->lock);
    pthread_cond_destroy(&k->has_no_destinations);
    pthread_mutex_destroy(&k->lock);
    free(k);
}
