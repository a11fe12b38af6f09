#include "cluster/handshake_listener.h"

#include "base/sockets.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static const double HANDSHAKE_SECONDS = 5;

static handshake remove_pending(handshake_listener *l, int32_t index)
{
    handshake removed = l->pending[index];
    l->n_pending--;
    memmove(&l->pending[index], &l->pending[index + 1], (size_t)(l->n_pending - index) * sizeof removed);
    return removed;
}

/* When the list is full, the oldest connection is closed, so idle connections cannot keep a new one out. */
static void accept_connection(handshake_listener *l)
{
    handshake newest = {.socket = accept4(l->listener, NULL, NULL, SOCK_CLOEXEC),
                        .deadline = monotonic_seconds() + HANDSHAKE_SECONDS};
    if (newest.socket < 0) {
        /* Without a free descriptor the listener stays readable, and the caller's loop would spin. */
        if (errno == EMFILE || errno == ENFILE)
            usleep(10000);
        return;
    }
    if (l->n_pending == MAX_PENDING_HANDSHAKES)
        close(remove_pending(l, 0).socket);
    os_random_bytes(newest.challenge, sizeof newest.challenge);
    socket_send(newest.socket, newest.challenge, sizeof newest.challenge);
    l->pending[l->n_pending++] = newest;
}

bool handshake_listener_next(handshake_listener *l, double seconds, handshake *completed)
{
    INVARIANT(l->hello_bytes <= MAX_HELLO_BYTES);
    struct pollfd watched[1 + MAX_PENDING_HANDSHAKES] = {{.fd = l->listener, .events = POLLIN}};
    for (int32_t i = 0; i < l->n_pending; i++)
        watched[1 + i] = (struct pollfd){.fd = l->pending[i].socket, .events = POLLIN};
    poll(watched, 1 + (nfds_t)l->n_pending, (int)(1e3 * seconds));
    for (int32_t i = l->n_pending - 1; i >= 0; i--) {
        handshake *h = &l->pending[i];
        bool is_readable = watched[1 + i].revents != 0;
        ssize_t count = 0;
        if (is_readable)
            count = recv(h->socket, h->hello + h->n_received, l->hello_bytes - h->n_received, MSG_DONTWAIT);
        h->n_received += (size_t)MAX(count, 0);
        if (h->n_received == l->hello_bytes) {
            *completed = remove_pending(l, i);
            return true;
        }
        if (is_readable ? count <= 0 : monotonic_seconds() > h->deadline)
            close(remove_pending(l, i).socket);
    }
    if (watched[0].revents)
        accept_connection(l);
    return false;
}

void handshake_listener_close(handshake_listener *l)
{
    while (l->n_pending > 0)
        close(l->pending[--l->n_pending].socket);
    if (l->listener >= 0)
        close(l->listener);
    l->listener = -1;
}
