/* Decides which of a repository's files glim needs, and gets them from the hub or, failing that, the cache.
 */
#include "weights/hub.h"

#include "base/common.h"
#include "base/log.h"
#include "weights/checkpoint.h"
#include "weights/gguf/files.h"
#include "weights/hub/download.h"
#include "weights/hub/metadata_only.h"
#include "weights/hub/quants.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
    {MASK_EMBEDDING_FILE, true, false},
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
} download_list;

static bool exists(const repository *r, const char *name)
{
    return r->listing ? json_field(r->listing, name) != NULL
                      : hub_file_size("%s/%s", r->snapshot.data, name) >= 0;
}

/* Without a listing nothing can be downloaded, so the file must be there already. */
static bool add_download(download_list *list, const char *name, error *err)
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
    if (hub_file_size("%s/%s", r->snapshot.data, name) != file.size) {
        list->files = xrealloc(list->files, list->count + 1, sizeof file);
        list->files[list->count++] = file;
    }
    return true;
}

static bool download_listed(download_list *list, error *err)
{
    size_t count = list->count;
    list->count = 0;
    return hub_download_files(list->repository, list->files, count, err);
}

static bool list_small_files(download_list *list, error *err)
{
    const hub_request *request = list->request;
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        bool is_needed =
            (small_files[i].is_for_tokenizer ? request->needs_tokenizer : request->depth != HUB_TOKENIZER) &&
            (!small_files[i].is_optional || exists(list->repository, small_files[i].name));
        if (is_needed && !add_download(list, small_files[i].name, err))
            return false;
    }
    return true;
}

static bool list_shards(download_list *list, error *err)
{
    json_object *shards = checkpoint_list_shards(list->repository->snapshot.data, err);
    bool ok = shards != NULL;
    for (size_t i = 0; ok && i < json_object_array_length(shards); i++)
        ok = add_download(list, json_span(json_object_array_get_idx(shards, i)).data, err);
    json_object_put(shards);
    return ok;
}

static bool list_weights(download_list *list, error *err)
{
    if (exists(list->repository, CHECKPOINT_SINGLE_FILE) || !exists(list->repository, CHECKPOINT_INDEX_FILE))
        return add_download(list, CHECKPOINT_SINGLE_FILE, err);
    return add_download(list, CHECKPOINT_INDEX_FILE, err) && download_listed(list, err) &&
           list_shards(list, err);
}

/* `name` is a GGUF model's first file, or null for the folder itself. The caller frees the result. */
static char *model_path(const char *folder, const char *name)
{
    buffer path = {0};
    buffer_printf(&path, "%s%s%s", folder, name ? "/" : "", name ? name : "");
    return path.data;
}

/* If the headers cannot be fetched, the download still goes ahead, since it retries failed requests and needs
 * no temporary folder. */
static bool validate_headers(const download_list *list, const char *first_file, bool *is_validated,
                             error *err)
{
    const hub_request *request = list->request;
    char *folder = NULL;
    error cause;
    bool ok = true;
    *is_validated = metadata_only_snapshot(list->repository, list->files, list->count, &folder, &cause);
    if (*is_validated) {
        char *path = model_path(folder, first_file);
        ok = request->validate_tensors(request->user, path, err) &&
             (!first_file || request->validate_config(request->user, path, err));
        free(path);
    } else {
        log_warning("the model's tensors cannot be checked before they are downloaded: %s", cause.message);
    }
    if (folder)
        metadata_only_remove(folder);
    free(folder);
    return ok || error_prefix(err, "its weights were not downloaded");
}

/* Fetches the listed weights to the depth that was asked for, and sets the copy's path. */
static bool fetch_weights(download_list *list, const char *first_file, hub_copy *copy, error *err)
{
    const hub_request *request = list->request;
    const repository *r = list->repository;
    if (request->depth == HUB_HEADERS && list->count > 0) {
        if (!metadata_only_snapshot(r, list->files, list->count, &copy->temporary, err))
            return false;
        copy->path = model_path(copy->temporary, first_file);
        return true;
    }
    bool is_validated = false;
    if (request->depth == HUB_WEIGHTS && list->count > 0 &&
        !(hub_check_room(r, list->files, list->count, err) &&
          validate_headers(list, first_file, &is_validated, err)))
        return false;
    if (!download_listed(list, err))
        return false;
    char *path = model_path(r->snapshot.data, first_file);
    /* A GGUF model's config and tokenizer are in the header of its weights. */
    if (first_file && !is_validated && !request->validate_config(request->user, path, err)) {
        free(path);
        return false;
    }
    copy->path = path;
    return true;
}

