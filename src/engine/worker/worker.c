/* The order of start-up, and shutting down. */
#include "engine/worker/worker.h"

#include "base/log.h"
#include "cluster/fingerprint.h"
#include "cluster/kv_transfer/kv_transport_pool.h"
#include "engine/worker/rank_consistency.h"
#include "engine/worker/worker_internal.h"
#include "weights/checkpoint.h"
#include "weights/gguf/text.h"

static bool open_tokenizer(worker *w, const glim_options *options, error *err)
{
    if (options->skip_tokenizer || cluster_rank(w->site.ranks) != LEADER)
        return true;
    const char *source = options->tokenizer ? options->tokenizer : options->model;
    if (checkpoint_is_gguf(source)) {
        json_object *file = gguf_read_tokenizer(source, err);
        w->tokenizer = file ? tokenizer_read(file, err) : NULL;
        json_object_put(file);
        return w->tokenizer || (file && error_prefix(err, "%s", source));
    }
    buffer path = {0};
    buffer_printf(&path, "%s/tokenizer.json", source);
    w->tokenizer = tokenizer_open(path.data, err);
    buffer_free(&path);
    return w->tokenizer != NULL;
}

static const char *dtype_name(dtype type)
{
    return type == DTYPE_F32 ? "float32" : "bfloat16";
}

const char *worker_cache_type(const worker *w)
{
    const state_layout *layout = runner_state(w->runner)->layout;
    return layout->cache == CACHE_FP8 ? "fp8_e4m3"
                                      : dtype_name(layout->cache == CACHE_BF16 ? DTYPE_BF16 : layout->type);
}

static bool read_model(worker *w, const device_info *info, const glim_options *options, error *err)
{
    model_config *config = &w->config;
    if (!worker_read_config(config, options, err))
        return false;
    log_info("%s with %d layers, in %s on %s", config->checkpoint.architecture->name,
             config->checkpoint.n_layers, dtype_name(worker_activations(options)), info->name);
    w->config_identity = config_fingerprint(config);
    config->options.rounds_to_bf16 = info->kind != DEVICE_CPU;
    config->parallel = w->site.place;
    const char *files = options->load_format == GLIM_LOAD_DUMMY ? NULL : options->model;
    w->weights = weights_describe(config, files, worker_activations(options), err);
    if (!w->weights)
        return false;
    *config = *weights_config(w->weights);
    w->limits = worker_settle_limits(options, config, info->kind);
    return worker_check_determinism(w, err);
}

bool worker_describe(worker *w, device *dev, const glim_options *options, const deployment *where, error *err)
{
    w->site = where->site;
    w->handovers = where->handovers;
    worker_measure_supply(w, dev, options);
    if (device_describe(dev)->kind != DEVICE_CPU)
        w->link_bytes = communicators_estimate_bytes(&w->site.place) +
                        (w->handovers.is_producer + w->handovers.is_consumer) * kv_transport_pool_gpu_bytes();
    return read_model(w, device_describe(dev), options, err) &&
           worker_create_runner(w, dev, worker_activations(options), options, err);
}

static bool open_communicators(worker *w, device *dev, const glim_options *options, error *err)
{
    const parallel_config *place = &w->config.parallel;
    if (cluster_size(w->site.ranks) == 1)
        return true;
    log_info("%d ranks: -tp %d -dcp %d -pp %d -dp %d%s; the sizes below are for each rank%s",
             cluster_size(w->site.ranks), place->tp_size, config_kv_shard(&w->config).size, place->pp_size,
             place->dp_size, place->expert_parallel ? ", with expert parallelism" : "",
             place->pp_size > 1 ? " of the first stage" : "");
    return rank_check_settings(w, device_describe(dev), options, err) &&
           (w->links = communicators_open(&w->site, dev, &w->config, worker_activations(options), err));
}

static bool open_kv_connector(worker *w, device *dev, error *err)
{
    handover_options *o = &w->handovers;
    if (!o->is_producer && !o->is_consumer)
        return true;
    w->kv_connector =
        kv_connector_open(o, &w->site, device_describe(dev)->kind, runner_state(w->runner)->layout,
                          pages_for(w->limits.max_length), err);
    if (w->kv_connector && o->is_producer)
        log_info("other servers fetch state from %s port %d", kv_connector_address(w->kv_connector).host,
                 kv_connector_address(w->kv_connector).port);
    if (o->allowed.count == 0)
        o->allowed = peer_allowlist_default(o->address.host);
    return w->kv_connector != NULL;
}

