#include "engine/loaded_model.h"

#include "base/log.h"
#include "cluster/identity.h"
#include "engine/agreement.h"
#include "weights/checkpoint.h"
#include "weights/gguf/text.h"

/* Beyond any device's memory, and low enough that planning a step to find that out is quick. */
enum { MAX_STEP_ROWS = 1 << 19 };
_Static_assert(MAX_STEP_ROWS - 1 <= INT32_MAX / MAX_SEQUENCE_BIASES, "every slot's biases can be numbered");

_Static_assert((int)GLIM_MAX_DRAFTS == MAX_DRAFTS, "a step has a phase for each draft");

static const double DEFAULT_UTILIZATION = 0.9;
/* A GPU needs large steps to be busy. A CPU gains nothing from them, and would keep streams waiting. */
static const runner_limits GPU_DEFAULTS = {.max_rows = 8192, .max_seqs = 256};
static const runner_limits CPU_DEFAULTS = {.max_rows = 1024, .max_seqs = 32};

static bool check_options(const glim_options *options, error *err)
{
    if (!options->model == !options->config_json)
        return fail(err, "give either a model's folder or the text of its config");
    if (options->config_json && !(options->load_format == GLIM_LOAD_DUMMY && options->skip_tokenizer))
        return fail(err, "a config alone needs dummy weights and no tokenizer");
    if (options->max_model_len < 0 || options->max_num_seqs < 0 || options->max_num_batched_tokens < 0 ||
        options->num_pages < 0 || options->host_cache_bytes < 0 || options->host_experts < 0)
        return fail(err, "no limit on tokens, sequences, pages, experts or bytes may be negative");
    if (options->host_cache_bytes > 0 && options->disable_prefix_caching)
        return fail(err, "a cache in host memory needs prefix caching");
    if (options->max_num_seqs > MAX_STEP_ROWS || options->max_num_batched_tokens > MAX_STEP_ROWS)
        return fail(err, "max_num_seqs and max_num_batched_tokens may be at most %d", MAX_STEP_ROWS);
    if (!(options->gpu_memory_utilization >= 0 && options->gpu_memory_utilization <= 1))
        return fail(err, "gpu_memory_utilization must be from 0 to 1, not %g",
                    options->gpu_memory_utilization);
    return true;
}

static cache_format cache_format_for(const glim_options *options)
{
    if (options->cache_dtype == GLIM_CACHE_FP8)
        return CACHE_FP8;
    bool is_narrower = options->cache_dtype == GLIM_CACHE_BFLOAT16 && options->dtype == GLIM_DTYPE_FLOAT32;
    return is_narrower ? CACHE_BF16 : CACHE_AS_ACTIVATIONS;
}

static bool read_config(model_config *config, const glim_options *options, error *err)
{
    if (options->model ? !config_read(config, options->model, err)
                       : !config_parse(config, span_of(options->config_json), err))
        return false;
    if (options->max_model_len > config->max_positions)
        return fail(err, "max_model_len is %d, but the model has only %d positions", options->max_model_len,
                    config->max_positions);
    config->runs_tower &= !options->language_model_only;
    config->quantises_to_fp8 = options->quantization == GLIM_QUANTIZE_FP8;
    config->cache = cache_format_for(options);
    if (config->cache == CACHE_FP8 && config_is_dense(config))
        return fail(err, "kv_cache_dtype is fp8, but %s has no FP8 cache",
                    architecture_name(config->architecture));
    if (config->cache == CACHE_BF16 && config_is_dense(config))
        return fail(err, "kv_cache_dtype is bfloat16, but the cache of %s has the activations' type",
                    architecture_name(config->architecture));
    config->misses = options->missed_experts == GLIM_MISSES_CPU   ? MISSES_ON_CPU
                     : options->missed_experts == GLIM_MISSES_GPU ? MISSES_ON_DEVICE
                                                                  : MISSES_AS_MEASURED;
    config->max_drafts = options->num_speculative_tokens;
    if (config->max_drafts < 0 || config->max_drafts > GLIM_MAX_DRAFTS)
        return fail(err, "num_speculative_tokens must be from 0 to %d, not %d", GLIM_MAX_DRAFTS,
                    config->max_drafts);
    if (config->max_drafts > 0 && config_is_dense(config))
        return fail(err, "speculative decoding needs an MTP layer, and %s has none",
                    architecture_name(config->architecture));
    return true;
}

