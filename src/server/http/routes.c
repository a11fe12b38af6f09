#include "server/http/routes.h"

#include "base/common.h"
#include "engine/engine.h"
#include "server/api/openai.h"
#include "server/api/response_writer.h"
#include "server/http/access.h"
#include "server/http/client.h"
#include "server/page.h"

#include <event2/buffer.h>
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static glim_stats read_stats(const service *s)
{
    return engine_read_replica_stats(s->engine, s->endpoint.first_replica, s->endpoint.n_replicas);
}

static bool write_health(const service *s, buffer *out, api_error *why)
{
    glim_error cause;
    if (!glim_healthy(s->engine, &cause)) {
        why->status = HTTP_SERVUNAVAIL;
        return fail(&why->cause, "%s", cause.message);
    }
    glim_stats now = read_stats(s);
    buffer_printf(
        out,
        "{\"running\":%d,\"waiting\":%d,\"pages\":%d,\"free_pages\":%d,\"slots\":%d,\"free_slots\":%d,"
        "\"steps\":%" PRIu64 ",\"preemptions\":%" PRIu64 "}",
        now.n_running, now.n_waiting, now.n_pages, now.n_free_pages, now.n_slots, now.n_free_slots,
        now.n_steps, now.n_preemptions);
    return true;
}

static bool write_metrics(const service *s, buffer *out, api_error *why)
{
    (void)why;
    glim_stats now = read_stats(s);
    metrics_write(out, s->metrics, s->engine, &now);
    return true;
}

static bool write_version(const service *s, buffer *out, api_error *why)
{
    (void)s, (void)why;
    buffer_printf(out, "{\"version\":\"%s\"}", glim_version());
    return true;
}

static bool write_models(const service *s, buffer *out, api_error *why)
{
    (void)why;
    openai_write_models(out, s);
    return true;
}

static bool write_model(const service *s, const char *encoded_name, buffer *out, api_error *why)
{
    span name;
    char *decoded = evhttp_uridecode(encoded_name, false, &name.length);
    if (!decoded)
        die("out of memory for a model's name");
    name.data = decoded;
    bool is_served = service_check_name(s, name, &why->cause);
    if (is_served) {
        openai_write_model(out, s, name);
    } else {
        why->status = HTTP_NOTFOUND;
        why->param = "model";
    }
    free(decoded);
    return is_served;
}

static bool write_tokenizer_info(const service *s, buffer *out, api_error *why)
{
    if (!s->options.enable_tokenizer_info_endpoint || !s->template) {
        why->status = HTTP_NOTFOUND;
        return fail(&why->cause, "/tokenizer_info needs --enable-tokenizer-info-endpoint and a tokenizer");
    }
    json_object *info = chat_template_describe(s->template);
    json_write(out, info, NULL);
    json_object_put(info);
    return true;
}

/* A route either answers a GET at once, through `answer`, or takes a POST in an API dialect. */
typedef struct {
    const char *path;
    bool (*answer)(const service *s, buffer *out, api_error *why);
    /* In place of `answer`, for a route that takes every longer path too. `item` is the rest of the path. */
    bool (*answer_item)(const service *s, const char *item, buffer *out, api_error *why);
    const dialect *dialect;
    const char *content_type; /* of an answer that is not JSON */
    bool is_public;           /* it needs no API key, since probes and scrapers have none */
    bool answers_post;        /* a POST gets the same answer as a GET */
    bool needs_dev_mode;
    bool reads_query; /* the dialect gets the query's parameters in place of the body */
} route;

