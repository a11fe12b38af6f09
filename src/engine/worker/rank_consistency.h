/* What the ranks of a cluster compare and settle among themselves as they load. All make the same calls. */
#pragma once

#include "engine/worker/worker.h"

/* Compares the model's config, the parallel layout, the device and the options. It comes before any
 * collective, in which ranks that differ would wait for each other in vain. */
bool rank_check_settings(const worker *w, const device_info *info, const glim_options *options, error *err);
/* Lowers the memory plan, and the tokens of the largest graph, to what every rank can do. */
bool rank_settle_limits(worker *w, int32_t *max_graph_tokens, error *err);
/* Before loading: sets the worker's fingerprint if other hosts or servers need it, and compares the hosts'.
 */
bool rank_check_weights(worker *w, error *err);
/* Once the state has memory: starts any KV connector, and learns the addresses of the other ranks'. */
bool rank_start_kv_connector(worker *w, error *err);
