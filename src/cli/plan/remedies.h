/* What would make a model fit. Every set of flags that is named has been planned, and fits. */
#pragma once

#include "cli/plan/machine.h"

/* `too_large` is the stage that did not fit with these settings. */
void print_remedies(const machine *m, const settings *s, const worker *too_large);
