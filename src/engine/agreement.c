#include "engine/agreement.h"

#include "cluster/identity.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

PRINTF_LIKE(4, 5)
static bool compare(const loaded_model *model, error *err, const char *what, const char *format, ...)
{
    char text[512];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    return cluster_compare(model->site.ranks, what, text, err);
}

/* What a group's ranks all compute must come out the same to the bit, so their devices and kernels must be
 * alike. */
bool agree_on_settings(const loaded_model *model, const device_info *info, const glim_options *options,
                       error *err)
{
    const model_config *c = &model->config;
    const runner_limits *limits = &model->limits;
    return compare(model, err, "the model's config", "%s", identity_spell(&model->config_identity).text) &&
           compare(model, err, "their layout", "-tp %d -dp %d%s%s", c->rank.group_size, c->rank.n_groups,
                   c->rank.spreads_experts ? " --enable-expert-parallel" : "",
                   model->site.may_use_one_shot ? "" : " without the one-shot all-reduce") &&
           compare(model, err, "their devices", "%s (%d cores)", info->name,
                   info->kind == DEVICE_CPU ? 0 : info->n_cores) &&
           compare(model, err, "--dtype", "%s",
                   options->dtype == GLIM_DTYPE_FLOAT32 ? "float32" : "bfloat16") &&
           compare(model, err, "--kv-cache-dtype", "%s",
                   c->cache == CACHE_FP8    ? "fp8"
                   : c->cache == CACHE_BF16 ? "bfloat16"
                                            : "auto") &&
           compare(model, err, "--quantization", "%s", c->quantises_to_fp8 ? "fp8" : "auto") &&
           compare(model, err, "--kernels", "%s", options->kernels ? options->kernels : "none") &&
           compare(model, err, "--speculative-config", "%d drafts", c->max_drafts) &&
           compare(model, err, "--kv-transfer-config", "giving %d, taking %d", model->handovers.gives,
                   model->handovers.takes) &&
           compare(model, err, "their limits", "%d tokens and %d sequences a step, and a context of %d",
                   limits->max_rows, limits->max_seqs, limits->max_length) &&
           compare(model, err, "the vision tower", "%s", model->weights->has_tower ? "one" : "none") &&
           compare(model, err, "their formats", "heads split %d%d%d, widths split %d%d%d%d",
                   c->is_split[SPLIT_KDA], c->is_split[SPLIT_MLA], c->is_split[SPLIT_GQA],
                   c->is_split[SPLIT_DENSE], c->is_split[SPLIT_SHARED], c->is_split[SPLIT_ROUTED],
                   c->is_split[SPLIT_HEAD]);
}

typedef struct {
    memory_plan plan;
    int32_t most_captured_rows;
} rank_limits;

bool agree_on_limits(loaded_model *model, int32_t *most_captured_rows, error *err)
{
    int32_t n_ranks = cluster_size(model->site.ranks);
    memory_plan *plan = &model->plan;
    rank_limits own = {*plan, *most_captured_rows}, *all = xcalloc((size_t)n_ranks, sizeof *all);
    bool ok = cluster_share(model->site.ranks, &own, sizeof own, all, err);
    for (const rank_limits *other = all; ok && other < all + n_ranks; other++) {
        plan->n_slots = MIN(plan->n_slots, other->plan.n_slots);
        plan->n_pages = MIN(plan->n_pages, other->plan.n_pages);
        plan->max_length = MIN(plan->max_length, other->plan.max_length);
        plan->has_prefix_caching &= other->plan.has_prefix_caching;
        plan->n_snapshots = MIN(plan->n_snapshots, other->plan.n_snapshots);
        plan->n_host_pages = MIN(plan->n_host_pages, other->plan.n_host_pages);
        plan->n_host_snapshots = MIN(plan->n_host_snapshots, other->plan.n_host_snapshots);
        *most_captured_rows = MIN(*most_captured_rows, other->most_captured_rows);
    }
    free(all);
    return ok;
}

bool agree_on_weights(loaded_model *model, error *err)
{
    if (cluster_size(model->site.ranks) == 1 && !model->courier)
        return true;
    prefix_key identity;
    if (!identity_of_model(&identity, &model->config_identity, model->weights, err) ||
        !compare(model, err, "their weights", "%s", identity_spell(&identity).text))
        return false;
    if (!model->courier)
        return true;
    socket_address own = courier_address(model->courier);
    return courier_start(model->courier, runner_state(model->runner), &identity, err) &&
           cluster_share(model->site.ranks, &own, sizeof own, model->courier_addresses, err);
}
