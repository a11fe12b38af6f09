#include "server/request/request_work.h"

#include <event2/http.h>

static request_work *work_of(work_monitor *monitor)
{
    _Static_assert(offsetof(request_work, monitor) == 0, "a monitor's address is that of its request_work");
    return (request_work *)monitor;
}

static bool check_failure(const request_work *work, error *err)
{
    return !work->failure.status || fail(err, "%s", work->failure.cause.message);
}

static bool check_verdict(request_work *work, task_verdict verdict, error *err)
{
    if (verdict == TASK_CANCELLED)
        return fail(err, "the request was cancelled");
    if (verdict == TASK_NO_THREAD) {
        work->failure.status = STATUS_TOO_MANY;
        fail(&work->failure.cause, "too many large requests are being prepared; try again later");
    }
    return check_failure(work, err);
}

static bool checkpoint(work_monitor *monitor, bool expects_long_work, error *err)
{
    request_work *work = work_of(monitor);
    return check_failure(work, err) &&
           check_verdict(work, pool_task_checkpoint(&work->task, expects_long_work), err);
}

api_error request_memory_error(const memory_budget *budget, bool is_too_large_alone)
{
    api_error why = {.status = is_too_large_alone ? HTTP_BADREQUEST : STATUS_TOO_MANY};
    if (is_too_large_alone)
        fail(&why.cause,
             "this request needs more than the %.1f MiB of host memory that --max-request-gb allows one "
             "request. "
             "Send a smaller body or fewer or smaller images, or ask for fewer choices or log-probabilities",
             (double)memory_budget_large_limit(budget) / 0x1p20);
    else
        fail(&why.cause, "requests take too much memory (--max-request-gb); try again later");
    return why;
}

bool request_work_reserve(request_work *work, size_t n_bytes, error *err)
{
    if (!check_failure(work, err))
        return false;
    memory_reservation result = memory_account_reserve(&work->memory, n_bytes);
    if (result != MEMORY_RESERVED)
        work->failure = request_memory_error(work->memory.budget, result == MEMORY_TOO_LARGE);
    return check_failure(work, err);
}

static bool reserve_temporary(work_monitor *monitor, size_t n_bytes, error *err)
{
    request_work *work = work_of(monitor);
    if (!request_work_reserve(work, n_bytes, err))
        return false;
    work->temporary_bytes += n_bytes;
    return true;
}

void request_work_init(request_work *work, thread_pool *pool, memory_budget *budget,
                       void (*on_done)(void *owner), void *owner)
{
    *work = (request_work){
        .monitor = {.checkpoint = checkpoint, .reserve_memory = reserve_temporary},
        .memory = {.budget = budget},
    };
    pool_task_init(&work->task, pool, on_done, owner);
}

void request_work_destroy(request_work *work)
{
    memory_account_release(&work->memory, work->memory.held);
    pool_task_destroy(&work->task);
}

/* ---- The current monitor ---- */

bool request_work_acquire(pool_resource resource, error *err)
{
    request_work *work = work_of(work_monitor_current());
    return !work ||
           (check_failure(work, err) && check_verdict(work, pool_task_acquire(&work->task, resource), err));
}

void request_work_release(pool_resource resource)
{
    request_work *work = work_of(work_monitor_current());
    if (work)
        pool_task_release(&work->task, resource);
}

work_stage request_work_begin_stage(void)
{
    const request_work *work = work_of(work_monitor_current());
    return (work_stage){.temporary_bytes_before = work ? work->temporary_bytes : 0};
}

void request_work_end_stage(work_stage stage)
{
    request_work *work = work_of(work_monitor_current());
    if (!work)
        return;
    memory_account_release(&work->memory, work->temporary_bytes - stage.temporary_bytes_before);
    work->temporary_bytes = stage.temporary_bytes_before;
}

bool request_work_keep_memory(size_t n_bytes, error *err)
{
    request_work *work = work_of(work_monitor_current());
    return !work || request_work_reserve(work, n_bytes, err);
}
