/* Decides which of a repository's files glim needs, and whether the hub or the cache says what it holds. */
#include "weights/hub.h"

#include "base/common.h"
#include "base/log.h"
#include "weights/checkpoint.h"
#include "weights/hub/download.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    bool is_optional, is_for_tokenizer;
} small_files[] = {
    {"config.json", false, false},       {"generation_config.json", true, false},
    {"tokenizer.json", false, true},     {"tokenizer_config.json", true, true},
    {"chat_template.jinja", true, true},
};

/* The length of the organisation's or model's name that the text starts with; 0 if there is none. */
static size_t name_length(const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_' ||
           (length > 0 && (text[length] == '-' || text[length] == '.')))
        length++;
    return length;
}

bool hub_is_id(const char *text)
{
    const char *slash = text + name_length(text);
    /* Two dashes would make the name of its folder in the cache ambiguous. */
    return slash > text && *slash == '/' && slash[1] && !slash[1 + name_length(slash + 1)] &&
           !strstr(text, "--") && !strstr(text, "..");
}

/* The files that are needed and not yet in the snapshot. */
typedef struct {
    const repository *repository;
    hub_file *files;
    size_t count;
} wish_list;

static bool exists(const repository *r, const char *name)
{
    return r->listing ? json_field(r->listing, name) != NULL
                      : file_size("%s/%s", r->snapshot.data, name) >= 0;
}

/* Without a listing nothing can be downloaded, so the file must be there already. */
static bool wish_for(wish_list *list, const char *name, error *err)
{
    const repository *r = list->repository;
    if (!r->listing)
        return exists(r, name) || fail(err, "%s lacks %s", r->snapshot.data, name);
    for (size_t i = list->count; i-- > 0;)
        if (strcmp(list->files[i].name, name) == 0)
            return true;
    hub_file file;
    if (!repository_describe(r, name, &file, err))
        return false;
    if (file_size("%s/%s", r->snapshot.data, name) != file.size) {
        list->files = xrealloc(list->files, list->count + 1, sizeof file);
        list->files[list->count++] = file;
    }
    return true;
}

static bool download_wishes(wish_list *list, error *err)
{
    size_t count = list->count;
    list->count = 0;
    return download_files(list->repository, list->files, count, err);
}

static bool wish_for_small_files(wish_list *list, bool needs_tokenizer, error *err)
{
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        bool is_needed = (needs_tokenizer || !small_files[i].is_for_tokenizer) &&
                         (!small_files[i].is_optional || exists(list->repository, small_files[i].name));
        if (is_needed && !wish_for(list, small_files[i].name, err))
            return false;
    }
    return true;
}

static bool wish_for_shards(wish_list *list, error *err)
{
    json_object *shards = checkpoint_list_shards(list->repository->snapshot.data, err);
    bool ok = shards != NULL;
    for (size_t i = 0; ok && i < json_object_array_length(shards); i++)
        ok = wish_for(list, json_span(json_object_array_get_idx(shards, i)).data, err);
    json_object_put(shards);
    return ok;
}

static bool wish_for_weights(wish_list *list, error *err)
{
    if (exists(list->repository, CHECKPOINT_SINGLE_FILE) || !exists(list->repository, CHECKPOINT_INDEX_FILE))
        return wish_for(list, CHECKPOINT_SINGLE_FILE, err);
    return wish_for(list, CHECKPOINT_INDEX_FILE, err) && download_wishes(list, err) &&
           wish_for_shards(list, err);
}

/* The small files come first, so a snapshot that has its weights has the optional files too. */
static bool fill_snapshot(const repository *r, const hub_request *request, error *err)
{
    wish_list list = {.repository = r};
    bool ok = wish_for_small_files(&list, request->needs_tokenizer, err) && download_wishes(&list, err) &&
              request->vet(request->user, r->snapshot.data, err) &&
              (!request->needs_weights || (wish_for_weights(&list, err) && download_wishes(&list, err)));
    free(list.files);
    return ok;
}

static bool fetch(repository *r, const hub_request *request, error *err)
{
    if (r->is_offline)
        return (cache_read_revision(r, err) && fill_snapshot(r, request, err)) ||
               error_prefix(err, "HF_HUB_OFFLINE is set");
    /* The revision moves last, so that an unfinished update leaves the earlier commit in use offline. */
    if (repository_list(r, err))
        return fill_snapshot(r, request, err) && cache_write_revision(r, err);
    error cause;
    if (!cache_read_revision(r, &cause))
        return error_prefix(err, "no folder has that name, and asking the hub failed");
    if (!fill_snapshot(r, request, &cause))
        return error_prefix(err, "%s, and asking the hub failed", cause.message);
    log_warning("using the cached copy of %s, since asking the hub failed: %s", r->id, err->message);
    return true;
}

char *hub_fetch(const hub_request *request, error *err)
{
    INVARIANT(hub_is_id(request->id));
    repository r;
    char *folder = NULL;
    if (repository_open(&r, request->id, request->revision ? request->revision : "main", request->cache,
                        err) &&
        fetch(&r, request, err)) {
        log_info("%s is commit %s, in %s", r.id, r.commit, r.folder.data);
        folder = xstrdup(r.snapshot.data);
    } else {
        error_prefix(err, "%s", request->id);
    }
    repository_close(&r);
    return folder;
}
