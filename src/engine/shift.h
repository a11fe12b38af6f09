/* A thread, and the lanes that it steps together: one, or all of them where groups exchange rows. */
#pragma once

#include "engine/lane.h"

#include <stdatomic.h>

/* What all shifts of an engine share. */
typedef struct {
    pthread_mutex_t lock; /* that of every desk */
    pthread_cond_t has_mail;
    bool is_closing;
    atomic_bool has_logged_failure;
} office;

typedef struct {
    office *office;
    lane *lanes;
    int32_t n_lanes;
    pthread_t thread;
    bool has_thread;
    atomic_uint_fast64_t n_turns; /* odd while it is not asleep */
} shift;

/* The thread's function. It returns once the office has closed, and every request has had its final event. */
void *shift_run(void *argument);
