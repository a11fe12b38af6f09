/* A digest that tells a checkpoint from a fine-tune of it, a merged LoRA or another quantisation, without
 * reading hundreds of gigabytes. */
#pragma once

#include "weights/checkpoint.h"

enum { CHECKPOINT_DIGEST_BYTES = 32 };

/* Hashes every tensor's name, type and shape, all the bytes of a small tensor, and evenly spaced samples of a
 * large one. It does not depend on how the tensors are divided among files. An edit to a few rows of a large
 * matrix can fall between the samples. */
bool checkpoint_digest(const checkpoint *c, uint8_t digest[CHECKPOINT_DIGEST_BYTES], error *err);
