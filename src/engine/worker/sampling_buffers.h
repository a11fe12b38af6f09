/* What the sampling operation reads besides logits and requests. The same layout serves on the device and in
 * the pinned host memory that it is uploaded from. */
#pragma once

#include "engine/worker/step_message.h"

typedef struct {
    int32_t vocab_size;
    uint32_t *masks;           /* [n_masks, mask_words()], for one step. The block starts here */
    logit_bias *biases;        /* [n_slots, MAX_SEQUENCE_BIASES] */
    token_count *token_counts; /* [n_slots, vocab_size] */
    size_t n_bytes;
} sampling_buffers;

/* Reads nothing. With a null block it only measures. */
sampling_buffers sampling_buffers_at(void *block, int32_t n_slots, int32_t n_masks, int32_t vocab_size);

/* Queues the upload of the biases and token counts of the sequences that a step admits. */
void sampling_buffers_admit(device *dev, const sampling_buffers *on_device, const sampling_buffers *on_host,
                            const step_message *message);
