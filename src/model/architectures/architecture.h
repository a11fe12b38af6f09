/* An architecture is what config.json names under "architectures". Each has one file in this folder, which
 * reads its config and lists its layers, and one row in table.c. No other code tests an architecture's name.
 * docs/development.md explains how to add one. */
#pragma once

#include "base/json.h"

struct checkpoint_config;
struct gguf_translation;

typedef struct {
    const char *name;          /* in config.json's "architectures" */
    const char *model_type;    /* identifies it in a config.json that has no "architectures" */
    const char *tensor_prefix; /* of the language model's tensors in safetensors files, lm_head excepted */
    bool has_mtp;              /* its checkpoints may end with MTP layers */
    bool is_draft_model; /* it drafts for another model, and has no row in table.c (see draft_config.c) */
    /* Its official FP8 release also quantises kv_b_proj and the indexer. Dummy weights imitate that. */
    bool fp8_covers_indexer;

    /* Sets the defaults, and then reads the decoder's sizes and its list of layers into a zeroed config.
     * `root` is all of config.json, and `text` is its text_config, or `root` again if it has none. The
     * caller reads quantization_config, tie_word_embeddings and the generation settings. */
    bool (*read_config)(struct checkpoint_config *c, const json_object *root, const json_object *text,
                        error *err);

    /* Its values of GGUF's general.architecture, if any, and the function that turns such a file's metadata
     * into config.json's fields. */
    const char *gguf_names[2];
    bool (*translate_gguf)(struct gguf_translation *t);
    /* The values of clip.projector_type in the mmproj files of its vision encoder, if it has one. */
    const char *gguf_projectors[2];
} model_architecture;

/* Finds the architecture of a config.json, or that of a GGUF file's general.architecture. They return null if
 * glim lacks it, with an error that lists the supported ones. */
const model_architecture *architecture_of_config(const json_object *root, error *err);
const model_architecture *architecture_of_gguf(const json_object *name, error *err);
