#include "engine/steering_memory.h"

#include "ops/carver.h"
#include "ops/sampling.h"

steering_memory steering_memory_at(void *block, int32_t n_slots, int32_t n_masks, int32_t vocab_size)
{
    carver c = {block, 0};
    steering_memory m = {.vocab_size = vocab_size};
    m.masks = carve(&c, (int64_t)n_masks * (int64_t)mask_words(vocab_size), sizeof *m.masks);
    m.biases = carve(&c, (int64_t)n_slots * MAX_SEQUENCE_BIASES, sizeof *m.biases);
    m.token_counts = carve(&c, (int64_t)n_slots * vocab_size, sizeof *m.token_counts);
    m.n_bytes = c.n_bytes;
    return m;
}

void steering_memory_admit(device *dev, const steering_memory *on_device, const steering_memory *on_host,
                           const sequence *seq)
{
    size_t bias_bytes = (size_t)(seq->sampling.n_biases + seq->n_early_biases) * sizeof *seq->biases;
    if (bias_bytes > 0) {
        int64_t first = (int64_t)seq->slot * MAX_SEQUENCE_BIASES;
        memcpy(on_host->biases + first, seq->biases, bias_bytes);
        device_upload(dev, on_device->biases + first, on_host->biases + first, bias_bytes);
    }
    if (has_penalties(&seq->sampling)) {
        int64_t first = (int64_t)seq->slot * on_host->vocab_size;
        count_tokens(on_host->token_counts + first, on_host->vocab_size, seq->tokens, seq->n_prompt,
                     seq->n_known);
        device_upload(dev, on_device->token_counts + first, on_host->token_counts + first,
                      (size_t)on_host->vocab_size * sizeof(token_count));
    }
}
