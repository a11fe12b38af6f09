/* What the GLM-5 architectures share: sparse MLA with an indexer, and an MoE with a shared expert. */
#pragma once

#include "model/config/fields.h"
#include "model/config/gguf_config.h"

/* Sets the defaults that transformers gives to all of them. */
void glm_set_defaults(checkpoint_config *c);
/* Reads the decoder's, the attention's, the indexer's and the MoE's sizes. */
bool glm_read_sizes(checkpoint_config *c, const json_object *text, error *err);
/* Reads the list of layers. Unless layer_types says otherwise, every `mla_interval`th layer is MLA and the
 * others are KDA. */
bool glm_read_layers(checkpoint_config *c, const json_object *text, int32_t mla_interval, error *err);

/* Translates the GGUF keys that they share. */
bool glm_translate_gguf(gguf_translation *t);
