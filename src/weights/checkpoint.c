/* Finds a model's shards, and joins their tensors into one sorted list. */
#include "weights/checkpoint.h"

#include "weights/gguf/files.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Takes ownership of the shard. Returns false for a null one, whose error the caller already has. */
static bool adopt(checkpoint *c, shard *s)
{
    if (!s)
        return false;
    c->shards = xrealloc(c->shards, c->n_shards + 1, sizeof(shard *));
    c->shards[c->n_shards++] = s;
    return true;
}

static bool add_shard(checkpoint *c, const char *folder, const char *name, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, name);
    bool ok = adopt(c, shard_open(path.data, err));
    buffer_free(&path);
    return ok;
}

/* The index's map from tensors to files, which the caller releases. */
static json_object *read_weight_map(const char *folder, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/" CHECKPOINT_INDEX_FILE, folder);
    json_object *index = json_read_file(path.data, err), *weight_map = NULL;
    if (index &&
        !(json_require(index, "weight_map", err) && json_get_object(index, "weight_map", &weight_map, err)))
        error_prefix(err, "%s", path.data);
    json_object_get(weight_map);
    json_object_put(index);
    buffer_free(&path);
    return weight_map;
}

static bool has_name(const json_object *names, const char *name)
{
    for (size_t i = json_object_array_length(names); i-- > 0;) /* the last name is the likeliest */
        if (json_is_text(json_object_array_get_idx(names, i), name))
            return true;
    return false;
}

bool checkpoint_is_inner_path(span path)
{
    if (strlen(path.data) != path.length)
        return false;
    for (const char *part = path.data;; part += strcspn(part, "/") + 1) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length)
            return false;
        if (!part[length])
            return true;
    }
}

static json_object *list_shards(const char *folder, json_object *weight_map, error *err)
{
    json_object *names = json_object_new_array();
    json_object_object_foreach(weight_map, tensor, file)
    {
        span name = json_span(file);
        if (!checkpoint_is_inner_path(name)) {
            fail(err, "%s/" CHECKPOINT_INDEX_FILE ": tensor %s must map to the name of a file in that folder",
                 folder, tensor);
            json_object_put(names);
            return NULL;
        }
        if (!has_name(names, name.data))
            json_object_array_add(names, json_object_get(file));
    }
    return names;
}

json_object *checkpoint_list_shards(const char *folder, error *err)
{
    json_object *weight_map = read_weight_map(folder, err);
    json_object *names = weight_map ? list_shards(folder, weight_map, err) : NULL;
    json_object_put(weight_map);
    return names;
}

static int compare_names(const void *left, const void *right)
{
    const stored_tensor *const *a = left, *const *b = right;
    return strcmp((*a)->name, (*b)->name);
}

static bool list_tensors(checkpoint *c, error *err)
{
    size_t total = 0;
    for (size_t i = 0; i < c->n_shards; i++)
        total += c->shards[i]->n_tensors;
    free(c->tensors);
    c->n_tensors = 0;
    c->tensors = xcalloc(total + 1, sizeof(stored_tensor *));
    for (size_t i = 0; i < c->n_shards; i++)
        for (size_t j = 0; j < c->shards[i]->n_tensors; j++)
            c->tensors[c->n_tensors++] = &c->shards[i]->tensors[j];
    qsort(c->tensors, c->n_tensors, sizeof(stored_tensor *), compare_names);
    for (size_t i = 1; i < c->n_tensors; i++) {
        const stored_tensor *a = c->tensors[i - 1], *b = c->tensors[i];
        if (strcmp(a->name, b->name) == 0)
            return fail(err, "tensor %s is stored twice: in %s and in %s", a->name, a->shard->path,
                        b->shard->path);
    }
    return true;
}

static bool check_listed_tensors(const checkpoint *c, const char *folder, json_object *weight_map, error *err)
{
    json_object_object_foreach(weight_map, tensor, file)
    {
        ptrdiff_t index = checkpoint_find(c, tensor);
        if (index < 0 || !json_is_text(file, c->tensors[index]->shard->path + strlen(folder) + 1))
            return fail(err, "%s/%s: missing tensor %s, which " CHECKPOINT_INDEX_FILE " puts there", folder,
                        json_span(file).data, tensor);
    }
    return true;
}

static bool open_sharded(checkpoint *c, const char *folder, error *err)
{
    json_object *weight_map = read_weight_map(folder, err);
    json_object *names = weight_map ? list_shards(folder, weight_map, err) : NULL;
    bool ok = names != NULL;
    for (size_t i = 0; ok && i < json_object_array_length(names); i++)
        ok = add_shard(c, folder, json_span(json_object_array_get_idx(names, i)).data, err);
    ok = ok && list_tensors(c, err) && check_listed_tensors(c, folder, weight_map, err);
    json_object_put(names);
    json_object_put(weight_map);
    return ok;
}

