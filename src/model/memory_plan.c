#include "model/memory_plan.h"

#include "base/log.h"
#include "ops/ops.h"

#include <inttypes.h>
#include <stdio.h>

/* This is reserved for the GPU's driver, which needs memory for kernels' code, their stacks and CUDA graphs.
 */
static const int64_t DRIVER_BYTES = (int64_t)512 << 20;
/* A GPU that shares the host's memory leaves this much of what is available, or an eighth of a small
 * machine's, to requests, NCCL's buffers and the system. When a GB10 runs out, the whole machine hangs. */
static const int64_t SYSTEM_BYTES = (int64_t)8 << 30;
enum { SYSTEM_KEEPS_ONE_IN = 8 };
/* A model on the CPU shares its memory with everything else on the host, so its KV cache is small by default.
 */
static const int64_t HOST_CACHE_BYTES = (int64_t)1 << 30;
/* Slots are useless without a KV cache, so they must leave it a quarter of the memory that the two share. */
enum { PAGES_KEEP_ONE_IN = 4 };
/* Unless max_num_seqs is given, slots take only a quarter of it, so that a tight card still holds long
 * contexts. That does not lower them below this many. */
enum { AUTOMATIC_SLOTS_TAKE_ONE_IN = 4, MIN_AUTOMATIC_SLOTS = 16 };
/* By default the host tier takes this fraction of the free host memory that offloaded experts leave, and at
 * most so many times the device's own cache. */
static const double HOST_TIER_SHARE = 0.4;
enum { MAX_HOST_TIER_RATIO = 8 };
/* Snapshots take a third of the memory that is left after the slots and one full-length context. */
enum { SNAPSHOTS_TAKE_ONE_IN = 3 };
/* Even if few sequences may run at once, the prefix cache can make use of this many full-length contexts. */
enum { MIN_CACHED_CONTEXTS = 16, SNAPSHOTS_PER_CONTEXT = 4 };
/* When experts are offloaded, every byte of cache pushes more of them off the GPU, so the defaults are
 * smaller. */
enum { OFFLOADED_SLOTS = 8, OFFLOADED_CONTEXT = 1 << 17, OFFLOADED_SNAPSHOTS = 2 };

typedef struct {
    char text[32];
} size_text;

static size_text in_units(int64_t n_bytes)
{
    size_text size;
    bool is_large = n_bytes >= 1000000000;
    snprintf(size.text, sizeof size.text, "%.1f %s", (double)n_bytes / (is_large ? 1e9 : 1e6),
             is_large ? "GB" : "MB");
    return size;
}

static int64_t left_to_system(const device_info *gpu)
{
    return gpu->is_integrated ? MIN(SYSTEM_BYTES, (int64_t)gpu->total_bytes / SYSTEM_KEEPS_ONE_IN) : 0;
}

static int64_t usable_bytes(const memory_needs *needs, const memory_supply *supply)
{
    if (supply->device.kind == DEVICE_CPU)
        return (int64_t)(HOST_UTILIZATION * (double)supply->free_bytes);
    int64_t share = (int64_t)(supply->utilization * (double)supply->device.total_bytes);
    int64_t taken =
        left_to_system(&supply->device) + (supply->device.is_integrated ? needs->host_tier_bytes : 0);
    return MAX(MIN(share, supply->free_bytes - taken) - DRIVER_BYTES, 0);
}

static int64_t pages_of(int64_t n_tokens)
{
    return CEIL_DIV(n_tokens, PAGE_TOKENS);
}

static int64_t how_many_fit(int64_t room, int64_t item_bytes)
{
    return item_bytes > 0 ? MIN(room / item_bytes, INT32_MAX) : INT32_MAX;
}

static int64_t sequence_bytes(const memory_needs *needs)
{
    return needs->slot_bytes + needs->round_bytes;
}

static int64_t pages_needed(const memory_needs *needs)
{
    return needs->n_pages > 0 ? needs->n_pages : MAX(pages_of(needs->max_length), 1);
}

