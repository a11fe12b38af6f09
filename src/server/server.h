/* The HTTP server. The thread that runs it is the HTTP thread. */
#pragma once

#include "server/listener.h"
#include "server/service.h"

/* Serves until SIGINT or SIGTERM, then cancels what is running and returns true. Fails only in starting. */
bool server_run(const listener *l, const service *s, error *err);
