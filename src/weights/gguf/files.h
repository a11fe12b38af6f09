/* Finds the GGUF files that make up a model. Their names give their roles, on disk and on the hub:
 *
 *     NAME.gguf                  a whole model
 *     NAME-00002-of-00004.gguf   one part of a split one, whose first part has the metadata
 *     mtp-NAME.gguf              an MTP layer on its own
 *     mmproj-NAME.gguf           a vision encoder
 *
 * The last two are the model's companions. */
#pragma once

#include "weights/shard.h"

#define GGUF_SUFFIX ".gguf"

typedef enum { GGUF_MODEL, GGUF_MTP, GGUF_MMPROJ, GGUF_IMATRIX } gguf_role;

typedef struct {
    bool is_gguf;
    gguf_role role;
    span stem;             /* without folders, mtp-, the part and the suffix */
    int32_t part, n_parts; /* 1 of 1 for a whole file */
} gguf_name;

gguf_name gguf_parse_name(const char *path);
/* The path of another part of the same model. Parts count from 1. The caller frees it. */
char *gguf_part_path(const char *path, int32_t part);

/* From a JSON array of paths, makes a sorted array of the first files of those in this role. */
json_object *gguf_list_models(const json_object *paths, gguf_role role);

/* The same for a model's companions, with the best first. That is the one whose name starts with the most
 * words of the model's, and then the one closest in bits: to the model for an MTP layer, as llama.cpp
 * chooses, and to the original 16 for a vision encoder. */
json_object *gguf_rank_companions(const json_object *paths, const char *model, gguf_role role);
/* The first of such an array, or with `name` the first whose file has that name. Null if there is none. */
const char *gguf_choose_companion(const json_object *ranked, const char *name);

/* ---- On disk ---- */

bool gguf_is_in_folder(const char *folder);
/* The first file of the model that a path names, which is any of its parts or a folder with no other model.
 * The caller frees it. Null on failure. */
char *gguf_find_model(const char *path, error *err);
/* Ranks the companions beside a model's first file, followed by those in the folder above. */
json_object *gguf_find_companions(const char *model, gguf_role role);
/* Fails unless the files' metadata says that they are all the parts of one model, in this order. */
bool gguf_check_parts(shard *const *parts, size_t n_parts, error *err);

/* The metadata of the model that a path names, which the caller releases. Null on failure. */
json_object *gguf_read_metadata(const char *path, bool keeps_vocabulary, error *err);
