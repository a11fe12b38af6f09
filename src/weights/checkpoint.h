/* A folder's tensors by name, whether it has one safetensors file or an index and its shards. */
#pragma once

#include "base/json.h"
#include "weights/safetensors.h"

#define CHECKPOINT_SINGLE_FILE "model.safetensors"
#define CHECKPOINT_INDEX_FILE "model.safetensors.index.json"

typedef struct {
    shard **shards;
    size_t n_shards;
    const stored_tensor **tensors; /* sorted by name; no two are equal */
    size_t n_tensors;
} checkpoint;

/* Reads every header, and keeps the files open. Fails if two shards hold the same name, or if the index
 * lists a tensor that its shard lacks. */
checkpoint *checkpoint_open(const char *folder, error *err);
void checkpoint_close(checkpoint *c);

/* An array of the distinct files that the folder's index names, none of which leads out of the folder.
 * The caller releases it. Null on failure. */
json_object *checkpoint_list_shards(const char *folder, error *err);

/* The place in `tensors` of the one with this name, or -1. */
ptrdiff_t checkpoint_find(const checkpoint *c, const char *name);

bool checkpoint_has_prefix(const checkpoint *c, const char *prefix);
