#include "cluster/porter.h"

#include "cluster/proof.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static const char PROTOCOL[8] = "glim-kv1";
static const double PATIENCE_SECONDS = 10;
/* On a CPU a chunk stays in the cache between its two copies. A GPU needs larger ones, to hide its launches.
 */
enum { CPU_CHUNK_BYTES = 1 << 20, GPU_CHUNK_BYTES = 32 << 20, N_STAGES = 2, MAX_ADDRESS_BYTES = 16 << 10 };

typedef struct {
    int32_t verdict, n_pages, chunk_bytes;
    head_shares held;
} welcome;

typedef struct {
    uint64_t tag; /* of the first chunk */
    int32_t chunk_bytes, address_bytes;
    head_shares wanted;
    char address[MAX_ADDRESS_BYTES];
} order_form;

struct porter {
    ucx *library;
    ucx_port *port; /* null after a failure */
    device *dev;
    dispatcher *ops;
    bool stages_on_host;
    int32_t chunk_bytes, max_pages;
    uint8_t *stages;
    uint64_t *checksums; /* on the device, followed by the items */
    size_t checksum_bytes;

    pthread_mutex_t lock;
    int socket; /* -1 between conversations */
    bool is_interrupted;
};

/* ---- Opening and closing ---- */

porter *porter_open(ucx *u, device_kind kind, bool stages_on_host, int32_t max_pages, int32_t n_layers,
                    error *err)
{
    porter *p = xmalloc(sizeof *p);
    *p = (porter){u,
                  .dev = device_open(kind, err),
                  .stages_on_host = stages_on_host,
                  .chunk_bytes = kind == DEVICE_CPU ? CPU_CHUNK_BYTES : GPU_CHUNK_BYTES,
                  .max_pages = max_pages,
                  .checksum_bytes = (size_t)n_layers * N_STATE_KINDS * sizeof *p->checksums,
                  .socket = -1};
    pthread_mutex_init(&p->lock, NULL);
    if (p->dev) {
        p->ops = dispatcher_create(p->dev, DTYPE_BF16);
        p->stages = (stages_on_host ? device_alloc_host
                                    : device_alloc)(p->dev, (size_t)N_STAGES * (size_t)p->chunk_bytes, err);
        p->checksums =
            p->stages
                ? device_alloc(p->dev, p->checksum_bytes + ((size_t)max_pages + 1) * sizeof(int32_t), err)
                : NULL;
    }
    if (p->checksums && dispatcher_allocate(p->ops, err) && (p->port = ucx_port_open(u, err)))
        return p;
    porter_close(p);
    return NULL;
}

void porter_close(porter *p)
{
    if (!p)
        return;
    ucx_port_close(p->port);
    (p->stages_on_host ? device_free_host : device_free)(p->dev, p->stages);
    device_free(p->dev, p->checksums);
    dispatcher_free(p->ops);
    device_close(p->dev);
    pthread_mutex_destroy(&p->lock);
    free(p);
}

device *porter_device(const porter *p)
{
    return p->dev;
}

static void set_socket(porter *p, int socket, bool interrupts)
{
    pthread_mutex_lock(&p->lock);
    p->is_interrupted |= interrupts;
    p->socket = interrupts ? p->socket : socket;
    if (p->is_interrupted && p->socket >= 0)
        shutdown(p->socket, SHUT_RDWR);
    pthread_mutex_unlock(&p->lock);
}

void porter_interrupt(porter *p)
{
    set_socket(p, -1, true);
}

/* ---- Either side ---- */

static bool begin_conversation(porter *p, int socket, error *err)
{
    socket_set_patience(socket, PATIENCE_SECONDS);
    set_socket(p, socket, false);
    return p->port || (p->port = ucx_port_open(p->library, err));
}

static bool end_conversation(porter *p, int socket, bool ok)
{
    set_socket(p, -1, false);
    close(socket);
    if (!ok)
        ucx_port_close(p->port), p->port = NULL;
    return ok;
}