static int64_t min_cache_bytes(const memory_needs *needs)
{
    return sequence_bytes(needs) + pages_needed(needs) * needs->page_bytes;
}

static int64_t min_total_bytes(const memory_needs *needs)
{
    return needs->weight_bytes + needs->working_bytes + MAX(min_cache_bytes(needs), needs->cache_bytes);
}

int64_t plan_shortfall(const memory_needs *needs, const memory_supply *supply)
{
    return min_total_bytes(needs) - usable_bytes(needs, supply);
}

int64_t plan_least_device(const memory_needs *needs, const memory_supply *supply)
{
    bool is_cpu = supply->device.kind == DEVICE_CPU;
    int64_t n_bytes = min_total_bytes(needs) + (is_cpu ? 0 : DRIVER_BYTES) + 1;
    return (int64_t)((double)n_bytes / (is_cpu ? HOST_UTILIZATION : supply->utilization)) + 1;
}

/* How many of a layer's experts must be offloaded in order to free n_bytes more on the device. */
static int64_t offloaded_after(const memory_needs *needs, int64_t n_bytes)
{
    int64_t gain = needs->expert_bytes - needs->staged_bytes;
    if (n_bytes <= 0)
        return needs->n_offloaded;
    return gain > 0 ? needs->n_offloaded + CEIL_DIV(n_bytes, gain) : INT32_MAX;
}

int64_t plan_least_offload(const memory_needs *needs, const memory_supply *supply)
{
    int64_t n_offloaded = offloaded_after(needs, plan_shortfall(needs, supply));
    bool is_possible = supply->device.kind != DEVICE_CPU && !supply->device.is_integrated;
    return is_possible && n_offloaded <= needs->n_experts ? n_offloaded * needs->expert_bytes : 0;
}

int32_t plan_offloaded_experts(memory_needs *needs, const memory_supply *supply, bool is_chosen)
{
    int64_t least = plan_least_offload(needs, supply);
    if (least == 0 || least > supply->offload_bytes)
        return needs->n_offloaded;
    needs->n_slots = is_chosen ? needs->n_slots : MIN(needs->n_slots, OFFLOADED_SLOTS);
    bool is_length_chosen = needs->max_length > 0 || needs->n_pages > 0;
    int64_t n_more_pages = is_length_chosen ? 0 : pages_of(MIN(needs->max_positions, OFFLOADED_CONTEXT));
    int64_t wanted = (needs->n_slots - 1) * sequence_bytes(needs) + n_more_pages * needs->page_bytes;
    if (needs->wants_prefix_caching && needs->slot_bytes > 0)
        wanted += MAX(n_more_pages * needs->page_bytes / (SNAPSHOTS_TAKE_ONE_IN - 1),
                      needs->slot_bytes * SNAPSHOTS_TAKE_ONE_IN * OFFLOADED_SNAPSHOTS);
    int64_t most = MIN(supply->offload_bytes / needs->expert_bytes, needs->n_experts);
    return (int32_t)MIN(
        offloaded_after(needs, plan_shortfall(needs, supply) + (needs->cache_bytes > 0 ? 0 : wanted)), most);
}

