/* The memory plan: how a device's memory is divided between the weights, working memory, the KV cache's
 * pages, the running sequences' recurrent state (slots) and the prefix cache's snapshots of that state. It is
 * only arithmetic, and is done before any weight is read. */
#pragma once

#include "base/buffer.h"
#include "ops/device.h"

/* The fraction of the host's free memory that glim may use. */
static const double HOST_UTILIZATION = 0.9;

typedef struct {
    int64_t weight_bytes;
    int64_t working_bytes; /* activations, kernels' scratch and the batch, for the largest step */
    int64_t link_bytes;    /* the part of working_bytes that is the buffers of NCCL and of KV transfers */
    int64_t page_bytes, slot_bytes;
    int64_t round_bytes;   /* what each running sequence needs besides its slot, to verify drafts */
    int32_t max_positions; /* the model's context limit */
    int32_t n_slots;       /* the most that are wanted: max_num_seqs */
    int32_t max_length;    /* max_model_len; 0 for the longest that fits */
    int32_t n_pages;       /* 0 for as many as fit and can be used */
    int64_t cache_bytes;   /* for slots, pages and snapshots together; 0 for all that is left */
    bool wants_prefix_caching;
    bool holds_handovers; /* a prefill server keeps the recurrent state that awaits a decode server in
                             snapshots */

    bool is_n_slots_automatic; /* n_slots is then a default, which may be lowered to leave more cache */
    /* The prefix cache's lower tiers. An automatic host tier is sized by the plan. */
    int64_t host_tier_bytes, disk_tier_bytes;
    bool is_host_tier_automatic;

    int32_t n_experts, n_offloaded; /* per layer; offloaded experts are in host memory */
    int64_t expert_bytes;           /* of one expert, summed over all layers */
    int64_t staged_bytes; /* the staging buffer that an offloaded expert still needs on the device */
} memory_needs;

typedef struct {
    device_info device;
    int64_t free_bytes;
    double utilization;    /* --gpu-memory-utilization */
    int64_t offload_bytes; /* the most host memory that experts may take */
    int64_t host_bytes;    /* this rank's part of the host's free memory */
    double host_share;     /* the fraction of the host's GPUs that this server uses */
} memory_supply;

typedef struct {
    int32_t n_slots, n_pages;
    int32_t max_length;      /* one sequence of this length fits */
    bool has_prefix_caching; /* false if it needs snapshots and none fits */
    int32_t n_snapshots, n_host_pages, n_host_snapshots, n_disk_pages, n_disk_snapshots;
    int64_t total_bytes, usable_bytes;
} memory_plan;

/* If the model does not fit, the error says how much memory it needs and how much there is. */
bool plan_memory(memory_plan *plan, const memory_needs *needs, const memory_supply *supply, error *err);

/* The size of the smallest otherwise empty device of this kind on which plan_memory() succeeds. */
int64_t plan_least_device(const memory_needs *needs, const memory_supply *supply);
/* How many bytes the model is short of fitting. It is negative if there is room to spare. */
int64_t plan_shortfall(const memory_needs *needs, const memory_supply *supply);

/* How many of a layer's experts belong in host memory: none if the model fits or cannot be made to, and
 * otherwise enough to leave room for a useful cache, as far as the host allows. Lowers n_slots unless it
 * `is_chosen`. */
int32_t plan_offloaded_experts(memory_needs *needs, const memory_supply *supply, bool is_chosen);
/* The least offload_bytes with which the model fits; 0 if it needs none, or none would do. */
int64_t plan_least_offload(const memory_needs *needs, const memory_supply *supply);

/* Appends a line for each use of the memory. */
void plan_describe(buffer *text, const memory_plan *plan, const memory_needs *needs, const char *cache_type);
/* Logs those lines, and warns of each limit that the plan had to lower. */
void plan_log(const memory_plan *plan, const memory_needs *needs, const char *cache_type);
