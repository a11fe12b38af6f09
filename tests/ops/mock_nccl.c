/* A libnccl.so.2 that moves no data, and writes down what it is asked to queue. */
#include "mock_nccl.h"

#include "ops/communicator.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters): the signatures are NCCL's */

enum { SUCCESS = 0, INVALID_USAGE = 5 };

mock_nccl_state mock_nccl;

PRINTF_LIKE(1, 2) static int record(const char *format, ...)
{
    size_t used = strlen(mock_nccl.calls);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(mock_nccl.calls + used, sizeof mock_nccl.calls - used, format, arguments);
    va_end(arguments);
    return SUCCESS;
}

const char *ncclGetErrorString(int status)
{
    return mock_nccl.error_description;
}

int ncclGetUniqueId(nccl_id *id)
{
    return SUCCESS;
}

int ncclCommInitRank(void **comm, int n_ranks, nccl_id id, int rank)
{
    return mock_nccl.error_description ? INVALID_USAGE : SUCCESS;
}

int ncclCommAbort(void *comm)
{
    sem_post(&mock_nccl.abort_began);
    sem_wait(&mock_nccl.graphs_freed);
    mock_nccl.n_aborted++;
    return SUCCESS;
}

int ncclGroupStart(void)
{
    return record("start\n");
}

int ncclGroupEnd(void)
{
    return record("end\n");
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, void *comm, void *stream)
{
    return record("all-reduce %zu\n", count);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int op, void *comm, void *stream)
{
    return record("reduce-scatter %zu\n", count);
}

int ncclAllGather(const void *from, void *to, size_t count, int type, void *comm, void *stream)
{
    return record("all-gather %zu\n", count);
}

int ncclSend(const void *from, size_t count, int type, int peer, void *comm, void *stream)
{
    return record("send %zu at %td, peer %d\n", count, (const char *)from - mock_nccl.from, peer);
}

int ncclRecv(void *to, size_t count, int type, int peer, void *comm, void *stream)
{
    return record("receive %zu at %td, peer %d\n", count, (const char *)to - mock_nccl.to, peer);
}
/* NOLINTEND(misc-unused-parameters) */