static bool open_tokenizer(loaded_model *model, const glim_options *options, error *err)
{
    if (options->skip_tokenizer || cluster_rank(model->site.ranks) != LEADER)
        return true;
    if (checkpoint_is_gguf(options->model)) {
        json_object *file = gguf_read_tokenizer(options->model, err);
        model->tokenizer = file ? tokenizer_read(file, err) : NULL;
        json_object_put(file);
        return model->tokenizer || (file && error_prefix(err, "%s", options->model));
    }
    buffer path = {0};
    buffer_printf(&path, "%s/tokenizer.json", options->model);
    model->tokenizer = tokenizer_open(path.data, err);
    buffer_free(&path);
    return model->tokenizer != NULL;
}

static runner_limits settle_limits(const glim_options *options, const model_config *config, device_kind kind)
{
    runner_limits limits = kind == DEVICE_CPU ? CPU_DEFAULTS : GPU_DEFAULTS;
    limits.is_deterministic = options->deterministic;
    limits.max_length = options->max_model_len > 0 ? options->max_model_len : config->max_positions;
    if (options->max_num_seqs > 0)
        limits.max_seqs = options->max_num_seqs;
    limits.max_rows = options->max_num_batched_tokens > 0 ? options->max_num_batched_tokens
                                                          : MAX(limits.max_rows, limits.max_seqs);
    if (limits.max_seqs > limits.max_rows) {
        log_warning("max_num_seqs is lowered from %d to %d, since each sequence needs a token in every step",
                    limits.max_seqs, limits.max_rows);
        limits.max_seqs = limits.max_rows;
    }
    return limits;
}

static const char *dtype_name(dtype type)
{
    return type == DTYPE_F32 ? "float32" : "bfloat16";
}

static void count_needs(loaded_model *model, const glim_options *options)
{
    const state_layout *layout = runner_state(model->runner)->layout;
    model->needs = (memory_needs){
        .weight_bytes = (int64_t)model->weights->device_bytes,
        .working_bytes = (int64_t)runner_working_bytes(model->runner),
        .page_bytes = layout->page_bytes,
        .slot_bytes = layout->slot_bytes,
        .round_bytes = (int64_t)runner_round_bytes(model->runner),
        .max_positions = model->config.max_positions,
        .n_slots = model->limits.max_seqs,
        .max_length = options->max_model_len,
        .n_pages = options->num_pages,
        .wants_prefix_caching = !options->disable_prefix_caching,
        .host_tier_bytes = options->host_cache_bytes / MAX(model->site.n_on_host, 1),
        .n_experts = model->weights->n_resident + model->weights->n_absent,
        .n_absent = model->weights->n_absent,
    };
    for (int32_t layer = 0; layer < config_count_layers(&model->config); layer++) {
        int64_t n_bytes = (int64_t)expert_bytes(&model->weights->layers[layer].moe);
        model->needs.expert_bytes += n_bytes;
        model->needs.staged_bytes = MAX(model->needs.staged_bytes, n_bytes);
    }
}

/* Chooses kernels for the weights as they are placed now, in place of any earlier choice. */
static bool plan_steps(loaded_model *model, device *dev, dtype activations, const glim_options *options,
                       error *err)
{
    runner_free(model->runner);
    dispatcher_free(model->ops);
    model->runner = NULL;
    model->ops = dispatcher_create(dev, activations);
    if (options->kernels && !dispatcher_force(model->ops, options->kernels, err))
        return false;
    model->runner = runner_create(&model->config, model->weights, model->ops, links_view(model->links),
                                  model->limits, err);
    if (model->runner)
        count_needs(model, options);
    return model->runner != NULL;
}

int64_t host_free_bytes(void)
{
    device *cpu = device_open_spare_cpu();
    int64_t n_bytes = (int64_t)device_free_bytes(cpu);
    device_close(cpu);
    return n_bytes;
}

static bool check_forced_experts(const loaded_model *model, int32_t n_absent, error *err)
{
    if (n_absent > model->needs.n_experts)
        return fail(err, "host_experts is %d, but a layer has %d routed experts", n_absent,
                    model->needs.n_experts);
    if (model->supply.device.is_integrated)
        return fail(err, "%s has no memory but the host's, so host_experts would gain nothing",
                    model->supply.device.name);
    return n_absent * model->needs.expert_bytes <= model->supply.offload_bytes ||
           fail(err, "%d experts of each layer take %.3f GB of host memory, and may take %.3f GB", n_absent,
                (double)(n_absent * model->needs.expert_bytes) / 1e9,
                (double)model->supply.offload_bytes / 1e9);
}

