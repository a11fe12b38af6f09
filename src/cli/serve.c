/* `glim serve`. */
#include "base/log.h"
#include "cli/commands.h"
#include "cli/local_model.h"
#include "server/http/host_ports.h"
#include "server/relayed_events.h"
#include "server/server.h"

#include <signal.h>

typedef struct {
    server_options options;
    host_ports ports;
    relayed_events events;
    server *http; /* null on a headless host, and on any but the first once it has joined */
} serving_host;

/* This comes before the weights are loaded, so that a busy port or a bad certificate is reported at once. */
static bool open_host(serving_host *host, const settings *s, error *err)
{
    host->options = s->server;
    host->options.model_id = s->engine.model;
    host->options.host = s->host;
    if (!host_ports_open(&host->ports, s->host, s->endpoints.items, s->endpoints.count, err))
        return false;
    if (host->ports.count == 0)
        return true;
    host->http = server_open(host->ports.listeners, host->ports.count, &host->options, err);
    return host->http && server_answer_while_loading(host->http, err);
}

static void close_host(void *user)
{
    serving_host *host = user;
    server_close(host->http);
    host->http = NULL;
    host_ports_close(&host->ports);
    relayed_events_close(&host->events);
}

static void log_relayed_ports(void *user)
{
    const serving_host *host = user;
    for (int32_t i = 0; i < host->ports.count; i++)
        listener_log(&host->ports.listeners[i], &host->options);
}

static bool connect_hosts(void *user, deployment *where, error *err)
{
    const rank_context *site = &where->site;
    serving_host *host = user;
    host_ports *ports = &host->ports;
    if (cluster_rank(site->ranks) != LEADER) {
        server_close(host->http);
        host->http = NULL;
    }
    where->kv_events_by_replica = host->events.by_replica;
    where->on_follower_loaded = log_relayed_ports;
    where->user = host;
    return host_ports_connect(ports, site->ranks, site->n_on_host, &host->options, err) &&
           relayed_events_connect(&host->events, &where->kv_events, ports, site->ranks, site->n_on_host,
                                  err) &&
           (ports->count == ports->n_own || server_add_listeners(host->http, ports->listeners + ports->n_own,
                                                                 ports->count - ports->n_own, err));
}

bool run_serve(const settings *s, error *err)
{
    /* Neither a client nor the reader of the log may end the server by closing its end. */
    signal(SIGPIPE, SIG_IGN);
    serving_host host = {0};
    host_hooks hooks = {.on_joined = connect_hosts, .before_exit = close_host, .user = &host};
    local_model m;
    if (!open_host(&host, s, err) || !local_model_open(&m, s, &hooks, err)) {
        close_host(&host);
        return false;
    }
    log_never_block();
    bool ok = server_run(host.http, m.engine, m.template, err);
    close_host(&host);
    local_model_close(&m);
    return ok;
}
