/* What a rank needs of its device's memory and what it has, and which experts must be offloaded to the host.
 */
#include "engine/worker/worker_internal.h"

#include <glob.h>

static const double DEFAULT_UTILIZATION = 0.9;

void worker_count_needs(worker *w, const glim_options *options)
{
    const state_layout *layout = runner_state(w->runner)->layout;
    w->needs = (memory_needs){
        .weight_bytes = (int64_t)w->weights->device_bytes,
        .working_bytes = (int64_t)runner_working_bytes(w->runner) + w->link_bytes,
        .link_bytes = w->link_bytes,
        .page_bytes = layout->page_bytes,
        .slot_bytes = layout->slot_bytes,
        .round_bytes = (int64_t)runner_verify_bytes(w->runner),
        .max_positions = w->config.checkpoint.max_positions,
        .n_slots = w->limits.max_seqs,
        .max_length = options->max_model_len,
        .n_pages = options->num_pages,
        .cache_bytes = options->kv_cache_bytes,
        .wants_prefix_caching = !options->disable_prefix_caching,
        .holds_handovers = w->handovers.is_producer,

        .is_n_slots_automatic = options->max_num_seqs == 0,
        .host_tier_bytes = MAX(options->host_cache_bytes, 0) / MAX(w->site.n_on_host, 1),
        .is_host_tier_automatic = options->host_cache_bytes == 0,
        .disk_tier_bytes = options->disk_cache_bytes / MAX(w->site.n_on_host, 1),
        .n_experts = w->weights->n_resident + w->weights->n_offloaded,
        .n_offloaded = w->weights->n_offloaded,
    };
    for (int32_t layer = 0; layer < config_count_layers(&w->config); layer++) {
        int64_t n_bytes = (int64_t)weights_expert_bytes(&w->weights->layers[layer].moe);
        w->needs.expert_bytes += n_bytes;
        w->needs.staged_bytes = MAX(w->needs.staged_bytes, n_bytes);
    }
}

bool worker_create_runner(worker *w, device *dev, dtype activations, const glim_options *options, error *err)
{
    runner_free(w->runner);
    dispatcher_free(w->ops);
    w->runner = NULL;
    w->ops = dispatcher_create(dev, activations);
    if (options->kernels && !dispatcher_force(w->ops, options->kernels, err))
        return false;
    w->runner = runner_create(&w->config, w->weights, w->ops, communicators_view(w->links), w->limits, err);
    if (w->runner)
        worker_count_needs(w, options);
    return w->runner != NULL;
}

static void lower_count(int32_t *count, int64_t item_bytes, int32_t other_count, int64_t other_item_bytes)
{
    if (other_item_bytes > 0)
        *count = item_bytes > 0 ? MIN(*count, other_count) : other_count;
}

void worker_merge_plans(memory_plan *plan, memory_needs *needs, const memory_plan *other,
                        const memory_needs *other_needs)
{
    int64_t page = needs->page_bytes, other_page = other_needs->page_bytes;
    int64_t slot = needs->slot_bytes, other_slot = other_needs->slot_bytes;
    plan->n_slots = MIN(plan->n_slots, other->n_slots);
    plan->n_pages = MIN(plan->n_pages, other->n_pages);
    plan->max_length = MIN(plan->max_length, other->max_length);
    plan->has_prefix_caching &= other->has_prefix_caching;
    lower_count(&plan->n_host_pages, page, other->n_host_pages, other_page);
    lower_count(&plan->n_disk_pages, page, other->n_disk_pages, other_page);
    lower_count(&plan->n_snapshots, slot, other->n_snapshots, other_slot);
    lower_count(&plan->n_host_snapshots, slot, other->n_host_snapshots, other_slot);
    lower_count(&plan->n_disk_snapshots, slot, other->n_disk_snapshots, other_slot);
    needs->page_bytes = MAX(page, other_page);
    needs->slot_bytes = MAX(slot, other_slot);
    needs->n_offloaded = MAX(needs->n_offloaded, other_needs->n_offloaded);
}

