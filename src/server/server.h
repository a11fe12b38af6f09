/* The HTTP server. The thread that runs it is the HTTP thread. */
#pragma once

#include "chat/template.h"
#include "glim.h"
#include "server/listener.h"
#include "server/options.h"

/* Serves until SIGINT or SIGTERM, and returns true once the last request has ended. Fails in starting, or
 * when the device does; a stuck engine ends the process. `template` is null if the engine has no tokenizer.
 */
bool server_run(const listener *l, glim_engine *engine, const chat_template *template,
                const server_options *options, error *err);
