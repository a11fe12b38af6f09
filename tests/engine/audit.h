/* Checks a scheduler's books between two steps. */
#pragma once

#include "engine/scheduler.h"

/* Ends the process unless every page, slot and snapshot is held by exactly those that use it. `in_flight` is
 * the step that is still to be completed, or null. */
void audit_scheduler(const scheduler *s, const step *in_flight);
