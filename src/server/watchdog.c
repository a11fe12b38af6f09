#include "server/watchdog.h"

#include "engine/engine.h"

/* The CPU back end has no default timeout, because a normal step of a large model may take it many minutes.
 */
enum { GPU_STEP_TIMEOUT_SECONDS = 300 };
/* The timeout is shorter with several ranks, because one that hangs blocks the others in a collective. */
enum { RANKS_STEP_TIMEOUT_SECONDS = 20 };

watchdog watchdog_create(glim_engine *engine, int32_t step_timeout)
{
    const glim_model *model = glim_describe(engine);
    if (step_timeout == 0 && model->is_on_gpu)
        step_timeout =
            model->tensor_parallel_size * model->pipeline_parallel_size * model->data_parallel_size > 1
                ? RANKS_STEP_TIMEOUT_SECONDS
                : GPU_STEP_TIMEOUT_SECONDS;
    return (watchdog){.engine = engine, .timeout_seconds = step_timeout};
}

engine_health watchdog_check(watchdog *w, error *cause)
{
    glim_error failure;
    if (!glim_healthy(w->engine, &failure)) {
        fail(cause, "%s", failure.message);
        return ENGINE_FAILED;
    }
    if (w->timeout_seconds == 0 || engine_count_stalled_checks(w->engine) < w->timeout_seconds)
        return ENGINE_HEALTHY;
    fail(cause, "the engine is stuck: a step has not ended in %d s (--step-timeout)", w->timeout_seconds);
    return ENGINE_STUCK;
}