static bool refuse(const memory_needs *needs, const memory_supply *supply, int64_t n_pages, error *err)
{
    int64_t fixed_bytes = needs->weight_bytes + needs->working_bytes + sequence_bytes(needs);
    int64_t state_bytes = sequence_bytes(needs) + n_pages * needs->page_bytes;
    int64_t usable = usable_bytes(needs, supply);
    int64_t n_tokens = how_many_fit(usable - fixed_bytes, needs->page_bytes) * PAGE_TOKENS;

    char limit[128] = "", advice[224] = "";
    if (supply->device.is_integrated)
        snprintf(limit, sizeof limit, " at --gpu-memory-utilization %g, with at least %s left to the system",
                 supply->utilization, in_units(left_to_system(&supply->device)).text);
    else if (supply->device.kind != DEVICE_CPU)
        snprintf(limit, sizeof limit, " at --gpu-memory-utilization %g", supply->utilization);
    if (usable > fixed_bytes && n_tokens > 0)
        snprintf(advice, sizeof advice, "; a context of %" PRId64 " tokens would fit", n_tokens);
    else if (plan_least_offload(needs, supply) > supply->offload_bytes)
        snprintf(advice, sizeof advice,
                 "; offloading would need %s of host memory for experts, but only %s is allowed (see "
                 "--cpu-offload-gb, or --host-memory in glim plan)",
                 in_units(plan_least_offload(needs, supply)).text, in_units(supply->offload_bytes).text);
    return fail(err,
                "not enough memory: the model needs %s (%s of weights, %s of working memory, and %s of state "
                "for %" PRId64 " tokens), but %s has %s, of which %s is free and %s may be used%s%s",
                in_units(needs->weight_bytes + needs->working_bytes + state_bytes).text,
                in_units(needs->weight_bytes).text, in_units(needs->working_bytes).text,
                in_units(state_bytes).text, n_pages * PAGE_TOKENS, supply->device.name,
                in_units((int64_t)supply->device.total_bytes).text, in_units(supply->free_bytes).text,
                in_units(usable).text, limit, advice);
}

static int64_t count_snapshots(const memory_needs *needs, device_kind kind, int64_t room, int64_t n_contexts)
{
    if ((!needs->wants_prefix_caching && !needs->holds_handovers) || needs->slot_bytes == 0)
        return 0;
    int64_t share = room / SNAPSHOTS_TAKE_ONE_IN;
    if (kind == DEVICE_CPU)
        share = MIN(share, HOST_CACHE_BYTES);
    return MIN(share / needs->slot_bytes, SNAPSHOTS_PER_CONTEXT * n_contexts);
}

/* The host tier holds a copy of all that the device does, so a smaller one would add nothing. Nor would one
 * in the device's own memory. A server with some of a host's GPUs leaves the others' shares to other servers.
 */
static int64_t automatic_host_tier_bytes(const memory_plan *plan, const memory_needs *needs,
                                         const memory_supply *supply)
{
    if (supply->device.kind == DEVICE_CPU || supply->device.is_integrated)
        return 0;
    int64_t device_bytes = plan->n_pages * needs->page_bytes + plan->n_snapshots * needs->slot_bytes;
    double spare = (double)(supply->host_bytes - needs->n_offloaded * needs->expert_bytes);
    int64_t share = (int64_t)(HOST_TIER_SHARE * supply->host_share * spare);
    return share > device_bytes ? MIN(share, MAX_HOST_TIER_RATIO * device_bytes) : 0;
}

static int64_t min_tier_bytes(const memory_needs *needs)
{
    return 2 * MAX(needs->slot_bytes, needs->page_bytes);
}

/* Where there are snapshots, they get up to half of a tier. */
static bool divide_tier(int32_t *n_pages, int32_t *n_snapshots, int64_t n_bytes, const memory_needs *needs,
                        const char *where, error *err)
{
    if (n_bytes == 0)
        return true;
    if (n_bytes < min_tier_bytes(needs))
        return fail(err, "a cache %s needs at least %" PRId64 " bytes for this model, not %" PRId64, where,
                    min_tier_bytes(needs), n_bytes);
    if (needs->slot_bytes > 0)
        *n_snapshots = (int32_t)how_many_fit(n_bytes / 2, needs->slot_bytes);
    if (needs->page_bytes > 0)
        *n_pages = (int32_t)how_many_fit(n_bytes - *n_snapshots * needs->slot_bytes, needs->page_bytes);
    return true;
}

static bool plan_lower_tiers(memory_plan *plan, const memory_needs *needs, const memory_supply *supply,
                             error *err)
{
    if (!plan->has_prefix_caching)
        return true;
    int64_t host_bytes = needs->host_tier_bytes;
    if (needs->is_host_tier_automatic) {
        host_bytes = automatic_host_tier_bytes(plan, needs, supply);
        host_bytes = host_bytes < min_tier_bytes(needs) ? 0 : host_bytes;
    }
    if (needs->disk_tier_bytes > 0 && host_bytes == 0)
        return fail(err, "a disk cache passes through host memory; give cpu_bytes_to_use a size");
    return divide_tier(&plan->n_host_pages, &plan->n_host_snapshots, host_bytes, needs, "in host memory",
                       err) &&
           divide_tier(&plan->n_disk_pages, &plan->n_disk_snapshots, needs->disk_tier_bytes, needs, "on disk",
                       err);
}