int64_t host_free_bytes(void)
{
    device *cpu = device_open_spare_cpu();
    int64_t n_bytes = (int64_t)device_free_bytes(cpu);
    device_close(cpu);
    return n_bytes;
}

int64_t worker_free_bytes(device *dev)
{
    return device_describe(dev)->is_integrated ? host_free_bytes() : (int64_t)device_free_bytes(dev);
}

/* All of the host's GPUs, whether or not this process may use them. A container may see only some as devices.
 */
static int32_t count_host_gpus(void)
{
    static const char *const patterns[] = {"/proc/driver/nvidia/gpus/*", "/sys/bus/pci/drivers/amdgpu/*:*"};
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        glob_t found = {0};
        count += glob(patterns[i], GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
        globfree(&found);
    }
    return (int32_t)count;
}

static bool check_forced_experts(const worker *w, int32_t n_offloaded, error *err)
{
    if (n_offloaded > w->needs.n_experts)
        return fail(err, "host_experts is %d, but a layer has %d routed experts%s", n_offloaded,
                    w->needs.n_experts,
                    w->needs.n_experts < w->config.checkpoint.moe.n_experts ? " on this rank" : "");
    if (w->supply.device.is_integrated)
        return fail(err, "%s has no memory but the host's, so host_experts would gain nothing",
                    w->supply.device.name);
    return n_offloaded * w->needs.expert_bytes <= w->supply.offload_bytes ||
           fail(err, "%d experts of each layer take %.3f GB of host memory, and may take %.3f GB",
                n_offloaded, (double)(n_offloaded * w->needs.expert_bytes) / 1e9,
                (double)w->supply.offload_bytes / 1e9);
}

bool worker_place_experts(worker *w, const glim_options *options, int64_t host_bytes, error *err)
{
    int64_t spare = (int64_t)(HOST_UTILIZATION * (double)host_bytes) - MAX(options->host_cache_bytes, 0);
    spare /= MAX(w->site.n_on_host, 1);
    w->supply.host_bytes = host_bytes / MAX(w->site.n_on_host, 1);
    w->supply.host_share =
        (double)MAX(w->site.n_on_host, 1) / MAX(MAX(w->site.n_on_host, 1), count_host_gpus());
    w->supply.offload_bytes = MAX(options->offload_bytes ? MIN(spare, options->offload_bytes) : spare, 0);
    if (options->host_experts > 0 && !check_forced_experts(w, options->host_experts, err))
        return false;
    if (w->needs.expert_bytes == 0)
        return true; /* a pipeline stage may have only dense layers */
    /* Offloading changes the kernels, which may need more scratch memory, so this repeats until it is stable.
     */
    for (;;) {
        int32_t n_offloaded = options->host_experts > 0
                                  ? options->host_experts
                                  : plan_offloaded_experts(&w->needs, &w->supply, options->max_num_seqs > 0);
        if (n_offloaded <= w->weights->n_offloaded)
            return true;
        weights_offload_experts(w->weights, n_offloaded);
        w->limits.max_seqs = w->needs.n_slots;
        if (!worker_check_determinism(w, err) ||
            !worker_create_runner(w, dispatcher_device(w->ops), dispatcher_activations(w->ops), options, err))
            return false;
    }
}

/* Ranks on one device share its memory, and CPU ranks their host's. An integrated GPU's driver counts the
 * page cache as used, though the kernel gives it up on demand, so the host is asked instead. */
void worker_measure_supply(worker *w, device *dev, const glim_options *options)
{
    const device_info *info = device_describe(dev);
    double utilization =
        options->gpu_memory_utilization > 0 ? options->gpu_memory_utilization : DEFAULT_UTILIZATION;
    if (options->kv_cache_bytes > 0)
        utilization = 1;
    /* The plan counts the links' buffers, which exist already. */
    int64_t free_bytes = worker_free_bytes(dev) + w->link_bytes;
    w->supply = (memory_supply){
        .device = *info,
        .free_bytes = free_bytes / (info->kind == DEVICE_CPU ? MAX(w->site.n_on_host, 1) : 1),
        .utilization = utilization / MAX(w->site.n_on_device, 1),
    };
}
