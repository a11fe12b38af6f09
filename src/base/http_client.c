#include "base/http_client.h"

#include "base/common.h"
#include "base/http_allowlist.h"
#include "base/shared_library.h"
#include "base/utf8.h"
#include "base/work_monitor.h"

#define CURL_DISABLE_TYPECHECK /* its macros would hide the functions' types */
#include <ctype.h>
#include <curl/curl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BODY_BYTES = 64 << 20, MAX_KEPT_HEADER_BYTES = 64 << 10, MAX_QUOTED_BYTES = 300 };
enum { MAX_REDIRECTS = 10, CONNECT_TIMEOUT_S = 15 };

/* ---- The library ---- */

#define FOR_EACH_FUNCTION(X)                                                                                 \
    X(global_init)                                                                                           \
    X(easy_init)                                                                                             \
    X(easy_setopt)                                                                                           \
    X(easy_perform)                                                                                          \
    X(easy_getinfo)                                                                                          \
    X(easy_strerror)                                                                                         \
    X(easy_cleanup)                                                                                          \
    X(slist_append)                                                                                          \
    X(slist_free_all)

static struct {
#define DECLARE(name) __typeof__(curl_##name) *(name);
    FOR_EACH_FUNCTION(DECLARE)
#undef DECLARE
    CURLcode start_status;
} curl;

static void start_library(void)
{
    curl.start_status = curl.global_init(CURL_GLOBAL_DEFAULT);
}

bool http_load_library(error *err)
{
#define ENTRY(name) {"curl_" #name, (void *)&curl.name},
    static const library_function functions[] = {FOR_EACH_FUNCTION(ENTRY){0}};
    static shared_library library = {
        .name = "libcurl (Debian's package libcurl4)", .files = {"libcurl.so.4"}, .functions = functions};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!shared_library_load(&library, err))
        return false;
    pthread_once(&once, start_library);
    return curl.start_status == CURLE_OK ||
           fail(err, "libcurl cannot start: %s", curl.easy_strerror(curl.start_status));
}

/* ---- Addresses ---- */

static bool has_scheme(const char *url, const char *scheme)
{
    return strncasecmp(url, scheme, strlen(scheme)) == 0;
}

static size_t origin_length(const char *url)
{
    const char *host = strstr(url, "://");
    return host ? (size_t)(host + 3 - url) + strcspn(host + 3, "/?#") : strlen(url);
}

bool http_same_origin(const char *a, const char *b)
{
    return origin_length(a) == origin_length(b) && strncasecmp(a, b, origin_length(a)) == 0;
}

void http_append_segment(buffer *url, const char *text)
{
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        buffer_printf(url, isalnum(*c) || strchr("-._~", *c) ? "%c" : "%%%02X", *c);
}

/* ---- One request and its reply ---- */

typedef struct {
    const http_request *request;
    http_reply *reply;
    CURL *handle;
    error *err;
    bool was_stopped; /* by a callback, with the cause in `err` */
} transfer;

static bool is_success(int status)
{
    return status / 100 == 2;
}

static void read_status(transfer *t)
{
    long status = 0;
    curl.easy_getinfo(t->handle, CURLINFO_RESPONSE_CODE, &status);
    t->reply->status = (int)status;
}

/* As in `RateLimit: "api";r=0;t=55`, where t is the number of seconds until the quota is renewed. */
static void read_rate_limit(http_reply *reply, const char *line, size_t length)
{
    char text[256];
    snprintf(text, sizeof text, "%.*s", (int)MIN(length, sizeof text), line);
    if (strncasecmp(text, "ratelimit:", strlen("ratelimit:")) != 0)
        return;
    for (const char *c = text; (c = strchr(c, ';'));) {
        c += 1 + strspn(c + 1, " ");
        if (strncmp(c, "t=", 2) == 0)
            reply->retry_after_s = MAX(reply->retry_after_s, strtoll(c + 2, NULL, 10));
    }
}

static size_t on_header(char *line, size_t item_bytes, size_t n_items, void *user)
{
    static const char name[] = "link:", relation[] = "rel=\"next\"";
    transfer *t = user;
    size_t length = item_bytes * n_items;
    if (t->request->keeps_headers && t->reply->headers.length < MAX_KEPT_HEADER_BYTES)
        buffer_append(&t->reply->headers, line, length);
    read_rate_limit(t->reply, line, length);
    if (length < strlen(name) || strncasecmp(line, name, strlen(name)) != 0)
        return length;
    const char *next = memmem(line, length, relation, strlen(relation));
    const char *end = next ? memrchr(line, '>', (size_t)(next - line)) : NULL;
    const char *start = end ? memrchr(line, '<', (size_t)(end - line)) : NULL;
    if (start && t->reply->next_page.length == 0)
        buffer_append(&t->reply->next_page, start + 1, (size_t)(end - start - 1));
    return length;
}

