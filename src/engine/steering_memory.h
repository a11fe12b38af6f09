/* What the sampling operation reads besides logits and requests. The same layout serves on the device and
 * in the host memory that it is uploaded from. */
#pragma once

#include "engine/order.h"

typedef struct {
    int32_t vocab_size;
    uint32_t *masks;           /* [n_masks, mask_words()]: one step's. The block starts here */
    logit_bias *biases;        /* [n_slots, MAX_SEQUENCE_BIASES] */
    token_count *token_counts; /* [n_slots, vocab_size] */
    size_t n_bytes;
} steering_memory;

/* Reads nothing. With a null block it only measures. */
steering_memory steering_memory_at(void *block, int32_t n_slots, int32_t n_masks, int32_t vocab_size);

/* Queues the uploads for an order's admissions. */
void steering_memory_admit(device *dev, const steering_memory *on_device, const steering_memory *on_host,
                           const order *o);
