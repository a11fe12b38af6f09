/* Asks the hub which commit a revision names, and which files that commit has. */
#include "base/common.h"
#include "base/http_client.h"
#include "weights/hub/repository.h"

#include <string.h>

enum { PATIENCE_S = 30, MAX_PAGES = 100 };
/* Far beyond any real file, and low enough that sums of sizes cannot overflow. */
static const int64_t MAX_FILE_BYTES = (int64_t)1 << 44;

/* Adds to the error of a refused request what its reader can do about it. Returns false. */
static bool repository_advise(const repository *r, int status, error *err)
{
    if (status != 401 && status != 403)
        return false;
    return error_prefix(err, "the model is gated, private or absent, and %s",
                        r->token.length > 0 ? "the token does not open it" : "HF_TOKEN is not set");
}

/* Replaces `url` with the address of the next page, which is empty after the last. */
static bool get_json(const repository *r, buffer *url, json_object **value, error *err)
{
    /* A mirror's links to further pages may lead to another host. */
    bool takes_token = r->token.length > 0 && http_same_origin(url->data, r->endpoint.data);
    http_request request = {
        .url = url->data, .token = takes_token ? r->token.data : NULL, .patience_s = PATIENCE_S};
    http_reply reply;
    *value = NULL;
    bool ok = http_send(&request, &reply, err) && http_check_status(&reply, err) &&
              json_parse(buffer_span(&reply.body), value, err);
    if (!ok) {
        error_prefix(err, "%s", url->data);
        repository_advise(r, reply.status, err);
    }
    buffer_truncate(url, 0);
    buffer_append_text(url, buffer_span(&reply.next_page).data);
    http_reply_free(&reply);
    return ok;
}

static bool find_commit(repository *r, error *err)
{
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/revision/", r->endpoint.data, r->id);
    http_append_segment(&url, r->revision);
    json_object *model;
    bool ok =
        get_json(r, &url, &model, err) && repository_set_commit(r, json_span(json_field(model, "sha")), err);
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

bool repository_list(repository *r, error *err)
{
    if (!find_commit(r, err))
        return false;
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/tree/%s?recursive=true", r->endpoint.data, r->id, r->commit);
    json_object *listing = json_object_new_object();
    bool ok = true;
    for (int n_pages = 0; ok && url.length > 0; n_pages++) {
        json_object *page = NULL;
        ok = n_pages < MAX_PAGES ? get_json(r, &url, &page, err) && add_page(listing, page, err)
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

/* No part of it may be empty, or lead elsewhere. */
static bool is_safe_path(const char *path)
{
    for (;; path += strcspn(path, "/") + 1) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        if (!path[length])
            return true;
    }
}

bool repository_describe(const repository *r, const char *name, hub_file *file, error *err)
{
    const json_object *entry = json_field(r->listing, name), *large = json_field(entry, "lfs");
    if (!entry)
        return fail(err, "revision %s has no file %s", r->revision, name);
    if (!is_safe_path(name))
        return fail(err, "the hub lists a file outside the repository: %s", name);
    span digest = json_span(json_field(large ? large : entry, "oid"));
    *file = (hub_file){json_span(json_field(entry, "path")).data, digest.data, 0};
    if (!is_hex(digest, large ? SHA256_DIGITS : SHA1_DIGITS))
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

bool repository_get(const repository *r, const hub_file *file, http_request request, int *status, error *err)
{
    char *url = file_url(r, file);
    request.url = url;
    request.token = r->token.length > 0 ? r->token.data : NULL;
    http_reply reply;
    bool ok = http_send(&request, &reply, err) &&
              (http_check_status(&reply, err) || repository_advise(r, reply.status, err));
    *status = reply.status;
    http_reply_free(&reply);
    free(url);
    return ok;
}
