/* Turns a GGUF file's metadata back into the config.json that it was converted from. */
#pragma once

#include "base/json.h"

/* Returns one object that serves as both config.json and generation_config.json, which the caller releases.
 * Returns null on failure, with an error that names the key. */
json_object *config_from_gguf(const json_object *metadata, error *err);

/* ---- For an architecture's translate_gguf(). Keys are given without the architecture's prefix. ---- */

enum { MAX_GGUF_KEY = 96 };

/* Another converter's name for one of llama.cpp's keys. */
typedef struct {
    const char *key, *alias;
} gguf_alias;

typedef struct gguf_translation {
    const json_object *metadata;
    const char *architecture;  /* as GGUF names it */
    json_object *config;       /* the result */
    int32_t n_layers;          /* without the MTP layers */
    char key[MAX_GGUF_KEY];    /* the key that was looked up last, for error messages */
    const gguf_alias *aliases; /* looked up in place of their keys */
    size_t n_aliases;
    error *err;
} gguf_translation;

typedef enum { KEY_REQUIRED, KEY_OPTIONAL } gguf_presence;

/* A GGUF key whose value is copied to a field of config.json. If two keys give one field, the later wins. */
typedef struct {
    const char *key, *field;
    gguf_presence presence;
} gguf_key;

bool gguf_rename_keys(gguf_translation *t, const gguf_key *keys, size_t count);

/* Puts the key, with its prefix, in t->key, and returns that. */
const char *gguf_full_key(gguf_translation *t, const char *key);
void gguf_set_int(gguf_translation *t, const char *field, int32_t value);
bool gguf_require_int(gguf_translation *t, const char *key, int32_t min, int32_t max, int32_t *out);
/* Gets a key that may have one value for each layer. From `first_layer` on, those must all be equal. */
bool gguf_get_uniform(gguf_translation *t, const char *key, int32_t first_layer, json_object **value);
/* Turns a per-layer list of numbers, if there is one, into a list of names. */
bool gguf_name_layers(gguf_translation *t, const char *key, const char *field, const char *if_zero,
                      const char *otherwise);