static size_t on_body(char *data, size_t item_bytes, size_t n_items, void *user)
{
    transfer *t = user;
    span bytes = {data, item_bytes * n_items};
    read_status(t);
    if (t->request->sink && is_success(t->reply->status))
        t->was_stopped = !t->request->sink(t->request->user, t->reply->status, bytes, t->err);
    else if (t->reply->body.length + bytes.length > MAX_BODY_BYTES)
        t->was_stopped = !fail(t->err, "the reply is longer than %d MiB", MAX_BODY_BYTES >> 20);
    else
        buffer_append(&t->reply->body, bytes.data, bytes.length);
    return t->was_stopped ? 0 : bytes.length;
}

/* libcurl calls this at least once a second, even while nothing arrives. */
static int on_progress(void *user, curl_off_t to_download, curl_off_t downloaded, curl_off_t to_upload,
                       curl_off_t uploaded)
{
    (void)to_download, (void)downloaded, (void)to_upload, (void)uploaded;
    transfer *t = user;
    t->was_stopped = t->was_stopped || !work_checkpoint(t->err);
    return t->was_stopped;
}

static struct curl_slist *list_headers(const http_request *request, const char *url)
{
    struct curl_slist *headers = curl.slist_append(NULL, "User-Agent: glim/" GLIM_VERSION);
    buffer line = {0};
    if (request->token && http_same_origin(url, request->url)) {
        buffer_printf(&line, "Authorization: Bearer %s", request->token);
        headers = curl.slist_append(headers, line.data);
    }
    if (request->first_byte > 0 || request->last_byte > 0) {
        buffer_truncate(&line, 0);
        buffer_printf(&line, "Range: bytes=%lld-", (long long)request->first_byte);
        if (request->last_byte > 0)
            buffer_printf(&line, "%lld", (long long)request->last_byte);
        headers = curl.slist_append(headers, line.data);
    }
    if (request->headers && http_same_origin(url, request->url)) {
        buffer_truncate(&line, 0);
        buffer_append_text(&line, request->headers);
        for (char *rest = line.data; rest && *rest;)
            headers = curl.slist_append(headers, strsep(&rest, "\n"));
    }
    if (request->json)
        headers = curl.slist_append(headers, "Content-Type: application/json");
    if (request->json || request->body.data)
        headers = curl.slist_append(headers, "Expect:"); /* otherwise libcurl waits for a "100 Continue" */
    buffer_free(&line);
    return headers;
}

