/* What two processes compare before they exchange a model's activations or its KV cache. */
#pragma once

#include "model/weights.h"
#include "state/block_hash.h"

/* Combines config_fingerprint() with a digest of every stored tensor. It is the same for any parallel layout.
 * Call it before weights_load(), which closes the checkpoint's files. */
bool fingerprint_of_model(block_hash *fingerprint, const block_hash *of_config, const model_weights *weights,
                          error *err);

/* The first 16 hexadecimal digits, for messages. */
typedef struct {
    char text[17];
} fingerprint_text;

fingerprint_text fingerprint_to_text(const block_hash *fingerprint);
