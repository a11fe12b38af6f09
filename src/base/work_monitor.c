#include "base/work_monitor.h"

static _Thread_local work_monitor *current;

work_monitor *work_monitor_current(void)
{
    return current;
}

void work_monitor_set_current(work_monitor *monitor)
{
    current = monitor;
}

bool work_checkpoint(error *err)
{
    return !current || current->checkpoint(current, false, err);
}

bool work_may_continue(void)
{
    error reported_later;
    return work_checkpoint(&reported_later);
}

bool work_expect_long(error *err)
{
    return !current || current->checkpoint(current, true, err);
}

bool work_reserve_memory(size_t n_bytes, error *err)
{
    return !current || current->reserve_memory(current, n_bytes, err);
}
