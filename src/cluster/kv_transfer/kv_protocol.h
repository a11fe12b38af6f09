/* The messages of a handover. Each reader opens one TCP connection to each source rank:
 *
 *   source: a random challenge
 *   reader: a kv_hello, signed with the ticket's token
 *   source: a kv_reply, which ends the connection unless it grants a fetch
 *   reader: only if it uses its prefix cache, SIGNAL_CACHING and a kv_caching, which the source answers with
 *           the tag of a kv_attestation
 *   reader: SIGNAL_REQUEST, a kv_request and its UCX address; if it wants no heads, the connection ends here
 *   source: SIGNAL_OVER_SOCKET, or SIGNAL_OVER_UCX and its own UCX address after a 32-bit length
 *   source: the packed state in chunks, and a checksum of each component
 *   reader: one byte as a receipt
 *
 * Either side may have to queue for a kv_transport before it sends its signal. Meanwhile it sends
 * SIGNAL_QUEUED every second, which the other side echoes, so only a peer that has really stopped times out.
 */
#pragma once

#include "cluster/auth.h"
#include "cluster/kv_transfer/handover.h"
#include "state/kv_pack.h"

#define KV_PROTOCOL "glim-kv4"

enum { KV_TIMEOUT_SECONDS = 10, MAX_UCX_ADDRESS_BYTES = 16 << 10 };

typedef enum {
    PURPOSE_FETCH,
    PURPOSE_CLAIM,   /* a request is waiting to fetch the state, so renew its lease and do not evict it */
    PURPOSE_RELEASE, /* nobody will fetch the state, so free it */
} kv_purpose;

typedef struct {
    auth_tag tag;
    char protocol[8];
    uint64_t ticket_id;
    int64_t purpose;
    /* Only a fetch sets the rest. */
    uint64_t server_id;
    int32_t reader, n_readers;
    block_hash model, prompt;
} kv_hello;

/* If the ticket is not proved, all but the verdict is zero. */
typedef struct {
    int32_t verdict, lease_milliseconds;
    /* Only the reply to a fetch sets the rest. */
    uint64_t server_id;
    int32_t n_pages, chunk_bytes;
    head_ranges held;
} kv_reply;

typedef enum { SIGNAL_QUEUED, SIGNAL_REQUEST, SIGNAL_OVER_UCX, SIGNAL_OVER_SOCKET, SIGNAL_CACHING } kv_signal;

typedef struct {
    uint8_t challenge[CHALLENGE_BYTES];
    int32_t n_cached_pages; /* the leading pages that the reader has already, and is not to be sent */
} kv_caching;

/* What a source signs with GLIM_CLUSTER_KEY, so that the reader may share its state with other requests. Only
 * the tag is sent, since each side knows the rest.
 *
 * The state itself is not signed. A client could therefore name a relay in its ticket, which would pass on a
 * real source's tag and then send state of its own. The address prevents that: a source signs the address at
 * which it was called, and a reader checks the one that it has called. */
typedef struct {
    auth_tag tag;
    char protocol[8];
    block_hash model, prompt;
    socket_address source;
} kv_attestation;

/* Its tag is zero. */
kv_attestation kv_attestation_of(const block_hash *model, const block_hash *prompt, socket_address source);

typedef struct {
    uint64_t first_tag; /* UCX's tag for the first chunk */
    int32_t chunk_bytes;
    int32_t address_bytes; /* 0 if the reader has no UCX */
    head_ranges wanted;
} kv_request;

/* Returns `ok`. If that is false, it sets the error for a socket call that failed. */
bool kv_check_socket(bool ok, error *err);

/* Signs the hello with the token, sends it, and reads a reply whose verdict is a known one. */
bool kv_exchange_hello(int socket, const uint8_t *token, kv_hello hello, kv_reply *reply, error *err);

bool kv_send_signal(int socket, kv_signal signal, error *err);
/* Sends SIGNAL_QUEUED, and waits for its echo. */
bool kv_signal_queued(int socket, error *err);
/* Waits for a signal other than SIGNAL_QUEUED. The peer may have sent any byte. */
bool kv_receive_signal(int socket, uint8_t *signal, error *err);

bool kv_wants_any_head(const kv_request *request);
