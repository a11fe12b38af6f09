/* The list of a model's tensors. Each block declares its own as a table of rules. Validation, sharding,
 * placement, loading and dummy weights all work from this list, so no other code knows a tensor's shape. */
#pragma once

#include "model/config/config.h"
#include "weights/checkpoint.h"
#include "weights/stored_matrix.h"

/* What a tensor becomes on the device. */
typedef enum {
    KEEP_MATRIX,      /* a matrix, in its stored format */
    KEEP_EMBEDDING,   /* the same, but never FP8 */
    KEEP_MIXING,      /* the same if that is BF16, or else in the activation type */
    KEEP_PADDED,      /* a matrix in the activation type, with zeros up to a width that every kernel takes */
    KEEP_EXPERTS,     /* expert_matrices: one part for each expert */
    KEEP_FLOATS,      /* F32 values */
    KEEP_CONV_WEIGHT, /* F32 values, in three parts: q, k and v */
    KEEP_K_UP,        /* a matrix of each head's key rows of kv_b_proj, transposed, in the activation type */
    KEEP_V_UP,        /* likewise its value rows, as they are */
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
    int32_t layer;    /* or the vision encoder's block */
    bool is_vision;
    tensor_keeping keeping;
    size_t field; /* the offset of its member in layer_weights or vision_block_weights, or in model_weights */
    tensor_shape shape;
    int32_t n_parts;
    bool may_become_fp8;
    split_set split;
    bool splits_columns, has_kv_heads;
    weight_format stored_format; /* the one that the config implies, until a checkpoint says otherwise */
    dummy_range dummy;
    size_t dummy_seed; /* its index in the whole model's list, so pipeline stages get the same values */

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

/* ---- Declaring tensors ---- */

/* How tensor parallelism slices a tensor. BY_KV_HEADS is by rows, but never into more slices than KV heads.
 */
typedef enum { REPLICATED, BY_ROWS, BY_COLUMNS, BY_KV_HEADS } tensor_slicing;

/* Which of the official block-FP8 releases quantise a matrix: all, or only those of an architecture that has
 * fp8_covers_indexer. --quantization fp8 converts both kinds, and FP8_ASKED as well. */
typedef enum { FP8_NEVER, FP8_ASKED, FP8_SOME, FP8_ALL } fp8_releases;

typedef struct {
    const char *name;
    int64_t shape[5]; /* in the whole model; unused axes are 0 */
    tensor_keeping keeping;
    size_t field;
    tensor_slicing slicing;
    fp8_releases fp8;
    dummy_range dummy;
} tensor_rule;

#define IN_MODEL(member) offsetof(model_weights, member)
#define IN_LAYER(member) offsetof(layer_weights, member)

/* Output projections get small dummy values, so that the residual stays close to each token's embedding. It
 * is then finite at any depth, and differs enough between tokens to spread them over the experts. */
/* clang-format off */
#define DUMMY_UNIT  {0, 1}
#define DUMMY_SMALL {0, 0.05F}
#define DUMMY_NORM  {1, 0.1F}
/* clang-format on */

/* The layer, or the vision encoder's block, whose tensors are being listed. */
typedef struct {
    tensor_list *list;
    const model_config *config;
    int32_t layer;
    bool is_vision;
} tensor_scope;

/* Appends a tensor for each rule. Those that are sliced belong to `set`. Dummy values are seeded by a
 * tensor's index in the list, so reordering rules changes them. */
void tensors_add(tensor_scope scope, split_set set, const tensor_rule *rules, size_t count);

/* ---- Whole models ---- */

/* Each of these appends to the list. With speculative decoding, the model includes its first MTP layer. */
void tensors_add_model(tensor_list *list, const model_config *config, bool has_lm_head);
void tensors_add_vision(tensor_list *list, const model_config *config);
/* For the config of config_of_draft_model(). The files, which are null for dummy weights, decide whether the
 * draft model has an embedding and an LM head of its own. */
void tensors_add_draft_model(tensor_list *list, const model_config *config, const checkpoint *files);
bool draft_has_lm_head(const model_config *config, const checkpoint *files);
/* Whether a draft model may store a tensor of this name that is not in its list. */
bool draft_tensor_is_unlisted(const char *name);
void tensor_list_free(tensor_list *list);

#define LM_HEAD_TENSOR "lm_head.weight"
#define DRAFT_TO_TARGET_TENSOR "d2t"
#define VISION_PREFIX "model.visual."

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
