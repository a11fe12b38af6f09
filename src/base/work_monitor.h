/* Lets the server pause, cancel and meter work whose size a client chooses, such as parsing JSON, rendering a
 * template or decoding an image. That code calls the functions here from its loops and before its large
 * allocations. They do nothing on a thread without a monitor, so other callers are not affected.
 *
 * Once a call has failed, every later one on that monitor fails too. Code that cannot report an error may
 * therefore just stop early: its caller's next checkpoint fails, and the partial result is discarded. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "base/error.h"

#include <stddef.h>

typedef struct work_monitor work_monitor;

struct work_monitor {
    bool (*checkpoint)(work_monitor *monitor, bool expects_long_work, error *err);
    bool (*reserve_memory)(work_monitor *monitor, size_t n_bytes, error *err);
};

/* Each thread has its own current monitor, which is null at first. A helper thread may take over the monitor
 * of a thread that has called work_expect_long() and is waiting for it. */
work_monitor *work_monitor_current(void);
void work_monitor_set_current(work_monitor *monitor);

/* Waits while other requests take their turns, and fails if the result is no longer wanted. Call it about
 * every millisecond of work or more often, without holding a lock. It costs about as much as reading a clock.
 */
bool work_checkpoint(error *err);
/* A checkpoint for code that cannot report an error. */
bool work_may_continue(void);
/* A checkpoint before work that is known to be long, which then never occupies a thread meant for small
 * requests. */
bool work_expect_long(error *err);

/* Counts memory that is about to be allocated, and fails if it would pass the limit. The monitor's owner
 * releases the reservation when the stage of work ends. */
bool work_reserve_memory(size_t n_bytes, error *err);

#ifdef __cplusplus
}
#endif
