#include "fuzz/network.h"

#include "base/sockets.h"
#include "cluster/handshake_listener.h"
#include "cluster/kv_transfer/ucx.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_PARTS = 32, HEAD_BYTES = 3, PADDING_BYTES = 20 << 10, SECONDS_OF_SILENCE = 3600 };

/* One thread at a time takes parts. */
static struct {
    span script, hello, secret;
    int far_ends[MAX_PARTS], n_parts, n_signed;
} net;
static atomic_bool has_sessions, is_accepting;
static atomic_llong seconds_skipped;
static atomic_size_t n_bytes_sent;

/* ---- The script ---- */

void network_begin(span script, span hello, span secret)
{
    net.script = script, net.hello = hello, net.secret = secret;
    net.n_signed = 0, n_bytes_sent = 0;
    has_sessions = false;
    is_accepting = true;
}

void network_serve_sessions(void)
{
    has_sessions = true;
    is_accepting = false;
}

void network_begin_accepting(void)
{
    is_accepting = true;
}

static bool is_session_open(void)
{
    for (int i = 0; has_sessions && i < net.n_parts; i++)
        if (poll(&(struct pollfd){.fd = net.far_ends[i]}, 1, 0) == 0) /* it reports only a hang-up */
            return true;
    return false;
}

void network_end(void)
{
    while (net.n_parts > 0)
        close(net.far_ends[--net.n_parts]);
}

static span take_bytes(span *from, size_t most)
{
    span taken = {from->data, MIN(most, from->length)};
    *from = (span){from->data + taken.length, from->length - taken.length};
    return taken;
}

static bool take_part(span *part, int *flags)
{
    if (net.script.length < HEAD_BYTES || net.n_parts == MAX_PARTS) {
        seconds_skipped += SECONDS_OF_SILENCE;
        return false;
    }
    const uint8_t *head = (const uint8_t *)take_bytes(&net.script, HEAD_BYTES).data;
    *flags = head[0];
    *part = take_bytes(&net.script, head[1] | (size_t)head[2] << 8);
    return true;
}

/* Returns the near end. */
static int open_saying(span bytes, int flags, int *far_end)
{
    static const char zeros[PADDING_BYTES];
    int ends[2];
    INVARIANT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 &&
              socket_send(ends[1], bytes.data, bytes.length) &&
              socket_send(ends[1], zeros, flags & PART_IS_PADDED ? sizeof zeros : 0));
    shutdown(ends[1], SHUT_WR);
    *far_end = ends[1];
    return ends[0];
}

int network_open_part(void)
{
    span part;
    int flags;
    return take_part(&part, &flags) ? open_saying(part, flags, &net.far_ends[net.n_parts++]) : -1;
}

void network_read_first(buffer *said)
{
    char bytes[MAX_HELLO_BYTES];
    ssize_t count = recv(net.far_ends[0], bytes, sizeof bytes, MSG_DONTWAIT);
    INVARIANT(count > 0);
    buffer_append(said, bytes, (size_t)count);
}

int network_count_signed(void)
{
    return net.n_signed;
}

static void sign(handshake *c, size_t n_bytes)
{
    int far_end, socket = open_saying((span){(const char *)c->challenge, sizeof c->challenge}, 0, &far_end);
    INVARIANT(auth_send_hello(socket, net.secret, c->hello, n_bytes));
    close(socket);
    close(far_end);
    net.n_signed++;
}

/* ---- Sockets and time ---- */

#define IN_PLACE_OF(name) __asm__("__wrap_" #name)
int pretend_listen(const char *host, int32_t port, error *err) IN_PLACE_OF(socket_listen);
int pretend_connect(const char *host, int32_t port, double timeout_seconds, error *err)
    IN_PLACE_OF(socket_connect);
bool pretend_handshake_listener_next(handshake_listener *l, double seconds, handshake *completed)
    IN_PLACE_OF(handshake_listener_next);
double pretend_seconds(void) IN_PLACE_OF(monotonic_seconds);
double real_seconds(void) __asm__("__real_monotonic_seconds");
int pretend_usleep(useconds_t microseconds) IN_PLACE_OF(usleep);
/* A failed cluster sets an alarm that ends the process. */
unsigned pretend_alarm(unsigned seconds) IN_PLACE_OF(alarm);
sighandler_t pretend_signal(int number, sighandler_t handler) IN_PLACE_OF(signal);

