/* Tagged messages over UCX, which is opened on first use, and picks among RDMA, TCP, shared and GPU memory.
 */
#pragma once

#include "base/buffer.h"
#include "ops/device.h"

typedef struct ucx ucx;
/* One thread at a time uses a port, for one conversation at a time. */
typedef struct ucx_port ucx_port;
/* Null once it has ended well. */
typedef void *ucx_request;

/* With `is_local`, it uses no network but loopback, unless UCX_NET_DEVICES says otherwise. */
ucx *ucx_open(bool is_local, error *err);
/* After its ports. Accepts null. */
void ucx_close(ucx *u);
bool ucx_reaches(const ucx *u, device_kind memory);

ucx_port *ucx_port_open(ucx *u, error *err);
/* Cuts off whatever is under way. Accepts null. */
void ucx_port_close(ucx_port *p);
/* Lasts as long as the port. */
span ucx_address(const ucx_port *p);

/* Chooses where sends go. Connections are kept for later, and a process that has restarted has a new address.
 */
bool ucx_connect(ucx_port *p, span address, error *err);

/* At most two may be unfinished. */
ucx_request ucx_send(ucx_port *p, const void *bytes, size_t n_bytes, uint64_t tag);
ucx_request ucx_receive(ucx_port *p, void *bytes, size_t n_bytes, uint64_t tag);
/* Gives up after so long, or once the socket is closed at either end. The port must then be closed. */
bool ucx_wait(ucx_port *p, ucx_request *request, int socket, double seconds, error *err);
/* Keeps UCX going until the socket has something to read, or false after so long. */
bool ucx_tend(ucx_port *p, int socket, double seconds);
