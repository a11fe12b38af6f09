/* Every request to the hub: which commit a revision names, which files that commit has, and their content. */
#include "base/common.h"
#include "base/http_client.h"
#include "base/log.h"
#include "weights/checkpoint.h"
#include "weights/hub/repository.h"

#include <string.h>
#include <unistd.h>

enum { TIMEOUT_S = 30, MAX_PAGES = 100, TOO_MANY_REQUESTS = 429, SERVICE_UNAVAILABLE = 503 };
/* The hub renews its quotas every five minutes. A request gives up once its waits would add up to more than
 * this. */
enum { MAX_TOTAL_WAIT_S = 30 * 60, MAX_GUESSED_WAITS = 6 };
/* Far beyond any real file, and low enough that sums of sizes cannot overflow. */
static const int64_t MAX_FILE_BYTES = (int64_t)1 << 44;

/* Adds advice to the error of a refused request. Returns false. */
static bool repository_advise(const repository *r, int status, error *err)
{
    if (status == TOO_MANY_REQUESTS)
        return error_prefix(err, "the hub is limiting requests%s",
                            r->token.length > 0 ? "" : ", and allows more with HF_TOKEN");
    if (status != 401 && status != 403)
        return false;
    return error_prefix(err, "the model is gated, private or absent, and %s",
                        r->token.length > 0 ? "the token does not open it" : "HF_TOKEN is not set");
}

/* ---- Rate limits ---- */

static bool asks_to_wait(const http_reply *reply)
{
    return reply->status == TOO_MANY_REQUESTS ||
           (reply->status == SERVICE_UNAVAILABLE && reply->retry_after_s > 0);
}

/* Fails if the wait is longer than `allowed_s`, or if another thread sets *should_stop meanwhile. */
static bool wait_for_hub(int64_t wait_s, int64_t allowed_s, const atomic_bool *should_stop, error *err)
{
    if (wait_s > allowed_s)
        return fail(err, "the hub asks for a wait of %lld s, but glim waits at most %d s in all",
                    (long long)wait_s, MAX_TOTAL_WAIT_S);
    log_info("the hub is limiting requests, so waiting %lld s", (long long)wait_s);
    for (double end = monotonic_seconds() + (double)wait_s; monotonic_seconds() < end; usleep(100000))
        if (should_stop && *should_stop)
            return fail(err, "another file failed");
    return true;
}

/* Sends the request again after each wait that the hub asks for. A 429 that names no time gets waits of 1, 2,
 * 4 seconds and so on. */
static bool send_with_waits(const http_request *request, const atomic_bool *should_stop, http_reply *reply,
                            error *err)
{
    for (int64_t total_s = 0, n_guesses = 0;; http_reply_free(reply)) {
        if (!http_send(request, reply, err))
            return false;
        if (!asks_to_wait(reply) || (reply->retry_after_s == 0 && n_guesses == MAX_GUESSED_WAITS))
            return true;
        int64_t wait_s = reply->retry_after_s > 0 ? reply->retry_after_s : (int64_t)1 << n_guesses++;
        if (!wait_for_hub(wait_s, MAX_TOTAL_WAIT_S - total_s, should_stop, err))
            return false;
        total_s += wait_s;
    }
}

/* ---- Listing ---- */

/* Replaces `url` with the address of the next page, which is empty after the last. */
static bool get_json(repository *r, bool waits, buffer *url, json_object **value, error *err)
{
    /* A mirror's links to further pages may lead to another host. */
    bool takes_token = r->token.length > 0 && http_same_origin(url->data, r->endpoint.data);
    http_request request = {
        .url = url->data, .token = takes_token ? r->token.data : NULL, .idle_timeout_s = TIMEOUT_S};
    http_reply reply;
    *value = NULL;
    bool ok = (waits ? send_with_waits(&request, NULL, &reply, err) : http_send(&request, &reply, err)) &&
              http_check_status(&reply, err) && json_parse(buffer_span(&reply.body), value, err);
    r->retry_after_s = asks_to_wait(&reply) ? reply.retry_after_s : -1;
    if (!ok) {
        error_prefix(err, "%s", url->data);
        repository_advise(r, reply.status, err);
    }
    buffer_truncate(url, 0);
    buffer_append_text(url, buffer_span(&reply.next_page).data);
    http_reply_free(&reply);
    return ok;
}

