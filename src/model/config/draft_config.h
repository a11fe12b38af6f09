/* What a draft model's config.json says, validated. DFlash, DFlash2 and DSpark are small Qwen3-style decoders
 * whose attention reads keys and values that are projected from the target model's hidden states. */
#pragma once

#include "model/config/checkpoint_config.h"

enum { MAX_DRAFTER_LAYERS = 16, MAX_TAPS = 32 };

typedef enum { DRAFT_DFLASH, DRAFT_DFLASH2, DRAFT_DSPARK } draft_variant;

/* config_fingerprint() hashes these bytes too. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

typedef struct {
    int32_t window; /* of the context; 0 for all of it */
    config_flag is_causal;
} draft_layer_config;

typedef struct {
    draft_variant variant;
    /* The draft model reads the residual that enters these layers of the target. They are in rising order,
     * and the target's number of layers stands for its last layer's output. */
    int32_t taps[MAX_TAPS], n_taps;
    int32_t block_size; /* the positions that it was trained to run at once; 0 if the config does not say */
    int32_t
        mask_token; /* the input of each position but the first, which has the latest token (the anchor) */
    /* Whether each position predicts the next token. Otherwise it predicts its own, and the anchor none. */
    config_flag samples_from_anchor;
    int32_t conv_kernel_size, conv_group_width, n_candidates; /* of DFlash2; otherwise 0 */
    int32_t rank; /* of DFlash2's selector or of DSpark's Markov head; 0 without either */
    int32_t target_vocab_size;
    draft_layer_config layers[MAX_DRAFTER_LAYERS];
} draft_settings;

#pragma GCC diagnostic pop

typedef struct {
    draft_settings settings;
    checkpoint_config decoder; /* its vocab_size is that of the draft vocabulary */
} draft_config;

/* Reads FOLDER/config.json, in the format of the `speculators` library or in that of the methods' authors. It
 * fails, naming the mismatch, if the draft model was made for another target. A null target is not checked.
 */
bool draft_config_read(draft_config *draft, const char *folder, const checkpoint_config *target, error *err);

/* The same, from the text of a config.json. */
bool draft_config_parse(draft_config *draft, span json, const checkpoint_config *target, error *err);

/* "DFlash", "DFlash2" or "DSpark" */
const char *draft_variant_name(draft_variant variant);

/* The drafts that a block of the trained size yields, or 0 if that size is unknown. */
static inline int32_t draft_trained_length(const draft_settings *s)
{
    return MAX(s->block_size - !s->samples_from_anchor, 0);
}

/* The positions to run for so many drafts. They attend to each other, so a block is never cut short. */
static inline int32_t draft_block_size(const draft_settings *s, int32_t max_drafts)
{
    return MAX(s->block_size, max_drafts + !s->samples_from_anchor);
}
