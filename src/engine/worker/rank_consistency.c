#include "engine/worker/rank_consistency.h"

#include "base/log.h"
#include "cluster/fingerprint.h"
#include "model/loader/stages.h"
#include "state/kv_pack.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

PRINTF_LIKE(4, 5)
static bool compare(const worker *w, error *err, const char *what, const char *format, ...)
{
    char text[512];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    return cluster_require_same(w->site.ranks, what, text, err);
}

/* Each rank has chosen its own layers, so this checks that the choices fit together, and logs them. */
static bool check_stages(const worker *w, error *err)
{
    const parallel_config *p = &w->config.parallel;
    index_range all[MAX_RANKS];
    if (p->pp_size == 1)
        return true;
    if (!cluster_all_gather(w->site.ranks, &p->layers, sizeof *all, all, err))
        return false;
    for (int32_t rank = 0; rank < cluster_size(w->site.ranks); rank++) {
        int32_t stage = rank / p->tp_size % p->pp_size, model_rank = stage * p->tp_size;
        if (all[rank].first != (stage > 0 ? all[model_rank - 1].end : 0) ||
            all[rank].end != all[model_rank].end)
            return fail(
                err,
                "the ranks differ in how they divide the layers: rank %d has layers %d to %d; the hosts "
                "need the same checkpoint, and the same " LAYER_PARTITION_VARIABLE " if it is set",
                rank, all[rank].first, all[rank].end - 1);
        if (rank == model_rank)
            log_info("stage %d has layers %d to %d", stage, all[rank].first, all[rank].end - 1);
    }
    return true;
}

/* Tensor-parallel ranks repeat some computations, such as routing and sampling, and must get the same bits.
 * Their devices and kernels must therefore be alike. */
bool rank_check_settings(const worker *w, const device_info *info, const glim_options *options, error *err)
{
    const model_config *c = &w->config;
    const runner_limits *limits = &w->limits;
    bool has_vision = c->parallel.pp_size > 1 ? config_runs_vision(c) : w->weights->has_vision;
    return compare(w, err, "the model's config", "%s", fingerprint_to_text(&w->config_identity).text) &&
           compare(w, err, "their layout", "-tp %d -pp %d -dp %d%s%s", c->parallel.tp_size,
                   c->parallel.pp_size, c->parallel.dp_size,
                   c->parallel.expert_parallel ? " --enable-expert-parallel" : "",
                   w->site.may_use_one_shot ? "" : " without the one-shot all-reduce") &&
           compare(w, err, "--decode-context-parallel-size", "%d", config_kv_shard(c).size) &&
           compare(w, err, "--tp-overlap-threshold", "%d", w->site.overlap_threshold) &&
           compare(w, err, "their devices", "%s (%d cores)", info->name,
                   info->kind == DEVICE_CPU ? 0 : info->n_sms) &&
           compare(w, err, "--dtype", "%s", options->dtype == GLIM_DTYPE_FLOAT32 ? "float32" : "bfloat16") &&
           compare(w, err, "--kv-cache-dtype", "%s",
                   c->options.cache == CACHE_FP8    ? "fp8"
                   : c->options.cache == CACHE_BF16 ? "bfloat16"
                                                    : "auto") &&
           compare(w, err, "--quantization", "%s", c->options.quantises_to_fp8 ? "fp8" : "auto") &&
           compare(w, err, "--kernels", "%s", options->kernels ? options->kernels : "none") &&
           compare(w, err, "--speculative-config", "%d drafts by drafter %d, %d by prompt lookup",
                   c->options.max_drafts, c->options.drafter, c->options.lookup.max_drafts) &&
           compare(w, err, "--kv-transfer-config", "giving %d, taking %d", w->handovers.is_producer,
                   w->handovers.is_consumer) &&
           compare(w, err, "their limits", "%d tokens and %d sequences a step, and a context of %d",
                   limits->max_tokens, limits->max_seqs, limits->max_length) &&
           compare(w, err, "the vision encoder", "%s", has_vision ? "one" : "none") &&
           compare(w, err, "their formats", "heads split %d%d%d, widths split %d%d%d%d",
                   c->parallel.is_split[SPLIT_KDA], c->parallel.is_split[SPLIT_MLA],
                   c->parallel.is_split[SPLIT_GQA], c->parallel.is_split[SPLIT_DENSE],
                   c->parallel.is_split[SPLIT_SHARED], c->parallel.is_split[SPLIT_ROUTED],
                   c->parallel.is_split[SPLIT_LM_HEAD]) &&
           check_stages(w, err);
}

typedef struct {
    memory_plan plan;
    memory_needs needs;
    int32_t max_graph_tokens;
} rank_limits;

bool rank_settle_limits(worker *w, int32_t *max_graph_tokens, error *err)
{
    int32_t n_ranks = cluster_size(w->site.ranks);
    memory_plan *plan = &w->plan;
    rank_limits own = {*plan, w->needs, *max_graph_tokens}, *all = xcalloc((size_t)n_ranks, sizeof *all);
    w->largest_needs = w->needs;
    bool ok = cluster_all_gather(w->site.ranks, &own, sizeof own, all, err);
    for (const rank_limits *other = all; ok && other < all + n_ranks; other++) {
        worker_merge_plans(plan, &w->largest_needs, &other->plan, &other->needs);
        *max_graph_tokens = MIN(*max_graph_tokens, other->max_graph_tokens);
    }
    free(all);
    if (own.plan.n_disk_pages > 0 && plan->n_disk_pages == 0)
        log_warning("the disk cache is off, since another rank has none; give every host the same "
                    "--kv-transfer-config");
    return ok;
}

/* A host's ranks read the same files, so only its first rank hashes them. */
bool rank_check_weights(worker *w, error *err)
{
    cluster *ranks = w->site.ranks;
    int32_t n_ranks = cluster_size(ranks), n_on_host = MAX(w->site.n_on_host, 1);
    if (n_ranks <= n_on_host && !w->kv_connector && w->plan.n_disk_pages == 0)
        return true;
    block_hash own = {0}, all[MAX_RANKS];
    if ((cluster_rank(ranks) % n_on_host == 0 &&
         !fingerprint_of_model(&own, &w->config_identity, w->weights, err)) ||
        !cluster_all_gather(ranks, &own, sizeof own, all, err))
        return false;
    w->fingerprint = all[cluster_rank(ranks) / n_on_host * n_on_host];
    return compare(w, err, "their weights", "%s", fingerprint_to_text(&w->fingerprint).text);
}

/* What both ends of a KV transfer must share. It covers every layer, so it does not depend on the stages. */
static block_hash identify_state(const worker *w)
{
    model_config whole = w->config;
    whole.parallel.layers = (index_range){0};
    state_layout *layout = model_state_layout(&whole, runner_state(w->runner)->layout->type);
    buffer described = {0};
    buffer_append(&described, &w->fingerprint, sizeof w->fingerprint);
    state_layout_describe(layout, &described);
    block_hash identity = block_hash_of_salt(buffer_span(&described));
    buffer_free(&described);
    free(layout);
    return identity;
}

bool rank_start_kv_connector(worker *w, error *err)
{
    if (!w->kv_connector)
        return true;
    socket_address own = kv_connector_address(w->kv_connector);
    block_hash model = identify_state(w);
    return kv_connector_start(w->kv_connector, runner_state(w->runner), &model, err) &&
           cluster_all_gather(w->site.ranks, &own, sizeof own, w->kv_addresses, err);
}
