/* A model's tensors by name, whether they are in one safetensors file, an index's shards, or GGUF files. */
#pragma once

#include "weights/shard.h"

#define CHECKPOINT_SINGLE_FILE "model.safetensors"
#define CHECKPOINT_INDEX_FILE "model.safetensors.index.json"
/* A draft model may come with an embedding for its mask token, which replaces that row of the table. */
#define MASK_EMBEDDING_FILE "mask_embedding.pt"

typedef struct {
    shard **shards;
    size_t n_shards;
    const stored_tensor **tensors; /* sorted by name; no two are equal */
    size_t n_tensors;
    bool is_gguf;
} checkpoint;

/* A path is taken for GGUF if it is a file, is named like a GGUF file, or is a folder with GGUF files and no
 * safetensors.
 */
bool checkpoint_is_gguf(const char *path);

/* Reads every header, and keeps the files open. Fails if two shards hold the same name, if the index lists a
 * tensor that its shard lacks, or if a part of a split GGUF model is missing or is another model's. */
checkpoint *checkpoint_open(const char *path, error *err);
void checkpoint_close(checkpoint *c);

/* Evicts the files from the page cache. That of a fresh download must be written back first, which `flushes`
 * waits for. */
void checkpoint_drop_page_cache(const checkpoint *c, bool flushes);

/* These two add files to an open checkpoint. After a failure the checkpoint can only be closed. */

/* Takes the tensors whose names start with `prefix` from a GGUF model's mtp- file, in place of any that the
 * model has. `named` is the file's path, or its name if it is near the model, or null to take the best one
 * there is. Without any such file, and without `named`, this adds nothing. */
bool checkpoint_add_mtp_file(checkpoint *c, const char *named, const char *prefix, error *err);
/* Takes ownership of the shard. A null one passes on the failure that left it null. */
bool checkpoint_add_shard(checkpoint *c, shard *s, error *err);

/* Whether a relative path has no empty part, and none that is "." or "..". */
bool checkpoint_is_inner_path(span path);

/* An array of the distinct files that the folder's index names, none of which leads out of the folder.
 * The caller releases it. Null on failure. */
json_object *checkpoint_list_shards(const char *folder, error *err);

/* The index in `tensors` of the tensor with this name, or -1. */
ptrdiff_t checkpoint_find(const checkpoint *c, const char *name);

bool checkpoint_has_prefix(const checkpoint *c, const char *prefix);
