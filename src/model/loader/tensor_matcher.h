/* Finds the parts of a weight among a checkpoint's tensors, under whichever names and in whichever format
 * they have. The tensors alone decide the format, because configs' lists of what was quantised are often
 * wrong. */
#pragma once

#include "model/loader/tensor_names.h"

typedef struct {
    const model_config *config;
    const checkpoint *files;
    bool *is_matched; /* [files->n_tensors] */
    /* A missing tensor is reported last, beside any unknown one, since often the two are a misspelling. */
    size_t n_missing;
    tensor_name first_missing;
} tensor_matcher;

/* Marks the tensors of one part as matched, and checks their types and shapes. If a tensor is missing, this
 * counts it and succeeds, and `found` must not be read from. */
bool tensor_match_part(tensor_matcher *c, const model_tensor *t, int32_t part, stored_matrix *found,
                       error *err);

/* ---- For the matchers of each kind of file ---- */

bool tensor_match_safetensors(tensor_matcher *c, const model_tensor *t, int32_t part, stored_matrix *m,
                              error *err);
bool tensor_match_gguf(tensor_matcher *c, const model_tensor *t, int32_t part, stored_matrix *m, error *err);

/* These return the tensor named name + suffix, marked as matched, or null. The second counts it as missing.
 */
const stored_tensor *matcher_find(tensor_matcher *c, tensor_name name, const char *suffix);
const stored_tensor *matcher_require(tensor_matcher *c, tensor_name name, const char *suffix);

/* A null tensor passes these checks. */
bool matcher_check_shape(const stored_tensor *stored, tensor_shape shape, error *err);
bool matcher_check_type(const stored_tensor *stored, bool is_allowed, const char *allowed, error *err);
bool matcher_check_floats(const stored_tensor *stored, error *err);

int64_t tensor_count_values(const tensor_shape *shape);
bool tensor_is_float(const stored_tensor *stored);
/* The format of a tensor that needs no other tensor: floats, or GGUF blocks. */
weight_format tensor_own_format(const stored_tensor *stored);
