/* What two processes compare before they work on one model's numbers together. */
#pragma once

#include "model/weights.h"
#include "state/prefix_key.h"

/* Of all in a whole model's config that affects its results, and nothing that only limits them. */
prefix_key identity_of_config(const model_config *config);
/* Of that, and of some loaded weights, which tells one tuning of a model from another. */
bool identity_of_model(prefix_key *identity, const prefix_key *of_config, const model_weights *weights,
                       error *err);

/* Short, for messages. */
typedef struct {
    char text[17];
} identity_text;

identity_text identity_spell(const prefix_key *identity);