static bool is_heard(bool ok, error *err)
{
    if (!ok)
        fail(err, "the other server has hung up, or said nothing for %.0f s", PATIENCE_SECONDS);
    return ok;
}

static parcel begin_parcel(const porter *p, const depot *d, const consignment *goods, const int32_t *pages,
                           head_shares heads)
{
    INVARIANT(goods->n_pages <= p->max_pages);
    int32_t *items = (int32_t *)((uint8_t *)p->checksums + p->checksum_bytes);
    device_upload(p->dev, items, pages, (size_t)goods->n_pages * sizeof *pages);
    device_upload(p->dev, items + goods->n_pages, &goods->slot, sizeof goods->slot);
    device_set_bytes(p->dev, p->checksums, 0, p->checksum_bytes);
    return (parcel){d->state, heads, goods->n_pages, items, .checksums = p->checksums};
}

static uint8_t *stage_of(const porter *p, int64_t chunk)
{
    return p->stages + chunk % N_STAGES * p->chunk_bytes;
}

static int64_t chunk_length(const order_form *form, int64_t n_bytes, int64_t chunk)
{
    return MIN(form->chunk_bytes, n_bytes - chunk * form->chunk_bytes);
}

static bool lies_within(head_share part, head_share whole)
{
    return part.count == 0 || (part.count > 0 && part.first >= whole.first &&
                               (int64_t)part.first + part.count <= whole.first + whole.count);
}

/* ---- The source ---- */

handover_verdict porter_judge(const depot *d, const consignment *goods, const caller *c)
{
    handover_greeting g;
    memcpy(&g, c->greeting, sizeof g);
    if (g.id != goods->ticket.id ||
        !proof_holds((span){(const char *)goods->ticket.token, sizeof goods->ticket.token}, c->challenge, &g,
                     sizeof g))
        return HANDOVER_UNKNOWN;
    if (memcmp(g.protocol, PROTOCOL, sizeof PROTOCOL) != 0 ||
        memcmp(&g.model, &d->model, sizeof g.model) != 0)
        return HANDOVER_OTHER_MODEL;
    return memcmp(&g.prompt, &goods->prompt, sizeof g.prompt) == 0 ? HANDOVER_GRANTED : HANDOVER_OTHER_PROMPT;
}

void porter_refuse(int socket, handover_verdict why)
{
    socket_send(socket, &(welcome){.verdict = why}, sizeof(welcome));
    close(socket);
}

static bool is_sound(const order_form *form, const welcome *offer)
{
    bool ok = form->chunk_bytes > 0 && form->chunk_bytes <= offer->chunk_bytes &&
              form->chunk_bytes % 16 == 0 && form->address_bytes > 0 &&
              form->address_bytes <= MAX_ADDRESS_BYTES;
    for (int kind = 0; kind < N_STATE_KINDS; kind++)
        ok = ok && lies_within(form->wanted.of[kind], offer->held.of[kind]);
    return ok;
}

static bool send_chunks(porter *p, parcel *goods, const order_form *form, int socket, error *err)
{
    int64_t n_bytes = parcel_bytes(goods), n_chunks = CEIL_DIV(n_bytes, form->chunk_bytes);
    ucx_request sent[N_STAGES] = {NULL};
    if (n_chunks > 0 && !ucx_connect(p->port, (span){form->address, (size_t)form->address_bytes}, err))
        return false;
    for (int64_t i = 0; i < n_chunks + N_STAGES; i++) {
        if (!ucx_wait(p->port, &sent[i % N_STAGES], socket, PATIENCE_SECONDS, err))
            return false;
        if (i >= n_chunks)
            continue;
        parcel_move(goods, p->ops, stage_of(p, i), chunk_length(form, n_bytes, i), false);
        if (!device_wait(p->dev, err))
            return false;
        sent[i % N_STAGES] = ucx_send(p->port, stage_of(p, i), (size_t)chunk_length(form, n_bytes, i),
                                      form->tag + (uint64_t)i);
    }
    return true;
}

