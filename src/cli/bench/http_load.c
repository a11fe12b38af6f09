/* The calling thread is the server's HTTP thread, and one more thread is all the clients. */
#include "cli/bench/http_load.h"

#include "base/json.h"
#include "ops/random.h"
#include "server/server.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LOOPBACK "127.0.0.1"

enum { WARM_UP_TOKENS = 16, TIMEOUT_SECONDS = 600 };

typedef struct {
    const workload *workload;
    int32_t vocab_size, port;
    uint64_t seed, n_prompts;
    double *seconds;
    int32_t n_waves;
    atomic_bool has_server_ended;

    struct event_base *loop;
    int32_t n_generated; /* by each request of this wave */
    int32_t n_unanswered;
    bool has_failed;
    error failure;
} load;

typedef struct {
    struct evhttp_connection *connection;
    struct evhttp_request *request;
} client;

/* The usage shows whether every token was generated, and whether any of the prompt came from the prefix
 * cache. */
static bool check_stream(int32_t n_wanted, struct evhttp_request *answer, error *err)
{
    if (!answer || evhttp_request_get_response_code(answer) == 0)
        return fail(err, "the server did not answer");
    struct evbuffer *body = evhttp_request_get_input_buffer(answer);
    evbuffer_add(body, "", 1);
    const char *events = (const char *)evbuffer_pullup(body, -1), *usage = strstr(events, "\"usage\":{");
    if (!usage) {
        const char *cause = strstr(events, "\"error\"");
        return fail(err, "a stream ended without its usage: %.500s", cause ? cause : events);
    }
    const char *start = usage;
    while (start > events && start[-1] != '\n')
        start--;
    start = strchr(start, '{');
    json_object *chunk = json_parse_object((span){start, strcspn(start, "\n")}, err);
    if (!chunk)
        return false;
    const json_object *counts = json_field(chunk, "usage");
    int32_t n_made = json_object_get_int(json_field(counts, "completion_tokens"));
    int32_t n_cached =
        json_object_get_int(json_field(json_field(counts, "prompt_tokens_details"), "cached_tokens"));
    json_object_put(chunk);
    if (n_cached > 0)
        return fail(err, "a prompt was found in the prefix cache, so its time would mean nothing");
    return n_made == n_wanted || fail(err, "a stream had %d of its %d tokens", n_made, n_wanted);
}

static void on_reply(struct evhttp_request *answer, void *argument)
{
    load *l = argument;
    if (!l->has_failed)
        l->has_failed = !check_stream(l->n_generated, answer, &l->failure);
    if (--l->n_unanswered == 0)
        event_base_loopbreak(l->loop);
}

static struct evhttp_request *prepare_request(load *l)
{
    int32_t n_tokens = served_tokens(l->workload);
    uint64_t key = random_bits(l->seed, l->n_prompts++);
    struct evhttp_request *request = evhttp_request_new(on_reply, l);
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    evhttp_add_header(evhttp_request_get_output_headers(request), "Host", LOOPBACK);
    evbuffer_add_printf(body,
                        "{\"max_tokens\":%d,\"ignore_eos\":true,\"temperature\":%g,\"top_p\":%g,"
                        "\"stream\":true,\"stream_options\":{\"include_usage\":true},\"prompt\":",
                        l->n_generated, BENCH_SAMPLING.temperature, BENCH_SAMPLING.top_p);
    for (int32_t i = 0; i < n_tokens; i++)
        evbuffer_add_printf(body, "%c%d", i > 0 ? ',' : '[', random_token(key, i, l->vocab_size));
    evbuffer_add_printf(body, "]}");
    return request;
}

static double time_wave(load *l, client *clients, int32_t n_generated)
{
    l->n_generated = n_generated;
    l->n_unanswered = l->workload->n_streams;
    for (int32_t i = 0; i < l->workload->n_streams; i++)
        clients[i].request = prepare_request(l);
    double start = monotonic_seconds();
    for (int32_t i = 0; i < l->workload->n_streams; i++)
        evhttp_make_request(clients[i].connection, clients[i].request, EVHTTP_REQ_POST, "/v1/completions");
    event_base_dispatch(l->loop);
    return monotonic_seconds() - start;
}

static void *run_clients(void *argument)
{
    load *l = argument;
    l->loop = event_base_new();
    client *clients = xcalloc((size_t)l->workload->n_streams, sizeof *clients);
    for (int32_t i = 0; i < l->workload->n_streams; i++) {
        clients[i].connection = evhttp_connection_base_new(l->loop, NULL, LOOPBACK, (uint16_t)l->port);
        evhttp_connection_set_timeout(clients[i].connection, TIMEOUT_SECONDS);
    }
    time_wave(l, clients, WARM_UP_TOKENS);
    for (int32_t i = 0; i < l->n_waves && !l->has_failed; i++)
        l->seconds[i] = time_wave(l, clients, served_tokens(l->workload));

    for (int32_t i = 0; i < l->workload->n_streams; i++)
        evhttp_connection_free(clients[i].connection);
    free(clients);
    event_base_free(l->loop);
    if (!l->has_server_ended)
        kill(getpid(), SIGTERM); /* as an operator would stop it */
    return NULL;
}

bool bench_time_http_waves(const workload *w, glim_engine *engine, uint64_t seed, double *seconds,
                           int32_t n_waves, error *err)
{
    listener http_listener;
    if (!listener_open(&http_listener, LOOPBACK, 0, err))
        return false;
    load l = {
        .workload = w,
        .vocab_size = glim_describe(engine)->vocab_size,
        .port = (int32_t)strtol(strrchr(http_listener.address, ':') + 1, NULL, 10),
        .seed = seed,
        .seconds = seconds,
        .n_waves = n_waves,
    };
    pthread_t clients;
    int code = pthread_create(&clients, NULL, run_clients, &l);
    if (code != 0) {
        close(http_listener.socket);
        return fail(err, "cannot start the clients' thread: %s", strerror(code));
    }
    server_options options = {
        .model_id = w->model->name, .disable_access_log = true, .enable_prompt_tokens_details = true};
    server *http = server_open(&http_listener, 1, &options, err);
    bool has_served = http && server_run(http, engine, NULL, err);
    server_close(http);
    l.has_server_ended = true;
    close(http_listener.socket);
    pthread_join(clients, NULL);
    return has_served && (!l.has_failed || fail(err, "%s", l.failure.message));
}
