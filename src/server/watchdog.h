/* Notices an engine that has failed, or whose step does not end. */
#pragma once

#include "base/error.h"
#include "glim.h"

typedef enum { ENGINE_HEALTHY, ENGINE_FAILED, ENGINE_STUCK } engine_health;

typedef struct {
    glim_engine *engine;
    int32_t timeout_seconds; /* 0 for no limit */
} watchdog;

/* `step_timeout` is in seconds, or 0 for the device's default. */
watchdog watchdog_create(glim_engine *engine, int32_t step_timeout);

/* Call it once a second. It counts calls and reads no clock, so a process that was suspended is not taken
 * for a stuck engine. Sets `cause` unless the engine is healthy. */
engine_health watchdog_check(watchdog *w, error *cause);