static bool give(porter *p, const depot *d, const consignment *goods, const int32_t *pages, int socket,
                 error *err)
{
    welcome offer = {HANDOVER_GRANTED, goods->n_pages, p->chunk_bytes, layout_heads(d->state->layout)};
    order_form form = {0};
    if (!is_heard(socket_send(socket, &offer, sizeof offer) && socket_receive(socket, &form, sizeof form),
                  err))
        return false;
    if (!is_sound(&form, &offer))
        return fail(err, "the other server asks for what was not offered");
    parcel packed = begin_parcel(p, d, goods, pages, form.wanted);
    if (!send_chunks(p, &packed, &form, socket, err))
        return false;
    void *checksums = xmalloc(p->checksum_bytes);
    device_download(p->dev, checksums, p->checksums, p->checksum_bytes);
    bool ok = device_wait(p->dev, err) && is_heard(socket_send(socket, checksums, p->checksum_bytes), err);
    free(checksums);
    /* Some transports still need the sender's help with what counts as sent. */
    return ok &&
           is_heard(ucx_tend(p->port, socket, PATIENCE_SECONDS) && socket_receive(socket, &(char){0}, 1),
                    err);
}

bool porter_give(porter *p, const depot *d, const consignment *goods, const int32_t *pages, int socket,
                 error *err)
{
    return end_conversation(p, socket,
                            begin_conversation(p, socket, err) && give(p, d, goods, pages, socket, err));
}

/* ---- The reader ---- */

/* Each kind's heads that have arrived, of those that the rank has. Sources' shares are the same or apart. */
typedef struct {
    head_shares own, taken[MAX_SOURCES];
    int32_t n_asked, n_heads[N_STATE_KINDS];
} tally;

static head_shares take_share(tally *t, const head_shares *held)
{
    head_shares *wanted = &t->taken[t->n_asked++];
    for (int kind = 0; kind < N_STATE_KINDS; kind++) {
        head_share own = t->own.of[kind], theirs = held->of[kind];
        int64_t first = MAX(own.first, theirs.first),
                end = MIN(own.first + own.count, (int64_t)theirs.first + theirs.count);
        for (const head_shares *earlier = t->taken; earlier < wanted; earlier++)
            if (earlier->of[kind].first < end && first < earlier->of[kind].first + earlier->of[kind].count)
                end = first;
        wanted->of[kind] =
            end > first ? (head_share){(int32_t)first, (int32_t)(end - first), own.n_whole} : (head_share){0};
        t->n_heads[kind] += wanted->of[kind].count;
    }
    return *wanted;
}

static bool receive_chunks(porter *p, parcel *goods, const order_form *form, int socket, error *err)
{
    int64_t n_bytes = parcel_bytes(goods), n_chunks = CEIL_DIV(n_bytes, form->chunk_bytes);
    ucx_request awaited[N_STAGES] = {NULL};
    for (int64_t i = -N_STAGES; i < n_chunks; i++) {
        int64_t next = i + N_STAGES;
        if (i >= 0) {
            if (!ucx_wait(p->port, &awaited[i % N_STAGES], socket, PATIENCE_SECONDS, err))
                return false;
            parcel_move(goods, p->ops, stage_of(p, i), chunk_length(form, n_bytes, i), true);
            if (!device_wait(p->dev, err))
                return false;
        }
        if (next < n_chunks)
            awaited[next % N_STAGES] =
                ucx_receive(p->port, stage_of(p, next), (size_t)chunk_length(form, n_bytes, next),
                            form->tag + (uint64_t)next);
    }
    return true;
}

static bool compare_checksums(const porter *p, int socket, error *err)
{
    size_t count = p->checksum_bytes / sizeof *p->checksums;
    uint64_t *ours = xcalloc(2 * count, sizeof *ours), *theirs = ours + count;
    device_download(p->dev, ours, p->checksums, p->checksum_bytes);
    bool ok = device_wait(p->dev, err) && is_heard(ucx_tend(p->port, socket, PATIENCE_SECONDS) &&
                                                       socket_receive(socket, theirs, p->checksum_bytes),
                                                   err);
    for (size_t i = 0; ok && i < count; i++)
        if (ours[i] != theirs[i])
            ok = fail(err, "the state of layer %zu was damaged on its way", i / N_STATE_KINDS);
    free(ours);
    return ok;
}

