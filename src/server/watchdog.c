#include "server/watchdog.h"

/* The CPU has no default, since a sound step of a large model may take it many minutes. */
enum { GPU_STEP_TIMEOUT_SECONDS = 300 };

watchdog watchdog_for(glim_engine *engine, int32_t step_timeout)
{
    bool takes_default = step_timeout == 0 && glim_describe(engine)->is_on_gpu;
    return (watchdog){.engine = engine, .patience = takes_default ? GPU_STEP_TIMEOUT_SECONDS : step_timeout};
}

engine_health watchdog_look(watchdog *w, error *cause)
{
    glim_error failure;
    if (!glim_healthy(w->engine, &failure)) {
        fail(cause, "%s", failure.message);
        return ENGINE_FAILED;
    }
    glim_stats now = glim_read_stats(w->engine);
    bool is_still = now.n_running + now.n_waiting > 0 && now.n_steps == w->n_steps;
    w->n_still_seconds = is_still ? w->n_still_seconds + 1 : 0;
    w->n_steps = now.n_steps;
    /* The first still look may have come just after the work did. */
    if (w->patience == 0 || w->n_still_seconds <= w->patience)
        return ENGINE_WELL;
    fail(cause, "the engine is stuck: a step has not ended in %d s (--step-timeout)", w->patience);
    return ENGINE_STUCK;
}
