/* A doorman lets in readers who have a ticket, and ends leases. Some porters give, and others fetch, so two
 * servers that fetch from each other cannot hold each other up. */
#include "cluster/courier.h"

#include "base/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

enum { PORTERS_EACH_WAY = 2 };
static const double LOOKING_SECONDS = 0.1;

typedef struct job {
    TAILQ_ENTRY(job) link;
    consignment goods;
    int32_t *pages;
    device_event *ready;
    rank_notice outcome;
    /* Of an offer. */
    double deadline;
    int32_t n_readers, n_called, n_in_hand;
    bool has_called[MAX_RANKS];
} job;

/* A fetch, or one reader's call on an offer. */
typedef struct errand {
    TAILQ_ENTRY(errand) link;
    job *of;
    int socket;
} errand;

typedef TAILQ_HEAD(, errand) errand_queue;

typedef struct {
    courier *owner;
    porter *porter;
    errand_queue *queue;
    pthread_t thread;
    bool has_thread;
} hand;

struct courier {
    handover_options options;
    cluster *ranks;
    depot depot;
    ucx *library;
    lobby lobby;
    pthread_t doorman;
    bool has_doorman;
    hand hands[2 * PORTERS_EACH_WAY];
    int32_t n_hands;

    pthread_mutex_t lock;
    pthread_cond_t has_errand;
    TAILQ_HEAD(, job) offers;
    errand_queue calls, fetches;
    atomic_bool is_closing;
};

/* ---- Jobs, under the lock ---- */

static job *make_job(const consignment *goods, const int32_t *pages, device_event *ready)
{
    job *j = xcalloc(1, sizeof *j);
    j->goods = *goods, j->ready = ready, j->outcome.subject = goods->subject;
    j->pages =
        memcpy(xcalloc((size_t)goods->n_pages, sizeof *pages), pages, (size_t)goods->n_pages * sizeof *pages);
    return j;
}

static void note_failure(job *j, const char *cause)
{
    if (!j->outcome.has_failed)
        snprintf(j->outcome.cause, sizeof j->outcome.cause, "%.*s", (int)sizeof j->outcome.cause - 1, cause);
    j->outcome.has_failed = true;
}

static void end_job(courier *c, job *j)
{
    if (!c->is_closing)
        cluster_notify(c->ranks, &j->outcome);
    device_event_free(porter_device(c->hands->porter), j->ready);
    free(j->pages);
    free(j);
}

/* Once all its readers have been, or none may come any more. */
static void review_offer(courier *c, job *j)
{
    bool have_all_called = j->n_called > 0 && j->n_called == j->n_readers;
    if (j->n_in_hand > 0 || !(have_all_called || monotonic_seconds() > j->deadline || c->is_closing))
        return;
    if (!have_all_called)
        note_failure(j, "its lease ran out");
    TAILQ_REMOVE(&c->offers, j, link);
    end_job(c, j);
}

static void review_offers(courier *c)
{
    for (job *j = TAILQ_FIRST(&c->offers), *next; j; j = next) {
        next = TAILQ_NEXT(j, link);
        review_offer(c, j);
    }
}

static void post_errand(courier *c, errand_queue *queue, job *j, int socket)
{
    errand *e = xmalloc(sizeof *e);
    *e = (errand){.of = j, .socket = socket};
    TAILQ_INSERT_TAIL(queue, e, link);
    pthread_cond_broadcast(&c->has_errand);
}

void courier_offer(courier *c, const consignment *goods, const int32_t *pages, device_event *ready)
{
    job *j = make_job(goods, pages, ready);
    j->deadline = monotonic_seconds() + c->options.lease_seconds;
    pthread_mutex_lock(&c->lock);
    TAILQ_INSERT_TAIL(&c->offers, j, link);
    pthread_mutex_unlock(&c->lock);
}

void courier_fetch(courier *c, const consignment *goods, const int32_t *pages, device_event *ready)
{
    pthread_mutex_lock(&c->lock);
    post_errand(c, &c->fetches, make_job(goods, pages, ready), -1);
    pthread_mutex_unlock(&c->lock);
}

/* ---- The doorman ---- */

static bool is_first_call(const job *j, const handover_greeting *g)
{
    return monotonic_seconds() <= j->deadline && g->reader >= 0 && g->reader < g->n_readers &&
           g->n_readers <= MAX_RANKS && (j->n_called == 0 || g->n_readers == j->n_readers) &&
           !j->has_called[g->reader];
}

static void answer(courier *c, const caller *who)
{
    handover_greeting g;
    memcpy(&g, who->greeting, sizeof g);
    job *j = TAILQ_FIRST(&c->offers);
    while (j && j->goods.ticket.id != g.id)
        j = TAILQ_NEXT(j, link);
    handover_verdict verdict =
        j && is_first_call(j, &g) ? porter_judge(&c->depot, &j->goods, who) : HANDOVER_UNKNOWN;
    if (verdict == HANDOVER_GRANTED) {
        j->n_readers = g.n_readers, j->has_called[g.reader] = true;
        j->n_called++, j->n_in_hand++;
        post_errand(c, &c->calls, j, who->socket);
    } else {
        porter_refuse(who->socket, verdict);
    }
}

static void *keep_door(void *argument)
{
    courier *c = argument;
    for (double reviewed_at = 0; !c->is_closing;) {
        caller who;
        bool has_caller = lobby_next(&c->lobby, LOOKING_SECONDS, &who);
        pthread_mutex_lock(&c->lock);
        if (has_caller)
            answer(c, &who);
        if (monotonic_seconds() - reviewed_at >= LOOKING_SECONDS)
            review_offers(c), reviewed_at = monotonic_seconds();
        pthread_mutex_unlock(&c->lock);
    }
    return NULL;
}

