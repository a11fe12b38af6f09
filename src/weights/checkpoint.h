/* A model's tensors by name, whether they are in one safetensors file, an index's shards, or GGUF files. */
#pragma once

#include "weights/shard.h"

#define CHECKPOINT_SINGLE_FILE "model.safetensors"
#define CHECKPOINT_INDEX_FILE "model.safetensors.index.json"

typedef struct {
    shard **shards;
    size_t n_shards;
    const stored_tensor **tensors; /* sorted by name; no two are equal */
    size_t n_tensors;
    bool is_gguf;
} checkpoint;

/* Whether the path is a file, is named like a GGUF file, or is a folder with GGUF files and no safetensors.
 */
bool checkpoint_is_gguf(const char *path);

/* Reads every header, and keeps the files open. Fails if two shards hold the same name, if the index lists a
 * tensor that its shard lacks, or if a part of a split GGUF model is missing or is another model's. */
checkpoint *checkpoint_open(const char *path, error *err);
void checkpoint_close(checkpoint *c);

/* Adds the tensors whose names start so from the mtp- file that goes with a GGUF model, if there is one.
 * After a failure the checkpoint can only be closed. */
bool checkpoint_add_mtp_file(checkpoint *c, const char *prefix, error *err);

/* An array of the distinct files that the folder's index names, none of which leads out of the folder.
 * The caller releases it. Null on failure. */
json_object *checkpoint_list_shards(const char *folder, error *err);

/* The place in `tensors` of the one with this name, or -1. */
ptrdiff_t checkpoint_find(const checkpoint *c, const char *name);

bool checkpoint_has_prefix(const checkpoint *c, const char *prefix);
