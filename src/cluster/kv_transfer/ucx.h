/* Tagged messages over UCX, which is loaded on first use. UCX is given RDMA, CUDA IPC and shared memory, but
 * never its own TCP transport. That one listens on every interface, authenticates nobody, and writes to
 * whatever address a peer names. */
#pragma once

#include "base/buffer.h"
#include "ops/device.h"

typedef struct ucx ucx;
/* One thread at a time uses a worker, for one transfer at a time. */
typedef struct ucx_worker ucx_worker;
/* A send or a receive in progress. It is null once it has succeeded. */
typedef void *ucx_request;

/* With `is_local`, all peers are on this host, so RDMA devices are left closed unless UCX_TLS is set. */
ucx *ucx_open(bool is_local, error *err);
/* Close its workers first. Accepts null. */
void ucx_close(ucx *u);
bool ucx_supports_memory(const ucx *u, device_kind memory);

ucx_worker *ucx_worker_open(ucx *u, error *err);
/* Cancels whatever is under way. Accepts null. */
void ucx_worker_close(ucx_worker *w);
/* What a peer passes to ucx_connect(). It is valid as long as the worker is. */
span ucx_address(const ucx_worker *w);

/* Whether the worker can connect to one more peer. Once it cannot, replace it. */
bool ucx_worker_has_room(const ucx_worker *w);

/* Chooses where sends go. It fails if no transport reaches that worker, as between hosts without RDMA. Either
 * outcome is remembered, which is safe because a process that restarts has a new address.
 *
 * A receiver must connect to its sender too. Otherwise UCX makes a hidden endpoint for it, whose receives
 * cannot be cancelled, and closing the worker while one is unfinished aborts the process. */
bool ucx_connect(ucx_worker *w, span address, error *err);

/* At most two requests may be unfinished at a time. */
ucx_request ucx_send(ucx_worker *w, const void *bytes, size_t n_bytes, uint64_t tag);
ucx_request ucx_receive(ucx_worker *w, void *bytes, size_t n_bytes, uint64_t tag);
/* Fails after that many seconds, or once either end closes the socket. The worker must then be closed. */
bool ucx_wait(ucx_worker *w, ucx_request *request, int socket, double seconds, error *err);
/* Drives the worker until the socket has something to read. Returns false after that many seconds. */
bool ucx_progress_until_readable(ucx_worker *w, int socket, double seconds);
