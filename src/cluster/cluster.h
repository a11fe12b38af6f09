/* The processes (ranks) that serve one model together, and the messages between them. Rank 0 is the leader.
 * Every other rank is a follower, which has sockets to the leader and to no other rank.
 *
 * When one rank fails, the whole cluster fails. Followers exit at once. The leader's calls return false, and
 * it has a few seconds to tell its clients before its process ends too. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

enum { MAX_RANKS = 256, LEADER = 0 };

/* A follower has one socket of each kind to the leader. All but the first two carry the collectives of
 * CPU ranks. */
typedef enum {
    CHANNEL_COMMANDS,
    CHANNEL_HEARTBEAT,
    CHANNEL_TP_COLLECTIVES,
    CHANNEL_PP_COLLECTIVES,
    CHANNEL_DP_COLLECTIVES,
    N_CHANNELS
} channel_kind;

typedef struct {
    int sockets[N_CHANNELS];
} rank_channels;

typedef struct cluster cluster;

/* Takes ownership of the sockets. `channels` is indexed by the rank at the other end, so the leader uses
 * entries 1 to n_ranks - 1 and a follower uses entry 0. It may be null if there is only one rank. */
cluster *cluster_create(int32_t rank, int32_t n_ranks, const rank_channels *channels);
/* On the leader, this waits for the followers to close. Accepts null. */
void cluster_close(cluster *c);

int32_t cluster_rank(const cluster *c);
int32_t cluster_size(const cluster *c);
/* On the leader, the socket to that rank. On a follower, the socket to the leader. */
int cluster_socket(const cluster *c, int32_t rank, channel_kind kind);

/* ---- Commands and replies (messages.c) ----
 *
 * Only one thread at a time may talk to a given rank. On a follower, `peer` is always LEADER. When a call
 * returns false, the cluster has failed. */

bool cluster_send(cluster *c, int32_t peer, int32_t kind, span payload);
/* Replaces what `payload` holds. */
bool cluster_receive(cluster *c, int32_t peer, int32_t *kind, buffer *payload);
/* For a message whose size is known. Any other size fails the cluster. */
bool cluster_receive_exactly(cluster *c, int32_t peer, void *to, size_t n_bytes);

/* These are for start-up, when all ranks make the same calls in the same order. `all` gets each rank's item.
 */
bool cluster_all_gather(cluster *c, const void *own, size_t item_bytes, void *all, error *err);
/* Replaces the value with the largest of any rank. */
bool cluster_max(cluster *c, double *value, error *err);
/* Fails unless all ranks give the same text. The error names `what`, and quotes two texts that differ. */
bool cluster_require_same(cluster *c, const char *what, const char *text, error *err);

/* ---- Mailboxes (mailbox.c), for peers that must be able to send while this rank is busy or is sending ----
 */

enum { ANY_MESSAGE = -1 };

typedef struct {
    int32_t last_kind; /* the mailbox reads nothing after a message of this kind */
    void (*on_change)(
        void *user); /* may be null; called on the mailbox's thread after each message or failure */
    void *user;
} mailbox_options;

/* From now until it is closed, the peer's messages must be read with cluster_take_message(). */
void cluster_open_mailbox(cluster *c, int32_t peer, mailbox_options options);
/* Waits for the last message, or for the cluster's failure. It does nothing if the peer has no mailbox. */
void cluster_close_mailbox(cluster *c, int32_t peer);
/* As cluster_receive(). From a mailbox it takes the oldest message of `*kind`, which may be ANY_MESSAGE. */
bool cluster_take_message(cluster *c, int32_t peer, int32_t *kind, buffer *payload);
/* Whether cluster_take_message() would return at once. The peer must have a mailbox. */
bool cluster_has_message(cluster *c, int32_t peer, int32_t kind);

/* ---- Failures and the heartbeat (heartbeat.c), for any thread ---- */

/* Only the first cause is kept. On a follower this does not return. */
void cluster_fail(cluster *c, const char *cause);
/* For an error that may only be a symptom of another rank's failure. It first waits a second for a rank to
 * report its own cause or to be found dead. */
void cluster_fail_unless_explained(cluster *c, const char *symptom);
bool cluster_is_healthy(cluster *c, error *err);
/* A watchdog: the cluster fails with `cause`, which must be a constant, unless this is called again in time.
 * A null cause clears the deadline. */
void cluster_set_deadline(cluster *c, double seconds, const char *cause);
/* The hook runs on the leader after a failure, to abort whatever waits for other ranks. Null removes it. */
void cluster_on_failure(cluster *c, void (*hook)(void *user), void *user);

/* Says that one rank has finished its part of a KV transfer, which runs beside the steps. */
typedef struct {
    uint64_t request_id;
    bool has_failed;
    uint8_t verdict; /* of a fetch: the handover_verdict of the last source that answered */
    char cause[512];
    uint8_t is_trusted; /* of a fetch: whether every source that sent state has proved GLIM_CLUSTER_KEY */
    /* 0, or the id of a transfer between tiers of the prefix cache. request_id is then the replica's dp_rank.
     */
    uint64_t tier_transfer;
} transfer_result;

/* Passes the result to the leader's listener. */
void cluster_report_transfer(cluster *c, const transfer_result *result);
/* For the leader. The listener must not block. Null removes it. */
void cluster_on_transfer_result(cluster *c, void (*listener)(void *user, const transfer_result *result),
                                void *user);
