/* The HTTP server. The thread that runs its event loop is the HTTP thread. */
#pragma once

#include "chat/template.h"
#include "glim.h"
#include "server/http/listener.h"
#include "server/options.h"

typedef struct server server;

/* Checks the options and reads the files that they name. It needs no model, so that their errors come before
 * a long load. The server borrows the listeners' sockets and the options' strings. Null on failure. */
server *server_open(const listener *listeners, int32_t count, const server_options *options, error *err);
/* Call it before the engine is closed. Accepts null. */
void server_close(server *s);

/* Until server_run(), another thread answers every request with a 503 that gives start-up's progress. */
bool server_answer_while_loading(server *s, error *err);
/* Call it only between that and server_run(). */
bool server_add_listeners(server *s, const listener *listeners, int32_t count, error *err);

/* Serves until SIGINT or SIGTERM, and returns true once the last request has ended. Fails if the server
 * cannot start or the device fails. If the engine is stuck, it exits the process. `template` is null if the
 * engine has no tokenizer. */
bool server_run(server *s, glim_engine *engine, const chat_template *template, error *err);