static bool ask(int socket, const depot *d, const consignment *goods, welcome *offer, error *err)
{
    static const char *const refusals[N_HANDOVER_VERDICTS] = {
        [HANDOVER_UNKNOWN] =
            "it holds nothing for this ticket, which has expired, was used, or is from before a restart",
        [HANDOVER_OTHER_MODEL] = "it has another model or layout of state; the two must agree in --dtype, "
                                 "--kv-cache-dtype and whether they draft",
        [HANDOVER_OTHER_PROMPT] = "it holds the state of another prompt",
    };
    handover_greeting g = {.id = goods->ticket.id,
                           .reader = d->index,
                           .n_readers = d->group_size,
                           .model = d->model,
                           .prompt = goods->prompt};
    memcpy(g.protocol, PROTOCOL, sizeof PROTOCOL);
    span token = {(const char *)goods->ticket.token, sizeof goods->ticket.token};
    if (!is_heard(proof_greet(socket, token, &g, sizeof g) && socket_receive(socket, offer, sizeof *offer),
                  err))
        return false;
    if (offer->verdict > HANDOVER_GRANTED && offer->verdict < N_HANDOVER_VERDICTS)
        return fail(err, "%s", refusals[offer->verdict]);
    return (offer->verdict == HANDOVER_GRANTED && offer->n_pages == goods->n_pages &&
            offer->chunk_bytes > 0 && offer->chunk_bytes % 16 == 0) ||
           fail(err, "it does not answer as glim does");
}

static bool take(porter *p, const depot *d, const consignment *goods, const int32_t *pages, int socket,
                 tally *t, error *err)
{
    welcome offer = {0};
    span address = ucx_address(p->port);
    if (address.length > MAX_ADDRESS_BYTES)
        return fail(err, "UCX's address has %zu bytes; UCX_NET_DEVICES can leave it fewer devices",
                    address.length);
    if (!ask(socket, d, goods, &offer, err))
        return false;
    order_form form = {0, MIN(offer.chunk_bytes, p->chunk_bytes), (int32_t)address.length,
                       .wanted = take_share(t, &offer.held)};
    draw_random_bytes(&form.tag, sizeof form.tag);
    memcpy(form.address, address.data, address.length);
    parcel unpacked = begin_parcel(p, d, goods, pages, form.wanted);
    bool ok = is_heard(socket_send(socket, &form, sizeof form), err) &&
              receive_chunks(p, &unpacked, &form, socket, err) && compare_checksums(p, socket, err);
    if (ok)
        socket_send(socket, "", 1);
    return ok;
}

bool porter_fetch(porter *p, const depot *d, const consignment *goods, const int32_t *pages, error *err)
{
    const handover_ticket *ticket = &goods->ticket;
    tally t = {.own = layout_heads(d->state->layout)};
    /* Each reader starts with its counterpart, so that what all sources have comes from all of them. */
    for (int32_t i = 0; i < ticket->n_sources; i++) {
        const socket_address *source =
            &ticket->sources[(d->index * ticket->n_sources / d->group_size + i) % ticket->n_sources];
        int socket = socket_connect(source->host, source->port, PATIENCE_SECONDS, err);
        if (socket < 0)
            return false;
        if (!end_conversation(
                p, socket, begin_conversation(p, socket, err) && take(p, d, goods, pages, socket, &t, err)))
            return error_prefix(err, "%s port %d", source->host, source->port);
    }
    for (int kind = 0; kind < N_STATE_KINDS; kind++)
        if (t.n_heads[kind] != t.own.of[kind].count)
            return fail(err, "the ticket's sources lack some heads' state");
    return true;
}
