/* The thread that runs absent experts on the CPU, whenever a `place` operation asks it to. */
#pragma once

#include "model/weights.h"

typedef struct errand_runner errand_runner;

/* For batches of up to max_rows on that dispatcher. Borrows the config and the weights, which are loaded. */
errand_runner *errands_start(const model_config *config, const model_weights *weights, dispatcher *ops,
                             int32_t max_rows, error *err);
/* The device must be idle. Accepts null. */
void errands_stop(errand_runner *runner);

errand_view errands_view(const errand_runner *runner);

/* Runs an errand from the host, while the device asks for none. Each row takes the first n_experts of a
 * layer's absent ones. */
double errands_time(errand_runner *runner, int32_t layer, int32_t n_rows, int32_t n_experts);