int pretend_listen(const char *host, int32_t port, error *err)
{
    (void)host, (void)port, (void)err;
    return socket(AF_UNIX, SOCK_STREAM, 0);
}

int pretend_connect(const char *host, int32_t port, double timeout_seconds, error *err)
{
    (void)host, (void)port, (void)timeout_seconds;
    int socket = network_open_part();
    if (socket < 0)
        fail(err, "nobody is there");
    return socket;
}

bool pretend_handshake_listener_next(handshake_listener *l, double seconds, handshake *completed)
{
    (void)seconds;
    span part;
    int flags;
    if (!is_accepting || is_session_open() || !take_part(&part, &flags)) {
        sched_yield();
        return false;
    }
    INVARIANT(l->hello_bytes == net.hello.length);
    /* The challenge differs from the one of zeros that the recorded hello answers, so a replay must fail. */
    *completed = (handshake){.challenge = {1}, .n_received = l->hello_bytes};
    span differences = take_bytes(&part, l->hello_bytes);
    for (size_t i = 0; i < l->hello_bytes; i++)
        completed->hello[i] = net.hello.data[i] ^ (i < differences.length ? differences.data[i] : 0);
    if (flags & PART_IS_SIGNED)
        sign(completed, l->hello_bytes);
    completed->socket = open_saying(part, flags, &net.far_ends[net.n_parts++]);
    return true;
}

double pretend_seconds(void)
{
    return real_seconds() + (double)seconds_skipped;
}

int pretend_usleep(useconds_t microseconds)
{
    (void)microseconds;
    return 0;
}

unsigned pretend_alarm(unsigned seconds)
{
    (void)seconds;
    return 0;
}

sighandler_t pretend_signal(int number, sighandler_t handler)
{
    (void)number, (void)handler;
    return SIG_DFL;
}

/* ---- In place of ucx.c: what is sent is only read, and zeros arrive ---- */

static char handle;

size_t network_count_bytes_sent(void)
{
    return n_bytes_sent;
}

ucx *ucx_open(bool is_local, error *err)
{
    (void)is_local, (void)err;
    return (ucx *)&handle;
}

void ucx_close(ucx *u)
{
    (void)u;
}

bool ucx_supports_memory(const ucx *u, device_kind memory)
{
    (void)u, (void)memory;
    return true;
}

ucx_worker *ucx_worker_open(ucx *u, error *err)
{
    (void)u, (void)err;
    return (ucx_worker *)&handle;
}

void ucx_worker_close(ucx_worker *w)
{
    (void)w;
}

bool ucx_worker_has_room(const ucx_worker *w)
{
    (void)w;
    return true;
}

span ucx_address(const ucx_worker *w)
{
    (void)w;
    return span_of("nowhere");
}

/* Reads every byte, so that the sanitizer checks the range. */
static void read_all(span bytes)
{
    buffer copy = {0};
    buffer_append(&copy, bytes.data, bytes.length);
    buffer_free(&copy);
}

bool ucx_connect(ucx_worker *w, span address, error *err)
{
    (void)w, (void)err;
    read_all(address);
    return true;
}

ucx_request ucx_send(ucx_worker *w, const void *bytes, size_t n_bytes, uint64_t tag)
{
    (void)w, (void)tag;
    read_all((span){bytes, n_bytes});
    n_bytes_sent += n_bytes;
    return NULL;
}

ucx_request ucx_receive(ucx_worker *w, void *bytes, size_t n_bytes, uint64_t tag)
{
    (void)w, (void)tag;
    memset(bytes, 0, n_bytes);
    return NULL;
}

bool ucx_wait(ucx_worker *w, ucx_request *request, int socket, double seconds, error *err)
{
    (void)w, (void)request, (void)socket, (void)seconds, (void)err;
    return true;
}

bool ucx_progress_until_readable(ucx_worker *w, int socket, double seconds)
{
    (void)w, (void)socket, (void)seconds;
    return true;
}
