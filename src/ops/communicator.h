/* Collectives over a group of ranks: through NCCL on GPUs, and through sockets on the CPU.
 *
 * Calls are queued in a device's stream, by one thread at a time. A call that fails invokes on_failure and
 * returns, leaving its results unspecified. */
#pragma once

#include "ops/device.h"
#include "ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_GROUP_RANKS = 256 };

typedef enum {
    COLLECTIVE_ALL_REDUCE,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_ALL_GATHER,
    COLLECTIVE_ALL_TO_ALL,
    /* A pipeline's communicator runs these two and no others. The first sends `in` to the next rank, and the
     * second receives `out` from the previous one. They match in order, and must have equal sizes. A send may
     * hold up the stream until its receive runs, but data only flows one way, so no two ranks can wait for
     * each other. */
    COLLECTIVE_SEND_NEXT,
    COLLECTIVE_RECEIVE_PREVIOUS,
} collective_kind;

/* `n_bytes` is the size of one rank's part. `out` holds n_ranks parts in an all-gather, and `in` holds
 * n_ranks parts in a reduce-scatter. In an all-to-all it is the size of a row. */
typedef struct {
    collective_kind kind;
    dtype type; /* the type in which a reduction adds */
    const void *in;
    void *out;
    size_t n_bytes;
    const token_range *sent, *received; /* only in an all-to-all, as in all_to_all_args */
} collective;

typedef struct communicator communicator;

struct communicator {
    void (*run)(communicator *c, const collective *calls, int32_t n_calls, void *stream);
    /* Aborts every wait for other ranks, and does not wait itself. Any thread may call it, and afterwards the
     * communicator can only be freed. */
    void (*abandon)(communicator *c);
    void (*release)(communicator *c); /* may be null */
    int32_t rank, n_ranks;
    void (*on_failure)(void *user, const char *cause);
    void *user;
};

/* Accepts null. The graphs that have captured its calls must be freed first. */
void communicator_free(communicator *c);

/* ---- NCCL, or RCCL on AMD's GPUs. The library is opened on first use. ---- */

typedef struct {
    char bytes[128];
} nccl_id;

bool nccl_make_id(device_kind kind, nccl_id *id, error *err);
/* Returns once all ranks of `setup` have called it with one id. Null on failure. */
communicator *nccl_join(device_kind kind, communicator setup, nccl_id id, error *err);

/* ---- The CPU's collectives. Every rank sends its part to one thread, which answers them all. ---- */

/* Takes ownership of the socket. */
communicator *cpu_collectives_join(communicator setup, int socket);
/* Serves the ranks at the other ends of these sockets, until one of them is closed. */
void cpu_collectives_serve(const int *sockets, int32_t n_ranks);
/* Passes what one rank of a pipeline sends on to the next, until either socket is closed. */
void cpu_collectives_forward(int from, int to);

#ifdef __cplusplus
}
#endif
