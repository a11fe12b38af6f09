#include "server/watchdog.h"

#include "engine/engine.h"

/* The CPU has no default, since a sound step of a large model may take it many minutes. */
enum { GPU_STEP_TIMEOUT_SECONDS = 300 };
/* One that hangs keeps all the others waiting. */
enum { RANKS_STEP_TIMEOUT_SECONDS = 20 };

watchdog watchdog_for(glim_engine *engine, int32_t step_timeout)
{
    const glim_model *model = glim_describe(engine);
    if (step_timeout == 0 && model->is_on_gpu)
        step_timeout = model->tensor_parallel_size * model->data_parallel_size > 1
                           ? RANKS_STEP_TIMEOUT_SECONDS
                           : GPU_STEP_TIMEOUT_SECONDS;
    return (watchdog){engine, step_timeout};
}

engine_health watchdog_look(watchdog *w, error *cause)
{
    glim_error failure;
    if (!glim_healthy(w->engine, &failure)) {
        fail(cause, "%s", failure.message);
        return ENGINE_FAILED;
    }
    if (w->patience == 0 || engine_count_still_looks(w->engine) < w->patience)
        return ENGINE_WELL;
    fail(cause, "the engine is stuck: a step has not ended in %d s (--step-timeout)", w->patience);
    return ENGINE_STUCK;
}
