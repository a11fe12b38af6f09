/* Turns an engine's options for speculative decoding into the model's config. */
#pragma once

#include "glim.h"
#include "model/config/config.h"

/* Whether the options ask for the checkpoint's MTP layer. */
bool speculation_needs_mtp(const glim_options *options);

/* Chooses the drafter and sets up prompt lookup. The checkpoint's part of the config must have been read. */
bool speculation_configure(model_config *config, const glim_options *options, error *err);