static bool check_determinism(const loaded_model *model, error *err)
{
    if (!model->limits.is_deterministic)
        return true;
    if (model->site.place.group_size > 1 || model->site.place.n_groups > 1)
        return fail(
            err,
            "deterministic mode needs one rank, since the order of a sum over ranks depends on its size");
    if (model->handovers.gives || model->handovers.takes)
        return fail(err,
                    "deterministic mode allows no handovers, since a lost one is computed in other pieces");
    if (model->weights->n_absent > 0)
        return fail(err, "deterministic mode needs all experts on the device, since those in host memory run "
                         "wherever the traffic has put them");
    return model->limits.max_rows >= PIECE_ALIGNMENT ||
           fail(err, "deterministic mode needs max_num_batched_tokens of at least %d", PIECE_ALIGNMENT);
}

bool model_place_experts(loaded_model *model, const glim_options *options, int64_t host_bytes, error *err)
{
    int64_t spare = (int64_t)(HOST_UTILIZATION * (double)host_bytes) - options->host_cache_bytes;
    spare /= MAX(model->site.n_on_host, 1);
    model->supply.offload_bytes = MAX(options->offload_bytes ? MIN(spare, options->offload_bytes) : spare, 0);
    if (options->host_experts > 0 && !check_forced_experts(model, options->host_experts, err))
        return false;
    /* Other experts may mean other kernels and more scratch, so it goes on until nothing changes. */
    for (;;) {
        int32_t n_absent = options->host_experts > 0 ? options->host_experts
                                                     : plan_absent_experts(&model->needs, &model->supply,
                                                                           options->max_num_seqs > 0);
        if (n_absent <= model->weights->n_absent)
            return true;
        weights_leave_absent(model->weights, n_absent);
        model->limits.max_seqs = model->needs.n_slots;
        if (!check_determinism(model, err) || !plan_steps(model, dispatcher_device(model->ops),
                                                          dispatcher_activations(model->ops), options, err))
            return false;
    }
}

const char *model_cache_type(const loaded_model *model)
{
    const state_layout *layout = runner_state(model->runner)->layout;
    return layout->cache == CACHE_FP8 ? "fp8_e4m3"
                                      : dtype_name(layout->cache == CACHE_BF16 ? DTYPE_BF16 : layout->type);
}

static dtype activations_of(const glim_options *options)
{
    return options->dtype == GLIM_DTYPE_FLOAT32 ? DTYPE_F32 : DTYPE_BF16;
}

static bool read_model(loaded_model *model, const device_info *info, const glim_options *options, error *err)
{
    model_config *config = &model->config;
    if (!check_options(options, err) || !read_config(config, options, err))
        return false;
    log_info("%s with %d layers, in %s on %s", architecture_name(config->architecture), config->n_layers,
             dtype_name(activations_of(options)), info->name);
    model->config_identity = identity_of_config(config);
    config->rank = model->site.place;
    const char *files = options->load_format == GLIM_LOAD_DUMMY ? NULL : options->model;
    model->weights = weights_describe(config, files, activations_of(options), err);
    if (!model->weights)
        return false;
    *config = *weights_config(model->weights);
    model->limits = settle_limits(options, config, info->kind);
    return check_determinism(model, err);
}

/* Ranks on one device share its memory, and CPU ranks their host's. */
static void measure_supply(loaded_model *model, device *dev, const glim_options *options)
{
    const device_info *info = device_describe(dev);
    double utilization =
        options->gpu_memory_utilization > 0 ? options->gpu_memory_utilization : DEFAULT_UTILIZATION;
    model->supply = (memory_supply){
        .device = *info,
        .free_bytes =
            (int64_t)device_free_bytes(dev) / (info->kind == DEVICE_CPU ? MAX(model->site.n_on_host, 1) : 1),
        .utilization = utilization / MAX(model->site.n_on_device, 1),
    };
}

bool model_describe(loaded_model *model, device *dev, const glim_options *options, const deployment *where,
                    error *err)
{
    model->site = where->site;
    measure_supply(model, dev, options);
    return read_model(model, device_describe(dev), options, err) &&
           plan_steps(model, dev, activations_of(options), options, err);
}