static bool has_file(const char *folder, const char *name)
{
    buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, name);
    bool exists = access(path.data, F_OK) == 0;
    buffer_free(&path);
    return exists;
}

static bool open_safetensors(checkpoint *c, const char *folder, error *err)
{
    if (has_file(folder, CHECKPOINT_SINGLE_FILE)) /* transformers prefers it too */
        return add_shard(c, folder, CHECKPOINT_SINGLE_FILE, err) && list_tensors(c, err);
    if (has_file(folder, CHECKPOINT_INDEX_FILE))
        return open_sharded(c, folder, err);
    return fail(err,
                "%s has no weights: neither " CHECKPOINT_SINGLE_FILE ", " CHECKPOINT_INDEX_FILE
                " nor a " GGUF_SUFFIX " file",
                folder);
}

/* Adds every part of the model whose first file this is. */
static bool add_gguf_parts(checkpoint *c, const char *first_path, error *err)
{
    size_t start = c->n_shards;
    if (!adopt(c, shard_open_gguf(first_path, false, err)))
        return false;
    for (int32_t part = 2; part <= gguf_parse_name(first_path).n_parts; part++) {
        char *path = gguf_part_path(first_path, part);
        bool ok = adopt(c, shard_open_gguf(path, false, err));
        free(path);
        if (!ok)
            return false;
    }
    return gguf_check_parts(c->shards + start, c->n_shards - start, err);
}

static bool open_gguf(checkpoint *c, const char *path, error *err)
{
    char *first_path = gguf_find_model(path, err);
    bool ok = first_path && add_gguf_parts(c, first_path, err) && list_tensors(c, err);
    free(first_path);
    return ok;
}

bool checkpoint_is_gguf(const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return gguf_parse_name(path).is_gguf;
    return !S_ISDIR(status.st_mode) || (!has_file(path, CHECKPOINT_SINGLE_FILE) &&
                                        !has_file(path, CHECKPOINT_INDEX_FILE) && gguf_is_in_folder(path));
}

checkpoint *checkpoint_open(const char *path, error *err)
{
    checkpoint *c = xcalloc(1, sizeof *c);
    c->is_gguf = checkpoint_is_gguf(path);
    if (c->is_gguf ? open_gguf(c, path, err) : open_safetensors(c, path, err))
        return c;
    checkpoint_close(c);
    return NULL;
}

/* Keeps either the tensors that have the prefix, or the others. */
static void filter_tensors(shard *s, const char *prefix, bool keeps_matches)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < s->n_tensors; i++) {
        if ((strncmp(s->tensors[i].name, prefix, strlen(prefix)) == 0) == keeps_matches)
            s->tensors[n_kept++] = s->tensors[i];
        else
            free(s->tensors[i].name);
    }
    s->n_tensors = n_kept;
}

bool checkpoint_add_mtp_file(checkpoint *c, const char *named, const char *prefix, error *err)
{
    json_object *nearby = gguf_find_companions(c->shards[0]->path, GGUF_MTP);
    const char *path = named && access(named, F_OK) == 0 ? named : gguf_choose_companion(nearby, named);
    size_t n_own = c->n_shards;
    bool ok =
        path ? add_gguf_parts(c, path, err)
             : !named || fail(err, "there is no MTP file %s, nor one of that name beside the model", named);
    json_object_put(nearby);
    /* The MTP file's other tensors are copies of the embedding and the LM head. */
    for (size_t i = 0; i < c->n_shards; i++)
        filter_tensors(c->shards[i], prefix, i >= n_own);
    return ok && list_tensors(c, err);
}

bool checkpoint_add_shard(checkpoint *c, shard *s, error *err)
{
    return adopt(c, s) && list_tensors(c, err);
}

void checkpoint_close(checkpoint *c)
{
    if (!c)
        return;
    for (size_t i = 0; i < c->n_shards; i++)
        shard_close(c->shards[i]);
    free(c->shards);
    free(c->tensors);
    free(c);
}

/* The index of the first tensor whose name does not sort before this one. */
static size_t lower_bound(const checkpoint *c, const char *name)
{
    size_t low = 0, high = c->n_tensors;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(c->tensors[middle]->name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void checkpoint_drop_page_cache(const checkpoint *c, bool flushes)
{
    for (size_t i = 0; i < c->n_shards; i++) {
        if (flushes)
            fdatasync(c->shards[i]->file);
        posix_fadvise(c->shards[i]->file, 0, 0, POSIX_FADV_DONTNEED);
    }
}

ptrdiff_t checkpoint_find(const checkpoint *c, const char *name)
{
    size_t index = lower_bound(c, name);
    return index < c->n_tensors && strcmp(c->tensors[index]->name, name) == 0 ? (ptrdiff_t)index : -1;
}

bool checkpoint_has_prefix(const checkpoint *c, const char *prefix)
{
    size_t index = lower_bound(c, prefix);
    return index < c->n_tensors && strncmp(c->tensors[index]->name, prefix, strlen(prefix)) == 0;
}