static bool find_commit(repository *r, bool waits, error *err)
{
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/revision/", r->endpoint.data, r->id);
    http_append_segment(&url, r->revision);
    json_object *model;
    bool ok = get_json(r, waits, &url, &model, err) &&
              repository_set_commit(r, json_span(json_field(model, "sha")), err);
    json_object_put(model);
    buffer_free(&url);
    return ok;
}

static bool add_page(json_object *listing, json_object *page, error *err)
{
    if (!json_object_is_type(page, json_type_array))
        return fail(err, "the hub's list of files is %s, not an array", json_describe(page));
    for (size_t i = 0; i < json_object_array_length(page); i++) {
        json_object *entry = json_object_array_get_idx(page, i);
        span name = json_span(json_field(entry, "path"));
        if (json_is_text(json_field(entry, "type"), "file") && name.length > 0)
            json_object_object_add(listing, name.data, json_object_get(entry));
    }
    return true;
}

bool repository_list(repository *r, bool waits, error *err)
{
    if (waits && !wait_for_hub(MAX(r->retry_after_s, 1), MAX_TOTAL_WAIT_S, NULL, err))
        return false;
    if (!find_commit(r, waits, err))
        return false;
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/tree/%s?recursive=true", r->endpoint.data, r->id, r->commit);
    json_object *listing = json_object_new_object();
    bool ok = true;
    for (int n_pages = 0; ok && url.length > 0; n_pages++) {
        json_object *page = NULL;
        ok = n_pages < MAX_PAGES ? get_json(r, waits, &url, &page, err) && add_page(listing, page, err)
                                 : fail(err, "the hub's list of files does not end");
        json_object_put(page);
    }
    buffer_free(&url);
    if (ok)
        r->listing = listing;
    else
        json_object_put(listing);
    return ok;
}

/* ---- Files ---- */

bool repository_describe(const repository *r, const char *name, hub_file *file, error *err)
{
    const json_object *entry = json_field(r->listing, name), *large = json_field(entry, "lfs");
    if (!entry)
        return fail(err, "revision %s has no file %s", r->revision, name);
    if (!checkpoint_is_inner_path(span_of(name)))
        return fail(err, "the hub lists a file outside the repository: %s", name);
    span digest = json_span(json_field(large ? large : entry, "oid"));
    *file = (hub_file){json_span(json_field(entry, "path")).data, digest.data, 0};
    if (!hub_is_hex(digest, large ? SHA256_DIGITS : SHA1_DIGITS))
        return fail(err, "the hub gives no valid digest for %s", name);
    return (json_require(entry, "size", err) &&
            json_get_int(entry, "size", 0, MAX_FILE_BYTES, &file->size, err)) ||
           error_prefix(err, "the hub's entry for %s", name);
}

static char *file_url(const repository *r, const hub_file *file)
{
    buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/%s", r->endpoint.data, r->id, r->commit);
    char *name = xstrdup(file->name);
    for (char *rest = name; rest;) {
        buffer_append_byte(&url, '/');
        http_append_segment(&url, strsep(&rest, "/"));
    }
    free(name);
    return url.data;
}

bool repository_get(const repository *r, const hub_file *file, http_request request,
                    const atomic_bool *should_stop, int *status, error *err)
{
    char *url = file_url(r, file);
    request.url = url;
    request.token = r->token.length > 0 ? r->token.data : NULL;
    http_reply reply;
    bool ok = (send_with_waits(&request, should_stop, &reply, err) && http_check_status(&reply, err)) ||
              repository_advise(r, reply.status, err);
    *status = reply.status;
    http_reply_free(&reply);
    free(url);
    return ok;
}
