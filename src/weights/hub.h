/* Models named by their Hugging Face Hub ids, kept in the cache that huggingface_hub keeps too. */
#pragma once

#include "base/error.h"

typedef struct {
    const char *id;
    const char *revision; /* a branch, a tag or a commit; null for main */
    const char *cache;    /* null for the folder that the environment names */
    bool needs_tokenizer, needs_weights;
    /* Sees the folder once it has everything but the weights, and may spare their download by failing. */
    bool (*vet)(void *user, const char *folder, error *err);
    void *user;
} hub_request;

/* Whether the text has the form "organisation/name". */
bool hub_is_id(const char *text);

/* Downloads what the cache lacks, and returns the checkpoint's folder, which the caller frees. If the hub
 * does not answer, a complete copy in the cache is used, with a warning. Null on failure. */
char *hub_fetch(const hub_request *request, error *err);
