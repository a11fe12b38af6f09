/* Reasoning effort. The APIs have seven levels, but a chat template knows only a few, and GLM's templates
 * treat any other word as "max". Passing "minimal" through would therefore give more reasoning than "low". */
#pragma once

#include "base/buffer.h"

typedef enum {
    EFFORT_NONE,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
    N_EFFORTS,
} effort_level;

/* N_EFFORTS if no level has this name. */
effort_level effort_from_name(span name);
const char *effort_name(effort_level level);

/* What a template did when it was rendered with each level. */
typedef struct {
    bool is_accepted[N_EFFORTS]; /* it raised no error */
    bool is_known[N_EFFORTS];    /* it did not treat the level as an unknown word */
} effort_support;

/* The level to give the template: the lowest known one that is at least `asked`. The result never falls as
 * `asked` rises. */
effort_level effort_for_template(const effort_support *support, effort_level asked);
