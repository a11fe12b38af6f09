/* Decides which of a repository's files glim needs, and whether the hub or the cache says what it holds. */
#include "weights/hub.h"

#include "base/common.h"
#include "base/log.h"
#include "weights/checkpoint.h"
#include "weights/gguf/files.h"
#include "weights/hub/download.h"
#include "weights/hub/outline.h"
#include "weights/hub/quants.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    bool is_optional, is_for_tokenizer;
} small_files[] = {
    {"config.json", false, false},
    {"generation_config.json", true, false},
    {"tokenizer.json", false, true},
    {"tokenizer_config.json", true, true},
    {"chat_template.jinja", true, true},
    {"processor_config.json", true, false},
    {"preprocessor_config.json", true, false},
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
    if (slash == text || *slash != '/' || name_length(slash + 1) == 0)
        return false;
    const char *end = slash + 1 + name_length(slash + 1);
    if (*end == ':' && name_length(end + 1) > 0)
        end += 1 + name_length(end + 1);
    /* Two dashes would make the name of its folder in the cache ambiguous. */
    return !*end && !strstr(text, "--") && !strstr(text, "..");
}

/* The files that are needed and not yet in the snapshot. */
typedef struct {
    const repository *repository;
    const hub_request *request;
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

/* Returns the folder in which the wishes have come true, or null. */
static const char *bring_weights(wish_list *list, hub_copy *copy, error *err)
{
    if (list->request->depth != HUB_HEADERS || list->count == 0)
        return download_wishes(list, err) ? list->repository->snapshot.data : NULL;
    return outline_snapshot(list->repository, list->files, list->count, &copy->temporary, err)
               ? copy->temporary
               : NULL;
}

/* The small files come first, so a snapshot that has its weights has the optional files too. */
static bool fetch_safetensors(wish_list *list, hub_copy *copy, error *err)
{
    const hub_request *request = list->request;
    if (!wish_for_small_files(list, request->needs_tokenizer, err) || !download_wishes(list, err) ||
        !request->vet(request->user, list->repository->snapshot.data, err) ||
        (request->depth != HUB_NO_WEIGHTS && !wish_for_weights(list, err)))
        return false;
    const char *folder = bring_weights(list, copy, err);
    copy->path = folder ? xstrdup(folder) : NULL;
    return folder != NULL;
}

static bool wish_for_parts(wish_list *list, const char *first, error *err)
{
    bool ok = true;
    for (int32_t part = 1; ok && part <= gguf_parse_name(first).n_parts; part++) {
        char *name = gguf_part_path(first, part);
        ok = wish_for(list, name, err);
        free(name);
    }
    return ok;
}

static char *path_in(const char *folder, const char *name)
{
    buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, name);
    return path.data;
}

/* The first part has the config and the tokenizer. */
static bool vet_first_part(wish_list *list, const char *first, error *err)
{
    char *path = path_in(list->repository->snapshot.data, first);
    bool ok = wish_for(list, first, err) && download_wishes(list, err) &&
              list->request->vet(list->request->user, path, err);
    free(path);
    return ok;
}

static bool fetch_gguf(wish_list *list, const json_object *names, const char *quant, hub_copy *copy,
                       error *err)
{
    const hub_request *request = list->request;
    char *first = choose_quant(names, quant, err);
    const char *mtp = NULL;
    bool ok = first && (request->depth == HUB_HEADERS || vet_first_part(list, first, err));
    if (ok && request->depth != HUB_NO_WEIGHTS)
        ok = wish_for_parts(list, first, err) &&
             (!request->needs_mtp || gguf_choose_mtp_file(names, first, &mtp, err)) &&
             (!mtp || wish_for_parts(list, mtp, err));
    const char *folder = ok ? bring_weights(list, copy, err) : NULL;
    copy->path = folder ? path_in(folder, first) : NULL;
    free(first);
    return folder != NULL;
}

static bool fill_snapshot(const repository *r, const hub_request *request, hub_copy *copy, error *err)
{
    const char *colon = strchr(request->id, ':');
    wish_list list = {.repository = r, .request = request};
    json_object *names = list_gguf_files(r);
    bool is_gguf = colon || (json_count(names) > 0 && !exists(r, CHECKPOINT_SINGLE_FILE) &&
                             !exists(r, CHECKPOINT_INDEX_FILE));
    bool ok = is_gguf ? fetch_gguf(&list, names, colon ? colon + 1 : NULL, copy, err)
                      : fetch_safetensors(&list, copy, err);
    json_object_put(names);
    free(list.files);
    return ok;
}

static bool fetch(repository *r, const hub_request *request, hub_copy *copy, error *err)
{
    if (r->is_offline)
        return (cache_read_revision(r, err) && fill_snapshot(r, request, copy, err)) ||
               error_prefix(err, "HF_HUB_OFFLINE is set");
    /* The revision moves last, so that an unfinished update leaves the earlier commit in use offline. */
    if (repository_list(r, err))
        return fill_snapshot(r, request, copy, err) && (copy->temporary || cache_write_revision(r, err));
    error cause;
    if (!cache_read_revision(r, &cause))
        return error_prefix(err, "no folder has that name, and asking the hub failed");
    if (!fill_snapshot(r, request, copy, &cause))
        return error_prefix(err, "%s, and asking the hub failed", cause.message);
    log_warning("using the cached copy of %s, since asking the hub failed: %s", r->id, err->message);
    return true;
}

bool hub_fetch(const hub_request *request, hub_copy *copy, error *err)
{
    INVARIANT(hub_is_id(request->id));
    *copy = (hub_copy){0};
    char *id = xstrdup(request->id);
    id[strcspn(id, ":")] = '\0';
    repository r;
    bool ok = repository_open(&r, id, request->revision ? request->revision : "main", request->cache, err) &&
              fetch(&r, request, copy, err);
    if (ok)
        log_info("%s is commit %s, in %s", r.id, r.commit, r.folder.data);
    repository_close(&r);
    free(id);
    return ok || error_prefix(err, "%s", request->id);
}

void hub_release(hub_copy *copy)
{
    if (copy->temporary)
        outline_remove(copy->temporary);
    free(copy->temporary);
    free(copy->path);
    *copy = (hub_copy){0};
}
