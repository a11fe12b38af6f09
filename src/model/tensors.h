/* The table of a model's tensors. Checking a checkpoint, placing weights, loading them and making dummy
 * ones all read it, and nothing else knows a tensor's name or shape. */
#pragma once

#include "model/config.h"
#include "weights/checkpoint.h"
#include "weights/stored_matrix.h"

/* What a tensor becomes on the device. */
typedef enum {
    KEEP_MATRIX,    /* a matrix, in its stored format */
    KEEP_EMBEDDING, /* the same, but never FP8 */
    KEEP_MIXING,    /* the same if that is BF16, or else in the activation type */
    KEEP_PADDED,    /* a matrix in the activation type, with zeros up to a width that every kernel takes */
    KEEP_EXPERTS,   /* expert_matrices: one part for each expert */
    KEEP_FLOATS,    /* F32 values */
    KEEP_TAPS,      /* F32 values, in three parts: q, k and v */
    KEEP_K_UP,      /* a matrix of each head's key rows of kv_b_proj, transposed, in the activation type */
    KEEP_V_UP,      /* likewise its value rows, as they are */
} tensor_keeping;

/* Dummy values are uniform within `spread` of `centre`. A matrix's spread is then multiplied by
 * sqrt(3 / n_in), which makes it the ratio of an output's size to an input's. */
typedef struct {
    float centre, spread;
} dummy_range;

enum { NO_LAYER = -1, MAX_TENSOR_NAME = 128 };

/* One weight of the model. Its parts are tensors of one shape on disk, and lie back to back in memory. */
typedef struct {
    /* From the table and the config. */
    const char *name; /* after the prefix of the model or the layer; a # stands for the part */
    int32_t layer;    /* or the tower's block */
    bool is_in_tower;
    tensor_keeping keeping;
    size_t field; /* the offset of its member in layer_weights or tower_block_weights, or in model_weights */
    tensor_shape shape;
    int32_t n_parts;
    bool may_become_fp8;
    split_set split;
    bool splits_columns, has_kv_heads;
    weight_format stored_format; /* the one that the config implies, until a checkpoint says otherwise */
    dummy_range dummy;

    /* From a checkpoint. */
    stored_matrix *stored; /* [n_parts], owned; null for dummy weights */

    /* From placement: one part as the device holds it, and offsets in the weights' allocation. */
    weight_format format;
    int32_t n_out, n_in;
    size_t data_at, scales_at, table_at;
} model_tensor;

typedef struct {
    model_tensor *items;
    size_t count;
} tensor_list;

/* Each of these appends to the list. A model that drafts includes its first MTP layer. */
void tensors_add_model(tensor_list *list, const model_config *config, bool has_head);
void tensors_add_mtp_layer(tensor_list *list, const model_config *config, int32_t layer);
void tensors_add_tower(tensor_list *list, const model_config *config);
void tensor_list_free(tensor_list *list);

#define HEAD_TENSOR "lm_head.weight"
#define TOWER_PREFIX "model.visual."

/* A vector is one column, and a convolution's later axes are one row. */
static inline int32_t tensor_inputs(const tensor_shape *shape)
{
    int32_t n_inputs = 1;
    for (int32_t axis = 1; axis < shape->rank; axis++)
        n_inputs *= (int32_t)shape->sizes[axis];
    return n_inputs;
}

static inline size_t tensor_part_bytes(const model_tensor *t)
{
    return (size_t)t->n_out * (size_t)format_row_bytes(t->format, t->n_in);
}

static inline size_t tensor_part_scales(const model_tensor *t)
{
    return (size_t)format_scale_count(t->format, t->n_out, t->n_in);
}
