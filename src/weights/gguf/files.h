/* Which GGUF files make a model. Their names say it, on disk and on the hub:
 *
 *     NAME.gguf                  a whole model
 *     NAME-00002-of-00004.gguf   one part of a split one, whose first part has the metadata
 *     mtp-NAME.gguf              an MTP layer on its own
 *     mmproj-NAME.gguf           a vision tower */
#pragma once

#include "weights/shard.h"

#define GGUF_SUFFIX ".gguf"

typedef enum { GGUF_MODEL, GGUF_MTP, GGUF_ACCESSORY } gguf_role;

typedef struct {
    bool is_gguf;
    gguf_role role;
    span stem;             /* without folders, mtp-, the part and the suffix */
    int32_t part, n_parts; /* 1 of 1 for a whole file */
} gguf_name;

gguf_name gguf_parse_name(const char *path);
/* The path of another part of the same model, from 1. The caller frees it. */
char *gguf_part_path(const char *path, int32_t part);

/* Of a JSON array of paths, a new array of the first file of each model in this role, sorted. */
json_object *gguf_list_models(const json_object *paths, gguf_role role);
/* Of a JSON array of paths, the first file of the MTP layer that goes with a model, or null if none is
 * there: the one named after the model, or the only one. Fails if there is no telling. */
bool gguf_choose_mtp_file(const json_object *paths, const char *model, const char **chosen, error *err);

/* ---- On disk ---- */

bool gguf_is_in_folder(const char *folder);
/* The first file of the model that a path names, which is any of its parts or a folder with no other model.
 * The caller frees it. Null on failure. */
char *gguf_find_model(const char *path, error *err);
/* Looks beside the model, and failing that in the folder above. The caller frees *path, which may be null. */
bool gguf_find_mtp_file(const char *model, char **path, error *err);
/* Whether the files' metadata agrees that they are these parts of one model, and all of them. */
bool gguf_check_parts(shard *const *parts, size_t n_parts, error *err);

/* The metadata of the model that a path names, which the caller releases. Null on failure. */
json_object *gguf_read_metadata(const char *path, bool keeps_vocabulary, error *err);