static bool check_cache_bytes(const memory_needs *needs, const memory_supply *supply, error *err)
{
    int64_t room = usable_bytes(needs, supply) - needs->weight_bytes - needs->working_bytes;
    if (needs->cache_bytes < min_cache_bytes(needs))
        return fail(err,
                    "--kv-cache-memory-bytes is %" PRId64 ", but one sequence of %" PRId64
                    " tokens needs %" PRId64,
                    needs->cache_bytes, pages_needed(needs) * PAGE_TOKENS, min_cache_bytes(needs));
    return needs->cache_bytes <= room || room < min_cache_bytes(needs) ||
           fail(err, "--kv-cache-memory-bytes asks for %s, but the weights and working memory leave %s on %s",
                in_units(needs->cache_bytes).text, in_units(room).text, supply->device.name);
}

bool plan_memory(memory_plan *plan, const memory_needs *needs, const memory_supply *supply, error *err)
{
    if (needs->n_pages > 0 && pages_of(needs->max_length) > needs->n_pages)
        return fail(err, "a context of %d tokens needs %" PRId64 " pages, but the cache was given %d",
                    needs->max_length, pages_of(needs->max_length), needs->n_pages);

    if (needs->cache_bytes > 0 && !check_cache_bytes(needs, supply, err))
        return false;

    int64_t usable = usable_bytes(needs, supply);
    int64_t room =
        needs->cache_bytes > 0 ? needs->cache_bytes : usable - needs->weight_bytes - needs->working_bytes;
    int64_t min_pages = pages_needed(needs);
    if (plan_shortfall(needs, supply) > 0)
        return refuse(needs, supply, min_pages, err);

    int32_t max_length = needs->max_length > 0 ? needs->max_length : needs->max_positions;
    int64_t n_contexts = MAX(needs->n_slots, needs->wants_prefix_caching ? MIN_CACHED_CONTEXTS : 1);
    int64_t max_pages = needs->n_pages > 0 ? needs->n_pages : n_contexts * pages_of(max_length);
    if (needs->cache_bytes > 0 && needs->n_pages == 0)
        max_pages = INT32_MAX;
    else if (supply->device.kind == DEVICE_CPU)
        max_pages = MIN(max_pages, MAX(how_many_fit(HOST_CACHE_BYTES, needs->page_bytes), min_pages));

    int64_t kept_pages = MIN(how_many_fit(room / PAGES_KEEP_ONE_IN, needs->page_bytes), max_pages);
    int64_t room_for_slots = room - MAX(kept_pages, min_pages) * needs->page_bytes;
    int64_t n_slots = MIN(MAX(how_many_fit(room_for_slots, sequence_bytes(needs)), 1), needs->n_slots);
    if (needs->is_n_slots_automatic)
        n_slots = MIN(n_slots, MAX(how_many_fit(room / AUTOMATIC_SLOTS_TAKE_ONE_IN, sequence_bytes(needs)),
                                   MIN_AUTOMATIC_SLOTS));
    room -= n_slots * sequence_bytes(needs);
    int64_t n_snapshots =
        count_snapshots(needs, supply->device.kind, room - min_pages * needs->page_bytes, n_contexts);
    int64_t n_pages = MIN(how_many_fit(room - n_snapshots * needs->slot_bytes, needs->page_bytes), max_pages);

    *plan = (memory_plan){
        .n_slots = (int32_t)n_slots,
        .n_pages = (int32_t)n_pages,
        .max_length = (int32_t)MIN(max_length, n_pages * PAGE_TOKENS),
        .has_prefix_caching = needs->wants_prefix_caching && (needs->slot_bytes == 0 || n_snapshots > 0),
        .n_snapshots = (int32_t)n_snapshots,
        .total_bytes = needs->weight_bytes + needs->working_bytes + n_slots * sequence_bytes(needs) +
                       n_snapshots * needs->slot_bytes + n_pages * needs->page_bytes,
        .usable_bytes = usable,
    };
    return plan_lower_tiers(plan, needs, supply, err);
}