/* NCCL and UCX allocate for themselves, so what they take is measured. Ranks that share a GPU see each
 * other's. */
static bool open_links_and_runner(worker *w, device *dev, const glim_options *options, error *err)
{
    int64_t free_before = worker_free_bytes(dev);
    if (!open_communicators(w, dev, options, err) ||
        !worker_create_runner(w, dev, worker_activations(options), options, err) ||
        !open_kv_connector(w, dev, err))
        return false;
    if (device_describe(dev)->kind != DEVICE_CPU && (w->links || w->kv_connector)) {
        w->link_bytes = MAX(free_before - worker_free_bytes(dev), 0) / MAX(w->site.n_on_device, 1);
        worker_count_needs(w, options);
    }
    return true;
}

static void fill_model_info(worker *w, const device_info *info)
{
    const model_config *config = &w->config;
    w->model_info = (glim_model){
        .architecture = config->checkpoint.architecture->name,
        .device_name = info->name,
        .vocab_size = config->checkpoint.vocab_size,
        .selection_limit = config->checkpoint.indexer.top_k,
        .max_model_len = w->plan.max_length,
        .max_num_seqs = w->plan.n_slots,
        .max_num_batched_tokens = w->limits.max_tokens,
        .num_speculative_tokens = config_max_verified_drafts(config),
        .max_model_drafts = config->options.max_drafts,
        .has_prompt_lookup = config->options.lookup.max_drafts > 0,
        .host_experts = w->largest_needs.n_offloaded,
        .tensor_parallel_size = config->parallel.tp_size,
        .pipeline_parallel_size = MAX(config->parallel.pp_size, 1),
        .data_parallel_size = config->parallel.dp_size,
        .has_expert_parallelism = config->parallel.expert_parallel,
        .gives_state = w->handovers.is_producer,
        .takes_state = w->handovers.is_consumer,
        .has_prefix_caching = w->plan.has_prefix_caching,
        .is_deterministic = w->config.options.is_deterministic,
        .is_on_gpu = info->kind != DEVICE_CPU,
        .sampling = {config->checkpoint.generation.temperature, config->checkpoint.generation.top_p,
                     config->checkpoint.generation.top_k},
        .tokenizer = w->tokenizer,
        .picture_token_id = w->weights->has_vision ? config->checkpoint.vision.token_id : GLIM_NO_TOKEN,
    };
}

static bool load(worker *w, device *dev, const glim_options *options, error *err)
{
    const device_info *info = device_describe(dev);
    if (!read_model(w, info, options, err) || !open_links_and_runner(w, dev, options, err))
        return false;
    worker_measure_supply(w, dev, options);
    if (!worker_place_experts(w, options, host_free_bytes(), err) ||
        !plan_memory(&w->plan, &w->needs, &w->supply, err))
        return false;
    int32_t max_graph_tokens =
        info->kind == DEVICE_CPU || options->enforce_eager ? 0 : runner_max_graph_tokens(w->runner);
    if (!rank_settle_limits(w, &max_graph_tokens, err))
        return false;
    dispatcher_log_plan(w->ops);
    plan_log(&w->plan, &w->needs, worker_cache_type(w));
    return open_tokenizer(w, options, err) && rank_check_weights(w, err) &&
           worker_open_disk_cache(w, options, err) && weights_load(w->weights, w->ops, err) &&
           runner_allocate(w->runner, &w->plan, err) && worker_start_offloader(w, err) &&
           rank_start_kv_connector(w, err) &&
           (max_graph_tokens == 0 || runner_capture_graphs(w->runner, max_graph_tokens, err));
}

bool worker_load(worker *w, device *dev, const glim_options *options, const deployment *where, error *err)
{
    w->site = where->site;
    w->handovers = where->handovers;
    w->owns_cluster = !w->site.ranks;
    if (w->owns_cluster)
        w->site.ranks = cluster_create(LEADER, 1, NULL);
    if (!load(w, dev, options, err))
        cluster_fail(w->site.ranks, err->message);
    else
        fill_model_info(w, device_describe(dev));
    return cluster_is_healthy(w->site.ranks, err);
}

void worker_unload(worker *w)
{
    kv_connector_close(w->kv_connector);
    kv_offloader_close(w->offloader);
    disk_cache_close(w->disk);
    runner_free(w->runner);
    communicators_close(w->links);
    weights_free(w->weights);
    dispatcher_free(w->ops);
    tokenizer_close(w->tokenizer);
    if (w->owns_cluster)
        cluster_close(w->site.ranks);
}
