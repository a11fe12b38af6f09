/* Divides a model's decoder layers among pipeline stages. Every rank works out the same division by itself.
 */
#pragma once

#include "model/loader/tensors.h"

/* vLLM's variable: the number of layers of each stage, with commas. It replaces glim's own choice. */
#define LAYER_PARTITION_VARIABLE "VLLM_PP_LAYER_PARTITION"

/* What a rank would hold. */
typedef struct {
    int64_t of_layer[MAX_LAYERS];
    int64_t of_first_stage; /* besides its layers: the embedding and the vision encoder */
    int64_t of_last_stage;  /* the LM head, and whatever drafts */
} stage_costs;

/* Only the residual passes between stages, so none may use the top-k selection of an earlier one's indexer.
 */
bool stage_can_start_at(const model_config *config, int32_t layer);

/* Fills ends[pp_size] with the layer after each stage's last, such that the largest stage is as small as it
 * can be. Fails if the model has too few places for a cut. */
bool stages_balance(int32_t *ends, const model_config *config, const stage_costs *costs, error *err);

/* Sets config->parallel.layers to those of this rank's stage. `tensor_bytes` has the size of each of the
 * whole model's tensors on a device. */
bool stages_choose(model_config *config, const tensor_list *list, const size_t *tensor_bytes,
                   size_t draft_model_bytes, dtype activations, error *err);