static void describe_tier(buffer *text, const char *where, int32_t n_pages, int32_t n_snapshots,
                          const memory_needs *needs)
{
    if (n_pages > 0)
        buffer_printf(text, "  %-15s %9s  for %" PRId64 " cached tokens and %d snapshots\n", where,
                      in_units(n_pages * needs->page_bytes + n_snapshots * needs->slot_bytes).text,
                      (int64_t)n_pages * PAGE_TOKENS, n_snapshots);
}

void plan_describe(buffer *text, const memory_plan *plan, const memory_needs *needs, const char *cache_type)
{
    buffer_printf(text, "memory plan: %s of the %s that may be used\n", in_units(plan->total_bytes).text,
                  in_units(plan->usable_bytes).text);
    buffer_printf(text, "  weights         %9s\n", in_units(needs->weight_bytes).text);
    buffer_printf(text, "  working memory  %9s\n", in_units(needs->working_bytes - needs->link_bytes).text);
    if (needs->link_bytes > 0)
        buffer_printf(text, "  communication   %9s  for the buffers of collectives and KV transfers\n",
                      in_units(needs->link_bytes).text);
    buffer_printf(text, "  slots           %9s  for max_num_seqs %d\n",
                  in_units(plan->n_slots * sequence_bytes(needs)).text, plan->n_slots);
    buffer_printf(text, "  cache           %9s  for %" PRId64 " tokens in %d pages; cache type %s\n",
                  in_units(plan->n_pages * needs->page_bytes).text, (int64_t)plan->n_pages * PAGE_TOKENS,
                  plan->n_pages, cache_type);
    if (plan->n_snapshots > 0)
        buffer_printf(text, "  snapshots       %9s  for %d prefixes\n",
                      in_units(plan->n_snapshots * needs->slot_bytes).text, plan->n_snapshots);
    if (needs->n_offloaded > 0)
        buffer_printf(text, "  on the host     %9s  for %d of each layer's %d experts\n",
                      in_units(needs->n_offloaded * needs->expert_bytes).text, needs->n_offloaded,
                      needs->n_experts);
    describe_tier(text, "on the host", plan->n_host_pages, plan->n_host_snapshots, needs);
    describe_tier(text, "on disk", plan->n_disk_pages, plan->n_disk_snapshots, needs);
}

void plan_log(const memory_plan *plan, const memory_needs *needs, const char *cache_type)
{
    buffer text = {0};
    plan_describe(&text, plan, needs, cache_type);
    for (char *rest = text.data; *rest;)
        log_info("%s", strsep(&rest, "\n"));
    buffer_free(&text);
    if (needs->wants_prefix_caching && !plan->has_prefix_caching)
        log_warning("prefix caching is off, since there is no room for a snapshot of %s",
                    in_units(needs->slot_bytes).text);
    if (needs->host_tier_bytes > 0 && plan->n_host_pages > 0 && plan->n_host_pages <= plan->n_pages &&
        plan->n_disk_pages == 0)
        log_warning("the cache in host memory holds fewer tokens than the device's, which it copies, so it "
                    "adds little");
    if (plan->n_slots < needs->n_slots && !needs->is_n_slots_automatic)
        log_warning("max_num_seqs is lowered from %d to %d, since each sequence holds %s of state",
                    needs->n_slots, plan->n_slots, in_units(sequence_bytes(needs)).text);
    if (needs->max_length == 0 && plan->max_length < needs->max_positions)
        log_warning("max_model_len is %d, as much of the model's %d as the cache holds", plan->max_length,
                    needs->max_positions);
    else
        log_info("max_model_len is %d", plan->max_length);
}
