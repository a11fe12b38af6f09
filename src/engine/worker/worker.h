/* A worker is one rank's part of the model, loaded on its device and ready to run steps. Start-up refuses
 * whatever it can before it reads a weight. */
#pragma once

#include "cluster/communicators.h"
#include "cluster/kv_events/publisher.h"
#include "cluster/kv_transfer/kv_connector.h"
#include "engine/worker/kv_offloader.h"
#include "engine/worker/runner.h"
#include "glim.h"
#include "text/tokenizer.h"

/* The settings that glim's own program has beyond glim_options. Zeroed, they mean one rank and no transfers
 * to or from other servers. */
typedef struct {
    rank_context site;
    handover_options handovers;
    kv_events_options kv_events;
    /* Null, or for each replica the options that replace kv_events if they are enabled. */
    const kv_events_options *kv_events_by_replica;
    /* Null, or called in a rank other than the first once it has loaded its part of the model. */
    void (*on_follower_loaded)(void *user);
    void *user;
} deployment;

typedef struct {
    glim_model model_info;
    rank_context site; /* once loaded, it always has a cluster */
    bool owns_cluster;
    handover_options handovers; /* with the default allowlist filled in */
    block_hash config_identity;
    block_hash fingerprint; /* of the config and the weights; zero unless rank_check_weights() needed it */
    model_config config;    /* as this rank runs it */
    runner_limits limits;
    int64_t
        link_bytes; /* what `links` and `kv_connector` take of the GPU; an estimate after worker_describe() */
    memory_needs needs;
    memory_supply supply;
    memory_plan plan;
    memory_needs largest_needs; /* over all ranks, as worker_merge_plans() leaves them */
    tokenizer *tokenizer;       /* null with skip_tokenizer */
    dispatcher *ops;
    model_weights *weights;
    runner *runner;
    disk_cache *disk;           /* null without a disk tier */
    kv_offloader *offloader;    /* null without a host tier */
    communicators *links;       /* null with one rank */
    kv_connector *kv_connector; /* null without handovers */
    socket_address kv_addresses[MAX_RANKS];
} worker;

config_overrides worker_config_overrides(const glim_options *options);

/* The first part of worker_load(), under the same rules. It reads only configs and headers and leaves the
 * device alone. It fills the fields up to `supply`, and `weights`. */
bool worker_describe(worker *w, device *dev, const glim_options *options, const deployment *where,
                     error *err);
/* The next part: offloads experts to host memory if they do not fit or the options say so, and updates
 * `needs`. */
bool worker_place_experts(worker *w, const glim_options *options, int64_t host_bytes, error *err);
/* Lowers a plan to what another rank's allows as well. A pipeline stage without pages, or without recurrent
 * state, sets no limit on them. `needs` keeps the larger page, slot and number of offloaded experts. */
void worker_merge_plans(memory_plan *plan, memory_needs *needs, const memory_plan *other,
                        const memory_needs *other_needs);
int64_t host_free_bytes(void);
/* "bfloat16", "float32" or "fp8_e4m3" */
const char *worker_cache_type(const worker *w);

/* Borrows the device. `w` starts zeroed and must not move; after a failure, which fails the
 * cluster too, it can only be unloaded. */
bool worker_load(worker *w, device *dev, const glim_options *options, const deployment *where, error *err);
void worker_unload(worker *w);
