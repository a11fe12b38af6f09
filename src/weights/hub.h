/* Models named by their Hugging Face Hub ids, kept in the cache that huggingface_hub keeps too. */
#pragma once

#include "base/error.h"

typedef enum { HUB_NO_WEIGHTS, HUB_HEADERS, HUB_WEIGHTS } hub_depth;

typedef struct {
    const char *id;
    const char *revision; /* a branch, a tag or a commit; null for main */
    const char *cache;    /* null for the folder that the environment names */
    hub_depth depth;
    bool needs_tokenizer, needs_mtp;
    /* Sees the model once it has everything but the weights, and may spare their download by failing. */
    bool (*vet)(void *user, const char *path, error *err);
    void *user;
} hub_request;

typedef struct {
    char *path;      /* a checkpoint's folder, or a GGUF model's first file */
    char *temporary; /* with HUB_HEADERS, any folder of files that are empty behind their headers */
} hub_copy;

/* Whether the text has the form "organisation/name", or "organisation/name:QUANT" for a GGUF model. */
bool hub_is_id(const char *text);

/* Downloads what the cache lacks. If the hub does not answer, a complete copy in the cache is used, with a
 * warning. Release the copy in either case. */
bool hub_fetch(const hub_request *request, hub_copy *copy, error *err);
void hub_release(hub_copy *copy);
