/* What the worker's source files share. */
#pragma once

#include "engine/worker/worker.h"

/* ---- worker_options.c ---- */

/* Checks the options, reads the checkpoint's config, and records the operator's choices in it. */
bool worker_read_config(model_config *config, const glim_options *options, error *err);
/* The limits that the options ask for, or the defaults for that kind of device. The memory plan may lower
 * them. */
runner_limits worker_settle_limits(const glim_options *options, const model_config *config, device_kind kind);
/* Fails if deterministic mode is on together with something that would break its promise. */
bool worker_check_determinism(const worker *w, error *err);
dtype worker_activations(const glim_options *options);

/* ---- worker_memory.c ---- */

/* Chooses kernels for the weights as they are placed now, in place of any earlier choice, and fills w->needs.
 */
bool worker_create_runner(worker *w, device *dev, dtype activations, const glim_options *options, error *err);
void worker_count_needs(worker *w, const glim_options *options);
int64_t worker_free_bytes(device *dev);
void worker_measure_supply(worker *w, device *dev, const glim_options *options);

/* ---- worker_tiers.c. Each does nothing if the memory plan has no such tier. ---- */

/* Needs the model's fingerprint, but not its weights. */
bool worker_open_disk_cache(worker *w, const glim_options *options, error *err);
/* Needs the runner's memory. */
bool worker_start_offloader(worker *w, error *err);
