/* Downloads models by their Hugging Face Hub ids, into the same cache that huggingface_hub uses. */
#pragma once

#include "base/error.h"

/* HUB_TOKENIZER fetches only a tokenizer and its chat template, and validates nothing. */
typedef enum { HUB_TOKENIZER, HUB_NO_WEIGHTS, HUB_HEADERS, HUB_WEIGHTS } hub_depth;

typedef struct {
    const char *id;
    const char *revision; /* a branch, a tag or a commit; null for main */
    const char *cache;    /* null for the folder that the environment names */
    hub_depth depth;
    bool needs_tokenizer, needs_mtp, needs_vision;
    const char *mtp_file; /* the name of a GGUF model's MTP file; null for the best one */

    /* By failing, these two spare the download of a model that cannot run. The first sees the model's config
     * and tokenizer, perhaps more than once. The second sees a copy whose weights' files have only their
     * headers. */
    bool (*validate_config)(void *user, const char *path, error *err);
    bool (*validate_tensors)(void *user, const char *path, error *err);
    void *user;
} hub_request;

typedef struct {
    char *path;      /* a checkpoint's folder, or a GGUF model's first file */
    char *temporary; /* with HUB_HEADERS, the folder of header-only files, if one was needed */
} hub_copy;

/* Whether the text has the form "organisation/name", or "organisation/name:QUANT" for a GGUF model. */
bool hub_is_id(const char *text);

/* Downloads what the cache lacks. If the hub does not answer, a complete copy in the cache is used, with a
 * warning. Release the copy in either case. */
bool hub_fetch(const hub_request *request, hub_copy *copy, error *err);
void hub_release(hub_copy *copy);
