/* What the rest of the program and the tests need of an engine beyond glim.h. */
#pragma once

#include "engine/loaded_model.h"

device *engine_open_device(glim_device which, error *err);

/* glim_open() on a device that is already open, and must outlive the engine. Ignores options->device. */
glim_engine *engine_open(device *dev, const glim_options *options, error *err);
glim_engine *engine_open_at(device *dev, const glim_options *options, const deployment *where, error *err);

/* glim_open() for the leader of a cluster, and the whole life of any other rank. */
glim_engine *engine_lead(const glim_options *options, const deployment *where, error *err);
bool engine_follow(const glim_options *options, const deployment *where, error *err);

/* How many calls in a row have found one of its threads awake, and in the same step. */
int32_t engine_count_still_looks(glim_engine *engine);

/* Its dispatcher and runner belong to the engine's thread, so only callbacks may use them. */
const loaded_model *engine_model(const glim_engine *engine);

/* Copies the message, and names no field. Returns false. */
bool export_error(glim_error *to, const error *from);