static void configure(transfer *t)
{
    curl.easy_setopt(t->handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(t->handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl.easy_setopt(t->handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl.easy_setopt(t->handle, CURLOPT_LOW_SPEED_TIME, (long)t->request->idle_timeout_s);
    curl.easy_setopt(t->handle, CURLOPT_BUFFERSIZE, 512L << 10);
    curl.easy_setopt(t->handle, CURLOPT_HEADERFUNCTION, on_header);
    curl.easy_setopt(t->handle, CURLOPT_HEADERDATA, t);
    curl.easy_setopt(t->handle, CURLOPT_WRITEFUNCTION, on_body);
    curl.easy_setopt(t->handle, CURLOPT_WRITEDATA, t);
    curl.easy_setopt(t->handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl.easy_setopt(t->handle, CURLOPT_XFERINFODATA, t);
    curl.easy_setopt(t->handle, CURLOPT_NOPROGRESS, 0L);
    span body = t->request->json ? span_of(t->request->json) : t->request->body;
    if (body.data) {
        curl.easy_setopt(t->handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body.length);
        curl.easy_setopt(t->handle, CURLOPT_POSTFIELDS, body.data);
    }
    /* Python's clients trust SSL_CERT_FILE, but libcurl does not look at it. */
    const char *authorities =
        t->request->authorities_file ? t->request->authorities_file : getenv("SSL_CERT_FILE");
    if (authorities && *authorities)
        curl.easy_setopt(t->handle, CURLOPT_CAINFO, authorities);
}

static bool choose_version(transfer *t)
{
    if (!t->request->needs_http2)
        return true;
    curl.easy_setopt(t->handle, CURLOPT_HTTPPROXYTUNNEL, 1L); /* a proxy would otherwise speak HTTP/1.1 */
    long version = has_scheme(t->request->url, "https://") ? CURL_HTTP_VERSION_2TLS
                                                           : CURL_HTTP_VERSION_2_PRIOR_KNOWLEDGE;
    return curl.easy_setopt(t->handle, CURLOPT_HTTP_VERSION, version) == CURLE_OK ||
           fail(t->err, "this libcurl was built without HTTP/2");
}

static bool visit(transfer *t, const char *url)
{
    if (!has_scheme(url, "http://") && !has_scheme(url, "https://"))
        return fail(t->err, "'%s' starts with neither http:// nor https://", url);
    if (has_scheme(t->request->url, "https://") && !has_scheme(url, "https://"))
        return fail(t->err, "the server redirects from HTTPS to plain HTTP");
    char detail[CURL_ERROR_SIZE] = "";
    struct curl_slist *headers = list_headers(t->request, url);
    curl.easy_setopt(t->handle, CURLOPT_URL, url);
    curl.easy_setopt(t->handle, CURLOPT_HTTPHEADER, headers);
    curl.easy_setopt(t->handle, CURLOPT_ERRORBUFFER, detail);
    CURLcode code = curl.easy_perform(t->handle);
    curl.easy_setopt(t->handle, CURLOPT_ERRORBUFFER, NULL);
    curl.slist_free_all(headers);
    curl_off_t retry_after_s = 0;
    if (curl.easy_getinfo(t->handle, CURLINFO_RETRY_AFTER, &retry_after_s) == CURLE_OK && retry_after_s > 0)
        t->reply->retry_after_s = retry_after_s;
    read_status(t);
    if (t->was_stopped)
        return false;
    return code == CURLE_OK || fail(t->err, "%s", *detail ? detail : curl.easy_strerror(code));
}

/* Redirects are followed here, since which of them keep the token depends on libcurl's version. */
static curl_socket_t open_allowed_socket(void *user, curlsocktype purpose, struct curl_sockaddr *to)
{
    (void)purpose;
    transfer *t = user;
    t->was_stopped = !http_allowlist_check_address(t->request->allowlist, &to->addr, t->err);
    return t->was_stopped ? CURL_SOCKET_BAD : socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
}

static bool apply_allowlist(transfer *t, const char *url, double start)
{
    const http_allowlist *allowlist = t->request->allowlist;
    if (!allowlist)
        return true;
    curl.easy_setopt(t->handle, CURLOPT_PROXY, "");
    curl.easy_setopt(t->handle, CURLOPT_OPENSOCKETFUNCTION, open_allowed_socket);
    curl.easy_setopt(t->handle, CURLOPT_OPENSOCKETDATA, t);
    curl.easy_setopt(t->handle, CURLOPT_TIMEOUT_MS,
                     MAX((long)(1e3 * (start + allowlist->deadline_s - monotonic_seconds())), 1L));
    return http_allowlist_check_url(allowlist, url, t->err);
}

static bool follow(transfer *t)
{
    double start = monotonic_seconds();
    char *url = xstrdup(t->request->url);
    bool ok = true;
    for (int n_redirects = 0; ok && url; n_redirects++) {
        http_reply_free(t->reply);
        ok = n_redirects <= MAX_REDIRECTS ? apply_allowlist(t, url, start) && visit(t, url)
                                          : fail(t->err, "too many redirects");
        const char *next = NULL;
        if (ok)
            curl.easy_getinfo(t->handle, CURLINFO_REDIRECT_URL, &next);
        free(url);
        url = next ? xstrdup(next) : NULL;
    }
    free(url);
    return ok;
}

bool http_send(const http_request *request, http_reply *reply, error *err)
{
    *reply = (http_reply){0};
    for (const char *c = request->token; c && *c; c++)
        if (iscntrl((unsigned char)*c))
            return fail(err, "the token holds a control character");
    if (!http_load_library(err))
        return false;

    transfer t = {request, reply, curl.easy_init(), err, false};
    if (!t.handle)
        return fail(err, "libcurl cannot start a request");
    configure(&t);
    bool ok = choose_version(&t) && follow(&t);
    curl.easy_cleanup(t.handle);
    return ok;
}

void http_reply_free(http_reply *reply)
{
    buffer_free(&reply->body);
    buffer_free(&reply->headers);
    buffer_free(&reply->next_page);
    reply->status = 0;
    reply->retry_after_s = 0;
}

span http_reply_header(const http_reply *reply, const char *name)
{
    size_t length = strlen(name);
    for (const char *line = reply->headers.data; line; line = strchr(line, '\n')) {
        line += *line == '\n';
        if (strncasecmp(line, name, length) == 0 && line[length] == ':') {
            const char *value = line + length + 1 + strspn(line + length + 1, " \t");
            return (span){value, strcspn(value, "\r\n")};
        }
    }
    return span_of("");
}

bool http_check_status(const http_reply *reply, error *err)
{
    if (is_success(reply->status))
        return true;
    span said = buffer_span(&reply->body);
    said.length = utf8_valid_length((span){said.data, MIN(said.length, MAX_QUOTED_BYTES)});
    return fail(err, "status %d%s%.*s", reply->status, said.length ? ": " : "", (int)said.length, said.data);
}
