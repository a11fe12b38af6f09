#include "cluster/kv_transfer/local_kv.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

kv_region local_kv_region(const local_kv *local, const kv_transfer *transfer, const int32_t *pages,
                          device_event *ready)
{
    size_t n_bytes = (size_t)transfer->n_pages * sizeof *pages;
    return (kv_region){.memory = local->state,
                       .pages = memcpy(xmalloc(n_bytes), pages, n_bytes),
                       .n_pages = transfer->n_pages,
                       .slot = transfer->slot,
                       .ready = ready};
}

void local_kv_finish(const local_kv *local, kv_transport_pool *pool, kv_region *region,
                     const transfer_result *result)
{
    kv_transport_pool_free_event(pool, region->ready);
    free((void *)region->pages);
    *region = (kv_region){0};
    if (result)
        cluster_report_transfer(local->ranks, result);
}

void transfer_result_fail(transfer_result *result, const char *cause)
{
    if (!result->has_failed)
        snprintf(result->cause, sizeof result->cause, "%.*s", (int)sizeof result->cause - 1, cause);
    result->has_failed = true;
}
