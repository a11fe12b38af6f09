/* Finds a folder's shards, and joins their tensors into one sorted list. */
#include "weights/checkpoint.h"

#include "base/json.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define INDEX_FILE "model.safetensors.index.json"
#define SINGLE_FILE "model.safetensors"

static const char *file_name(const shard *s)
{
    return strrchr(s->path, '/') + 1;
}

static bool add_shard(checkpoint *c, const char *folder, const char *name, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, name);
    shard *s = shard_open(path.data, err);
    buffer_free(&path);
    if (!s)
        return false;
    c->shards = xrealloc(c->shards, c->n_shards + 1, sizeof(shard *));
    c->shards[c->n_shards++] = s;
    return true;
}

static bool has_shard(const checkpoint *c, const char *name)
{
    for (size_t i = c->n_shards; i-- > 0;) /* neighbours in an index mostly share the latest */
        if (strcmp(file_name(c->shards[i]), name) == 0)
            return true;
    return false;
}

static bool add_listed_shards(checkpoint *c, const char *folder, json_object *weight_map, error *err)
{
    json_object_object_foreach(weight_map, tensor, file)
    {
        span name = json_span(file);
        if (name.length == 0 || strcspn(name.data, "/") != name.length)
            return fail(err, "%s/" INDEX_FILE ": tensor %s must map to the name of a file in that folder",
                        folder, tensor);
        if (!has_shard(c, name.data) && !add_shard(c, folder, name.data, err))
            return false;
    }
    return true;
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
            return fail(err, "%s/%s: missing tensor %s, which " INDEX_FILE " puts there", folder,
                        json_span(file).data, tensor);
    }
    return true;
}

static bool open_sharded(checkpoint *c, const char *folder, const char *index_path, error *err)
{
    json_object *index = json_read_file(index_path, err), *weight_map = NULL;
    if (!index)
        return false;
    bool ok =
        json_require(index, "weight_map", err) && json_get_object(index, "weight_map", &weight_map, err);
    if (!ok)
        error_prefix(err, "%s", index_path);
    ok = ok && add_listed_shards(c, folder, weight_map, err) && list_tensors(c, err) &&
         check_listed_tensors(c, folder, weight_map, err);
    json_object_put(index);
    return ok;
}

checkpoint *checkpoint_open(const char *folder, error *err)
{
    checkpoint *c = xcalloc(1, sizeof *c);
    buffer index = {0}, single = {0};
    buffer_printf(&index, "%s/" INDEX_FILE, folder);
    buffer_printf(&single, "%s/" SINGLE_FILE, folder);
    bool ok;
    if (access(single.data, F_OK) == 0) /* transformers prefers it too */
        ok = add_shard(c, folder, SINGLE_FILE, err) && list_tensors(c, err);
    else if (access(index.data, F_OK) == 0)
        ok = open_sharded(c, folder, index.data, err);
    else
        ok = fail(err, "%s has no weights: neither " SINGLE_FILE " nor " INDEX_FILE, folder);
    buffer_free(&index);
    buffer_free(&single);
    if (!ok) {
        checkpoint_close(c);
        return NULL;
    }
    return c;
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
