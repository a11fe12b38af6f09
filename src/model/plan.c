#include "model/plan.h"

#include "base/log.h"
#include "ops/ops.h"

#include <inttypes.h>
#include <stdio.h>

/* What a GPU's driver takes for kernels' code, their stacks and graphs. */
static const int64_t DRIVER_BYTES = (int64_t)512 << 20;
/* Host memory is shared with everything else, so the cache takes little of it unless asked. */
static const int64_t HOST_CACHE_BYTES = (int64_t)1 << 30;
/* Slots are of no use without pages, so pages keep one part in so many of the room for both. */
enum { PAGES_KEEP_ONE_IN = 4 };
/* Of what the slots and one context leave. */
enum { SNAPSHOTS_TAKE_ONE_IN = 3 };
/* The prefix cache has a use for the contexts of this many sequences, however few may run at once. */
enum { FEWEST_CACHED_CONTEXTS = 16, SNAPSHOTS_PER_CONTEXT = 4 };
/* With experts in host memory, all state displaces some, so there is less of it unless asked. */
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

static int64_t usable_bytes(const memory_supply *supply)
{
    if (supply->device.kind == DEVICE_CPU)
        return (int64_t)(HOST_UTILIZATION * (double)supply->free_bytes);
    int64_t share = (int64_t)(supply->utilization * (double)supply->device.total_bytes);
    return MAX(MIN(share, supply->free_bytes) - DRIVER_BYTES, 0);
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

static int64_t least_pages(const memory_needs *needs)
{
    return needs->n_pages > 0 ? needs->n_pages : MAX(pages_of(needs->max_length), 1);
}

static int64_t least_bytes(const memory_needs *needs)
{
    return needs->weight_bytes + needs->working_bytes + sequence_bytes(needs) +
           least_pages(needs) * needs->page_bytes;
}

int64_t plan_shortfall(const memory_needs *needs, const memory_supply *supply)
{
    return least_bytes(needs) - usable_bytes(supply);
}

int64_t plan_least_device(const memory_needs *needs, const memory_supply *supply)
{
    bool is_cpu = supply->device.kind == DEVICE_CPU;
    int64_t n_bytes = least_bytes(needs) + (is_cpu ? 0 : DRIVER_BYTES) + 1;
    return (int64_t)((double)n_bytes / (is_cpu ? HOST_UTILIZATION : supply->utilization)) + 1;
}

/* So many would be absent, once the device had given up that many more bytes. */
static int64_t absent_after(const memory_needs *needs, int64_t n_bytes)
{
    int64_t gain = needs->expert_bytes - needs->staged_bytes;
    if (n_bytes <= 0)
        return needs->n_absent;
    return gain > 0 ? needs->n_absent + CEIL_DIV(n_bytes, gain) : INT32_MAX;
}

int64_t plan_least_offload(const memory_needs *needs, const memory_supply *supply)
{
    int64_t n_absent = absent_after(needs, plan_shortfall(needs, supply));
    bool is_possible = supply->device.kind != DEVICE_CPU && !supply->device.is_integrated;
    return is_possible && n_absent <= needs->n_experts ? n_absent * needs->expert_bytes : 0;
}

int32_t plan_absent_experts(memory_needs *needs, const memory_supply *supply, bool is_chosen)
{
    int64_t least = plan_least_offload(needs, supply);
    if (least == 0 || least > supply->offload_bytes)
        return needs->n_absent;
    needs->n_slots = is_chosen ? needs->n_slots : MIN(needs->n_slots, OFFLOADED_SLOTS);
    bool is_length_chosen = needs->max_length > 0 || needs->n_pages > 0;
    int64_t n_more_pages = is_length_chosen ? 0 : pages_of(MIN(needs->max_positions, OFFLOADED_CONTEXT));
    int64_t wanted = (needs->n_slots - 1) * sequence_bytes(needs) + n_more_pages * needs->page_bytes;
    if (needs->wants_prefix_caching && needs->slot_bytes > 0)
        wanted += MAX(n_more_pages * needs->page_bytes / (SNAPSHOTS_TAKE_ONE_IN - 1),
                      needs->slot_bytes * SNAPSHOTS_TAKE_ONE_IN * OFFLOADED_SNAPSHOTS);
    int64_t most = MIN(supply->offload_bytes / needs->expert_bytes, needs->n_experts);
    return (int32_t)MIN(absent_after(needs, plan_shortfall(needs, supply) + wanted), most);
}

static bool refuse(const memory_needs *needs, const memory_supply *supply, int64_t n_pages, error *err)
{
    int64_t fixed_bytes = needs->weight_bytes + needs->working_bytes + sequence_bytes(needs);
    int64_t state_bytes = sequence_bytes(needs) + n_pages * needs->page_bytes;
    int64_t usable = usable_bytes(supply);
    int64_t n_tokens = how_many_fit(usable - fixed_bytes, needs->page_bytes) * PAGE_TOKENS;

    char limit[64] = "", advice[160] = "";
    if (supply->device.kind != DEVICE_CPU)
        snprintf(limit, sizeof limit, " at --gpu-memory-utilization %g", supply->utilization);
    if (usable > fixed_bytes && n_tokens > 0)
        snprintf(advice, sizeof advice, "; a context of %" PRId64 " tokens would fit", n_tokens);
    else if (plan_least_offload(needs, supply) > supply->offload_bytes)
        snprintf(advice, sizeof advice, "; experts would have to take %s of host memory, and may take %s",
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
    if (!needs->wants_prefix_caching || needs->slot_bytes == 0)
        return 0;
    int64_t share = room / SNAPSHOTS_TAKE_ONE_IN;
    if (kind == DEVICE_CPU)
        share = MIN(share, HOST_CACHE_BYTES);
    return MIN(share / needs->slot_bytes, SNAPSHOTS_PER_CONTEXT * n_contexts);
}

/* Where there are snapshots, they get up to half. */
static bool plan_host_tier(memory_plan *plan, const memory_needs *needs, error *err)
{
    int64_t n_bytes = needs->host_tier_bytes, fewest_bytes = 2 * MAX(needs->slot_bytes, needs->page_bytes);
    if (n_bytes == 0 || !plan->has_prefix_caching)
        return true;
    if (n_bytes < fewest_bytes)
        return fail(err,
                    "a cache in host memory needs at least %" PRId64 " bytes for this model, not %" PRId64,
                    fewest_bytes, n_bytes);
    if (needs->slot_bytes > 0)
        plan->n_host_snapshots = (int32_t)how_many_fit(n_bytes / 2, needs->slot_bytes);
    if (needs->page_bytes > 0)
        plan->n_host_pages =
            (int32_t)how_many_fit(n_bytes - plan->n_host_snapshots * needs->slot_bytes, needs->page_bytes);
    return true;
}

bool plan_memory(memory_plan *plan, const memory_needs *needs, const memory_supply *supply, error *err)
{
    if (needs->n_pages > 0 && pages_of(needs->max_length) > needs->n_pages)
        return fail(err, "a context of %d tokens needs %" PRId64 " pages, but the cache was given %d",
                    needs->max_length, pages_of(needs->max_length), needs->n_pages);

    int64_t usable = usable_bytes(supply);
    int64_t room = usable - needs->weight_bytes - needs->working_bytes;
    int64_t fewest_pages = least_pages(needs);
    if (plan_shortfall(needs, supply) > 0)
        return refuse(needs, supply, fewest_pages, err);

    int32_t max_length = needs->max_length > 0 ? needs->max_length : needs->max_positions;
    int64_t n_contexts = MAX(needs->n_slots, needs->wants_prefix_caching ? FEWEST_CACHED_CONTEXTS : 1);
    int64_t most_pages = needs->n_pages > 0 ? needs->n_pages : n_contexts * pages_of(max_length);
    if (supply->device.kind == DEVICE_CPU)
        most_pages = MIN(most_pages, MAX(how_many_fit(HOST_CACHE_BYTES, needs->page_bytes), fewest_pages));

    int64_t kept_pages = MIN(how_many_fit(room / PAGES_KEEP_ONE_IN, needs->page_bytes), most_pages);
    int64_t room_for_slots = room - MAX(kept_pages, fewest_pages) * needs->page_bytes;
    int64_t n_slots = MIN(MAX(how_many_fit(room_for_slots, sequence_bytes(needs)), 1), needs->n_slots);
    room -= n_slots * sequence_bytes(needs);
    int64_t n_snapshots =
        count_snapshots(needs, supply->device.kind, room - fewest_pages * needs->page_bytes, n_contexts);
    int64_t n_pages =
        MIN(how_many_fit(room - n_snapshots * needs->slot_bytes, needs->page_bytes), most_pages);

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
    return plan_host_tier(plan, needs, err);
}

void plan_describe(buffer *text, const memory_plan *plan, const memory_needs *needs, const char *cache_type)
{
    buffer_printf(text, "memory plan: %s of the %s that may be used\n", in_units(plan->total_bytes).text,
                  in_units(plan->usable_bytes).text);
    buffer_printf(text, "  weights         %9s\n", in_units(needs->weight_bytes).text);
    buffer_printf(text, "  working memory  %9s\n", in_units(needs->working_bytes).text);
    buffer_printf(text, "  slots           %9s  for max_num_seqs %d\n",
                  in_units(plan->n_slots * sequence_bytes(needs)).text, plan->n_slots);
    buffer_printf(text, "  cache           %9s  for %" PRId64 " tokens in %d pages; cache type %s\n",
                  in_units(plan->n_pages * needs->page_bytes).text, (int64_t)plan->n_pages * PAGE_TOKENS,
                  plan->n_pages, cache_type);
    if (plan->n_snapshots > 0)
        buffer_printf(text, "  snapshots       %9s  for %d prefixes\n",
                      in_units(plan->n_snapshots * needs->slot_bytes).text, plan->n_snapshots);
    if (needs->n_absent > 0)
        buffer_printf(text, "  on the host     %9s  for %d of each layer's %d experts\n",
                      in_units(needs->n_absent * needs->expert_bytes).text, needs->n_absent,
                      needs->n_experts);
    if (plan->has_prefix_caching && needs->host_tier_bytes > 0)
        buffer_printf(text, "  on the host     %9s  for %" PRId64 " tokens and %d snapshots\n",
                      in_units(needs->host_tier_bytes).text, (int64_t)plan->n_host_pages * PAGE_TOKENS,
                      plan->n_host_snapshots);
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
    if (plan->n_slots < needs->n_slots)
        log_warning("max_num_seqs is lowered from %d to %d, since each sequence holds %s of state",
                    needs->n_slots, plan->n_slots, in_units(sequence_bytes(needs)).text);
    if (needs->max_length == 0 && plan->max_length < needs->max_positions)
        log_warning("max_model_len is %d, as much of the model's %d as the cache holds", plan->max_length,
                    needs->max_positions);
    else
        log_info("max_model_len is %d", plan->max_length);
}