static const route routes[] = {
    {"/health", .answer = write_health, .is_public = true},
    {"/ready", .answer = write_health, .is_public = true},
    {"/readyz", .answer = write_health, .is_public = true},
    {"/ping", .answer = write_health, .is_public = true, .answers_post = true},
    {"/version", .answer = write_version, .is_public = true},
    {"/metrics", .answer = write_metrics, .is_public = true,
     .content_type = "text/plain; version=0.0.4; charset=utf-8"},
    {"/v1/models", .answer = write_models},
    {"/v1/models/", .answer_item = write_model},
    {"/v1/completions", .dialect = &openai_completions},
    {"/v1/chat/completions", .dialect = &openai_chat},
    {"/v1/responses", .dialect = &openai_responses},
    {"/v1/messages", .dialect = &anthropic_messages},
    {"/v1/messages/count_tokens", .dialect = &anthropic_count_tokens},
    {"/v1/completions/render", .dialect = &vllm_render_completions},
    {"/v1/chat/completions/render", .dialect = &vllm_render_chat},
    {"/v1/responses/render", .dialect = &vllm_render_responses},
    {"/v1/messages/render", .dialect = &vllm_render_messages},
    {"/reset_prefix_cache", .dialect = &vllm_reset_prefix_cache, .needs_dev_mode = true, .reads_query = true},
    {"/tokenize", .dialect = &vllm_tokenize},
    {"/detokenize", .dialect = &vllm_detokenize},
    {"/tokenizer_info", .answer = write_tokenizer_info},
};

/* A request that is being routed. */
typedef struct {
    struct evhttp_request *request;
    const char *path;   /* without --root-path */
    const route *route; /* null if the path has none */
    access_entry entry;
} routed_request;

static const route *find_route(const char *path)
{
    static const route page = {"the chat page", .is_public = true};
    for (const route *r = routes; r < routes + COUNT_OF(routes); r++)
        if (r->answer_item ? strncmp(r->path, path, strlen(r->path)) == 0 : strcmp(r->path, path) == 0)
            return r;
    return page_find(path) ? &page : NULL;
}

/* A proxy may pass the prefix on or remove it, so a path without it is served too. */
static const char *without_root(const char *path, const char *root)
{
    if (!root || *path != '/' || find_route(path))
        return path;
    span prefix = span_of(root + (*root == '/'));
    while (prefix.length > 0 && prefix.data[prefix.length - 1] == '/')
        prefix.length--;
    if (prefix.length == 0 || strncmp(path + 1, prefix.data, prefix.length) != 0)
        return path;
    const char *rest = path + 1 + prefix.length;
    return *rest == '/' || !*rest ? rest : path;
}

static const char *whole_path(struct evhttp_request *request)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    return path && *path ? path : "/";
}

static routed_request begin_routing(const server_options *options, struct evhttp_request *request)
{
    const char *path = without_root(whole_path(request), options->root_path);
    return (routed_request){
        .request = request,
        .path = path,
        .route = find_route(path),
        .entry = access_log_begin(request, *path ? path : whole_path(request), options),
    };
}

static void answer(const routed_request *routed, int status, const char *content_type, buffer *body)
{
    access_log_status(&routed->entry, status);
    client_reply_now(routed->request, status, content_type ? content_type : JSON_CONTENT, body);
}

static void answer_error(const routed_request *routed, const api_error *why)
{
    const route *r = routed->route;
    buffer body = {0};
    (r && r->dialect ? r->dialect->write_error : openai_write_error)(&body, why);
    answer(routed, why->status, NULL, &body);
}

/* The chat page's links are relative, so its address must end in a slash. */
static void redirect_to_page(const routed_request *routed)
{
    buffer location = {0};
    buffer_printf(&location, "%s/", whole_path(routed->request));
    evhttp_add_header(evhttp_request_get_output_headers(routed->request), "Location", location.data);
    buffer_free(&location);
    answer(routed, HTTP_MOVETEMP, NULL, &(buffer){0});
}

static bool admit(const service *s, const routed_request *routed, api_error *why)
{
    struct evhttp_request *request = routed->request;
    const route *r = routed->route;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (!r || (s->endpoint.is_supervisor && r->answer != write_health)) {
        why->status = HTTP_NOTFOUND;
        return fail(&why->cause, "there is no route %s", whole_path(request));
    }
    if (r->needs_dev_mode && !s->options.is_dev_mode) {
        why->status = HTTP_NOTFOUND;
        return fail(&why->cause, "%s needs --server-dev-mode or VLLM_SERVER_DEV_MODE=1", r->path);
    }
    if (!r->is_public && s->options.api_keys.count > 0 && !access_key_of(request, s->options.api_keys)) {
        evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
        why->status = STATUS_UNAUTHORIZED;
        return fail(&why->cause,
                    "a valid API key is needed, as a Bearer token in Authorization or in x-api-key");
    }
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    if (method == EVHTTP_REQ_POST ? r->dialect || r->answers_post
                                  : !r->dialect && method & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD))
        return true;
    const char *methods = r->dialect ? "POST" : r->answers_post ? "GET, HEAD, POST" : "GET, HEAD";
    evhttp_add_header(headers, "Allow", methods);
    why->status = HTTP_BADMETHOD;
    return fail(&why->cause, "%s takes only %s", r->path, methods);
}

