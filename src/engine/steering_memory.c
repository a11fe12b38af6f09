#include "engine/steering_memory.h"

#include "ops/carver.h"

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

static void upload_through(device *dev, void *to, void *pinned, const void *from, size_t n_bytes)
{
    device_upload(dev, to, memcpy(pinned, from, n_bytes), n_bytes);
}

void steering_memory_admit(device *dev, const steering_memory *on_device, const steering_memory *on_host,
                           const order *o)
{
    for (const admission *a = o->admissions; a < o->admissions + o->header.n_admissions; a++) {
        int64_t first_bias = (int64_t)a->slot * MAX_SEQUENCE_BIASES,
                first_count = (int64_t)a->slot * on_host->vocab_size;
        upload_through(dev, on_device->biases + first_bias, on_host->biases + first_bias,
                       o->bytes + a->biases_at, (size_t)a->n_biases * sizeof(logit_bias));
        if (a->counts_at > 0)
            upload_through(dev, on_device->token_counts + first_count, on_host->token_counts + first_count,
                           o->bytes + a->counts_at, (size_t)on_host->vocab_size * sizeof(token_count));
    }
}
