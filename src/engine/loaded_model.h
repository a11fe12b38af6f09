/* Start-up: from options to a model on its device, ready to run steps. Whatever can be refused is refused
 * before a weight is read. */
#pragma once

#include "engine/runner.h"
#include "glim.h"
#include "text/tokenizer.h"

typedef struct {
    glim_model facts;
    model_config config;
    memory_plan plan;
    tokenizer *tokenizer; /* null with skip_tokenizer */
    dispatcher *ops;
    model_weights *weights;
    runner *runner;
} loaded_model;

/* Borrows the device. `model` starts zeroed and must not move; after a failure it can only be unloaded. */
bool model_load(loaded_model *model, device *dev, const glim_options *options, error *err);
void model_unload(loaded_model *model);