static bool open_links(loaded_model *model, device *dev, const glim_options *options, error *err)
{
    const rank_place *place = &model->config.rank;
    if (cluster_size(model->site.ranks) == 1)
        return true;
    log_info("%d ranks: -tp %d -dp %d%s; what follows is for each", cluster_size(model->site.ranks),
             place->group_size, place->n_groups,
             place->spreads_experts ? ", with experts spread over all" : "");
    return agree_on_settings(model, device_describe(dev), options, err) &&
           (model->links = links_open(&model->site, dev, &model->config, activations_of(options), err));
}

static bool open_courier(loaded_model *model, device *dev, error *err)
{
    handover_options *o = &model->handovers;
    if (!o->gives && !o->takes)
        return true;
    model->courier =
        courier_open(o, &model->site, device_describe(dev)->kind, runner_state(model->runner)->layout,
                     pages_for(model->limits.max_length), err);
    if (model->courier && o->gives)
        log_info("other servers fetch state from %s port %d", courier_address(model->courier).host,
                 courier_address(model->courier).port);
    if (o->allowed.count == 0)
        o->allowed = peers_near(o->address.host);
    return model->courier != NULL;
}

static void state_facts(loaded_model *model, const device_info *info)
{
    const model_config *config = &model->config;
    model->facts = (glim_model){
        .architecture = architecture_name(config->architecture),
        .device_name = info->name,
        .vocab_size = config->vocab_size,
        .selection_limit = config->indexer.top_k,
        .max_model_len = model->plan.max_length,
        .max_num_seqs = model->plan.n_slots,
        .max_num_batched_tokens = model->limits.max_rows,
        .num_speculative_tokens = config->max_drafts,
        .host_experts = model->weights->n_absent,
        .tensor_parallel_size = config->rank.group_size,
        .data_parallel_size = config->rank.n_groups,
        .has_expert_parallelism = config->rank.spreads_experts,
        .gives_state = model->handovers.gives,
        .takes_state = model->handovers.takes,
        .has_prefix_caching = model->plan.has_prefix_caching,
        .is_deterministic = model->limits.is_deterministic,
        .is_on_gpu = info->kind != DEVICE_CPU,
        .sampling = {config->generation.temperature, config->generation.top_p, config->generation.top_k},
        .tokenizer = model->tokenizer,
        .picture_token_id = model->weights->has_tower ? config->tower.token_id : GLIM_NO_TOKEN,
    };
}

static bool load(loaded_model *model, device *dev, const glim_options *options, error *err)
{
    const device_info *info = device_describe(dev);
    if (!read_model(model, info, options, err) || !open_links(model, dev, options, err) ||
        !plan_steps(model, dev, activations_of(options), options, err) || !open_courier(model, dev, err))
        return false;
    measure_supply(model, dev, options);
    if (!model_place_experts(model, options, host_free_bytes(), err) ||
        !plan_memory(&model->plan, &model->needs, &model->supply, err))
        return false;
    int32_t most_captured_rows =
        info->kind == DEVICE_CPU || options->enforce_eager ? 0 : runner_most_captured_rows(model->runner);
    if (!agree_on_limits(model, &most_captured_rows, err))
        return false;
    dispatcher_log_plan(model->ops);
    plan_log(&model->plan, &model->needs, model_cache_type(model));
    return open_tokenizer(model, options, err) && weights_load(model->weights, model->ops, err) &&
           runner_allocate(model->runner, &model->plan, err) && agree_on_weights(model, err) &&
           (most_captured_rows == 0 || runner_capture_graphs(model->runner, most_captured_rows, err));
}

bool model_load(loaded_model *model, device *dev, const glim_options *options, const deployment *where,
                error *err)
{
    model->site = where->site, model->handovers = where->handovers;
    model->owns_cluster = !model->site.ranks;
    if (model->owns_cluster)
        model->site.ranks = cluster_create(LEADER, 1, NULL);
    if (!load(model, dev, options, err))
        cluster_fail(model->site.ranks, err->message);
    else
        state_facts(model, device_describe(dev));
    return cluster_is_healthy(model->site.ranks, err);
}

void model_unload(loaded_model *model)
{
    courier_close(model->courier);
    runner_free(model->runner);
    links_close(model->links);
    weights_free(model->weights);
    dispatcher_free(model->ops);
    tokenizer_close(model->tokenizer);
    if (model->owns_cluster)
        cluster_close(model->site.ranks);
}
