/* Finds a model's shards, and joins their tensors into one sorted list. */
#include "weights/checkpoint.h"

#include "base/log.h"
#include "weights/gguf/files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *file_name(const shard *s)
{
    return strrchr(s->path, '/') + 1;
}

/* Takes the shard, and passes on the failure of a null one. */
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
    for (size_t i = json_object_array_length(names); i-- > 0;) /* neighbours mostly share the latest */
        if (json_is_text(json_object_array_get_idx(names, i), name))
            return true;
    return false;
}

static json_object *list_shards(const char *folder, json_object *weight_map, error *err)
{
    json_object *names = json_object_new_array();
    json_object_object_foreach(weight_map, tensor, file)
    {
        span name = json_span(file);
        if (name.length == 0 || strcspn(name.data, "/") != name.length ||
            strspn(name.data, ".") == name.length) {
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
        ptrdiff_t place = checkpoint_find(c, tensor);
        if (place < 0 || !json_is_text(file, file_name(c->tensors[place]->shard)))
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

static void keep_tensors(shard *s, const char *prefix)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < s->n_tensors; i++) {
        if (strncmp(s->tensors[i].name, prefix, strlen(prefix)) == 0)
            s->tensors[n_kept++] = s->tensors[i];
        else
            free(s->tensors[i].name);
    }
    s->n_tensors = n_kept;
}

bool checkpoint_add_mtp_file(checkpoint *c, const char *prefix, error *err)
{
    char *path = NULL;
    if (!gguf_find_mtp_file(c->shards[0]->path, &path, err))
        return false;
    if (!path)
        return true;
    log_info("reading the MTP layer from %s", path);
    size_t start = c->n_shards;
    bool ok = add_gguf_parts(c, path, err);
    free(path);
    /* The rest are copies of the embedding and the head. */
    for (size_t i = start; i < c->n_shards; i++)
        keep_tensors(c->shards[i], prefix);
    return ok && list_tensors(c, err);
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

/* The place of the first tensor whose name does not sort before this one. */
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

ptrdiff_t checkpoint_find(const checkpoint *c, const char *name)
{
    size_t place = lower_bound(c, name);
    return place < c->n_tensors && strcmp(c->tensors[place]->name, name) == 0 ? (ptrdiff_t)place : -1;
}

bool checkpoint_has_prefix(const checkpoint *c, const char *prefix)
{
    size_t place = lower_bound(c, prefix);
    return place < c->n_tensors && strncmp(c->tensors[place]->name, prefix, strlen(prefix)) == 0;
}
