/* Runs the server's event loop while the main thread loads the model, so that probes get an answer. */
#pragma once

#include "base/error.h"

#include <event2/event.h>

/* The loop belongs to the thread until startup_thread_stop(). A process has one such thread at a time.
 *
 * The thread is absent during every fork(), so that a rank does not inherit a lock that it holds. */
bool startup_thread_start(struct event_base *loop, error *err);
/* Does nothing if there is no thread. The loop's connections stay open. */
void startup_thread_stop(void);
