#include "model/loader/stages.h"

#include "model/loader/sharding.h"
#include "model/model.h"

#include <stdlib.h>

/* The balance counts the state of one full-length context and of so many running sequences. */
enum { COUNTED_SLOTS = 16 };

bool stage_can_start_at(const model_config *config, int32_t layer)
{
    for (; layer < config->checkpoint.n_layers; layer++)
        if (config_layer(config, layer).mixer == MIXER_MLA)
            return config_layer(config, layer).has_indexer;
    return true;
}

/* ---- What each layer takes ---- */

static bool would_hold(const model_tensor *t, model_config *trial, int32_t only_layer)
{
    trial->parallel.layers = (index_range){only_layer, only_layer + 1};
    return shard_has_tensor(t, trial);
}

static void count_weights(stage_costs *costs, model_config trial, const tensor_list *list,
                          const size_t *tensor_bytes)
{
    const parallel_config *p = &trial.parallel;
    int32_t n_layers = trial.checkpoint.n_layers;
    for (size_t i = 0; i < list->count; i++) {
        const model_tensor *t = &list->items[i];
        int64_t n_bytes = (int64_t)tensor_bytes[i] / (t->split == SPLIT_NONE ? 1 : MAX(p->tp_size, 1));
        if (t->split == SPLIT_ROUTED && p->expert_parallel)
            n_bytes /= MAX(p->dp_size, 1);
        if (!t->is_vision && t->layer >= 0 && t->layer < n_layers && would_hold(t, &trial, t->layer)) {
            costs->of_layer[t->layer] += n_bytes;
            continue;
        }
        costs->of_first_stage += would_hold(t, &trial, 0) ? n_bytes : 0;
        costs->of_last_stage += would_hold(t, &trial, n_layers - 1) ? n_bytes : 0;
    }
}

static void count_state(stage_costs *costs, const model_config *config, dtype activations)
{
    model_config unsharded = *config;
    unsharded.parallel.dcp_size = 1; /* it has not been checked yet */
    state_layout *layout = model_state_layout(&unsharded, activations);
    int64_t n_pages =
        CEIL_DIV(config->checkpoint.max_positions, PAGE_TOKENS) / MAX(config->parallel.dcp_size, 1);
    for (int32_t layer = 0; layer < layout->n_layers; layer++) {
        int64_t *cost = layer < config->checkpoint.n_layers ? &costs->of_layer[layer] : &costs->of_last_stage;
        for (int kind = 0; kind < N_STATE_KINDS; kind++) {
            const state_component *c = &layout->components[layer][kind];
            *cost += c->bytes * (c->is_paged ? n_pages : COUNTED_SLOTS);
        }
    }
    free(layout);
}

/* ---- Choosing the cuts ---- */

static bool check_stage_count(const model_config *config, error *err)
{
    int32_t max_stages = 1;
    for (int32_t layer = 1; layer < config->checkpoint.n_layers; layer++)
        max_stages += stage_can_start_at(config, layer);
    return config->parallel.pp_size <= max_stages ||
           fail(err,
                "--pipeline-parallel-size may be at most %d for this model, since each stage needs a layer%s",
                max_stages,
                max_stages < config->checkpoint.n_layers ? ", and layers that share an indexer stay together"
                                                         : "");
}

/* The best way for some number of stages to run the layers before some cut. */
typedef struct {
    int64_t largest;    /* of those stages; INT64_MAX if there is no way */
    int32_t last_start; /* the first layer of the last of them */
} partial_division;

bool stages_balance(int32_t *ends, const model_config *config, const stage_costs *costs, error *err)
{
    int32_t n_layers = config->checkpoint.n_layers, n_stages = config->parallel.pp_size;
    if (!check_stage_count(config, err))
        return false;
    partial_division(*best)[MAX_LAYERS + 1] = xcalloc((size_t)n_stages + 1, sizeof *best);
    for (int32_t end = 1; end <= n_layers; end++)
        best[0][end].largest = INT64_MAX;
    for (int32_t count = 1; count <= n_stages; count++)
        for (int32_t end = 0; end <= n_layers; end++) {
            partial_division *choice = &best[count][end];
            choice->largest = INT64_MAX;
            if (!stage_can_start_at(config, end))
                continue;
            int64_t n_bytes =
                (count == 1 ? costs->of_first_stage : 0) + (count == n_stages ? costs->of_last_stage : 0);
            for (int32_t start = end - 1; start >= 0; start--) {
                n_bytes += costs->of_layer[start];
                int64_t largest = MAX(best[count - 1][start].largest, n_bytes);
                if (largest < choice->largest)
                    *choice = (partial_division){.largest = largest, .last_start = start};
            }
        }
    for (int32_t count = n_stages, end = n_layers; count > 0; end = best[count--][end].last_start)
        ends[count - 1] = end;
    free(best);
    return true;
}

static bool read_partition(int32_t *ends, const model_config *config, const char *text, error *err)
{
    int32_t n_layers = config->checkpoint.n_layers, n_stages = config->parallel.pp_size;
    const char *rest = text;
    for (int32_t stage = 0, start = 0; stage < n_stages; start = ends[stage++]) {
        bool is_last = stage == n_stages - 1;
        char *end = NULL;
        long count = strtol(rest, &end, 10);
        if (count < 1 || count > n_layers - start || *end != (is_last ? '\0' : ',') ||
            (is_last && start + count < n_layers))
            return fail(err,
                        LAYER_PARTITION_VARIABLE
                        " is \"%s\", but must list %d numbers of layers that add up to %d",
                        text, n_stages, n_layers);
        if (!stage_can_start_at(config, start))
            return fail(err,
                        LAYER_PARTITION_VARIABLE
                        " starts a stage at layer %d, which would part layers that share an indexer",
                        start);
        ends[stage] = start + (int32_t)count;
        rest = end + 1;
    }
    return true;
}

bool stages_choose(model_config *config, const tensor_list *list, const size_t *tensor_bytes,
                   size_t draft_model_bytes, dtype activations, error *err)
{
    stage_costs costs = {.of_last_stage = (int64_t)draft_model_bytes};
    int32_t ends[MAX_LAYERS], stage = config->parallel.pp_rank;
    const char *partition = getenv(LAYER_PARTITION_VARIABLE);
    config->parallel.layers = (index_range){0};
    count_weights(&costs, *config, list, tensor_bytes);
    count_state(&costs, config, activations);
    if (!stages_balance(ends, config, &costs, err) ||
        (partition && *partition && !read_partition(ends, config, partition, err)))
        return false;
    config->parallel.layers = (index_range){stage > 0 ? ends[stage - 1] : 0, ends[stage]};
    return true;
}
