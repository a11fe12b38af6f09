/* Linked in place of cluster/courier.c, for an engine that hands state over to itself. Transfers happen late,
 * outside the device's stream, and only when they are told to. */
#pragma once

#include "cluster/courier.h"

/* Of the consignments that have not had their notice. */
int32_t pretend_courier_count(const courier *c);

/* Ends one of them, whose event belongs to `dev`. A fetch that is told to fail, or whose offer has ended,
 * first fills its pages and slot with NaN. An offer that nobody has fetched ends only if it is told to fail.
 */
void pretend_courier_end(courier *c, device *dev, int32_t index, bool fails);
