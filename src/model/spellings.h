/* Finds a part of a weight among a checkpoint's tensors, under whichever names and in whichever format it
 * has. Only the tensors decide: the lists in configs of what was quantised are not to be trusted. */
#pragma once

#include "model/tensors.h"

typedef struct {
    const model_config *config;
    const checkpoint *files;
    bool *is_claimed; /* [files->n_tensors] */
    /* A missing tensor is reported last, beside any unknown one: often the two are a misspelling. */
    size_t n_missing;
    char first_missing[MAX_TENSOR_NAME];
} claims;

/* Claims the part's tensors, and checks their types and shapes. If one is missing, it is noted, and
 * found->values is null. */
bool claim_part(claims *c, const model_tensor *t, int32_t part, stored_matrix *found, error *err);

/* What every tensor of a layer starts with. */
void layer_prefix(char out[MAX_TENSOR_NAME], const claims *c, int32_t layer);
bool has_head(const checkpoint *files);
