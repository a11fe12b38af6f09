/* `glim serve`. */
#include "cli/commands.h"
#include "cli/model.h"
#include "server/server.h"

#include <unistd.h>

static bool load_and_serve(const settings *s, const listener *l, error *err)
{
    local_model m;
    if (!local_model_open(&m, s, err))
        return false;
    server_options options = s->server;
    options.model_id = s->engine.model;
    bool ok = server_run(l, m.engine, m.template, &options, err);
    local_model_close(&m);
    return ok;
}

bool run_serve(const settings *s, error *err)
{
    if (s->cluster.is_headless)
        return local_model_open(&(local_model){0}, s, err);
    /* Before the weights, so that a busy port is reported at once. Early clients wait in its backlog. */
    listener l;
    if (!listener_open(&l, s->host, s->port, err))
        return false;
    bool ok = load_and_serve(s, &l, err);
    close(l.socket);
    return ok;
}
