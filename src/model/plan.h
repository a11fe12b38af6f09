/* The memory plan: how a device's memory is divided between weights, working memory, slots, snapshots and
 * pages. It is arithmetic alone, done before any weight is read. */
#pragma once

#include "base/buffer.h"
#include "ops/device.h"

/* Of the host's free memory. */
static const double HOST_UTILIZATION = 0.9;

typedef struct {
    int64_t weight_bytes;
    int64_t working_bytes; /* activations, kernels' scratch and the batch, for the largest step */
    int64_t page_bytes, slot_bytes;
    int64_t round_bytes;   /* what each running sequence needs besides its slot, to verify drafts */
    int32_t max_positions; /* the model's */
    int32_t n_slots;       /* at most */
    int32_t max_length;    /* 0 for as long as fits */
    int32_t n_pages;       /* 0 for as many as fit and can be used */
    bool wants_prefix_caching;
    int64_t host_tier_bytes;

    int32_t n_experts, n_absent; /* of a layer; the absent ones are in host memory */
    int64_t expert_bytes;        /* of one in every layer */
    int64_t staged_bytes;        /* what an absent one takes on the device all the same */
} memory_needs;

typedef struct {
    device_info device;
    int64_t free_bytes;
    double utilization;    /* of a GPU's total */
    int64_t offload_bytes; /* the most host memory that experts may take */
} memory_supply;

typedef struct {
    int32_t n_slots, n_pages;
    int32_t max_length;      /* one sequence of this length fits */
    bool has_prefix_caching; /* not if it needs snapshots, and none fits */
    int32_t n_snapshots, n_host_pages, n_host_snapshots;
    int64_t total_bytes, usable_bytes;
} memory_plan;

/* The error says how much is needed and how much there is. */
bool plan_memory(memory_plan *plan, const memory_needs *needs, const memory_supply *supply, error *err);

/* The size of the smallest device of this kind, all free, on which plan_memory() succeeds. */
int64_t plan_least_device(const memory_needs *needs, const memory_supply *supply);
/* How much the needs would have to shrink; negative if there is room to spare. */
int64_t plan_shortfall(const memory_needs *needs, const memory_supply *supply);

/* How many of a layer's experts belong in host memory: none if the model fits or cannot be made to, and
 * otherwise enough to leave room for a useful cache, as far as the host allows. Lowers n_slots unless it
 * `is_chosen`. */
int32_t plan_absent_experts(memory_needs *needs, const memory_supply *supply, bool is_chosen);
/* The least offload_bytes with which the model fits; 0 if it needs none, or none would do. */
int64_t plan_least_offload(const memory_needs *needs, const memory_supply *supply);

/* Appends a line for each share of the memory. */
void plan_describe(buffer *text, const memory_plan *plan, const memory_needs *needs, const char *cache_type);
/* Logs those lines, and each limit that it had to lower. */
void plan_log(const memory_plan *plan, const memory_needs *needs, const char *cache_type);