/* ---- The porters ---- */

/* Called and returns with the lock held. While closing, it only cleans up. */
static void run_errand(courier *c, const hand *h, errand e)
{
    job *j = e.of;
    error err = {"the server is stopping"};
    pthread_mutex_unlock(&c->lock);
    bool ok = !c->is_closing && device_event_wait(porter_device(h->porter), j->ready, &err);
    if (ok)
        ok = e.socket >= 0 ? porter_give(h->porter, &c->depot, &j->goods, j->pages, e.socket, &err)
                           : porter_fetch(h->porter, &c->depot, &j->goods, j->pages, &err);
    else if (e.socket >= 0)
        close(e.socket);
    pthread_mutex_lock(&c->lock);
    if (!ok)
        note_failure(j, err.message);
    if (e.socket >= 0)
        j->n_in_hand--, review_offer(c, j);
    else
        end_job(c, j);
}

static void *carry(void *argument)
{
    const hand *h = argument;
    courier *c = h->owner;
    pthread_mutex_lock(&c->lock);
    while (!c->is_closing || !TAILQ_EMPTY(h->queue)) {
        errand *e = TAILQ_FIRST(h->queue);
        if (!e) {
            pthread_cond_wait(&c->has_errand, &c->lock);
            continue;
        }
        TAILQ_REMOVE(h->queue, e, link);
        run_errand(c, h, *e);
        free(e);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

/* ---- Opening and closing ---- */

static bool equip(courier *c, device_kind kind, int32_t max_pages, int32_t n_layers, error *err)
{
    const handover_options *o = &c->options;
    if (o->gives) {
        int32_t port = o->address.port > 0 ? o->address.port + cluster_rank(c->ranks) : 0;
        c->lobby.listener = socket_listen(o->address.host, port, err);
        if (c->lobby.listener < 0)
            return error_prefix(err, "handovers");
    }
    c->library = ucx_open(socket_is_loopback(o->address.host) && o->allowed.count == 0, err);
    if (!c->library)
        return false;
    bool stages_on_host = o->stages_on_host || !ucx_reaches(c->library, kind);
    if (stages_on_host && !o->stages_on_host)
        log_warning("this UCX cannot reach the GPU's memory, so state goes through the host's");
    for (int32_t i = 0; i < 2 * PORTERS_EACH_WAY; i++) {
        bool gives = i < PORTERS_EACH_WAY;
        if (gives ? !o->gives : !o->takes)
            continue;
        hand *h = &c->hands[c->n_hands++];
        *h = (hand){c, porter_open(c->library, kind, stages_on_host, max_pages, n_layers, err),
                    .queue = gives ? &c->calls : &c->fetches};
        if (!h->porter)
            return false;
    }
    return true;
}

courier *courier_open(const handover_options *options, const rank_site *site, device_kind kind,
                      const state_layout *layout, int32_t max_pages, error *err)
{
    courier *c = xcalloc(1, sizeof *c);
    c->options = *options, c->ranks = site->ranks;
    c->depot = (depot){.index = site->place.index, .group_size = MAX(site->place.group_size, 1)};
    c->lobby.listener = -1, c->lobby.greeting_bytes = sizeof(handover_greeting);
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->has_errand, NULL);
    TAILQ_INIT(&c->offers);
    TAILQ_INIT(&c->calls);
    TAILQ_INIT(&c->fetches);
    if ((c->depot.group_size <= MAX_SOURCES ||
         fail(err, "handovers need a -tp of at most %d", MAX_SOURCES)) &&
        layout_check_movable(layout, err) && equip(c, kind, max_pages, layout->n_layers, err))
        return c;
    courier_close(c);
    return NULL;
}

bool courier_start(courier *c, const state_memory *state, const prefix_key *model, error *err)
{
    buffer all = {0};
    buffer_append(&all, model, sizeof *model);
    layout_describe(state->layout, &all);
    c->depot.state = state, c->depot.model = prefix_key_of_salt(buffer_span(&all));
    buffer_free(&all);
    bool ok = !c->options.gives || (c->has_doorman = pthread_create(&c->doorman, NULL, keep_door, c) == 0);
    for (hand *h = c->hands; ok && h < c->hands + c->n_hands; h++)
        ok = h->has_thread = pthread_create(&h->thread, NULL, carry, h) == 0;
    return ok || fail(err, "cannot start the threads for handovers");
}

void courier_close(courier *c)
{
    if (!c)
        return;
    c->is_closing = true;
    if (c->has_doorman)
        pthread_join(c->doorman, NULL);
    for (hand *h = c->hands; h < c->hands + c->n_hands && h->porter; h++)
        porter_interrupt(h->porter);
    pthread_mutex_lock(&c->lock);
    pthread_cond_broadcast(&c->has_errand);
    pthread_mutex_unlock(&c->lock);
    for (hand *h = c->hands; h < c->hands + c->n_hands && h->has_thread; h++)
        pthread_join(h->thread, NULL);
    for (errand *e; (e = TAILQ_FIRST(&c->calls)); free(e)) { /* let in as the porters were leaving */
        TAILQ_REMOVE(&c->calls, e, link);
        close(e->socket);
        e->of->n_in_hand--;
    }
    review_offers(c);
    for (hand *h = c->hands; h < c->hands + c->n_hands; h++)
        porter_close(h->porter);
    ucx_close(c->library);
    lobby_close(&c->lobby);
    pthread_cond_destroy(&c->has_errand);
    pthread_mutex_destroy(&c->lock);
    free(c);
}

socket_address courier_address(const courier *c)
{
    return socket_own_address(c->lobby.listener);
}
