/* A draft model's weights. They are described and loaded as a model of their own, along with the target's. */
#pragma once

#include "model/weights.h"

enum { N_CANDIDATE_REQUESTS = 128 };

typedef struct draft_model {
    /* Its embedding and LM head are empty where it uses the target's. */
    model_weights *weights;
    bool has_lm_head;
    size_t device_bytes;

    /* These are on the device, and null until loaded. */
    const int32_t *mask_token; /* [1]: a row of mask_embedding if there is one, and else of the embedding */
    matrix mask_embedding;     /* [1, hidden], or empty */
    const int32_t *draft_ids;  /* as in draft_logits_args */
    /* [N_CANDIDATE_REQUESTS], each of which has `sample` list DFlash2's candidates. */
    const sample_request *candidate_requests;

    float *mask_values; /* the mask embedding in host memory, or null */
    void *memory;       /* of the four constants above */
    device *dev;
} draft_model;

/* As weights_describe(), for target->options.draft_model. It fills in target->parallel.is_draft_split. With
 * dummy weights it reads no file. */
draft_model *draft_model_describe(model_config *target, bool is_dummy, dtype activations, error *err);
/* As weights_load(). */
bool draft_model_load(draft_model *draft, dispatcher *ops, error *err);
/* Accepts null. */
void draft_model_free(draft_model *draft);
