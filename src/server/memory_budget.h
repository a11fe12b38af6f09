/* Accounts for the host memory of all requests, which --max-request-gb limits. Any thread may call these.
 *
 * The last eighth of the limit is kept for small requests, so that large ones can never lock them out. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    size_t limit;
    atomic_size_t used;
} memory_budget;

/* One request's part of a budget. */
typedef struct {
    memory_budget *budget;
    atomic_size_t held;
} memory_account;

/* The limit in bytes for a value of --max-request-gb. Unless that is positive, the limit is 4 GiB, or less
 * where the process could not get so much. */
size_t memory_budget_limit(double gibibytes);
/* The most that large requests may hold together, and so the most that one request may hold. */
size_t memory_budget_large_limit(const memory_budget *budget);
/* Output is counted as it is generated, without a reservation. Above this level, the server ends the largest
 * request before the part kept for small ones is gone. */
size_t memory_budget_eviction_level(const memory_budget *budget);

typedef enum {
    MEMORY_RESERVED,
    MEMORY_IN_USE,    /* other requests hold too much at present */
    MEMORY_TOO_LARGE, /* this request would not fit even if it were alone */
} memory_reservation;

/* Changes nothing unless the result is MEMORY_RESERVED. */
memory_reservation memory_account_reserve(memory_account *account, size_t n_bytes);
/* Counts memory that is already allocated, even if that passes the limit. */
void memory_account_add(memory_account *account, size_t n_bytes);
void memory_account_release(memory_account *account, size_t n_bytes);
