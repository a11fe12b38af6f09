#include "server/routes.h"

#include "base/common.h"
#include "base/log.h"
#include "server/access.h"
#include "server/client.h"
#include "server/openai.h"
#include "server/page.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool write_health(const service *s, buffer *out, refusal *why)
{
    glim_error cause;
    if (!glim_healthy(s->engine, &cause)) {
        why->status = HTTP_SERVUNAVAIL;
        return fail(&why->cause, "%s", cause.message);
    }
    glim_stats now = glim_read_stats(s->engine);
    buffer_printf(
        out,
        "{\"running\":%d,\"waiting\":%d,\"pages\":%d,\"free_pages\":%d,\"slots\":%d,\"free_slots\":%d,"
        "\"steps\":%" PRIu64 ",\"preemptions\":%" PRIu64 "}",
        now.n_running, now.n_waiting, now.n_pages, now.n_free_pages, now.n_slots, now.n_free_slots,
        now.n_steps, now.n_preemptions);
    return true;
}

static bool write_metrics(const service *s, buffer *out, refusal *why)
{
    (void)why;
    metrics_write(out, s->metrics, s->engine);
    return true;
}

static bool write_version(const service *s, buffer *out, refusal *why)
{
    (void)s, (void)why;
    buffer_printf(out, "{\"version\":\"%s\"}", glim_version());
    return true;
}

static bool write_models(const service *s, buffer *out, refusal *why)
{
    (void)why;
    openai_write_models(out, s);
    return true;
}

static bool write_tokenizer_info(const service *s, buffer *out, refusal *why)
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

/* A route either answers GET at once, or takes a POST in some dialect. */
typedef struct {
    const char *path;
    bool (*answer)(const service *s, buffer *out, refusal *why);
    const dialect *dialect;
    const char *content_type; /* of an answer that is not JSON */
    bool is_public;           /* for probes, scrapers and browsers, which have no key */
    bool answers_post;        /* as it does GET */
} route;

static const route routes[] = {
    {"/health", .answer = write_health, .is_public = true},
    {"/ping", .answer = write_health, .is_public = true, .answers_post = true},
    {"/version", .answer = write_version, .is_public = true},
    {"/metrics", .answer = write_metrics, .is_public = true,
     .content_type = "text/plain; version=0.0.4; charset=utf-8"},
    {"/v1/models", .answer = write_models},
    {"/v1/completions", .dialect = &openai_completions},
    {"/v1/chat/completions", .dialect = &openai_chat},
    {"/v1/responses", .dialect = &openai_responses},
    {"/v1/messages", .dialect = &anthropic_messages},
    {"/v1/messages/count_tokens", .dialect = &anthropic_count_tokens},
    {"/tokenize", .dialect = &vllm_tokenize},
    {"/detokenize", .dialect = &vllm_detokenize},
    {"/tokenizer_info", .answer = write_tokenizer_info},
};

static const char *path_of(struct evhttp_request *request)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    return path ? path : "";
}

static const route *find_route(const char *path)
{
    static const route page = {"the chat page", .is_public = true};
    for (const route *r = routes; r < routes + COUNT_OF(routes); r++)
        if (strcmp(r->path, path) == 0)
            return r;
    return page_find(path) ? &page : NULL;
}

static const char *method_of(struct evhttp_request *request)
{
    static const char *const names[] = {"GET",     "POST",  "HEAD",    "PUT",  "DELETE",
                                        "OPTIONS", "TRACE", "CONNECT", "PATCH"};
    return names[__builtin_ctz(evhttp_request_get_command(request))];
}

static void answer(const service *s, struct evhttp_request *request, int status, const char *content_type,
                   buffer *body)
{
    if (!s->options.disable_access_log)
        log_info("%s %s %.256s %d", peer_of(request).text, method_of(request), path_of(request), status);
    reply_with(request, status, content_type ? content_type : JSON_CONTENT, body);
}

static bool admit(const service *s, struct evhttp_request *request, const route *r, refusal *why)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (!r) {
        why->status = HTTP_NOTFOUND;
        return fail(&why->cause, "there is no route %s", path_of(request));
    }
    if (!r->is_public && !access_is_authorized(request, s->options.api_keys)) {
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

static bool read_replica(const service *s, struct evhttp_request *request, int32_t *replica, refusal *why)
{
    const char *text = evhttp_find_header(evhttp_request_get_input_headers(request), "X-data-parallel-rank");
    if (!text)
        return true;
    char *end = NULL;
    long rank = strtol(text, &end, 10), last = glim_describe(s->engine)->data_parallel_size - 1;
    if (end == text || *end || rank < 0 || rank > last) {
        why->status = HTTP_BADREQUEST;
        return fail(&why->cause, "X-data-parallel-rank must be a number from 0 to %ld", last);
    }
    *replica = (int32_t)rank + 1;
    return true;
}

static bool dispatch(exchange_set *set, struct evhttp_request *request, const route *r, bool has_room,
                     refusal *why)
{
    const service *s = set->service;
    bool is_origin_allowed = access_admit_origin(request, s->options.allowed_origins);
    buffer body = {0};
    if (access_is_preflight(request)) {
        why->status = STATUS_FORBIDDEN;
        if (!is_origin_allowed)
            return fail(&why->cause, "this Origin is not among --allowed-origins");
        answer(s, request, HTTP_NOCONTENT, NULL, &body);
        return true;
    }
    if (!admit(s, request, r, why) || (r->answer && !r->answer(s, &body, why)))
        return false;
    if (r->dialect && !has_room) {
        why->status = STATUS_TOO_MANY;
        return fail(&why->cause, "too many requests are under way (--max-connections); try again later");
    }
    if (r->dialect) {
        int32_t replica = 0;
        if (!read_replica(s, request, &replica, why))
            return false;
        exchange_begin(set, request, r->path, r->dialect, replica);
        return true;
    }
    const page_file *file = page_find(path_of(request));
    if (file)
        page_write(file, evhttp_request_get_output_headers(request), &body);
    answer(s, request, HTTP_OK, file ? file->content_type : r->content_type, &body);
    return true;
}

void route_request(exchange_set *set, struct evhttp_request *request, bool has_room, const refusal *closed)
{
    const route *r = find_route(path_of(request));
    refusal why = {0};
    if (closed)
        why = *closed;
    else if (dispatch(set, request, r, has_room, &why))
        return;
    buffer body = {0};
    (r && r->dialect ? r->dialect->write_error : openai_write_error)(&body, &why);
    answer(set->service, request, why.status, NULL, &body);
}
