#include "engine/worker/sampling_buffers.h"

#include "ops/bump_allocator.h"

sampling_buffers sampling_buffers_at(void *block, int32_t n_slots, int32_t n_masks, int32_t vocab_size)
{
    bump_allocator memory = {.base = block};
    sampling_buffers m = {.vocab_size = vocab_size};
    m.masks = bump_alloc(&memory, (int64_t)n_masks * (int64_t)mask_words(vocab_size), sizeof *m.masks);
    m.biases = bump_alloc(&memory, (int64_t)n_slots * MAX_SEQUENCE_BIASES, sizeof *m.biases);
    m.token_counts = bump_alloc(&memory, (int64_t)n_slots * vocab_size, sizeof *m.token_counts);
    m.n_bytes = memory.n_bytes;
    return m;
}

static void upload_through(device *dev, void *to, void *pinned, const void *from, size_t n_bytes)
{
    device_upload(dev, to, memcpy(pinned, from, n_bytes), n_bytes);
}

void sampling_buffers_admit(device *dev, const sampling_buffers *on_device, const sampling_buffers *on_host,
                            const step_message *message)
{
    for (const step_admission *a = message->admissions;
         a < message->admissions + message->header.n_admissions; a++) {
        int64_t first_bias = (int64_t)a->slot * MAX_SEQUENCE_BIASES,
                first_count = (int64_t)a->slot * on_host->vocab_size;
        upload_through(dev, on_device->biases + first_bias, on_host->biases + first_bias,
                       message->bytes + a->biases_at, (size_t)a->n_biases * sizeof(logit_bias));
        if (a->counts_at > 0)
            upload_through(dev, on_device->token_counts + first_count, on_host->token_counts + first_count,
                           message->bytes + a->counts_at, (size_t)on_host->vocab_size * sizeof(token_count));
    }
}
