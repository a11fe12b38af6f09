#include "cluster/muster.h"

#include "base/log.h"
#include "base/sockets.h"
#include "cluster/proof.h"
#include "commit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Another host may first have to download the model. */
static const double PATIENCE_SECONDS = 1800;
static const char BUILD[] = "glim " GLIM_VERSION " " GLIM_COMMIT;

typedef struct {
    prefix_key proof;
    char build[64];
    int32_t n_ranks, n_on_host, rank, line;
} greeting;

/* Empty for a welcome. */
typedef struct {
    char objection[256];
} verdict;

static span cluster_key(void)
{
    const char *key = getenv("GLIM_CLUSTER_KEY");
    return span_of(key ? key : "");
}

static greeting greeting_for(const muster_point *point, int32_t rank, line_kind line)
{
    greeting g = {.n_ranks = point->n_ranks, .n_on_host = point->n_on_host, .rank = rank, .line = line};
    snprintf(g.build, sizeof g.build, "%s", BUILD);
    return g;
}

static verdict judge(const muster_point *point, const greeting *g, const rank_lines *lines)
{
    verdict v = {""};
    greeting own = greeting_for(point, LEADER, 0);
    if (memcmp(g->build, own.build, sizeof own.build) != 0)
        snprintf(v.objection, sizeof v.objection, "the hosts differ in their builds: %s and %.63s", own.build,
                 g->build);
    else if (g->n_ranks != own.n_ranks || g->n_on_host != own.n_on_host)
        snprintf(v.objection, sizeof v.objection,
                 "the hosts differ in their layouts: %d ranks with %d on each host, and %d with %d",
                 own.n_ranks, own.n_on_host, g->n_ranks, g->n_on_host);
    else if (g->rank < own.n_on_host || g->rank >= own.n_ranks || g->line < 0 || g->line >= N_LINES ||
             lines[g->rank].sockets[g->line] >= 0)
        snprintf(v.objection, sizeof v.objection, "two hosts have --node-rank %d", g->rank / own.n_on_host);
    return v;
}

/* A stranger is sent away. A host that knows the key, and does not fit, is an error. */
static bool admit(const muster_point *point, const caller *c, rank_lines *lines, int32_t *n_missing,
                  error *err)
{
    greeting g;
    memcpy(&g, c->greeting, sizeof g);
    bool is_known = proof_holds(cluster_key(), c->challenge, &g, sizeof g);
    verdict v = is_known ? judge(point, &g, lines) : (verdict){"its GLIM_CLUSTER_KEY is another"};
    socket_send(c->socket, &v, sizeof v);
    if (*v.objection) {
        close(c->socket);
        return !is_known || fail(err, "%s", v.objection);
    }
    lines[g.rank].sockets[g.line] = c->socket;
    --*n_missing;
    return true;
}

static bool await_hosts(const muster_point *point, rank_lines *lines, error *err)
{
    int32_t n_missing = N_LINES * (point->n_ranks - point->n_on_host);
    memset(lines + point->n_on_host, -1, (size_t)n_missing * sizeof *lines->sockets);
    lobby *l = xmalloc(sizeof *l);
    *l = (lobby){socket_listen(point->address, point->port, err), .greeting_bytes = sizeof(greeting)};
    bool ok = l->listener >= 0 || error_prefix(err, "--master-addr");
    if (ok) {
        socket_address own = socket_own_address(l->listener);
        log_info("waiting for %d more ranks at %s port %d", n_missing / N_LINES, own.host, own.port);
        if (cluster_key().length == 0 && !socket_is_loopback(own.host))
            log_warning("until they have come, any machine that reaches it may join; set GLIM_CLUSTER_KEY on "
                        "every host");
    }
    for (double deadline = monotonic_seconds() + PATIENCE_SECONDS; ok && n_missing > 0;) {
        caller c;
        if (lobby_next(l, 1, &c))
            ok = admit(point, &c, lines, &n_missing, err);
        else if (monotonic_seconds() > deadline)
            ok =
                fail(err, "%d ranks have not come in %.0f s", CEIL_DIV(n_missing, N_LINES), PATIENCE_SECONDS);
    }
    /* The other ranks of a host that does not fit are told too. */
    for (double deadline = monotonic_seconds() + 1;
         !ok && l->listener >= 0 && monotonic_seconds() < deadline;) {
        caller c;
        if (lobby_next(l, 0.1, &c))
            admit(point, &c, lines, &n_missing, &(error){""});
    }
    lobby_close(l);
    free(l);
    return ok;
}

bool muster_ranks(const muster_point *point, rank_lines *lines, error *err)
{
    if (point->n_on_host < point->n_ranks && !await_hosts(point, lines, err))
        return false;
    for (int32_t rank = 1; rank < point->n_ranks; rank++)
        socket_send(lines[rank].sockets[LINE_PULSE], "", 1);
    return true;
}

static int connect_line(const muster_point *point, greeting g, error *err)
{
    const double ATTEMPT_SECONDS = 10;
    int socket = -1;
    for (double deadline = monotonic_seconds() + (g.line == 0 ? PATIENCE_SECONDS : 0);
         (socket = socket_connect(point->address, point->port, ATTEMPT_SECONDS, err)) < 0 &&
         monotonic_seconds() < deadline;)
        usleep(200000);
    verdict v = {"it has hung up"};
    if (socket < 0 || (proof_greet(socket, cluster_key(), &g, sizeof g) &&
                       socket_receive(socket, &v, sizeof v) && !*v.objection))
        return socket;
    fail(err, "the leader does not take this host: %.255s", v.objection);
    close(socket);
    return -1;
}

bool muster_report(const muster_point *point, int32_t rank, rank_lines *lines, error *err)
{
    if (rank >= point->n_on_host)
        log_info("joining the leader at %s port %d", point->address, point->port);
    for (line_kind line = 0; rank >= point->n_on_host && line < N_LINES; line++)
        if ((lines->sockets[line] = connect_line(point, greeting_for(point, rank, line), err)) < 0)
            return false;
    char start;
    socket_set_patience(lines->sockets[LINE_PULSE], PATIENCE_SECONDS);
    return socket_receive(lines->sockets[LINE_PULSE], &start, 1) ||
           fail(err, "the leader gave up before all ranks had come");
}
