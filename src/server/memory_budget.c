#include "server/memory_budget.h"

#include "base/common.h"
#include "base/host_limits.h"

#include <sys/resource.h>

enum { SMALL_REQUEST_BYTES = 4 << 20, MIN_DEFAULT_BYTES = 64 << 20 };

size_t memory_budget_limit(double gibibytes)
{
    if (gibibytes > 0)
        return (size_t)(gibibytes * 0x1p30);
    size_t limit = MIN((size_t)4 << 30, host_limits_read().available_memory_bytes / 2);
    /* These limits count address space, of which stacks and half-filled buffers take more than is resident.
     */
    static const int resources[] = {RLIMIT_AS, RLIMIT_DATA};
    for (size_t i = 0; i < COUNT_OF(resources); i++) {
        struct rlimit allowed;
        if (getrlimit(resources[i], &allowed) == 0)
            limit = MIN(limit, allowed.rlim_cur / 8);
    }
    return MAX(limit, MIN_DEFAULT_BYTES);
}

size_t memory_budget_large_limit(const memory_budget *budget)
{
    return budget->limit - budget->limit / 8;
}

size_t memory_budget_eviction_level(const memory_budget *budget)
{
    return budget->limit - budget->limit / 16;
}

memory_reservation memory_account_reserve(memory_account *account, size_t n_bytes)
{
    memory_budget *budget = account->budget;
    size_t large_limit = memory_budget_large_limit(budget), held = account->held;
    if (n_bytes > large_limit || held > large_limit - n_bytes)
        return MEMORY_TOO_LARGE;
    bool is_small = held + n_bytes <= MIN(SMALL_REQUEST_BYTES, budget->limit / 64);
    size_t limit = is_small ? budget->limit : large_limit, used = budget->used;
    do {
        if (used > limit - n_bytes)
            return MEMORY_IN_USE;
    } while (!atomic_compare_exchange_weak(&budget->used, &used, used + n_bytes));
    account->held += n_bytes;
    return MEMORY_RESERVED;
}

void memory_account_add(memory_account *account, size_t n_bytes)
{
    account->held += n_bytes;
    account->budget->used += n_bytes;
}

void memory_account_release(memory_account *account, size_t n_bytes)
{
    account->held -= n_bytes;
    account->budget->used -= n_bytes;
}
