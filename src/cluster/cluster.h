/* The processes that serve one model together, and the messages between them. Rank 0 leads: every other has
 * sockets to it, and none to each other.
 *
 * A failure anywhere is a failure everywhere. Ranks that follow then exit at once. The leader's calls fail,
 * and it has a few seconds to tell its clients before it is ended too. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

enum { MAX_RANKS = 256, LEADER = 0 };

/* What each following rank has to the leader. The relays are for CPU ranks' tensors. */
typedef enum { LINE_COMMANDS, LINE_PULSE, LINE_GROUP_RELAY, LINE_ACROSS_RELAY, N_LINES } line_kind;

typedef struct {
    int sockets[N_LINES];
} rank_lines;

typedef struct cluster cluster;

/* Takes over the sockets: the leader's `lines` are [n_ranks], of which the first is unused, and another's are
 * its own. With one rank there are none. */
cluster *cluster_create(int32_t rank, int32_t n_ranks, const rank_lines *lines);
/* The leader waits for the others to close. Accepts null. */
void cluster_close(cluster *c);

int32_t cluster_rank(const cluster *c);
int32_t cluster_size(const cluster *c);
/* The leader's end of a rank's line, or that rank's own. */
int cluster_socket(const cluster *c, int32_t rank, line_kind kind);

/* ---- Commands and replies. One thread at a time talks to a rank. `peer` is the leader for all but the
 * leader. A call that fails has failed the cluster. ---- */

bool cluster_send(cluster *c, int32_t peer, int32_t kind, span payload);
/* Replaces what `payload` holds. */
bool cluster_receive(cluster *c, int32_t peer, int32_t *kind, buffer *payload);

/* For start-up, when all ranks make the same calls. `all` gets each rank's item. */
bool cluster_share(cluster *c, const void *own, size_t item_bytes, void *all, error *err);
/* Fails, naming the difference, unless all give the same text. */
bool cluster_compare(cluster *c, const char *what, const char *text, error *err);

/* ---- Any thread ---- */

/* Only the first cause is kept. */
void cluster_fail(cluster *c, const char *cause);
/* The same, unless within a second some rank gives its own reason, or is found dead. */
void cluster_fail_for_want_of_a_cause(cluster *c, const char *symptom);
bool cluster_is_healthy(cluster *c, error *err);
/* It fails with that constant cause, unless this is called again in time. Null sets no deadline. */
void cluster_set_deadline(cluster *c, double seconds, const char *cause);
/* The hook runs once the leader has failed, to end whatever waits for other ranks. Null removes it. */
void cluster_on_failure(cluster *c, void (*hook)(void *user), void *user);

/* A rank has done its part of some work that the leader does not wait for. */
typedef struct {
    uint64_t subject;
    bool has_failed;
    char cause[512];
} rank_notice;

void cluster_notify(cluster *c, const rank_notice *notice);
/* For the leader. The listener must not block. Null removes it. */
void cluster_listen(cluster *c, void (*listener)(void *user, const rank_notice *notice), void *user);
