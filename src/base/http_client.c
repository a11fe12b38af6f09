#include "base/http_client.h"

#include "base/common.h"
#include "base/http_fence.h"
#include "base/utf8.h"

#define CURL_DISABLE_TYPECHECK /* its macros would hide the functions' types */
#include <ctype.h>
#include <curl/curl.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BODY_BYTES = 64 << 20, MAX_QUOTED_BYTES = 300, MAX_REDIRECTS = 10, CONNECT_TIMEOUT_S = 15 };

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
    bool is_ready;
    error failure;
} curl;

static bool load_library(error *err)
{
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(err, "this needs libcurl (Debian's package libcurl4): %s", dlerror());
#define LOAD(name)                                                                                           \
    curl.name = dlsym(library, "curl_" #name);                                                               \
    if (!curl.name)                                                                                          \
        return fail(err, "libcurl lacks curl_" #name);
    FOR_EACH_FUNCTION(LOAD)
#undef LOAD
    return curl.global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK || fail(err, "libcurl cannot start");
}

static void load_library_once(void)
{
    curl.is_ready = load_library(&curl.failure);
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
    bool was_stopped; /* by us, with the cause in `err` */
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

static size_t on_header(char *line, size_t item_bytes, size_t n_items, void *user)
{
    static const char name[] = "link:", relation[] = "rel=\"next\"";
    transfer *t = user;
    size_t length = item_bytes * n_items;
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

static struct curl_slist *list_headers(const http_request *request, const char *url)
{
    struct curl_slist *headers = curl.slist_append(NULL, "User-Agent: glim/" GLIM_VERSION);
    buffer line = {0};
    if (request->token && http_same_origin(url, request->url)) {
        buffer_printf(&line, "Authorization: Bearer %s", request->token);
        headers = curl.slist_append(headers, line.data);
    }
    if (request->first_byte > 0) {
        buffer_truncate(&line, 0);
        buffer_printf(&line, "Range: bytes=%lld-", (long long)request->first_byte);
        headers = curl.slist_append(headers, line.data);
    }
    if (request->json) {
        headers = curl.slist_append(headers, "Content-Type: application/json");
        headers = curl.slist_append(headers, "Expect:"); /* or libcurl waits for a "100 Continue" */
    }
    buffer_free(&line);
    return headers;
}

static void configure(transfer *t)
{
    curl.easy_setopt(t->handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(t->handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl.easy_setopt(t->handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl.easy_setopt(t->handle, CURLOPT_LOW_SPEED_TIME, (long)t->request->patience_s);
    curl.easy_setopt(t->handle, CURLOPT_BUFFERSIZE, 512L << 10);
    curl.easy_setopt(t->handle, CURLOPT_HEADERFUNCTION, on_header);
    curl.easy_setopt(t->handle, CURLOPT_HEADERDATA, t);
    curl.easy_setopt(t->handle, CURLOPT_WRITEFUNCTION, on_body);
    curl.easy_setopt(t->handle, CURLOPT_WRITEDATA, t);
    if (t->request->json)
        curl.easy_setopt(t->handle, CURLOPT_POSTFIELDS, t->request->json);
    /* Python's clients trust this file, but libcurl does not look at it. */
    const char *authorities = getenv("SSL_CERT_FILE");
    if (authorities && *authorities)
        curl.easy_setopt(t->handle, CURLOPT_CAINFO, authorities);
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
    read_status(t);
    if (t->was_stopped)
        return false;
    return code == CURLE_OK || fail(t->err, "%s", *detail ? detail : curl.easy_strerror(code));
}

/* Redirects are followed here, since which of them keep the token depends on libcurl's version. */
static curl_socket_t open_fenced_socket(void *user, curlsocktype purpose, struct curl_sockaddr *to)
{
    (void)purpose;
    transfer *t = user;
    t->was_stopped = !fence_admits_address(t->request->fence, &to->addr, t->err);
    return t->was_stopped ? CURL_SOCKET_BAD : socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
}

static bool apply_fence(transfer *t, const char *url, double start)
{
    const http_fence *fence = t->request->fence;
    if (!fence)
        return true;
    curl.easy_setopt(t->handle, CURLOPT_PROXY, "");
    curl.easy_setopt(t->handle, CURLOPT_OPENSOCKETFUNCTION, open_fenced_socket);
    curl.easy_setopt(t->handle, CURLOPT_OPENSOCKETDATA, t);
    curl.easy_setopt(t->handle, CURLOPT_TIMEOUT_MS,
                     MAX((long)(1e3 * (start + fence->deadline_s - monotonic_seconds())), 1L));
    return fence_admits_url(fence, url, t->err);
}

static bool follow(transfer *t)
{
    double start = monotonic_seconds();
    char *url = xstrdup(t->request->url);
    bool ok = true;
    for (int n_redirects = 0; ok && url; n_redirects++) {
        http_reply_free(t->reply);
        ok = n_redirects <= MAX_REDIRECTS ? apply_fence(t, url, start) && visit(t, url)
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
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *reply = (http_reply){0};
    for (const char *c = request->token; c && *c; c++)
        if (iscntrl((unsigned char)*c))
            return fail(err, "the token holds a control character");
    pthread_once(&once, load_library_once);
    if (!curl.is_ready)
        return fail(err, "%s", curl.failure.message);

    transfer t = {request, reply, curl.easy_init(), err, false};
    if (!t.handle)
        return fail(err, "libcurl cannot start a request");
    configure(&t);
    bool ok = follow(&t);
    curl.easy_cleanup(t.handle);
    return ok;
}

void http_reply_free(http_reply *reply)
{
    buffer_free(&reply->body);
    buffer_free(&reply->next_page);
    reply->status = 0;
}

bool http_check_status(const http_reply *reply, error *err)
{
    if (is_success(reply->status))
        return true;
    span said = buffer_span(&reply->body);
    said.length = utf8_valid_length((span){said.data, MIN(said.length, MAX_QUOTED_BYTES)});
    return fail(err, "status %d%s%.*s", reply->status, said.length ? ": " : "", (int)said.length, said.data);
}
