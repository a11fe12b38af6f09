/* Tells prefill servers what has become of their tickets on this decode server. While a request waits for its
 * turn, its state is claimed and its lease is renewed. If the request is refused or dropped, its state is
 * released. No call blocks on the network, and any thread may make one.
 *
 * This is best effort. If a message is lost, the lease runs out as it would have without it. */
#pragma once

#include "cluster/kv_transfer/handover.h"

typedef struct lease_keeper lease_keeper;

lease_keeper *lease_keeper_create(void);
/* Waits up to a second for releases that have not been sent. Accepts null. */
void lease_keeper_free(lease_keeper *k);

/* kv_connector.h describes these. */
void lease_keeper_claim(lease_keeper *k, const handover_ticket *ticket);
void lease_keeper_end_claim(lease_keeper *k, const handover_ticket *ticket, bool releases);
