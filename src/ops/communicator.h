/* A group of ranks that add up and gather tensors: through NCCL on GPUs, and on the CPU through a relay.
 *
 * Calls are queued in a device's stream. One that fails tells the owner and returns, leaving its results
 * unspecified. One thread at a time makes them. */
#pragma once

#include "ops/device.h"
#include "weights/formats.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { COLLECTIVE_SUM, COLLECTIVE_SUM_OF_PART, COLLECTIVE_GATHER } collective_kind;

/* `n_bytes` are one rank's part: the others' follow in `out` when gathering, and in `in` for a sum of parts.
 */
typedef struct {
    collective_kind kind;
    dtype type; /* of a sum */
    const void *in;
    void *out;
    size_t n_bytes;
} collective;

typedef struct communicator communicator;

struct communicator {
    void (*run)(communicator *c, const collective *calls, int32_t n_calls, void *stream);
    /* From any thread: whatever waits for other ranks ends soon. It can then only be freed. */
    void (*abandon)(communicator *c);
    void (*release)(communicator *c); /* may be null */
    int32_t rank, n_ranks;
    void (*on_failure)(void *user, const char *cause);
    void *user;
};

/* Accepts null. */
void communicator_free(communicator *c);

/* ---- NCCL, or RCCL on AMD's GPUs. The library is opened on first use. ---- */

typedef struct {
    char bytes[128];
} nccl_id;

bool nccl_make_id(device_kind kind, nccl_id *id, error *err);
/* Returns once all ranks of `setup` have called it with one id. Null on failure. */
communicator *nccl_join(device_kind kind, communicator setup, nccl_id id, error *err);

/* ---- The relay: every rank sends its part to one thread, which answers them all. ---- */

/* Takes over the socket. */
communicator *relay_join(communicator setup, int socket);
/* Serves the ranks at the other ends of these sockets, until one of them is closed. */
void relay_serve(const int *sockets, int32_t n_ranks);

#ifdef __cplusplus
}
#endif
