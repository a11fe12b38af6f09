/* Mailboxes. Each has a thread that reads one peer's messages as they come, so that the peer never waits for
 * this rank to be ready for them. */
#include "cluster/cluster_private.h"

#include <stdlib.h>
#include <sys/queue.h>

typedef struct queued_message {
    TAILQ_ENTRY(queued_message) link;
    int32_t kind;
    buffer payload;
} queued_message;

struct mailbox {
    cluster *ranks;
    int32_t peer;
    mailbox_options options;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_changed;
    TAILQ_HEAD(, queued_message) messages;
    bool has_ended;
};

static void free_message(queued_message *message)
{
    buffer_free(&message->payload);
    free(message);
}

static void *read_messages(void *argument)
{
    mailbox *box = argument;
    for (bool has_ended = false; !has_ended;) {
        queued_message *message = xcalloc(1, sizeof *message);
        bool has_come = cluster_receive(box->ranks, box->peer, &message->kind, &message->payload);
        has_ended = !has_come || message->kind == box->options.last_kind;
        pthread_mutex_lock(&box->lock);
        if (has_come)
            TAILQ_INSERT_TAIL(&box->messages, message, link);
        else
            free_message(message);
        box->has_ended = has_ended;
        pthread_cond_signal(&box->has_changed);
        pthread_mutex_unlock(&box->lock);
        if (box->options.on_change)
            box->options.on_change(box->options.user);
    }
    return NULL;
}

void cluster_open_mailbox(cluster *c, int32_t peer, mailbox_options options)
{
    mailbox *box = c->mailboxes[peer] = xmalloc(sizeof *box);
    *box = (mailbox){.ranks = c, .peer = peer, .options = options};
    pthread_mutex_init(&box->lock, NULL);
    pthread_cond_init(&box->has_changed, NULL);
    TAILQ_INIT(&box->messages);
    if (pthread_create(&box->thread, NULL, read_messages, box) != 0)
        die("cannot start the thread that reads the messages of rank %d", peer);
}

void cluster_close_mailbox(cluster *c, int32_t peer)
{
    mailbox *box = c->mailboxes[peer];
    if (!box)
        return;
    pthread_join(box->thread, NULL);
    for (queued_message *message = TAILQ_FIRST(&box->messages), *next; message; message = next) {
        next = TAILQ_NEXT(message, link);
        free_message(message);
    }
    pthread_cond_destroy(&box->has_changed);
    pthread_mutex_destroy(&box->lock);
    free(box);
    c->mailboxes[peer] = NULL;
}

static queued_message *find_message(const mailbox *box, int32_t kind)
{
    queued_message *message = TAILQ_FIRST(&box->messages);
    while (message && kind != ANY_MESSAGE && message->kind != kind)
        message = TAILQ_NEXT(message, link);
    return message;
}

bool cluster_has_message(cluster *c, int32_t peer, int32_t kind)
{
    mailbox *box = c->mailboxes[peer];
    pthread_mutex_lock(&box->lock);
    bool has_one = box->has_ended || find_message(box, kind);
    pthread_mutex_unlock(&box->lock);
    return has_one;
}

bool cluster_take_message(cluster *c, int32_t peer, int32_t *kind, buffer *payload)
{
    mailbox *box = c->mailboxes[peer];
    if (!box)
        return cluster_receive(c, peer, kind, payload);
    queued_message *message = NULL;
    pthread_mutex_lock(&box->lock);
    while (!(message = find_message(box, *kind)) && !box->has_ended)
        pthread_cond_wait(&box->has_changed, &box->lock);
    if (message)
        TAILQ_REMOVE(&box->messages, message, link);
    pthread_mutex_unlock(&box->lock);
    if (!message)
        return false;
    buffer_free(payload);
    *payload = message->payload;
    *kind = message->kind;
    free(message);
    return true;
}
