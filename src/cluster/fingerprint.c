#include "cluster/fingerprint.h"

#include "base/text_encoding.h"
#include "model/loader/draft_model.h"
#include "weights/checkpoint_digest.h"

static bool add_weights(block_hash *fingerprint, const block_hash *of_config, const model_weights *weights,
                        error *err)
{
    const checkpoint *files = weights_checkpoint(weights);
    /* Dummy weights follow from the config, and leave the digest zero. */
    struct {
        block_hash config;
        uint8_t tensors[CHECKPOINT_DIGEST_BYTES];
    } both = {.config = *of_config};
    if (files && !checkpoint_digest(files, both.tensors, err))
        return false;
    *fingerprint = block_hash_of_salt((span){(const char *)&both, sizeof both});
    return true;
}

bool fingerprint_of_model(block_hash *fingerprint, const block_hash *of_config, const model_weights *weights,
                          error *err)
{
    const draft_model *draft = weights->draft_model;
    if (!add_weights(fingerprint, of_config, weights, err))
        return false;
    if (!draft)
        return true;
    span mask = draft->mask_values ? (span){(const char *)draft->mask_values,
                                            (size_t)draft->mask_embedding.n_in * sizeof(float)}
                                   : span_of("");
    const block_hash parts[] = {*fingerprint, block_hash_of_salt(mask)};
    const block_hash so_far = block_hash_of_salt((span){(const char *)parts, sizeof parts});
    return add_weights(fingerprint, &so_far, draft->weights, err);
}

fingerprint_text fingerprint_to_text(const block_hash *fingerprint)
{
    fingerprint_text hex;
    hex_encode(hex.text, fingerprint->bytes, sizeof hex.text / 2);
    return hex;
}
