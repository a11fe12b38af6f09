/* The names that a weight has in the official releases, in GGUF, and in checkpoints that transformers saved.
 */
#pragma once

#include "model/loader/tensors.h"

typedef struct {
    char text[MAX_TENSOR_NAME];
} tensor_name;

/* Each name follows the prefix of the model or the layer. A # stands for an expert's number, or for q, k or
 * v. */
typedef struct {
    const char *official;
    const char *gguf[3]; /* without ".weight", which some files leave out; the unused ones are null */
    const char *module;  /* in transformers' own modules; null if that is the official name */
} tensor_aliases;

tensor_aliases tensor_aliases_of(const model_tensor *t);

/* What the name of every tensor of a layer starts with. */
tensor_name tensor_layer_prefix(const model_config *config, const checkpoint *files, int32_t layer);
/* The whole name of one part of a weight, from one of its aliases. */
tensor_name tensor_full_name(const model_config *config, const checkpoint *files, const model_tensor *t,
                             const char *pattern, int32_t part);

tensor_name tensor_name_append(tensor_name name, const char *suffix);
bool tensor_name_ends_with(const char *name, const char *suffix);