/* The small files come first, so a snapshot that has its weights has the optional files too. */
static bool fetch_safetensors(download_list *list, hub_copy *copy, error *err)
{
    const hub_request *request = list->request;
    return list_small_files(list, err) && download_listed(list, err) &&
           request->validate_config(request->user, list->repository->snapshot.data, err) &&
           (request->depth == HUB_NO_WEIGHTS || list_weights(list, err)) &&
           fetch_weights(list, NULL, copy, err);
}

static bool fetch_tokenizer(download_list *list, hub_copy *copy, error *err)
{
    return list_small_files(list, err) && fetch_weights(list, NULL, copy, err);
}

static bool list_gguf_parts(download_list *list, const char *first, error *err)
{
    bool ok = true;
    for (int32_t part = 1; ok && part <= gguf_parse_name(first).n_parts; part++) {
        char *name = gguf_part_path(first, part);
        ok = add_download(list, name, err);
        free(name);
    }
    return ok;
}

/* `named` is null for the best companion. */
static bool list_companion(download_list *list, const json_object *names, const char *model, gguf_role role,
                           const char *named, error *err)
{
    json_object *ranked = gguf_rank_companions(names, model, role);
    const char *chosen = gguf_choose_companion(ranked, named);
    bool ok =
        chosen ? list_gguf_parts(list, chosen, err) : !named || fail(err, "it has no MTP file %s", named);
    json_object_put(ranked);
    return ok;
}

static bool list_gguf_model(download_list *list, const json_object *names, const char *first, error *err)
{
    const hub_request *request = list->request;
    if (request->depth == HUB_NO_WEIGHTS)
        return add_download(list, first, err);
    bool needs_mtp = request->needs_mtp && !(request->mtp_file && access(request->mtp_file, F_OK) == 0);
    return list_gguf_parts(list, first, err) &&
           (!needs_mtp || list_companion(list, names, first, GGUF_MTP, request->mtp_file, err)) &&
           (!request->needs_vision || list_companion(list, names, first, GGUF_MMPROJ, NULL, err));
}

static bool fetch_gguf(download_list *list, const json_object *names, const char *quant, hub_copy *copy,
                       error *err)
{
    char *first = hub_choose_quant(names, quant, err);
    bool ok = first && list_gguf_model(list, names, first, err) && fetch_weights(list, first, copy, err);
    free(first);
    return ok;
}

static bool fill_snapshot(const repository *r, const hub_request *request, hub_copy *copy, error *err)
{
    const char *colon = strchr(request->id, ':');
    download_list list = {.repository = r, .request = request};
    json_object *names = hub_list_gguf_files(r);
    bool is_gguf = colon || (json_count(names) > 0 && !exists(r, CHECKPOINT_SINGLE_FILE) &&
                             !exists(r, CHECKPOINT_INDEX_FILE));
    bool ok = request->depth == HUB_TOKENIZER ? fetch_tokenizer(&list, copy, err)
              : is_gguf                       ? fetch_gguf(&list, names, colon ? colon + 1 : NULL, copy, err)
                                              : fetch_safetensors(&list, copy, err);
    json_object_put(names);
    free(list.files);
    return ok;
}

/* The cached revision is updated last, so that an unfinished update leaves the earlier commit in use offline.
 */
static bool fetch_listed(const repository *r, const hub_request *request, hub_copy *copy, error *err)
{
    return fill_snapshot(r, request, copy, err) && (copy->temporary || hub_cache_write_revision(r, err));
}

static bool fetch(repository *r, const hub_request *request, hub_copy *copy, error *err)
{
    if (r->is_offline)
        return (hub_cache_read_revision(r, err) && fill_snapshot(r, request, copy, err)) ||
               error_prefix(err, "HF_HUB_OFFLINE is set");
    if (repository_list(r, false, err))
        return fetch_listed(r, request, copy, err);

    /* A complete copy in the cache is better than a wait for the hub. */
    error cause;
    bool is_cached = hub_cache_read_revision(r, &cause);
    if (is_cached && fill_snapshot(r, request, copy, &cause)) {
        log_warning("using the cached copy of %s, since asking the hub failed: %s", r->id, err->message);
        return true;
    }
    if (r->retry_after_s >= 0 && repository_list(r, true, err))
        return fetch_listed(r, request, copy, err);
    return error_prefix(err, "%s, and asking the hub failed",
                        is_cached ? cause.message : "no folder has that name");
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
        metadata_only_remove(copy->temporary);
    free(copy->temporary);
    free(copy->path);
    *copy = (hub_copy){0};
}
