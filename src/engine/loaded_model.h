/* Start-up: from options to a model on its device, ready to run steps. Whatever can be refused is refused
 * before a weight is read. */
#pragma once

#include "cluster/courier.h"
#include "cluster/links.h"
#include "engine/runner.h"
#include "glim.h"
#include "text/tokenizer.h"

/* What only the program can ask for. Zeroed, it is one rank that hands nothing over. */
typedef struct {
    rank_site site;
    handover_options handovers;
} deployment;

typedef struct {
    glim_model facts;
    rank_site site; /* once loaded, it always has a cluster */
    bool owns_cluster;
    handover_options handovers; /* with its peers filled in */
    prefix_key config_identity;
    model_config config; /* the rank's share */
    runner_limits limits;
    memory_needs needs;
    memory_supply supply;
    memory_plan plan;
    tokenizer *tokenizer; /* null with skip_tokenizer */
    dispatcher *ops;
    model_weights *weights;
    runner *runner;
    links *links;     /* null with one rank */
    courier *courier; /* null without handovers */
    socket_address courier_addresses[MAX_RANKS];
} loaded_model;

/* Loading's first steps, which read only configs and headers and leave the device alone. They fill all up to
 * `supply`, and `weights`. The same rules apply. */
bool model_describe(loaded_model *model, device *dev, const glim_options *options, const deployment *where,
                    error *err);
/* The next step: leaves experts in host memory if they do not fit, or the options say so, and counts again.
 */
bool model_place_experts(loaded_model *model, const glim_options *options, int64_t host_bytes, error *err);
int64_t host_free_bytes(void);
/* "bfloat16", "float32" or "fp8_e4m3" */
const char *model_cache_type(const loaded_model *model);

/* Borrows the device. `model` starts zeroed and must not move; after a failure, which fails the
 * cluster too, it can only be unloaded. */
bool model_load(loaded_model *model, device *dev, const glim_options *options, const deployment *where,
                error *err);
void model_unload(loaded_model *model);
