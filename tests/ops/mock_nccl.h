/* What a test sees of mock_nccl.c, a libnccl.so.2 that moves no data. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

typedef struct {
    char calls[1024];      /* a line for each call that was queued */
    const char *from, *to; /* the buffers from which those lines count the offsets of sends and receives */
    /* As in NCCL, an abort takes effect at once, and returns only when the communicator's graphs are gone. */
    sem_t abort_began, graphs_freed;
    atomic_int n_aborted;
    const char *error_description; /* If it is set, joining a group fails with it. */
} mock_nccl_state;

extern mock_nccl_state mock_nccl;