/* As in vLLM, the header counts from the first of the port's own replicas. */
static bool read_replicas(struct evhttp_request *request, endpoint *replicas, api_error *why)
{
    const char *text = evhttp_find_header(evhttp_request_get_input_headers(request), "X-data-parallel-rank");
    if (!text)
        return true;
    char *end = NULL;
    long rank = strtol(text, &end, 10), last = replicas->n_replicas - 1;
    if (end == text || *end || rank < 0 || rank > last) {
        why->status = HTTP_BADREQUEST;
        return fail(&why->cause, "X-data-parallel-rank must be a number from 0 to %ld", last);
    }
    replicas->first_replica += (int32_t)rank;
    replicas->n_replicas = 1;
    return true;
}

/* Replaces the request's body with a JSON object of strings. */
static bool turn_query_into_body(struct evhttp_request *request, api_error *why)
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
    struct evkeyvalq parameters;
    if (evhttp_parse_query_str(query ? query : "", &parameters) != 0) {
        why->status = HTTP_BADREQUEST;
        return fail(&why->cause, "the query must have the form name=value&name=value");
    }
    buffer json = {0};
    buffer_append_byte(&json, '{');
    for (const struct evkeyval *p = parameters.tqh_first; p; p = p->next.tqe_next) {
        response_write_text_field(&json, json.length > 1 ? "," : "", span_of(p->key));
        response_write_text_field(&json, ":", span_of(p->value));
    }
    buffer_append_byte(&json, '}');
    struct evbuffer *body = evhttp_request_get_input_buffer(request);
    evbuffer_drain(body, evbuffer_get_length(body));
    evbuffer_add(body, json.data, json.length);
    buffer_free(&json);
    evhttp_clear_headers(&parameters);
    return true;
}

static bool dispatch(active_requests *set, const service *s, connection *from, const routed_request *routed,
                     api_error *why)
{
    struct evhttp_request *request = routed->request;
    const route *r = routed->route;
    if (!access_check_browser(request, &s->options, &why->cause)) {
        why->status = STATUS_FORBIDDEN;
        return false;
    }
    buffer body = {0};
    if (access_is_preflight(request)) {
        answer(routed, HTTP_NOCONTENT, NULL, &body);
        return true;
    }
    if (!*routed->path) {
        redirect_to_page(routed);
        return true;
    }
    if (!admit(s, routed, why) || (r->answer && !r->answer(s, &body, why)) ||
        (r->answer_item && !r->answer_item(s, routed->path + strlen(r->path), &body, why)))
        return false;
    if (r->dialect && !connections_are_within_limit(from)) {
        why->status = STATUS_TOO_MANY;
        return fail(&why->cause, "too many requests are under way (--max-connections); try again later");
    }
    if (r->dialect) {
        endpoint replicas = s->endpoint;
        if (!read_replicas(request, &replicas, why) ||
            (r->reads_query && !turn_query_into_body(request, why)))
            return false;
        active_requests_add(set, s, from, request, &routed->entry, r->dialect, &replicas);
        return true;
    }
    const page_file *file = page_find(routed->path);
    if (file)
        page_write(file, evhttp_request_get_output_headers(request), &body);
    answer(routed, HTTP_OK, file ? file->content_type : r->content_type, &body);
    return true;
}

void route_request(active_requests *set, const service *s, connection *from, struct evhttp_request *request)
{
    routed_request routed = begin_routing(&s->options, request);
    api_error why = {0};
    if (!dispatch(set, s, from, &routed, &why))
        answer_error(&routed, &why);
}

void route_refuse(const server_options *options, struct evhttp_request *request, const api_error *why)
{
    routed_request routed = begin_routing(options, request);
    answer_error(&routed, why);
}
